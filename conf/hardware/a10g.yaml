name: a10g
sm: 86
memory_gib: 22.05
bandwidth_gb_s: 600
float16_tflops: 70
link: pcie
link_gb_s: 32
