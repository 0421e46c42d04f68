name: h100
sm: 90
memory_gib: 79.17
bandwidth_gb_s: 3350
float16_tflops: 989
fp8_tflops: 1978
link: nvlink
link_gb_s: 450
