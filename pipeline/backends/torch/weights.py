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
_MOST_THREADS = 12
_FP4_CODES = np.zeros(256, np.uint8)  # by the level that a checkpoint has for each
_FP4_CODES[FP4_LEVELS] = np.arange(16)


@dataclass(frozen=True)
class RankWeights:
    tensors: dict[str, torch.Tensor]  # norms, embeddings and sinks
    linears: dict[str, Linear]
    experts: dict[str, MoeLayer]

    def warm_up(self, max_tokens: int) -> None:
        """Compiles every kernel that a product of up to `max_tokens` may launch."""
        modules: list[Linear | MoeLayer] = [*self.linears.values(), *self.experts.values()]
        buckets = [2**power for power in range(token_bucket(max_tokens).bit_length())]
        for module in {module.signature: module for module in modules}.values():
            x = module.new_input(1)
            if not has_kernels(x):
                continue
            # The compiler releases the GIL. cuBLAS stays on this thread, since it keeps a workspace for each.
            with _threads(x.device) as pool:
                list(pool.map(module.compile, buckets[3:]))  # the first three share the fourth's kernels
            for bucket in buckets:
                module(x, bucket)


def load_weights(engine: EngineSpec, shard: Shard, folder: Path, device: torch.device) -> RankWeights:
    """Returns the rank's weights, on the device."""
    stored: dict[str, StoredTensor] = {}
    for file in rank_folder(folder, shard.rank).glob("*.safetensors"):
        stored |= read_safetensors(file)
    loader = _Loader(engine, shard, stored, device)
    recipes = rank_tensors(engine.model, shard)
    products = [name.removesuffix(".weight") for name, recipe in recipes.items() if is_product(name, recipe.shape)]
    mixtures = [name.removesuffix(".router.weight") for name in recipes if name.endswith(".router.weight")]
    linears = [name for name in products if not name.endswith(".gate") and name.rpartition(".")[0] not in mixtures]
    others = [name for name in recipes if name.rpartition(".")[0] not in products and ".router." not in name]
    with _threads(device) as pool:
        tensors = pool.map(loader.tensor, others)
        projections = pool.map(loader.linear, linears)
        experts = pool.map(loader.mixture, mixtures)
        return RankWeights(
            dict(zip(others, tensors, strict=True)),
            dict(zip(linears, projections, strict=True)),
            dict(zip(mixtures, experts, strict=True)),
        )


def _threads(device: torch.device) -> ThreadPoolExecutor:
    """Returns a pool whose threads share the caller's stream. A new thread would start on the first GPU's default."""
    share_stream = partial(torch.cuda.set_stream, torch.cuda.current_stream(device)) if device.type == "cuda" else None
    return ThreadPoolExecutor(min(host_cores(), _MOST_THREADS), initializer=share_stream)


class _Rows(NamedTuple):
    """Some rows of a `DeviceWeight`, on the host."""

    format: WeightFormat
    words: Array
    scales: Array | None = None
    order: Array | None = None

    def layout(self) -> tuple[WeightFormat, bytes]:
        return self.format, b"" if self.order is None else self.order.tobytes()


@dataclass(frozen=True)
class _Loader:
    engine: EngineSpec
    shard: Shard
    stored: Mapping[str, StoredTensor]
    device: torch.device

    def read(self, name: str) -> Array:
        return self.stored[name].read()

    def tensor(self, name: str) -> torch.Tensor:
        return upload([self.read(name)], self.device)

    def linear(self, name: str) -> Linear:
        names = [name]
        if name.endswith(".mlp.fc") and self.engine.model.mlp == "gated":
            names.insert(0, name.removesuffix("fc") + "gate")
        inputs = rank_tensors(self.engine.model, self.shard)[f"{name}.weight"].shape[-1]
        return Linear(self.weights(names), self.bias(names), inputs, getattr(torch, self.engine.checkpoint.dtype))

    def mixture(self, prefix: str) -> MoeLayer:
        how = self.engine.model.experts
        assert how, "only a mixture has a router"
        fc, proj = [f"{prefix}.fc"], [f"{prefix}.proj"]
        return MoeLayer(
            how=how,
            router=self.tensor(f"{prefix}.router.weight"),
            router_bias=self.bias([f"{prefix}.router"]),
            fc=self.weights(fc)[0],
            fc_bias=self.bias(fc),
            proj=self.weights(proj)[0],
            proj_bias=self.bias(proj),
            dtype=getattr(torch, self.engine.checkpoint.dtype),
        )

    def bias(self, names: Sequence[str]) -> torch.Tensor | None:
        # The ranks sum the outputs of a block's last projection, so only one of them adds its bias.
        added_by_another = self.shard.tp_rank > 0 and names[0].endswith((".dense", ".proj"))
        if added_by_another or f"{names[0]}.bias" not in self.stored:
            return None
        return upload([self.read(f"{name}.bias").reshape(-1) for name in names], self.device)

    def weights(self, names: Sequence[str]) -> list[DeviceWeight]:
        pieces = (piece for name in names for piece in read_pieces(f"{name}.weight", self.stored, self.read))
        return upload_matrix(self.engine, pieces, self.device)


