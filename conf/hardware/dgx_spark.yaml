# The host shares this memory, so leave room for the system.
name: dgx_spark
sm: 121
memory_gib: 119
bandwidth_gb_s: 273
float16_tflops: 125
fp8_tflops: 250
link: pcie
link_gb_s: 25
network_gb_s: 25
