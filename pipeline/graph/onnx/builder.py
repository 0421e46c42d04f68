"""Builds an ONNX graph, node by node."""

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

SLICE_END = 2**31 - 1  # a slice that stops here runs to the end of any axis
_IR_VERSION = 10
_PAGE_BYTES = 4096  # weights that start on a page can be mapped instead of read
_MAX_INLINE_BYTES = 256  # shape inference reads only constants that are inside the graph


def onnx_type(dtype: Any) -> int:
    """Returns ONNX's code for a numpy dtype."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class OnnxGraph:
    """An ONNX graph under construction, whose weights go straight to a file beside it.

    A tensor is known by its name, and each method returns the names of the tensors that it adds.
    """

    def __init__(self, weights_file: IO[bytes]) -> None:
        self._file = weights_file
        self.folder = Path(weights_file.name).parent
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._serial = count()

    def input(self, name: str, dtype: Any, dims: Dims) -> str:
        """Declares an input, unless one of that name has been declared, and returns the name."""
        self._inputs.setdefault(name, helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        return name

    def output(self, name: str, dtype: Any, dims: Dims) -> str:
        """Declares an output, and returns its name. The caller must give that name to some node's result."""
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        return name

    def mark_last_as_output(self, name: str, dtype: Any, dims: Dims) -> str:
        """Renames the newest node's result to `name`, declares it an output, and returns the name.

        An Identity node would do the same, but would copy the tensor.
        """
        self._nodes[-1].output[0] = self.output(name, dtype, dims)
        return name

    def pop_node_if(self, op_type: str, result: str) -> list[str] | None:
        """Removes the newest node so that the caller can fuse it, and returns its inputs.

        Returns None, and removes nothing, unless that node has this type and result and reads no weight.
        """
        if not self._nodes:
            return None
        last = self._nodes[-1]
        if last.op_type != op_type or last.output[0] != result:
            return None
        if any(self.has_weight(name) for name in last.input):
            return None
        return list(self._nodes.pop().input)

    def has_weight(self, name: str) -> bool:
        return name in self._initializers

    def weight(self, name: str, array: Array) -> str:
        """Adds a weight, and returns its name. A small one goes in the graph, and a larger one in the weights file."""
        if array.nbytes <= _MAX_INLINE_BYTES:
            self._initializers[name] = numpy_helper.from_array(array, name)
            return name
        return self.packed(name, array, onnx_type(array.dtype), array.shape)

    def packed(self, name: str, data: Array, data_type: int, shape: Sequence[int]) -> str:
        """Appends the raw bytes of `data` to the weights file as a weight of this type and shape. Returns its name."""
        padding = -self._file.tell() % _PAGE_BYTES
        self._file.write(bytes(padding))
        tensor = onnx.TensorProto(name=name, data_type=data_type, dims=shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        external_data_fields = {
            "location": Path(self._file.name).name,
            "offset": self._file.tell(),
            "length": data.nbytes,
        }
        for key, value in external_data_fields.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(raw_bytes(data))
        self._initializers[name] = tensor
        return name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        """Adds a constant, and returns the name that was made up for it."""
        return self.weight(f"constant_{next(self._serial)}", np.asarray(values, dtype))

    def node(self, kind: str, inputs: Sequence[str], outputs: Sequence[str | None], **attributes: Any) -> list[str]:
        """Adds a node, and returns its outputs' names. An output given as None gets a new name.

        `kind` is the operator, which may start with a domain: "com.microsoft.MatMulNBits".
        """
        domain, _, op_type = kind.rpartition(".")
        label = f"{op_type}_{next(self._serial)}"
        names = [f"{label}_{i}" if name is None else name for i, name in enumerate(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, names, label, domain=domain, **attributes))
        return names

    def op(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        """Adds a node that has one output, and returns that output's name."""
        return self.node(kind, inputs, [out], **attributes)[0]

    def cast(self, value: str, dtype: Any) -> str:
        """Returns the value cast to `dtype`."""
        return self.op("Cast", value, to=onnx_type(dtype))

    def reshape(self, value: str, *dims: int) -> str:
        """Returns the value in a new shape. A 0 keeps the input's size on that axis."""
        return self.op("Reshape", value, self.constant(dims))

    def split(self, value: str, sizes: Sequence[int], axis: int = -1) -> list[str]:
        """Returns the value cut into pieces of these sizes along an axis."""
        return self.node("Split", [value, self.constant(sizes)], [None] * len(sizes), axis=axis)

    def slice(self, value: str, start: int, stop: int, axis: int) -> str:
        """Returns the indices from `start` up to `stop` along an axis."""
        return self.op("Slice", value, self.constant([start]), self.constant([stop]), self.constant([axis]))

    def model(self, opsets: dict[str, int]) -> onnx.ModelProto:
        """Returns the finished model. `opsets` has the version of each operator domain."""
        graph = helper.make_graph(
            self._nodes, "decoder", [*self._inputs.values()], self._outputs, [*self._initializers.values()]
        )
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
