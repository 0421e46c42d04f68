# GLM-5.2, 743B, as published in FP8. It has a latent KV cache and sparse attention.
source: zai-org/GLM-5.2-FP8
shape:
  architectures: [GlmMoeDsaForCausalLM]
  model_type: glm_moe_dsa
  vocab_size: 154880
  hidden_size: 6144
  intermediate_size: 12288
  num_hidden_layers: 78
  num_attention_heads: 64
  num_key_value_heads: 64
  head_dim: 192
  max_position_embeddings: 1048576
  dtype: bfloat16
  first_k_dense_replace: 3
  hidden_act: silu
  index_head_dim: 128
  index_n_heads: 32
  index_skip_topk_offset: 3
  index_topk: 2048
  index_topk_freq: 4
  indexer_rope_interleave: true
  kv_lora_rank: 512
  moe_intermediate_size: 2048
  moe_layer_freq: 1
  moe_router_dtype: float32
  n_group: 1
  n_routed_experts: 256
  n_shared_experts: 1
  norm_topk_prob: true
  num_experts_per_tok: 8
  q_lora_rank: 2048
  qk_head_dim: 256
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  rms_norm_eps: 1.0e-05
  rope_interleave: true
  rope_parameters:
    rope_theta: 8000000
    rope_type: default
  routed_scaling_factor: 2.5
  scoring_func: sigmoid
  tie_word_embeddings: false
  topk_group: 1
  topk_method: noaux_tc
  v_head_dim: 256
  quantization_config:
    activation_scheme: dynamic
    quant_method: fp8
    weight_block_size: [128, 128]
