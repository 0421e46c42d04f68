"""A model's parts, read from its published tensors or made up at random."""

import zlib
from collections.abc import Mapping

import numpy as np

from pipeline.errors import Refused
from pipeline.models.adapter import Adapter, FittedAdapter, open_adapter
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.packed import ALWAYS_FLOATS, MISMATCH_ADVICE, is_packed, random_matrix
from pipeline.models.packed.formats import ACTIVATION_SCALES, PackedTensor, gather
from pipeline.models.parts import EMBEDDING, HEAD, Part, TensorSource, part_shapes, tensor_sources
from pipeline.models.tensors import FLOAT_BYTES, StoredTensor
from pipeline.models.weights import identity, read_tensors, strip_wrappers, weight_files
from pipeline.quant.packed import Matrix
from pipeline.spec.artifacts import CheckpointSpec, Packing, Source
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.text import join_first, pluralize


class PublishedWeights:
    """Refuses, from the headers alone, files with a tensor missing, left over or of the wrong shape."""

    def __init__(
        self,
        model: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        where: str,
        adapter: Adapter | None = None,
        packing: Packing | None = None,
    ) -> None:
        tensors = strip_wrappers(tensors, where)
        self._naming = FAMILIES[model.family].naming(model).best_match(model, tensors)
        self._sources = tensor_sources(model, self._naming)
        self.adapter = FittedAdapter(adapter, model, where) if adapter else None
        wanted = {source.name: source for source in self._sources.values()}
        self._parts: dict[str, list[Part]] = {}  # that each published tensor holds
        for part, source in self._sources.items():
            self._parts.setdefault(source.name, []).append(part)

        prefix = self._naming.prefix
        named = {
            prefix + name if prefix + name in wanted and prefix + name not in tensors else name: tensor
            for name, tensor in tensors.items()
            if not self.ignores(name)
        }
        self._tensors: dict[str, StoredTensor | PackedTensor] = (
            _unpacked(named, packing, wanted, where) if packing else dict(named)
        )
        if model.tied_head:
            self._tie()
        for part, source in self._sources.items():
            if self.adapter and (saved := self.adapter.saved(part)):
                self._tensors[source.name] = saved
        _check(self._tensors, wanted, packing, where)

    def _tie(self) -> None:
        """A tied pair may be saved under either name. If both are saved, each is used, as in transformers."""
        names = self.ends
        resaved = [self.adapter.saved(part, shared_only=True) for part in (EMBEDDING, HEAD)] if self.adapter else []
        candidates: list[StoredTensor | PackedTensor | None] = [*resaved, *map(self._tensors.get, names)]
        shared = next(filter(None, candidates), None)
        for name in names:
            if shared and (name not in self._tensors or any(resaved)):
                self._tensors[name] = shared

    @property
    def names(self) -> list[str]:
        """Of the published tensors that the decoder reads."""
        return list(self._tensors)

    @property
    def ends(self) -> tuple[str, str]:
        """The names of the embedding and of the head."""
        return self._sources[EMBEDDING].name, self._sources[HEAD].name

    def ignores(self, name: str) -> bool:
        return bool(self._naming.buffers.fullmatch(name) or ACTIVATION_SCALES.fullmatch(name))

    def merged(self, name: str) -> Array:
        """A whole float tensor as it was published, with the adapter's change."""
        tensor = self._tensors[name]
        assert isinstance(tensor, StoredTensor), "a packed one is read as levels"
        if not self.adapter or not any(map(self.adapter.changes, self._parts[name])):
            return tensor.read()
        merged = tensor.read().astype(np.float32)
        for part in self._parts[name]:
            source = self._sources[part]
            matrix = source.matrix(merged)
            matrix[source.rows] = self.adapter.merge(part, matrix[source.rows])
        return merged

    def read(self, part: Part) -> Matrix:
        matrix = self._as_published(part)
        if part.module in ("fc", "gate", "proj") and (order := self._channel_order(part)) is not None:
            if part.module != "proj":
                return matrix[order]
            return matrix[:, order] if part.kind == "weight" else matrix
        return matrix

    def _channel_order(self, part: Part) -> Array | None:
        """Sorts the MLP's channels by their group in its last projection, so that ranks get whole groups."""
        closing = self._tensors[self._sources[part._replace(module="proj", kind="weight")].name]
        if isinstance(closing, PackedTensor) and (np.diff(groups := closing.groups()) < 0).any():
            return np.argsort(groups, kind="stable")
        return None

    def _as_published(self, part: Part) -> Matrix:
        source = self._sources[part]
        if isinstance(tensor := self._tensors[source.name], PackedTensor):
            packed = (tensor.read() if source.expert is None else tensor.read(source.expert))[source.rows]
            if part.module in ALWAYS_FLOATS or (part == HEAD and self._naming.normalised_head):
                return self._finished(part, packed.dequantized())
            return packed
        array = source.matrix(tensor.read())[source.rows]
        if self.adapter:
            array = self.adapter.merge(part, array)
        if source.zero_centered:
            array = array.astype(np.float32) + 1
        return self._finished(part, array)

    def _finished(self, part: Part, array: Array) -> Array:
        if part == HEAD and self._naming.normalised_head:
            array = array.astype(np.float32)
            array /= np.maximum(np.sqrt(np.einsum("ij,ij->i", array, array)), 1e-12)[:, None]
        return array


