# Gemma 3 27B, instruction-tuned. It is gated.
source: google/gemma-3-27b-it
shape:
  model_type: gemma3
  text_config:
    head_dim: 128
    hidden_size: 5376
    intermediate_size: 21504
    num_attention_heads: 32
    num_hidden_layers: 62
    num_key_value_heads: 16
    query_pre_attn_scalar: 168
    rope_scaling:
      factor: 8.0
      rope_type: linear
    sliding_window: 1024
  torch_dtype: bfloat16
