"""Engines whose KV cache has one contiguous slot for each sequence: TensorRT and ONNX Runtime."""