def _check(
    tensors: Mapping[str, StoredTensor | PackedTensor],
    wanted: Mapping[str, TensorSource],
    packing: Packing | None,
    where: str,
) -> None:
    faults = []
    if missing := [name for name in wanted if name not in tensors]:
        faults.append(f"lacks {pluralize(len(missing), 'tensor')}: {join_first(missing)}")
    if extra := sorted(name for name in tensors if name not in wanted):
        faults.append(f"has {pluralize(len(extra), 'tensor')} left over: {join_first(extra)}")
    if packing and packing.modules and not any(isinstance(each, PackedTensor) for each in tensors.values()):
        faults.append(f"has no tensors in the layout of {packing.format}, which its config declares")
    present = {name: tensor for name in wanted if isinstance(tensor := tensors.get(name), StoredTensor)}
    if packed := [f"{name} ({tensor.dtype})" for name, tensor in present.items() if tensor.dtype not in FLOAT_BYTES]:
        which = "whose scales were not found" if packing else "that its config does not declare"
        faults.append(f"has quantized tensors {which}: {join_first(packed, 2)}")
    elif misshapen := [
        f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
        for name, tensor in present.items()
        if tensor.shape != wanted[name].shape
    ]:
        faults.append(f"has tensors of another shape than its config gives: {join_first(misshapen, 2)}")
    if faults:
        raise Refused(f"{where} {'. It '.join(faults)}. {MISMATCH_ADVICE}")


def _unpacked(
    tensors: Mapping[str, StoredTensor], packing: Packing, wanted: Mapping[str, TensorSource], where: str
) -> dict[str, StoredTensor | PackedTensor]:
    shapes = {
        name: (*source.shape[:-2], *source.shape[-2:][:: -1 if source.transposed else 1])
        for name, source in wanted.items()
        if len(source.shape) > 1
    }
    # AutoGPTQ long saved a bias of zeros for every projection that has none.
    idle = [
        name for name in tensors if name.endswith(".bias") and name not in wanted and not tensors[name].read().any()
    ]
    return gather({name: tensors[name] for name in tensors.keys() - idle}, packing, shapes, where)


class RandomWeights:
    """The same on every machine and at every layout, and scaled so that activations stay finite."""

    def __init__(self, model: ModelSpec, packing: Packing | None = None) -> None:
        self._shapes, self._packing = part_shapes(model), packing

    def read(self, part: Part) -> Matrix:
        shape = self._shapes[part._replace(expert=None)]
        random = np.random.default_rng(zlib.crc32(repr(part[: 3 if part.expert is None else 4]).encode()))
        if self._packing and is_packed(self._packing, part):
            return random_matrix(self._packing, part.module, shape, random)
        array = random.random(shape, np.float32)
        array -= 0.5
        if len(shape) == 2:
            array *= (12 / shape[1]) ** 0.5
        elif part.kind == "weight":
            array += 1
        return array


def open_source(source: Source, spec: CheckpointSpec) -> tuple[Folder, Adapter | None]:
    """The model and its adapter, provided that they are still the ones that `spec` was made from."""
    folder = open_folder(source.name, source.revision)
    adapter = open_adapter(open_folder(source.adapter, source.adapter_revision)) if source.adapter else None
    if identity(folder, weight_files(folder)) != spec.weights or (adapter and adapter.identity) != spec.adapter:
        raise Refused(f"The weights in {source.name} have changed. Run again without engine= to use the new ones.")
    return folder, adapter


def open_weights(source: Source, spec: CheckpointSpec) -> PublishedWeights:
    """Downloads them if need be."""
    folder, adapter = open_source(source, spec)
    return PublishedWeights(spec.model, read_tensors(folder, weight_files(folder)), folder.name, adapter, spec.packing)
