"""Triton kernels for CUDA GPUs, each with the function that launches it."""
