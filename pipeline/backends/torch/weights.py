"""Loads one rank's weights from an engine's folder, in the layout that the kernels read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pipeline.backends.torch.builder import rank_folder
from pipeline.backends.torch.experts import MoeLayer
from pipeline.backends.torch.formats import LEVELS_PER_WORD, WeightFormat, choose_format
from pipeline.backends.torch.linear import DeviceWeight, Linear, has_kernels, token_bucket
from pipeline.models.checkpoint_layout import is_product, rank_tensors
from pipeline.models.packed.stored import read_pieces
from pipeline.models.tensors import StoredTensor, numpy_dtype, raw_bytes, read_safetensors
from pipeline.quant.packed import FP4_LEVELS, Matrix, PackedMatrix
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard
from pipeline.system.host import host_cores

_STAGING_BYTES = 2**25
_MAX_THREADS = 12
_WEIGHTS_PER_CHUNK = 2**22  # the weights that are packed at a time: few enough to stay in the CPU's cache
_FP4_CODES = np.zeros(256, np.uint8)  # maps a checkpoint's level to its FP4 code
_FP4_CODES[FP4_LEVELS] = np.arange(16)


@dataclass(frozen=True)
class RankWeights:
    """One rank's weights on the device, by their names in the checkpoint."""

    tensors: dict[str, torch.Tensor]  # norms, embeddings and sinks
    linears: dict[str, Linear]
    experts: dict[str, MoeLayer]

    def warm_up(self, max_tokens: int) -> None:
        """Compiles every kernel that a matmul of up to `max_tokens` may launch, and runs each matmul once."""
        modules: list[Linear | MoeLayer] = [*self.linears.values(), *self.experts.values()]
        buckets = [2**power for power in range(token_bucket(max_tokens).bit_length())]
        distinct_modules = {module.signature: module for module in modules}
        for module in distinct_modules.values():
            x = module.new_input(1)
            if not has_kernels(x):
                continue
            # The compiler releases the GIL. cuBLAS stays on this thread, since it keeps a workspace for each.
            with _thread_pool(x.device) as pool:
                list(pool.map(module.compile, buckets[3:]))  # the first three share the fourth's kernels
            for bucket in buckets:
                module(x, bucket)


def load_weights(engine: EngineSpec, shard: Shard, folder: Path, device: torch.device) -> RankWeights:
    """Returns the rank's weights, on the device."""
    stored: dict[str, StoredTensor] = {}
    for file in rank_folder(folder, shard.rank).glob("*.safetensors"):
        stored |= read_safetensors(file)
    loader = _WeightLoader(engine, shard, stored, device)

    recipes = rank_tensors(engine.model, shard)
    matrices = [name.removesuffix(".weight") for name, recipe in recipes.items() if is_product(name, recipe.shape)]
    moe_names = [name.removesuffix(".router.weight") for name in recipes if name.endswith(".router.weight")]
    # A gate is loaded with its `fc`, and an expert's matrices and router with their MoE layer.
    linear_names = [name for name in matrices if not name.endswith(".gate") and _parent(name) not in moe_names]
    tensor_names = [name for name in recipes if _parent(name) not in matrices and ".router." not in name]

    with _thread_pool(device) as pool:
        tensors = pool.map(loader.load_tensor, tensor_names)
        linears = pool.map(loader.load_linear, linear_names)
        moe_layers = pool.map(loader.load_moe, moe_names)
        return RankWeights(
            dict(zip(tensor_names, tensors, strict=True)),
            dict(zip(linear_names, linears, strict=True)),
            dict(zip(moe_names, moe_layers, strict=True)),
        )


def _parent(name: str) -> str:
    """Returns the name of the module that holds this tensor or module."""
    return name.rpartition(".")[0]


def _thread_pool(device: torch.device) -> ThreadPoolExecutor:
    """Returns a pool whose threads use the caller's CUDA stream. Otherwise they would use GPU 0's default stream."""
    share_stream = None
    if device.type == "cuda":
        share_stream = partial(torch.cuda.set_stream, torch.cuda.current_stream(device))
    return ThreadPoolExecutor(min(host_cores(), _MAX_THREADS), initializer=share_stream)


