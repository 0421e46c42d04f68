# Qwen3.5 27B: three layers of linear attention to each of full attention, and a vision tower.
source: Qwen/Qwen3.5-27B
shape:
  architectures: [Qwen3_5ForConditionalGeneration]
  model_type: qwen3_5
  tie_word_embeddings: false
  text_config:
    model_type: qwen3_5_text
    vocab_size: 248320
    hidden_size: 5120
    intermediate_size: 17408
    num_hidden_layers: 64
    num_attention_heads: 24
    num_key_value_heads: 4
    head_dim: 256
    max_position_embeddings: 262144
    attn_output_gate: true
    full_attention_interval: 4
    hidden_act: silu
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_value_head_dim: 128
    rms_norm_eps: 1.0e-06
    mamba_ssm_dtype: float32
    rope_parameters:
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
      rope_type: default
      rope_theta: 10000000
      partial_rotary_factor: 0.25
  vision_config:
    model_type: qwen3_5
    hidden_size: 1152
    intermediate_size: 4304
    deepstack_visual_indexes: []
    depth: 27
    hidden_act: gelu_pytorch_tanh
    in_channels: 3
    num_heads: 16
    num_position_embeddings: 2304
    out_hidden_size: 5120
    patch_size: 16
    spatial_merge_size: 2
    temporal_patch_size: 2
  torch_dtype: bfloat16
