# The 96 GB model.
name: gh200
sm: 90
memory_gib: 94.5
bandwidth_gb_s: 4000
float16_tflops: 989
fp8_tflops: 1978
link: nvlink
link_gb_s: 450
network_gb_s: 50
