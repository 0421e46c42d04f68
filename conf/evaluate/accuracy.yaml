# Scores on any labels, and agreement with transformers on more prompts. Refused if the reference cannot run.
parity: true
speed: false
max_prompts: 16
