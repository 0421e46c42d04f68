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
_BYTES = FLOAT_BYTES | {FP8: 1, "uint8": 1, "int8": 1, "int32": 4, "int64": 8}
_CODES = dict(zip(_BYTES, ("F32", "F16", "BF16", "F64", "F8_E4M3", "U8", "I8", "I32", "I64"), strict=True))
_NAMES = {code: name for name, code in _CODES.items()}
_MAX_HEADER = 100 * MIB  # the format's own limit
_ENTRY = 256  # bytes of header that are enough for a tensor


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", FP8):
        import ml_dtypes  # takes longer to import than numpy, and planning never needs it

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str  # numpy's name, or the file's own name for a type that cannot be read
    shape: Shape
    offset: int
    strides: Shape | None = None  # in elements; None where rows follow one another

    def read(self) -> Array:
        """A view of the file. Its pages are given back when the array is dropped."""
        dtype = numpy_dtype(self.dtype)
        strides = self.strides and tuple(step * dtype.itemsize for step in self.strides)
        mapped = np.memmap(self.path, np.uint8, "r")
        return np.ndarray(self.shape, dtype, mapped, self.offset, strides)


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    actual = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > _MAX_HEADER:
                raise ValueError("header too long")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors, expected = {}, 8 + length
        for name, entry in header.items():
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            dtype, shape = _NAMES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
            if dtype in _BYTES and stop - start != math.prod(shape) * _BYTES[dtype]:
                raise ValueError("shape and size disagree")
            tensors[name] = StoredTensor(path, dtype, shape, start)
            expected = max(expected, stop)
    except (struct.error, ValueError, KeyError, TypeError, AttributeError):
        problem = f"{path} ({actual:,} bytes) has no safetensors header: it is incomplete or something else."
        raise Refused(f"{problem} Download it again.") from None
    if actual < expected:
        raise Refused(f"{path} is incomplete: it has {actual:,} of {expected:,} bytes. Download it again.")
    return tensors


@contextmanager
def safetensors_writer(path: Path, most_tensors: int) -> Iterator[Callable[[str, Array], None]]:
    """Yields write(name, array). The safetensors library can only save a file that is whole in memory."""
    header: dict[str, Any] = {}
    room = _ENTRY * most_tensors
    with path.open("wb") as file:
        file.seek(8 + room)

        def write(name: str, array: Array) -> None:
            start = file.tell() - 8 - room
            offsets = (start, start + file.write(raw_bytes(array)))
            header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}

        yield write
        if len(encoded := json.dumps(header).encode()) > room:
            raise ValueError(f"{len(header)} tensors do not fit a header for {most_tensors}")
        file.seek(0)
        file.write(struct.pack("<Q", room) + encoded.ljust(room))


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
