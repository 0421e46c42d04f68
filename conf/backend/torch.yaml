# PyTorch and Triton on NVIDIA GPUs, with a paged KV cache. With hardware=cpu, plain PyTorch.
name: torch
cuda_graphs: true
