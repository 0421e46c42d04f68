"""The decoder's operations in PyTorch's plain operators. A value is [tokens, channels]."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.backends.torch.batch import DeviceBatch
from pipeline.backends.torch.collectives import Collectives
from pipeline.backends.torch.sizes import BLOCK_SIZE
from pipeline.backends.torch.weights import RankWeights
from pipeline.graph.ops import Ops
from pipeline.graph.positions import alibi_slopes, engine_rotary_tables
from pipeline.spec.artifacts import PREFILL_CHUNK, EngineSpec
from pipeline.spec.model import Attention, Experts, Rope, Shard

_ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
}


class TorchOps(Ops[Tensor]):
    batch: DeviceBatch  # the step in progress

    def __init__(
        self, engine: EngineSpec, shard: Shard, weights: RankWeights, kv_cache: Tensor, collectives: Collectives
    ) -> None:
        """`kv_cache` is [layers, 2, blocks, KV heads, BLOCK_SIZE, head size]: keys, then values."""
        self._model, self._shard = engine.model, shard
        self._weights, self._collectives = weights, collectives
        self._caches = [(keys, values) for keys, values in kv_cache]
        self._rotary: dict[Rope, tuple[Tensor, Tensor]] = {}
        for rope in filter(None, set(engine.model.ropes or [engine.model.rope])):
            cos, sin = engine_rotary_tables(engine, rope)
            self._rotary[rope] = (torch.from_numpy(cos).to(kv_cache.device), torch.from_numpy(sin).to(kv_cache.device))
        self._slopes: Tensor | None = None
        if engine.model.positions == "alibi":
            slopes = alibi_slopes(engine.model.num_heads)[shard.heads.start : shard.heads.stop]
            self._slopes = torch.from_numpy(slopes).to(kv_cache.device)

    @property
    def tile_tokens(self) -> int:
        """Returns the most tokens of a prompt that attention takes at once."""
        return PREFILL_CHUNK

    def embed(self, name: str) -> Tensor:
        return functional.embedding(self.batch.token_ids, self._weights.tensors[f"{name}.weight"])

    def embed_positions(self, name: str) -> Tensor:
        return functional.embedding(self.batch.rotary_rows, self._weights.tensors[f"{name}.weight"])

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    def norm(self, x: Tensor, name: str) -> Tensor:
        out = torch.empty_like(x)
        self._norm_into(out, x, name)
        return out

    def _norm_into(self, out: Tensor, x: Tensor, name: str) -> None:
        """Normalizes each run of channels that is as long as the norm's weight: a whole token, or one head."""
        weight, eps = self._weights.tensors[f"{name}.weight"].float(), self._model.norm_eps
        groups = x.float().unflatten(1, (-1, len(weight)))
        if self._model.norm == "rms":
            groups = functional.rms_norm(groups, weight.shape, weight, eps)
        else:
            bias = self._weights.tensors[f"{name}.bias"].float()
            groups = functional.layer_norm(groups, weight.shape, weight, bias, eps)
        out.copy_(groups.flatten(1))

    def linear(self, x: Tensor, name: str) -> Tensor:
        return self._weights.linears[name](x)

    def partial_linear(self, x: Tensor, name: str) -> Tensor:
        return self._weights.linears[name](x)  # the other ranks were loaded without the bias

    def qk_norm(self, qkv: Tensor, name: str) -> Tensor:
        model, shard, size = self._model, self._shard, self._model.head_size
        held_heads = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        if model.qk_norm_across_heads:
            held_heads = [model.num_heads, model.num_kv_heads, len(shard.kv_heads)]
        q, k, v = qkv.split([heads * size for heads in held_heads], dim=1)
        self._norm_into(q, q, f"{name}.q_layernorm")
        self._norm_into(k, k, f"{name}.k_layernorm")
        if held_heads[0] == len(shard.heads):
            return qkv
        q = q[:, shard.heads.start * size : shard.heads.stop * size]
        k = k[:, shard.kv_heads.start * size : shard.kv_heads.stop * size]
        return torch.cat([q, k, v], dim=1)

    def attention(self, qkv: Tensor, name: str, layer: int, how: Attention) -> Tensor:
        batch, heads, kv_heads = self.batch, len(self._shard.heads), len(self._shard.kv_heads)
        q, k, v = qkv.unflatten(1, (-1, self._model.head_size)).split([heads, kv_heads, kv_heads], dim=1)
        # Earlier tokens multiply a value by a weight of 0, so a NaN would spoil a prefix that other requests reuse.
        # Later tokens still get it from the key.
        v = v.masked_fill(k.isnan(), 0)
        if how.rope:
            q = self._rotate(q, how.rope)
            k = self._rotate(k, how.rope)
        key_cache, value_cache = self._caches[layer]
        blocks, offsets = batch.slots // BLOCK_SIZE, batch.slots % BLOCK_SIZE
        key_cache[blocks, :, offsets] = k
        value_cache[blocks, :, offsets] = v

        sinks = self._weights.tensors.get(f"{name}.sinks.weight")
        out = torch.empty_like(q)
        for first, count, position, table in batch.decode_tiles.tolist() + batch.prefill_tiles.tolist():
            seen = torch.arange(max(0, position + 1 - how.window) if how.window else 0, position + count)
            blocks, offsets = batch.block_tables[table + seen // BLOCK_SIZE], seen % BLOCK_SIZE
            keys, values = key_cache[blocks, :, offsets], value_cache[blocks, :, offsets]
            distances = torch.arange(position, position + count)[:, None] - seen
            out[first : first + count] = self._attend(q[first : first + count], keys, values, distances, how, sinks)
        return out.flatten(1)

    def _rotate(self, x: Tensor, rope: Rope) -> Tensor:
        cos, sin = (table[self.batch.rotary_rows, None] for table in self._rotary[rope])
        first, second = slice(0, rope.width // 2), slice(rope.width // 2, rope.width)
        if rope.interleaved:
            first, second = slice(0, rope.width, 2), slice(1, rope.width, 2)
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned

    def _attend(
        self, q: Tensor, keys: Tensor, values: Tensor, distances: Tensor, how: Attention, sinks: Tensor | None
    ) -> Tensor:
        """Returns [tokens, heads, head size]. `distances` is how far each token is ahead of each key."""
        kv_heads = keys.shape[1]
        scores = torch.einsum("tkgd,skd->kgts", q.float().unflatten(1, (kv_heads, -1)), keys.float())
        scores = _capped(scores.flatten(0, 1) * how.scale, self._model.score_cap)
        if self._slopes is not None:
            scores -= self._slopes[:, None, None] * distances
        scores.masked_fill_(distances < 0, -torch.inf)
        if how.window:
            scores.masked_fill_(distances >= how.window, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], dim=2)
        weights = scores.softmax(dim=2)[..., : len(keys)]
        return torch.einsum("kgts,skd->tkgd", weights.unflatten(0, (kv_heads, -1)), values.float()).flatten(1, 2)

    def activate(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self._model.activation](x)

    def gated_activate(self, x: Tensor, width: int) -> Tensor:
        return x[:, :width] * self.activate(x[:, width:])

    def experts(self, x: Tensor, name: str, how: Experts) -> Tensor:
        return self._weights.experts[name](x)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._collectives.all_reduce(x)
        return x

    def select_logit_tokens(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.batch.logit_indices)

    def to_logits(self, x: Tensor, scale: float, cap: float | None) -> Tensor:
        whole = self._collectives.all_gather(x)[:, : self._model.vocab_size]
        return _capped(self.scale(whole.float().contiguous(), scale), cap)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    """Returns cap * tanh(x / cap), computed in place."""
    return x.div_(cap).tanh_().mul_(cap) if cap else x
