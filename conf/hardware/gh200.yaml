# The 96 GB model.
name: gh200
sm: 90
memory_gib: 94.5
