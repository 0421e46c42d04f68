"""Inspects this machine's GPUs, cores, memory and MPI library, and runs child processes."""
