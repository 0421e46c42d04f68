# MiniMax-M2.7, 229B, as published in FP8.
source: MiniMaxAI/MiniMax-M2.7
shape:
  architectures: [MiniMaxM2ForCausalLM]
  model_type: minimax_m2
  vocab_size: 200064
  hidden_size: 3072
  intermediate_size: 1536
  num_hidden_layers: 62
  num_attention_heads: 48
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 204800
  dtype: bfloat16
  hidden_act: silu
  num_experts_per_tok: 8
  num_local_experts: 256
  qk_norm_type: per_layer
  rms_norm_eps: 1.0e-06
  rope_theta: 5000000
  rotary_dim: 64
  scoring_func: sigmoid
  shared_intermediate_size: 0
  tie_word_embeddings: false
  use_qk_norm: true
  use_routing_bias: true
  quantization_config:
    activation_scheme: dynamic
    quant_method: fp8
    weight_block_size: [128, 128]
