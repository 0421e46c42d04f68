"""An ONNX graph under construction, whose weights go straight to a file beside it."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.models.tensors import raw_bytes
from pipeline.spec.base import Array

Dims = Sequence[int | str]

SLICE_END = 2**31 - 1  # of any axis, in a slice
_IR_VERSION = 10
_PAGE = 4096  # weights that start on a page can be mapped instead of read
_INLINE_BYTES = 256  # shape inference reads only constants that are inside the graph


def onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class OnnxGraph:
    def __init__(self, weights_file: IO[bytes]) -> None:
        self._file = weights_file
        self.folder = Path(weights_file.name).parent
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._serial = count()

    def input(self, name: str, dtype: Any, dims: Dims) -> str:
        self._inputs.setdefault(name, helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        return name

    def output(self, name: str, dtype: Any, dims: Dims) -> str:
        """Declares an output. The node that gives it must be told this name."""
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        return name

    def mark_last_as_output(self, name: str, dtype: Any, dims: Dims) -> str:
        """Makes the newest node's result an output, which a node added for the purpose would have to copy."""
        self._nodes[-1].output[0] = self.output(name, dtype, dims)
        return name

    def pop_node_if(self, op_type: str, result: str) -> list[str] | None:
        """Removes the newest node to fuse it with the next, if it is this one and reads no weight. Gives its inputs."""
        if not self._nodes or (self._nodes[-1].op_type, self._nodes[-1].output[0]) != (op_type, result):
            return None
        return None if any(map(self.has_weight, self._nodes[-1].input)) else list(self._nodes.pop().input)

    def has_weight(self, name: str) -> bool:
        return name in self._initializers

    def weight(self, name: str, array: Array) -> str:
        if array.nbytes <= _INLINE_BYTES:
            self._initializers[name] = numpy_helper.from_array(array, name)
            return name
        return self.packed(name, array, onnx_type(array.dtype), array.shape)

    def packed(self, name: str, data: Array, data_type: int, shape: Sequence[int]) -> str:
        """A weight whose bytes are `data`, whatever type and shape they stand for."""
        self._file.write(bytes(-self._file.tell() % _PAGE))
        tensor = onnx.TensorProto(name=name, data_type=data_type, dims=shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        where = {"location": Path(self._file.name).name, "offset": self._file.tell(), "length": data.nbytes}
        for key, value in where.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(raw_bytes(data))
        self._initializers[name] = tensor
        return name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self.weight(f"constant_{next(self._serial)}", np.asarray(values, dtype))

    def node(self, kind: str, inputs: Sequence[str], outputs: Sequence[str | None], **attributes: Any) -> list[str]:
        """`kind` may start with a domain. An output given as None gets a name of its own."""
        domain, _, op_type = kind.rpartition(".")
        label = f"{op_type}_{next(self._serial)}"
        names = [f"{label}_{i}" if name is None else name for i, name in enumerate(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, names, label, domain=domain, **attributes))
        return names

    def op(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        return self.node(kind, inputs, [out], **attributes)[0]

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=onnx_type(dtype))

    def reshape(self, value: str, *dims: int) -> str:
        """A 0 keeps the input's size on that axis."""
        return self.op("Reshape", value, self.constant(dims))

    def split(self, value: str, sizes: Sequence[int], axis: int = -1) -> list[str]:
        return self.node("Split", [value, self.constant(sizes)], [None] * len(sizes), axis=axis)

    def slice(self, value: str, start: int, stop: int, axis: int) -> str:
        return self.op("Slice", value, *(self.constant([bound]) for bound in (start, stop, axis)))

    def model(self, opsets: dict[str, int]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "decoder", [*self._inputs.values()], self._outputs, [*self._initializers.values()]
        )
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
