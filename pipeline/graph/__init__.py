"""The decoder, written once against `Ops`. TensorRT and ONNX Runtime get it as an ONNX graph, through a Dialect."""
