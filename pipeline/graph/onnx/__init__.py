"""The decoder as an ONNX graph: the graph builder, the operations that record it, and the backends' Dialect."""
