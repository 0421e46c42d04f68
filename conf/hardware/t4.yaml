name: t4
sm: 75
memory_gib: 14.58
