"""Carrying out a Plan, here or as a Slurm job, and keeping its record."""
