"""A model's parts, read from its published tensors or made up at random."""

import zlib
from collections.abc import Container, Mapping

import numpy as np

from pipeline.errors import Refused
from pipeline.models.adapter import Adapter, FittedAdapter, open_adapter
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.packed import ALWAYS_FLOATS, MISMATCH_ADVICE, is_packed, random_matrix
from pipeline.models.packed.formats import ACTIVATION_SCALES, PackedTensor, gather_packed_tensors
from pipeline.models.parts import EMBEDDING, HEAD, Part, TensorSource, part_shapes, tensor_sources
from pipeline.models.tensors import FLOAT_BYTES, Shape, StoredTensor
from pipeline.models.weights import identity, read_tensors, strip_wrappers, weight_files
from pipeline.quant.packed import Matrix
from pipeline.spec.artifacts import CheckpointSpec, Packing, Source
from pipeline.spec.base import HALF_DTYPES, Array, Dtype
from pipeline.spec.model import ModelSpec
from pipeline.text import join_first, pluralize

_PublishedTensor = StoredTensor | PackedTensor


class PublishedWeights:
    """Reads a model's parts from its published tensors, with any adapter merged.

    The constructor raises Refused, from the headers, if a tensor is missing, left over or of the wrong shape.
    """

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

        expected = {source.name: source for source in self._sources.values()}
        self._parts_by_tensor: dict[str, list[Part]] = {}
        for part, source in self._sources.items():
            self._parts_by_tensor.setdefault(source.name, []).append(part)

        stored = self._decoder_tensors(tensors, expected)
        self._tensors: dict[str, _PublishedTensor] = dict(stored)
        if packing:
            self._tensors = _with_packed_tensors(stored, packing, expected, where)
        if model.tied_head:
            self._tie_embedding_and_head()
        if self.adapter:
            self._use_adapter_copies(self.adapter)
        _check_tensors(self._tensors, expected, packing, where)

    def _decoder_tensors(
        self, tensors: Mapping[str, StoredTensor], expected: Container[str]
    ) -> dict[str, StoredTensor]:
        """Returns the tensors that are not ignored, with the prefix that a model saved without its head lacks."""
        renamed = {}
        for name, tensor in tensors.items():
            if self.ignores(name):
                continue
            prefixed = self._naming.prefix + name
            lacks_prefix = prefixed in expected and prefixed not in tensors
            renamed[prefixed if lacks_prefix else name] = tensor
        return renamed

    def _tie_embedding_and_head(self) -> None:
        """Fills in whichever of a tied pair was not saved. If both were, they stay apart, as in transformers.

        An adapter's copy of the shared tensor replaces both.
        """
        names = self.embedding_and_head_names
        if self.adapter:
            adapted = self.adapter.saved_copy(EMBEDDING, shared_only=True)
            adapted = adapted or self.adapter.saved_copy(HEAD, shared_only=True)
            if adapted:
                self._tensors |= dict.fromkeys(names, adapted)
                return

        saved = [self._tensors[name] for name in names if name in self._tensors]
        if saved:
            for name in names:
                self._tensors.setdefault(name, saved[0])

    def _use_adapter_copies(self, adapter: FittedAdapter) -> None:
        """Replaces each tensor that the adapter saved whole."""
        for part, source in self._sources.items():
            copy = adapter.saved_copy(part)
            if copy:
                self._tensors[source.name] = copy

    @property
    def names(self) -> list[str]:
        """Returns the names of the published tensors that the decoder reads."""
        return list(self._tensors)

    @property
    def embedding_and_head_names(self) -> tuple[str, str]:
        return self._sources[EMBEDDING].name, self._sources[HEAD].name

    @property
    def lossless_dtype(self) -> Dtype:
        """Returns the 16-bit type that every float matrix has as `read` gives it, or else float32."""
        if self.adapter or self._naming.normalised_head:  # both compute new values, in float32
            return "float32"
        floats = [tensor for tensor in self._tensors.values() if isinstance(tensor, StoredTensor)]
        dtypes = {tensor.dtype for tensor in floats if len(tensor.shape) > 1}
        return next((dtype for dtype in HALF_DTYPES if dtypes == {dtype}), "float32")

    def stored_name(self, part: Part) -> str:
        """Returns the name of the published tensor that holds the part."""
        return self._sources[part].name

    def ignores(self, name: str) -> bool:
        """Returns whether the decoder has no use for a published tensor, such as a buffer or a vision tower's."""
        return bool(self._naming.buffers.fullmatch(name) or ACTIVATION_SCALES.fullmatch(name))

    def merged_tensor(self, name: str) -> Array:
        """Returns a whole float tensor in its published layout, with the adapter's change."""
        tensor = self._tensors[name]
        assert isinstance(tensor, StoredTensor), "a packed one is read as levels"
        parts = self._parts_by_tensor[name]
        if not self.adapter or not any(map(self.adapter.changes, parts)):
            return tensor.read()

        merged = tensor.read().astype(np.float32)
        for part in parts:
            source = self._sources[part]
            matrix = source.matrix(merged)
            matrix[source.rows] = self.adapter.merge(part, matrix[source.rows])
        return merged

    def read(self, part: Part) -> Matrix:
        """Returns a part as the decoder computes with it: [out, in], with any adapter merged, and packed if it can be.

        A quantized MLP's channels are sorted by their group.
        """
        matrix = self._read_in_published_order(part)
        order = self._mlp_channel_order(part) if part.module in ("fc", "gate", "proj") else None
        if order is None:
            return matrix
        if part.module != "proj":
            return matrix[order]
        return matrix[:, order] if part.kind == "weight" else matrix

    def _mlp_channel_order(self, part: Part) -> Array | None:
        """Returns the order that sorts an MLP's channels by their group in `proj`, so that each rank gets whole groups.

        Returns None if they are sorted already, or if `proj` is not packed.
        """
        proj = self._tensors[self._sources[part._replace(module="proj", kind="weight")].name]
        if not isinstance(proj, PackedTensor):
            return None
        groups = proj.groups()
        if (np.diff(groups) < 0).any():
            return np.argsort(groups, kind="stable")
        return None

    def _read_in_published_order(self, part: Part) -> Matrix:
        """Returns what `read` does, but with an MLP's channels in the order that the files have them."""
        source = self._sources[part]
        tensor = self._tensors[source.name]
        is_normalised = part == HEAD and self._naming.normalised_head

        if isinstance(tensor, PackedTensor):
            whole = tensor.read() if source.expert is None else tensor.read(source.expert)
            packed = whole[source.rows]
            if part.module not in ALWAYS_FLOATS and not is_normalised:
                return packed
            array = packed.dequantized()
        else:
            array = source.matrix(tensor.read())[source.rows]
            if self.adapter:
                array = self.adapter.merge(part, array)
            if source.zero_centered:
                array = array.astype(np.float32) + 1
        return _normalised_rows(array) if is_normalised else array


