# An OpenAI-style endpoint. Ranks, limits, beams, tokenizer and template come from the engine.
name: openai
host: 127.0.0.1
port: 8000
max_queue: 256
model_name: null
