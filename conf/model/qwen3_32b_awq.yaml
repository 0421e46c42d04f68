# Qwen3 32B, as published in 4 bits with AWQ.
source: Qwen/Qwen3-32B-AWQ
shape:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 5120
  intermediate_size: 25600
  num_hidden_layers: 64
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-6
  rope_theta: 1000000.0
  torch_dtype: float16
  quantization_config:
    quant_method: awq
    bits: 4
    group_size: 128
    zero_point: true
