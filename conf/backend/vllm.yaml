# vLLM's own server and scheduler, for any architecture that it has, on one host or several.
name: vllm
command: vllm  # or the program in another environment, such as /opt/vllm/bin/vllm
# options: {max_num_batched_tokens: 4096}  # more flags for `vllm serve`
