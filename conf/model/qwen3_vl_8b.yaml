# Qwen3-VL 8B, instruction-tuned.
source: Qwen/Qwen3-VL-8B-Instruct
shape:
  architectures: [Qwen3VLForConditionalGeneration]
  model_type: qwen3_vl
  tie_word_embeddings: false
  text_config:
    model_type: qwen3_vl_text
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 262144
    hidden_act: silu
    rms_norm_eps: 1.0e-06
    rope_theta: 5000000
  vision_config:
    model_type: qwen3_vl
    hidden_size: 1152
    intermediate_size: 4304
    deepstack_visual_indexes: [8, 16, 24]
    depth: 27
    hidden_act: gelu_pytorch_tanh
    in_channels: 3
    num_heads: 16
    num_position_embeddings: 2304
    out_hidden_size: 4096
    patch_size: 16
    spatial_merge_size: 2
    temporal_patch_size: 2
  torch_dtype: bfloat16
