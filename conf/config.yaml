# The root config. Each line of `defaults` picks a preset from the folder of that name.
# Pick another with `pipeline parallel=tp2`, or set one key with `pipeline generation.num_beams=2`.
# A ./conf folder of your own adds presets to these, and shadows those of the same name.
# docs/reference/settings.md describes every key.
defaults:
  - model: smollm2
  - parallel: tp1
  - dtype: auto
  - limits: default
  - speculate: "off"
  - backend: auto
  - hardware: auto
  - launch: local
  - evaluate: default
  - serve: openai
  - track: none
  - _self_

prompts:
  text: null
  file: null
  format: auto
  column: null
  chat: auto
  date: null
  overflow: error

generation:
  max_new_tokens: 64
  num_beams: 1
  length_penalty: 1.0
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  repetition_penalty: 1.0
  frequency_penalty: 0.0
  presence_penalty: 0.0
  logit_bias: null
  min_p: 0.0
  json_schema: null
  seed: 0
  stop: []
  ignore_eos: false

select:
  objective: output_tokens_per_s_per_device
  prefer: auto
  min: null
  max: null

generation_config: true
prefix_reuse: auto
name: null
tags: null
output_dir: outputs
cache_dir: ${output_dir}/cache
engine: null
