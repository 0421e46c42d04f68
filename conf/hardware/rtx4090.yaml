name: rtx4090
sm: 89
memory_gib: 23.54
