name: t4
sm: 75
memory_gib: 14.58
bandwidth_gb_s: 320
float16_tflops: 65
link: pcie
link_gb_s: 16
