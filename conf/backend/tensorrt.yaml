# TensorRT engines on NVIDIA GPUs.
name: tensorrt
library: auto
cuda_graphs: true
