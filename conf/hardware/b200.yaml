name: b200
sm: 100
memory_gib: 178.35
