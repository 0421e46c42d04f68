name: h200
sm: 90
memory_gib: 139.8
bandwidth_gb_s: 4800
float16_tflops: 989
fp8_tflops: 1978
link: nvlink
link_gb_s: 450