def _normalised_rows(matrix: Array) -> Array:
    """Returns a copy in float32, with each row scaled to length 1."""
    matrix = matrix.astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    matrix /= np.maximum(lengths, 1e-12)[:, None]
    return matrix


def _check_tensors(
    tensors: Mapping[str, _PublishedTensor], expected: Mapping[str, TensorSource], packing: Packing | None, where: str
) -> None:
    """Raises Refused unless the tensors are exactly those that are expected, with the right types and shapes."""
    faults = []
    missing = [name for name in expected if name not in tensors]
    if missing:
        faults.append(f"lacks {pluralize(len(missing), 'tensor')}: {join_first(missing)}")
    extra = sorted(name for name in tensors if name not in expected)
    if extra:
        faults.append(f"has {pluralize(len(extra), 'tensor')} left over: {join_first(extra)}")
    if packing and packing.modules and not any(isinstance(tensor, PackedTensor) for tensor in tensors.values()):
        faults.append(f"has no tensors in the layout of {packing.format}, which its config declares")

    fault = _dtype_or_shape_fault(tensors, expected, packing)
    if fault:
        faults.append(fault)
    if faults:
        raise Refused(f"{where} {'. It '.join(faults)}. {MISMATCH_ADVICE}")


def _dtype_or_shape_fault(
    tensors: Mapping[str, _PublishedTensor], expected: Mapping[str, TensorSource], packing: Packing | None
) -> str | None:
    """Returns a phrase that lists the plain tensors that are not floats, or else those of a wrong shape.

    Returns None if there are neither. Missing and packed tensors are passed over.
    """
    quantized = []
    misshapen = []
    for name, source in expected.items():
        tensor = tensors.get(name)
        if not isinstance(tensor, StoredTensor):
            continue
        if tensor.dtype not in FLOAT_BYTES:
            quantized.append(f"{name} ({tensor.dtype})")
        elif tensor.shape != source.shape:
            misshapen.append(f"{name} is {list(tensor.shape)}, not {list(source.shape)}")

    if quantized:
        which = "whose scales were not found" if packing else "that its config does not declare"
        return f"has quantized tensors {which}: {join_first(quantized, 2)}"
    if misshapen:
        return f"has tensors of another shape than its config gives: {join_first(misshapen, 2)}"
    return None


