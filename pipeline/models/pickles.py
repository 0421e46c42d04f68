"""PyTorch's .bin files, read without torch and without running anything that they name."""

import os
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from pipeline.errors import Refused
from pipeline.models.tensors import Shape, StoredTensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# In a zip member's local header: where the lengths of its name and extra field are, and where its name begins.
_ZIP_LENGTHS_OFFSET = 26
_ZIP_NAME_OFFSET = 30


class _StorageType(NamedTuple):
    """Stands for one of torch's storage classes."""

    dtype: str
    itemsize: int


_STORAGE_TYPES = {
    "FloatStorage": _StorageType("float32", 4),
    "HalfStorage": _StorageType("float16", 2),
    "BFloat16Storage": _StorageType("bfloat16", 2),
    "DoubleStorage": _StorageType("float64", 8),
    "LongStorage": _StorageType("int64", 8),
    "IntStorage": _StorageType("int32", 4),
    "CharStorage": _StorageType("int8", 1),
    "ByteStorage": _StorageType("uint8", 1),
    "BoolStorage": _StorageType("bool", 1),
}


class _TorchStorage(NamedTuple):
    """A flat buffer in the file, which several tensors may share."""

    type: _StorageType
    key: str


class _StorageExtent(NamedTuple):
    """Where a storage's bytes are in the file."""

    offset: int
    num_bytes: int


class _TensorView(NamedTuple):
    """Stands for a tensor. `start` and `strides` are in elements of the storage."""

    storage: _TorchStorage
    start: int
    shape: Shape
    strides: Shape


class _StateDict(dict[str, Any]):
    """Stands for OrderedDict, on which torch sets an attribute."""


class _WeightsUnpickler(pickle.Unpickler):
    """Unpickles a state dict into the stand-ins above. It raises PermissionError for any other class or function."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _TorchStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Returns the stand-in for a name in the pickle. Raises PermissionError if the name has none."""
        match module, name:
            case "collections", "OrderedDict":
                return _StateDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: _TensorView(storage, start, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise PermissionError(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> _TorchStorage:
        """Returns the storage that the pickle refers to, and records it in `storages`."""
        storage_type, key = pid[1:3]
        return self.storages.setdefault(key, _TorchStorage(storage_type, key))


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    """Returns where each tensor of a state dict is in its file. Raises Refused for a damaged file, or other content."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            views, extents = _read_zip(file) if is_zip else _read_legacy(file)
        file_bytes = path.stat().st_size
        return {name: _stored_tensor(path, file_bytes, view, extents[view.storage.key]) for name, view in views.items()}
    except PermissionError as error:
        raise Refused(
            f"{path} holds more than weights: loading it would run {error}, which is never done. "
            "If you trust it, save its state dict as safetensors."
        ) from None
    except Exception:  # a damaged pickle can raise anything
        raise Refused(f"{path} is incomplete, or is not a PyTorch state dict. Download it again.") from None


def _read_zip(file: IO[bytes]) -> tuple[dict[str, _TensorView], dict[str, _StorageExtent]]:
    """Returns the tensors by name and the storages by key, from the zip format of torch 1.6 and later."""
    archive = zipfile.ZipFile(file)
    (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    unpickler = _WeightsUnpickler(archive.open(pickle_name))
    views = unpickler.load()

    extents = {}
    for key in unpickler.storages:
        member = archive.getinfo(f"{pickle_name.removesuffix('.pkl')}/{key}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("torch never compresses its tensors")
        file.seek(member.header_offset + _ZIP_LENGTHS_OFFSET)
        name_bytes, extra_bytes = struct.unpack("<HH", file.read(4))
        offset = member.header_offset + _ZIP_NAME_OFFSET + name_bytes + extra_bytes
        extents[key] = _StorageExtent(offset, member.file_size)
    return views, extents


def _read_legacy(file: IO[bytes]) -> tuple[dict[str, _TensorView], dict[str, _StorageExtent]]:
    """Returns what `_read_zip` does, from the older format: five pickles, and then each storage after its length."""
    magic, _version, _system = (_WeightsUnpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise ValueError("not written by torch.save")
    unpickler = _WeightsUnpickler(file)
    views = unpickler.load()
    storage_keys = _WeightsUnpickler(file).load()

    extents = {}
    for key in storage_keys:
        (num_elements,) = struct.unpack("<q", file.read(8))
        num_bytes = num_elements * unpickler.storages[key].type.itemsize
        extents[key] = _StorageExtent(file.tell(), num_bytes)
        file.seek(num_bytes, os.SEEK_CUR)
    return views, extents


def _stored_tensor(path: Path, file_bytes: int, view: _TensorView, extent: _StorageExtent) -> StoredTensor:
    """Returns where a tensor is in the file. Raises ValueError if it reaches outside its storage, or the file."""
    dtype, itemsize = view.storage.type
    last_element = view.start + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    runs_forward = view.start >= 0 and all(step >= 0 for step in view.strides)
    is_in_storage = runs_forward and (last_element + 1) * itemsize <= extent.num_bytes
    is_empty = 0 in view.shape
    if extent.offset + extent.num_bytes > file_bytes or not (is_in_storage or is_empty):
        raise ValueError("a tensor lies outside its storage")
    return StoredTensor(path, dtype, tuple(view.shape), extent.offset + view.start * itemsize, tuple(view.strides))
