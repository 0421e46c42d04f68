name: a100_80gb
sm: 80
memory_gib: 79.13
