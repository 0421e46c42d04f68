name: h100
sm: 90
memory_gib: 79.17
