# Triton Inference Server, with a text model named `ensemble`. There is no world size to give.
name: triton
host: 127.0.0.1
port: 8000
grpc_port: auto
metrics_port: null
max_queue: 256
tritonserver: null
