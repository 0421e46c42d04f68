# ONNX Runtime on the CPU, including processors that backend=numba cannot use.
name: onnxruntime
