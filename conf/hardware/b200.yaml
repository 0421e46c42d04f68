name: b200
sm: 100
memory_gib: 178.35
bandwidth_gb_s: 7700
float16_tflops: 2250
fp8_tflops: 4500
link: nvlink
link_gb_s: 900
