# One GPU of an NVL72 rack. A host has four, and NVLink joins all 72.
name: gb200
sm: 100
count: 4
memory_gib: 184
bandwidth_gb_s: 8000
float16_tflops: 2500
fp8_tflops: 5000
link: nvlink
link_gb_s: 900
nvlink_gpus: 72
network_gb_s: 100
