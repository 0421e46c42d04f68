# The Blackwell Server Edition.
name: rtx_pro_6000
sm: 120
memory_gib: 94.97
