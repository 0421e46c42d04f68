name: a100_80gb
sm: 80
memory_gib: 79.13
bandwidth_gb_s: 2039
float16_tflops: 312
link: nvlink
link_gb_s: 300
network_gb_s: 25
