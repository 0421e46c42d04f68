name: rtx5090
sm: 120
memory_gib: 31.44
bandwidth_gb_s: 1792
float16_tflops: 210
fp8_tflops: 419
link: pcie
link_gb_s: 64
