# Qwen3 235B-A22B, as published in FP8.
source: Qwen/Qwen3-235B-A22B-FP8
shape:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 94
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  max_position_embeddings: 40960
  hidden_act: silu
  moe_intermediate_size: 1536
  norm_topk_prob: true
  num_experts: 128
  num_experts_per_tok: 8
  rms_norm_eps: 1.0e-06
  rope_theta: 1000000.0
  tie_word_embeddings: false
  torch_dtype: bfloat16
  quantization_config:
    activation_scheme: dynamic
    quant_method: fp8
    weight_block_size: [128, 128]
