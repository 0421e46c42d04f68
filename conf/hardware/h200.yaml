name: h200
sm: 90
memory_gib: 139.8
