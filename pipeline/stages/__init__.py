"""Runs the stages of a Plan, here or as a Slurm job, and keeps its record."""
