"""Tensors in files, read and written one at a time so that no whole model is ever in memory."""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import Refused
from pipeline.spec.base import Array
from pipeline.spec.sizes import DTYPE_BITS
from pipeline.text import MIB

Shape = tuple[int, ...]

FLOAT_BYTES = {dtype: DTYPE_BITS[dtype] // 8 for dtype in ("float32", "float16", "bfloat16", "float64")}
FP8 = "float8_e4m3fn"
_ITEM_BYTES = FLOAT_BYTES | {FP8: 1, "uint8": 1, "int8": 1, "int32": 4, "int64": 8}
_SAFETENSORS_CODES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float64": "F64",
    FP8: "F8_E4M3",
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
}
_DTYPE_OF_CODE = {code: dtype for dtype, code in _SAFETENSORS_CODES.items()}
_HEADER_LENGTH = struct.Struct("<Q")  # the first bytes of a safetensors file
_MAX_HEADER_BYTES = 100 * MIB  # the format's own limit
_HEADER_BYTES_PER_TENSOR = 256


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns numpy's type of this name, including bfloat16 and FP8."""
    if name in ("bfloat16", FP8):
        import ml_dtypes  # takes longer to import than numpy, and planning never needs it

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


def safetensors_code(dtype: str) -> str:
    """Returns the name that a safetensors header gives a StoredTensor's type, such as BF16."""
    return _SAFETENSORS_CODES.get(dtype, dtype)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is in a file."""

    path: Path
    dtype: str  # numpy's name, or the file's own name for a type that cannot be read
    shape: Shape
    offset: int  # the bytes from the start of the file
    strides: Shape | None = None  # the strides in elements, or None if the tensor is contiguous

    def read(self) -> Array:
        """Returns a read-only memory map of the tensor. Its pages are released when the array is dropped."""
        dtype = numpy_dtype(self.dtype)
        byte_strides = self.strides and tuple(step * dtype.itemsize for step in self.strides)
        mapped = np.memmap(self.path, np.uint8, "r")
        return np.ndarray(self.shape, dtype, mapped, self.offset, byte_strides)


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Returns where each tensor is, from the header alone. Raises Refused if the file is damaged or cut short."""
    file_bytes = path.stat().st_size
    try:
        tensors, expected_bytes = _read_header(path)
    except (struct.error, ValueError, KeyError, TypeError, AttributeError):
        cause = f"{path} ({file_bytes:,} bytes) has no safetensors header: it is incomplete or something else"
        raise Refused(f"{cause}. Download it again.") from None
    if file_bytes < expected_bytes:
        raise Refused(f"{path} is incomplete: it has {file_bytes:,} of {expected_bytes:,} bytes. Download it again.")
    return tensors


def _read_header(path: Path) -> tuple[dict[str, StoredTensor], int]:
    """Returns the tensors that a safetensors header lists, and the size that the file must have to hold them."""
    with path.open("rb") as file:
        (header_bytes,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError("header too long")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)

    data_start = _HEADER_LENGTH.size + header_bytes
    tensors = {}
    file_bytes = data_start
    for name, entry in header.items():
        start, stop = (data_start + offset for offset in entry["data_offsets"])
        dtype = _DTYPE_OF_CODE.get(entry["dtype"], entry["dtype"])
        shape = tuple(entry["shape"])
        if dtype in _ITEM_BYTES and stop - start != math.prod(shape) * _ITEM_BYTES[dtype]:
            raise ValueError("shape and size disagree")
        tensors[name] = StoredTensor(path, dtype, shape, start)
        file_bytes = max(file_bytes, stop)
    return tensors, file_bytes


@contextmanager
def safetensors_writer(
    path: Path, max_tensors: int, metadata: dict[str, str] | None = None
) -> Iterator[Callable[[str, Array], None]]:
    """Yields a function `write(name, array)` that appends a tensor to a new file. The header is written on exit.

    The safetensors library can only save a file that is whole in memory.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    header_bytes = _HEADER_BYTES_PER_TENSOR * (max_tensors + len(header))
    data_start = _HEADER_LENGTH.size + header_bytes
    with path.open("wb") as file:
        file.seek(data_start)

        def write(name: str, array: Array) -> None:
            start = file.tell() - data_start
            stop = start + file.write(raw_bytes(array))
            code = _SAFETENSORS_CODES[array.dtype.name]
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, stop)}

        yield write

        encoded = json.dumps(header).encode()
        if len(encoded) > header_bytes:
            raise ValueError(f"{len(header)} tensors do not fit a header for {max_tensors}")
        file.seek(0)
        file.write(_HEADER_LENGTH.pack(header_bytes) + encoded.ljust(header_bytes))


def raw_bytes(array: Array) -> memoryview:
    """Returns an array's bytes in row-major order, without a copy if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
