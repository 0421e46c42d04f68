# The host shares this memory, so leave room for the system.
name: dgx_spark
sm: 121
memory_gib: 119
