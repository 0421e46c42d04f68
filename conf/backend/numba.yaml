# Our own kernels on the CPU, compiled for the machine.
name: numba
