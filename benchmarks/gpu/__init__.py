"""Checks and times `backend=torch` on one GPU, offline, with random weights at full size: `make bench-gpu`."""
