"""The tensors of a new Hugging Face folder: read one at a time with any adapter merged, and written in shards."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pipeline.models.adapter import Adapter
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.merged import head_stays_tied, tensors_outside_decoder
from pipeline.models.named_adapter import NamedAdapter
from pipeline.models.parts import HEAD, Part, tensor_sources
from pipeline.models.published import PublishedWeights
from pipeline.models.tensors import Shape, StoredTensor, safetensors_writer
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.quant.packed import PackedMatrix
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.store.files import to_json
from pipeline.text import GIB

MAX_SHARD_BYTES = 4 * GIB
_MAX_TENSORS_PER_SHARD = 4096  # room for their header is set aside in each file
_MAX_ARRAYS_PER_TENSOR = 3  # a quantized matrix's levels, scales and shape


class LazyTensor(NamedTuple):
    """A tensor that is read only when it is needed."""

    name: str
    shape: Shape
    read: Callable[[], Array]  # a tensor that an adapter changed is in float32, and any other is as it was stored

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def family_tensors(base: Folder, adapter: Adapter | None, model: ModelSpec) -> tuple[list[LazyTensor], bool]:
    """Returns the tensors of a model that a family describes, and whether its head is still tied to its embedding.

    They have the family's usual names however they were saved, since every runtime reads those.
    """
    stored = _stored_tensors(base)
    weights = PublishedWeights(model, stored, base.name, adapter)
    is_tied = head_stays_tied(weights, model)

    def read_expert(part: Part) -> Array:
        matrix = weights.read(part)
        assert not isinstance(matrix, PackedMatrix), "a model that is already quantized is not written again"
        return matrix

    tensors = {}
    for part, source in tensor_sources(model, FAMILIES[model.family].naming(model)).items():
        if part == HEAD and is_tied:
            continue
        if part.expert is not None and source.expert is None:  # the files may hold the experts in one stack
            read = partial(read_expert, part)
        else:
            read = partial(weights.merged_tensor, weights.stored_name(part))
        tensors[source.name] = LazyTensor(source.name, source.shape, read)

    for name, tensor in tensors_outside_decoder(weights, stored).items():
        if weights.adapter:
            tensors[name] = LazyTensor(name, tensor.shape, partial(weights.adapter.merge_outside_decoder, name, tensor))
        else:
            tensors[name] = LazyTensor(name, tensor.shape, tensor.read)
    return list(tensors.values()), is_tied


def named_tensors(base: Folder, adapter: Adapter | None) -> list[LazyTensor]:
    """Returns the tensors of a model of any architecture, under the names that its files give them."""
    stored = _stored_tensors(base)
    if not adapter:
        return [LazyTensor(name, tensor.shape, tensor.read) for name, tensor in stored.items()]
    matched = NamedAdapter(adapter, {name: tensor.shape for name, tensor in stored.items()})
    return [LazyTensor(name, tensor.shape, partial(matched.merge, name, tensor)) for name, tensor in stored.items()]


def _stored_tensors(base: Folder) -> dict[str, StoredTensor]:
    return strip_wrappers(read_tensors(base, weight_files(base)), base.name)


def write_shards(folder: Path, groups: Iterable[dict[str, Array]], num_groups: int) -> None:
    """Writes model-0000N-of-0000M.safetensors and their index. Each group has one tensor's arrays, by name."""
    remaining = iter(groups)
    shards: list[dict[str, int]] = []
    while num_groups:
        sizes, num_written = _write_shard(folder / f"{len(shards)}.partial", remaining, num_groups)
        shards.append(sizes)
        num_groups -= num_written

    weight_map: dict[str, str] = {}
    for index, sizes in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{index}.partial").rename(folder / file)
        weight_map |= dict.fromkeys(sizes, file)
    metadata = {"total_size": sum(sum(sizes.values()) for sizes in shards)}
    (folder / "model.safetensors.index.json").write_bytes(to_json({"metadata": metadata, "weight_map": weight_map}))


def _write_shard(path: Path, groups: Iterator[dict[str, Array]], num_groups: int) -> tuple[dict[str, int], int]:
    """Writes groups until the file is full. Returns the bytes of each array by name, and the number of groups."""
    max_groups = min(num_groups, _MAX_TENSORS_PER_SHARD)
    sizes = {}
    num_bytes = 0
    num_written = 0
    with safetensors_writer(path, max_groups * _MAX_ARRAYS_PER_TENSOR, metadata={"format": "pt"}) as write:
        for arrays in islice(groups, max_groups):
            for name, array in arrays.items():
                write(name, array)
                sizes[name] = array.nbytes
                num_bytes += array.nbytes
            num_written += 1
            if num_bytes >= MAX_SHARD_BYTES:
                break
    return sizes, num_written
