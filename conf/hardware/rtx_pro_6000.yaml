# The Blackwell Server Edition.
name: rtx_pro_6000
sm: 120
memory_gib: 94.97
bandwidth_gb_s: 1597
float16_tflops: 468
fp8_tflops: 936
link: pcie
link_gb_s: 64
