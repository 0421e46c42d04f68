# Phi-4, 14B.
source: microsoft/phi-4
shape:
  model_type: phi3
  vocab_size: 100352
  hidden_size: 5120
  intermediate_size: 17920
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 10
  max_position_embeddings: 16384
  rms_norm_eps: 1.0e-5
  rope_theta: 250000.0
  torch_dtype: bfloat16
