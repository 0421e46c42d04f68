# Gemma 4 26B-A4B, the base model: five windowed layers to each full one, and a vision tower.
source: google/gemma-4-26B-A4B
shape:
  architectures: [Gemma4ForConditionalGeneration]
  model_type: gemma4
  dtype: bfloat16
  tie_word_embeddings: true
  vision_soft_tokens_per_image: 280
  text_config:
    model_type: gemma4_text
    vocab_size: 262144
    hidden_size: 2816
    intermediate_size: 2112
    num_hidden_layers: 30
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 256
    max_position_embeddings: 262144
    attention_k_eq_v: true
    enable_moe_block: true
    final_logit_softcapping: 30.0
    global_head_dim: 512
    hidden_activation: gelu_pytorch_tanh
    hidden_size_per_layer_input: 0
    moe_intermediate_size: 704
    num_experts: 128
    num_global_key_value_heads: 2
    num_kv_shared_layers: 0
    rms_norm_eps: 1.0e-06
    rope_parameters:
      full_attention:
        partial_rotary_factor: 0.25
        rope_theta: 1000000.0
        rope_type: proportional
      sliding_attention:
        rope_theta: 10000.0
        rope_type: default
    sliding_window: 1024
    tie_word_embeddings: true
    top_k_experts: 8
    use_bidirectional_attention: vision
    use_double_wide_mlp: false
    vocab_size_per_layer_input: 262144
  vision_config:
    model_type: gemma4_vision
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    num_key_value_heads: 16
    head_dim: 72
    max_position_embeddings: 131072
    default_output_length: 280
    global_head_dim: 72
    hidden_activation: gelu_pytorch_tanh
    patch_size: 16
    pooling_kernel_size: 3
    position_embedding_size: 10240
    rms_norm_eps: 1.0e-06
    rope_parameters:
      rope_theta: 100.0
      rope_type: default
    standardize: true
    use_clipped_linears: false
