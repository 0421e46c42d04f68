# Our own kernels on the CPU, compiled for the machine, with a paged KV cache. The default without a GPU.
name: numba