class _HostRows(NamedTuple):
    """Some rows of a `DeviceWeight`, on the host."""

    format: WeightFormat
    words: Array
    scales: Array | None = None
    order: Array | None = None

    def layout(self) -> tuple[WeightFormat, bytes]:
        """Returns a key that is equal for rows that can be stacked in one matrix."""
        return self.format, b"" if self.order is None else self.order.tobytes()


@dataclass(frozen=True)
class _WeightLoader:
    """Reads a rank's stored tensors, and uploads them to the device."""

    engine: EngineSpec
    shard: Shard
    stored: Mapping[str, StoredTensor]
    device: torch.device

    def load_tensor(self, name: str) -> torch.Tensor:
        """Returns the named tensor, as it is stored."""
        return upload([self._read(name)], self.device)

    def load_linear(self, name: str) -> Linear:
        """Returns the named projection. A gated MLP's `fc` has the gate's rows before its own."""
        names = [name]
        if name.endswith(".mlp.fc") and self.engine.model.mlp == "gated":
            names.insert(0, name.removesuffix("fc") + "gate")
        in_features = rank_tensors(self.engine.model, self.shard)[f"{name}.weight"].shape[-1]
        dtype = getattr(torch, self.engine.checkpoint.dtype)
        return Linear(self._load_matrices(names), self._load_bias(names), in_features, dtype)

    def load_moe(self, name: str) -> MoeLayer:
        """Returns the named mixture of experts."""
        spec = self.engine.model.experts
        assert spec, "only a mixture has a router"
        return MoeLayer(
            spec=spec,
            router=self.load_tensor(f"{name}.router.weight"),
            router_bias=self._load_bias([f"{name}.router"]),
            fc=self._load_matrices([f"{name}.fc"])[0],
            fc_bias=self._load_bias([f"{name}.fc"]),
            proj=self._load_matrices([f"{name}.proj"])[0],
            proj_bias=self._load_bias([f"{name}.proj"]),
            dtype=getattr(torch, self.engine.checkpoint.dtype),
        )

    def _load_bias(self, names: Sequence[str]) -> torch.Tensor | None:
        """Returns the named modules' biases joined, or None if they have none or another rank adds them."""
        # The ranks sum the outputs of a block's last projection, so only one of them adds its bias.
        added_by_another = self.shard.tp_rank > 0 and names[0].endswith((".dense", ".proj"))
        if added_by_another or f"{names[0]}.bias" not in self.stored:
            return None
        return upload([self._read(f"{name}.bias").reshape(-1) for name in names], self.device)

    def _load_matrices(self, names: Sequence[str]) -> list[DeviceWeight]:
        """Returns the named modules' weights, stacked by rows in as few matrices as their formats allow."""
        pieces = (piece for name in names for piece in read_pieces(f"{name}.weight", self.stored, self._read))
        return upload_matrix(self.engine, pieces, self.device)

    def _read(self, name: str) -> Array:
        return self.stored[name].read()


def upload_matrix(engine: EngineSpec, pieces: Iterable[Matrix], device: torch.device) -> list[DeviceWeight]:
    """Returns the pieces on the device, stacked by rows in as few matrices as their formats allow."""
    chunks = (chunk for piece in pieces for chunk in _to_host_rows(engine, piece))
    return [_upload_rows(list(same_layout), device) for _, same_layout in groupby(chunks, _HostRows.layout)]


def _upload_rows(chunks: Sequence[_HostRows], device: torch.device) -> DeviceWeight:
    """Returns one matrix on the device, made of chunks that have the same layout."""
    formats, word_chunks, scale_chunks, orders = zip(*chunks, strict=True)
    weight_format = formats[0]
    words = upload(word_chunks, device)
    scales = order = None
    if weight_format.kind != "float":
        host_scales = np.concatenate(scale_chunks)
        if weight_format.group_size:
            host_scales = host_scales.swapaxes(0, 1)  # the kernels read [groups, rows, 2]
        scales = upload([host_scales], device)
    if weight_format.gathers:
        order = upload(orders[:1], device)
    return DeviceWeight(weight_format, words, scales, order)


