name: a10
sm: 86
memory_gib: 21.98
