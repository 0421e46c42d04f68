name: rtx5090
sm: 120
memory_gib: 31.44