def _to_host_rows(engine: EngineSpec, piece: Matrix) -> Iterator[_HostRows]:
    """Yields a stored piece of a matrix in the kernels' layout, a chunk of rows at a time."""
    if not isinstance(piece, PackedMatrix):
        num_inputs = piece.shape[-1]
        yield _HostRows(WeightFormat("float", 0, num_inputs), piece.reshape(-1, num_inputs))
        return

    weight_format = choose_format(engine, piece.bits, piece.groups)
    chunk_rows = max(1, _WEIGHTS_PER_CHUNK // weight_format.columns)
    for start in range(0, len(piece), chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = PackedMatrix(piece.levels[rows], piece.scales[rows], piece.zero_points[rows], piece.groups, piece.bits)
        yield _pack_rows(chunk, weight_format, engine.checkpoint.dtype)


def _pack_rows(chunk: PackedMatrix, weight_format: WeightFormat, dtype: str) -> _HostRows:
    """Returns quantized rows in the kernels' layout: 16-bit words of levels, with their scales and zero points."""
    if not weight_format.group_size:
        return _HostRows(weight_format, _pack_words(chunk.levels, weight_format), chunk.scales[:, 0])

    order = None
    if weight_format.gathers:
        (levels, scales, zero_points), order = chunk.to_blocks(weight_format.group_size)
        assert order is not None, "inputs that need no sorting lie in blocks"
        levels = levels.reshape(len(chunk), -1)
        order = order.astype(np.int32)
    else:
        stored_groups = chunk.groups[:: weight_format.group_size]  # the one that each of our groups lies in
        levels = chunk.levels
        scales = chunk.scales[:, stored_groups]
        zero_points = chunk.zero_points[:, stored_groups]
    if weight_format.kind == "fp4":  # a checkpoint's levels are twice the codes' values
        levels = _FP4_CODES[levels]
        scales = 2 * scales

    scales_and_zeros = np.zeros((len(chunk), weight_format.num_groups, 2), numpy_dtype(dtype))
    scales_and_zeros[:, : scales.shape[1], 0] = scales
    if weight_format.kind in ("int4", "int8"):
        scales_and_zeros[:, : scales.shape[1], 1] = zero_points.astype(np.float32) - 2 ** (chunk.bits - 1)
    return _HostRows(weight_format, _pack_words(levels, weight_format), scales_and_zeros, order)


def _pack_words(levels: Array, weight_format: WeightFormat) -> Array:
    """Returns the levels padded, and packed two or four to a 16-bit word."""
    num_planes = LEVELS_PER_WORD[weight_format.kind]
    padded = np.zeros((len(levels), weight_format.columns), np.uint16)
    padded[:, : levels.shape[1]] = levels.view(np.uint8)
    planes = np.split(padded, num_planes, axis=1)
    words = planes[0].copy()
    for index in range(1, num_planes):
        words |= planes[index] << (16 // num_planes * index)
    return words.view(np.int16)


def upload(arrays: Sequence[Array], device: torch.device) -> torch.Tensor:
    """Returns the arrays stacked by rows on the device. They are copied through a small pinned buffer."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    tensor = torch.empty(shape, dtype=getattr(torch, arrays[0].dtype.name), device=device)
    target = tensor.view(-1).view(torch.uint8)
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    num_copied = 0
    for array in arrays:
        source = np.frombuffer(raw_bytes(array), np.uint8)
        for start in range(0, len(source), _STAGING_BYTES):
            chunk = source[start : start + _STAGING_BYTES]
            staging.numpy()[: len(chunk)] = chunk
            target[num_copied : num_copied + len(chunk)].copy_(staging[: len(chunk)])
            num_copied += len(chunk)
    return tensor
