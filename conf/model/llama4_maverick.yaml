# Llama 4 Maverick, 400B, instruction-tuned. It is gated.
source: meta-llama/Llama-4-Maverick-17B-128E-Instruct
shape:
  architectures: [Llama4ForConditionalGeneration]
  model_type: llama4
  torch_dtype: bfloat16
  text_config:
    model_type: llama4_text
    vocab_size: 202048
    hidden_size: 5120
    intermediate_size: 8192
    num_hidden_layers: 48
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 1048576
    attention_chunk_size: 8192
    hidden_act: silu
    interleave_moe_layer_step: 2
    intermediate_size_mlp: 16384
    num_experts_per_tok: 1
    num_local_experts: 128
    rms_norm_eps: 1.0e-05
    rope_theta: 500000.0
    use_qk_norm: false
