name: rtx3090
sm: 86
memory_gib: 23.57
bandwidth_gb_s: 936
float16_tflops: 71
link: pcie
link_gb_s: 32