def upload_matrix(engine: EngineSpec, pieces: Iterable[Matrix], device: torch.device) -> list[DeviceWeight]:
    """Returns the pieces one below the other, in as few matrices as their formats allow."""
    weights = []
    for _, run in groupby((rows for piece in pieces for rows in _laid_out(engine, piece)), _Rows.layout):
        formats, words, scales, orders = zip(*run, strict=True)
        held = formats[0]
        weight = DeviceWeight(held, upload(words, device), None, None)
        if held.kind != "float":
            joined = np.concatenate(scales)
            weight = weight._replace(scales=upload([joined.swapaxes(0, 1) if held.group_size else joined], device))
        if held.gathers:
            weight = weight._replace(order=upload(orders[:1], device))
        weights.append(weight)
    return weights


def _laid_out(engine: EngineSpec, piece: Matrix) -> Iterator[_Rows]:
    if not isinstance(piece, PackedMatrix):
        yield _Rows(WeightFormat("float", 0, piece.shape[-1]), piece.reshape(-1, piece.shape[-1]))
        return
    held = choose_format(engine, piece.bits, piece.groups)
    step = max(1, 2**22 // held.columns)  # few enough rows to stay in the processor's cache
    for start in range(0, len(piece), step):
        levels, scales, zero_points = (a[start : start + step] for a in (piece.levels, piece.scales, piece.zero_points))
        yield _packed_rows(
            PackedMatrix(levels, scales, zero_points, piece.groups, piece.bits), held, engine.checkpoint.dtype
        )


def _packed_rows(piece: PackedMatrix, held: WeightFormat, dtype: str) -> _Rows:
    if not held.group_size:
        return _Rows(held, _words(piece.levels, held), piece.scales[:, 0])
    order = None
    if held.gathers:
        (levels, scales, zero_points), order = piece.to_blocks(held.group_size)
        assert order is not None, "inputs that need no sorting lie in blocks"
        levels, order = levels.reshape(len(piece), -1), order.astype(np.int32)
    else:
        owners = piece.groups[:: held.group_size]
        levels, scales, zero_points = piece.levels, piece.scales[:, owners], piece.zero_points[:, owners]
    if held.kind == "fp4":  # a checkpoint's levels are twice the codes' values
        levels, scales = _FP4_CODES[levels], 2 * scales
    pairs = np.zeros((len(piece), held.groups, 2), numpy_dtype(dtype))
    pairs[:, : scales.shape[1], 0] = scales
    if held.kind in ("int4", "int8"):
        pairs[:, : scales.shape[1], 1] = zero_points.astype(np.float32) - 2 ** (piece.bits - 1)
    return _Rows(held, _words(levels, held), pairs, order)


def _words(levels: Array, held: WeightFormat) -> Array:
    count = LEVELS_PER_WORD[held.kind]
    padded = np.zeros((len(levels), held.columns), np.uint16)
    padded[:, : levels.shape[1]] = levels.view(np.uint8)
    planes = np.split(padded, count, axis=1)
    words = planes[0].copy()
    for index in range(1, count):
        words |= planes[index] << (16 // count * index)
    return words.view(np.int16)


def upload(arrays: Sequence[Array], device: torch.device) -> torch.Tensor:
    """Returns the arrays one below the other, on the device."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    tensor = torch.empty(shape, dtype=getattr(torch, arrays[0].dtype.name), device=device)
    target = tensor.view(-1).view(torch.uint8)
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    done = 0
    for array in arrays:
        source = np.frombuffer(raw_bytes(array), np.uint8)
        for start in range(0, len(source), _STAGING_BYTES):
            chunk = source[start : start + _STAGING_BYTES]
            staging.numpy()[: len(chunk)] = chunk
            target[done : done + len(chunk)].copy_(staging[: len(chunk)])
            done += len(chunk)
    return tensor
