# Wizard-Vicuna 30B, as published in 4 bits with GPTQ. The shape is that of its branch in groups of 64.
source: TheBloke/Wizard-Vicuna-30B-Uncensored-GPTQ
shape:
  model_type: llama
  vocab_size: 32000
  hidden_size: 6656
  intermediate_size: 17920
  num_hidden_layers: 60
  num_attention_heads: 52
  max_position_embeddings: 2048
  rms_norm_eps: 1.0e-6
  torch_dtype: float16
  quantization_config:
    quant_method: gptq
    bits: 4
    group_size: 64
    desc_act: true
