name: l40s
sm: 89
memory_gib: 44.52
