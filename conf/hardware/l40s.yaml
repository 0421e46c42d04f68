name: l40s
sm: 89
memory_gib: 44.52
bandwidth_gb_s: 864
float16_tflops: 362
fp8_tflops: 733
link: pcie
link_gb_s: 32
