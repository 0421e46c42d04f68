name: a10
sm: 86
memory_gib: 21.98
bandwidth_gb_s: 600
float16_tflops: 125
link: pcie
link_gb_s: 32