def _with_packed_tensors(
    tensors: Mapping[str, StoredTensor], packing: Packing, expected: Mapping[str, TensorSource], where: str
) -> dict[str, _PublishedTensor]:
    """Returns what `gather_packed_tensors` does, after dropping any bias of zeros that the model does not have."""
    shapes: dict[str, Shape] = {name: source.matrix_shape for name, source in expected.items() if len(source.shape) > 1}

    def is_spurious_bias(name: str) -> bool:
        # AutoGPTQ long saved a bias of zeros for every projection that has none.
        return name.endswith(".bias") and name not in expected and not tensors[name].read().any()

    kept = {name: tensor for name, tensor in tensors.items() if not is_spurious_bias(name)}
    return gather_packed_tensors(kept, packing, shapes, where)


class RandomWeights:
    """Makes up a model's parts: the same on every machine and at every layout, scaled so activations stay finite."""

    def __init__(self, model: ModelSpec, packing: Packing | None = None) -> None:
        self._shapes = part_shapes(model)
        self._packing = packing

    def read(self, part: Part) -> Matrix:
        """Returns random values for a part, seeded by the part's name."""
        shape = self._shapes[part._replace(expert=None)]
        name = (part.layer, part.module, part.kind) if part.expert is None else tuple(part)
        random = np.random.default_rng(zlib.crc32(repr(name).encode()))
        if self._packing and is_packed(self._packing, part):
            return random_matrix(self._packing, part.module, shape, random)

        array = random.random(shape, np.float32)
        array -= 0.5
        if len(shape) == 2:
            array *= (12 / shape[1]) ** 0.5  # so that a product keeps its input's variance
        elif part.kind == "weight":  # a norm's weights lie around 1
            array += 1
        return array


def open_source(source: Source, spec: CheckpointSpec) -> tuple[Folder, Adapter | None]:
    """Returns the model's folder and its adapter. Raises Refused if they have changed since `spec` was made."""
    folder = open_folder(source.name, source.revision)
    adapter = None
    if source.adapter:
        adapter = open_adapter(open_folder(source.adapter, source.adapter_revision))

    adapter_identity = adapter.identity if adapter else None
    if identity(folder, weight_files(folder)) != spec.weights or adapter_identity != spec.adapter:
        raise Refused(f"The weights in {source.name} have changed. Run again without engine= to use the new ones.")
    return folder, adapter


def open_weights(source: Source, spec: CheckpointSpec) -> PublishedWeights:
    """Returns the weights that a checkpoint is made from, after downloading them if need be."""
    folder, adapter = open_source(source, spec)
    return PublishedWeights(spec.model, read_tensors(folder, weight_files(folder)), folder.name, adapter, spec.packing)
