# Agreement with transformers where that can run, and the speed of the run itself. See docs/reference/evaluation.md.
parity: auto
max_prompts: 4
max_tokens: 64
min_top1_agreement: auto
max_kl: auto
max_logit_error: auto
max_rounded_kl: auto
reference_device: auto

expected: null
scorers: [exact]

text: null
window: auto
stride: auto

tasks: []
task_limit: null
num_fewshot: null
task_chat: auto

speed: true
repeats: auto
input_len: null
output_len: null
concurrency: null
arrival_rate: null
requests: null
warmup: auto

baseline: null
tolerance: auto
tolerances: null
