name: rtx4090
sm: 89
memory_gib: 23.54
bandwidth_gb_s: 1008
float16_tflops: 165
fp8_tflops: 330
link: pcie
link_gb_s: 32
