name: a100_40gb
sm: 80
memory_gib: 39.58
