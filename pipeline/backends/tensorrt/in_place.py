"""A product that reads its operands where they lie."""

from pipeline.graph.onnx.dialect import Dialect


def dot_in_place(dialect: Dialect, left: str, right: str, axis: int) -> str:
    """In float32, keeping the axis. It shares no reads among tokens, so it suits only a few.

    TensorRT copies a MatMul's operand if it is gathered, or is the KV cache. It fuses this into one kernel with
    whatever gathers and dequantizes the operand.
    """
    graph = dialect.graph
    return graph.op(
        "ReduceSum", graph.op("Mul", dialect.to_float32(left), dialect.to_float32(right)), graph.constant([axis])
    )
