"""A model's parts, read from its published tensors or made up at random."""

import zlib
from collections.abc import Mapping

import numpy as np

from pipeline.errors import Problems, Refused
from pipeline.models.adapter import Adapter, open_adapter
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.parts import EMBEDDING, HEAD, Part, part_shapes, tensor_sources
from pipeline.models.tensors import FLOAT_BYTES, StoredTensor
from pipeline.models.weights import identity, read_tensors, weight_files
from pipeline.spec.artifacts import CheckpointSpec, Source
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.text import count, some


class PublishedWeights:
    """Refuses, from the headers alone, files with a tensor missing, left over or of the wrong shape."""

    def __init__(
        self, model: ModelSpec, tensors: Mapping[str, StoredTensor], where: str, adapter: Adapter | None = None
    ) -> None:
        self._naming = FAMILIES[model.family].naming(model)
        self._sources = tensor_sources(model, self._naming)
        self._adapter = adapter
        wanted = {source.name: source for source in self._sources.values()}

        prefix = self._naming.prefix
        self._tensors = {
            prefix + name if prefix + name in wanted and prefix + name not in tensors else name: tensor
            for name, tensor in tensors.items()
            if not self._naming.buffers.fullmatch(name)
        }
        if model.tied_head:
            self._tie()
        if adapter:
            adapter.check({name: (source.shape, source.transposed) for name, source in wanted.items()})
            self._tensors |= {name: saved for name in wanted if (saved := adapter.saved(name))}

        problems = Problems()
        mismatch = "The weights and config.json are not of the same model; download both again."
        if missing := [name for name in wanted if name not in self._tensors]:
            problems.add(f"{where} lacks {count(len(missing), 'tensor')}: {some(missing)}. {mismatch}")
        if extra := [name for name in self._tensors if name not in wanted]:
            problems.add(f"{where} has {count(len(extra), 'tensor')} left over: {some(extra)}. {mismatch}")
        present = {name: self._tensors[name] for name in wanted if name in self._tensors}
        if packed := [f"{name} ({t.dtype})" for name, t in present.items() if t.dtype not in FLOAT_BYTES]:
            problems.add(f"{where} is already quantized: {some(packed, 2)}. Give the unquantized model.")
        elif misshapen := [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
            for name, tensor in present.items()
            if tensor.shape != wanted[name].shape
        ]:
            problems.add(f"In {where}, {some(misshapen, 2)}. {mismatch}")
        problems.check()

    def _tie(self) -> None:
        """A tied pair may be saved under either name. If both are saved, each is used, as in transformers."""
        names = [self._sources[part].name for part in (EMBEDDING, HEAD)]
        resaved = [self._adapter.saved(name, shared_only=True) for name in names] if self._adapter else []
        shared = next(filter(None, [*resaved, *map(self._tensors.get, names)]), None)
        for name in names:
            if shared and (name not in self._tensors or any(resaved)):
                self._tensors[name] = shared

    def read(self, part: Part) -> Array:
        source = self._sources[part]
        array = self._tensors[source.name].read()
        if self._adapter:
            array = self._adapter.merge(source.name, array, source.transposed)
        array = (array.T if source.transposed else array)[source.rows]
        if part == HEAD and self._naming.normalised_head:
            array = array.astype(np.float32)
            array /= np.maximum(np.sqrt(np.einsum("ij,ij->i", array, array)), 1e-12)[:, None]
        return array


class RandomWeights:
    """The same on every machine and at every layout, and scaled so that activations stay finite."""

    def __init__(self, model: ModelSpec) -> None:
        self._shapes = part_shapes(model)

    def read(self, part: Part) -> Array:
        shape = self._shapes[part]
        array = np.random.default_rng(zlib.crc32(repr(tuple(part)).encode())).random(shape, np.float32)
        array -= 0.5
        if len(shape) == 2:
            array *= (12 / shape[1]) ** 0.5
        elif part.kind == "weight":
            array += 1
        return array


def locate(source: Source, spec: CheckpointSpec) -> tuple[Folder, Adapter | None]:
    """The model and its adapter, provided that they are still the ones that `spec` was made from."""
    folder = open_folder(source.name, source.revision)
    adapter = open_adapter(open_folder(source.adapter, source.adapter_revision)) if source.adapter else None
    if identity(folder, weight_files(folder)) != spec.weights or (adapter and adapter.identity) != spec.adapter:
        raise Refused(f"The weights in {source.name} have changed. Run again without engine= to use the new ones.")
    return folder, adapter


def open_weights(source: Source, spec: CheckpointSpec) -> PublishedWeights:
    """Downloads them if need be."""
    folder, adapter = locate(source, spec)
    return PublishedWeights(spec.model, read_tensors(folder, weight_files(folder)), folder.name, adapter)
