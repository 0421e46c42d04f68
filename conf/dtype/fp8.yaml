# FP8 weights and activations, for GPUs from sm89 on. A CPU rehearses the same rounding, and saves nothing.
weights: fp8
