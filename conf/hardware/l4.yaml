# A GPU to plan and build for. It need not be in this machine; hardware.count says how many a host has.
name: l4
sm: 89             # compute capability 8.9
memory_gib: 22.03  # CUDA's total: nvidia-smi's with error correction on, less what the driver reserves
bandwidth_gb_s: 300
float16_tflops: 121
fp8_tflops: 242
link: pcie
link_gb_s: 32
