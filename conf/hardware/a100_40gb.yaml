name: a100_40gb
sm: 80
memory_gib: 39.58
bandwidth_gb_s: 1555
float16_tflops: 312
link: nvlink
link_gb_s: 300
network_gb_s: 25
