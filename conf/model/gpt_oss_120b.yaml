# gpt-oss-120b, whose experts are published in MXFP4.
source: openai/gpt-oss-120b
shape:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 36
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  max_position_embeddings: 131072
  hidden_act: silu
  num_experts_per_tok: 4
  num_local_experts: 128
  rms_norm_eps: 1.0e-05
  rope_scaling:
    beta_fast: 32.0
    beta_slow: 1.0
    factor: 32.0
    original_max_position_embeddings: 4096
    rope_type: yarn
    truncate: false
  rope_theta: 150000
  sliding_window: 128
  swiglu_limit: 7.0
  tie_word_embeddings: false
  quantization_config:
    quant_method: mxfp4
  torch_dtype: bfloat16
