name: a10g
sm: 86
memory_gib: 22.05
