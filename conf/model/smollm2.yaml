# A small chat model that runs anywhere. This file shows every key of the group.
source: HuggingFaceTB/SmolLM2-135M-Instruct
revision: null
tokenizer: null
adapter: null
weights: pretrained
trust_remote_code: false
variant: auto
shape: null
