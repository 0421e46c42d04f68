# Qwen3.5 35B-A3B: linear and full attention, 256 experts, and a vision tower.
source: Qwen/Qwen3.5-35B-A3B
shape:
  architectures: [Qwen3_5MoeForConditionalGeneration]
  model_type: qwen3_5_moe
  tie_word_embeddings: false
  text_config:
    model_type: qwen3_5_moe_text
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    max_position_embeddings: 262144
    attn_output_gate: true
    full_attention_interval: 4
    hidden_act: silu
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_value_head_dim: 128
    moe_intermediate_size: 512
    num_experts: 256
    num_experts_per_tok: 8
    rms_norm_eps: 1.0e-06
    shared_expert_intermediate_size: 512
    mamba_ssm_dtype: float32
    rope_parameters:
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
      rope_type: default
      rope_theta: 10000000
      partial_rotary_factor: 0.25
  vision_config:
    model_type: qwen3_5_moe
    hidden_size: 1152
    intermediate_size: 4304
    deepstack_visual_indexes: []
    depth: 27
    hidden_act: gelu_pytorch_tanh
    in_channels: 3
    num_heads: 16
    num_position_embeddings: 2304
    out_hidden_size: 2048
    patch_size: 16
    spatial_merge_size: 2
    temporal_patch_size: 2
  torch_dtype: bfloat16
