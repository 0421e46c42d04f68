name: rtx3090
sm: 86
memory_gib: 23.57
