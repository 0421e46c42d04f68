"""This machine: its GPUs, cores, memory and MPI library, and the one way to run a child process."""
