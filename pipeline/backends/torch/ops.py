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
    """Runs the decoder's operations eagerly, on one rank's weights and paged KV cache."""

    batch: DeviceBatch  # the step in progress

    def __init__(
        self, engine: EngineSpec, shard: Shard, weights: RankWeights, kv_cache: Tensor, collectives: Collectives
    ) -> None:
        """Uploads the position tables. `kv_cache` is [layers, keys and values, blocks, KV heads, BLOCK_SIZE, size]."""
        model = engine.model
        device = kv_cache.device
        self._model = model
        self._shard = shard
        self._weights = weights
        self._collectives = collectives
        self._caches = [(keys, values) for keys, values in kv_cache]

        self._rotary: dict[Rope, tuple[Tensor, Tensor]] = {}
        for rope in filter(None, set(model.ropes or [model.rope])):
            cos, sin = engine_rotary_tables(engine, rope)
            self._rotary[rope] = (torch.from_numpy(cos).to(device), torch.from_numpy(sin).to(device))
        self._slopes: Tensor | None = None
        if model.positions == "alibi":
            slopes = alibi_slopes(model.num_heads)[shard.heads.start : shard.heads.stop]
            self._slopes = torch.from_numpy(slopes).to(device)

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
        """Returns the named RMS norm or layer norm of x."""
        out = torch.empty_like(x)
        self._norm_into(out, x, name)
        return out

    def _norm_into(self, out: Tensor, x: Tensor, name: str) -> None:
        """Writes the named norm of x to `out`. The weight's length says whether a token or each head is normalized."""
        weight = self._weights.tensors[f"{name}.weight"].float()
        eps = self._model.norm_eps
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
        """Returns this rank's queries, keys and values side by side, with the first two normalized in place."""
        model = self._model
        shard = self._shard
        head_size = model.head_size
        if model.qk_norm_across_heads:  # every rank computes all the queries and keys, which the norm needs
            head_counts = [model.num_heads, model.num_kv_heads, len(shard.kv_heads)]
        else:
            head_counts = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        q, k, v = qkv.split([count * head_size for count in head_counts], dim=1)
        self._norm_into(q, q, f"{name}.q_layernorm")
        self._norm_into(k, k, f"{name}.k_layernorm")
        if head_counts[0] == len(shard.heads):
            return qkv

        q = q[:, shard.heads.start * head_size : shard.heads.stop * head_size]
        k = k[:, shard.kv_heads.start * head_size : shard.kv_heads.stop * head_size]
        return torch.cat([q, k, v], dim=1)

    def attention(self, qkv: Tensor, name: str, layer: int, how: Attention) -> Tensor:
        """Returns the attention's output, after rotating the queries and keys and appending to the KV cache."""
        batch = self.batch
        num_heads = len(self._shard.heads)
        num_kv_heads = len(self._shard.kv_heads)
        q, k, v = qkv.unflatten(1, (-1, self._model.head_size)).split([num_heads, num_kv_heads, num_kv_heads], dim=1)
        # Earlier tokens multiply a value by a weight of 0, so a NaN would spoil a prefix that other requests reuse.
        # Later tokens still get the NaN from the key.
        v = v.masked_fill(k.isnan(), 0)
        if how.rope:
            q = self._rotate(q, how.rope)
            k = self._rotate(k, how.rope)

        key_cache, value_cache = self._caches[layer]
        blocks = batch.slots // BLOCK_SIZE
        offsets = batch.slots % BLOCK_SIZE
        key_cache[blocks, :, offsets] = k
        value_cache[blocks, :, offsets] = v

        sinks = self._weights.tensors.get(f"{name}.sinks.weight")
        out = torch.empty_like(q)
        tiles = batch.decode_tiles.tolist() + batch.prefill_tiles.tolist()
        for first_token, num_tokens, position, table_start in tiles:
            first_visible = max(0, position + 1 - how.window) if how.window else 0
            key_positions = torch.arange(first_visible, position + num_tokens)
            blocks = batch.block_tables[table_start + key_positions // BLOCK_SIZE]
            offsets = key_positions % BLOCK_SIZE
            keys = key_cache[blocks, :, offsets]
            values = value_cache[blocks, :, offsets]
            distances = torch.arange(position, position + num_tokens)[:, None] - key_positions
            rows = slice(first_token, first_token + num_tokens)
            out[rows] = self._attend(q[rows], keys, values, distances, how, sinks)
        return out.flatten(1)

    def _rotate(self, x: Tensor, rope: Rope) -> Tensor:
        """Returns the queries or keys with the rotary embedding applied."""
        cos, sin = (table[self.batch.rotary_rows, None] for table in self._rotary[rope])
        if rope.interleaved:
            first = slice(0, rope.width, 2)
            second = slice(1, rope.width, 2)
        else:
            first = slice(0, rope.width // 2)
            second = slice(rope.width // 2, rope.width)
        rotated = x.clone()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., second] * cos + x[..., first] * sin
        return rotated

    def _attend(
        self, q: Tensor, keys: Tensor, values: Tensor, distances: Tensor, how: Attention, sinks: Tensor | None
    ) -> Tensor:
        """Returns one tile's attention as [tokens, heads, head size].

        `distances` is how many positions each token is ahead of each key.
        """
        kv_heads = keys.shape[1]
        scores = torch.einsum("tkgd,skd->kgts", q.float().unflatten(1, (kv_heads, -1)), keys.float())
        scores = _soft_cap(scores.flatten(0, 1) * how.scale, self._model.score_cap)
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
        """Returns float32 logits for the whole vocabulary, gathered from the ranks, scaled and soft-capped."""
        gathered = self._collectives.all_gather(x)[:, : self._model.vocab_size]
        return _soft_cap(self.scale(gathered.float().contiguous(), scale), cap)


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Returns cap * tanh(x / cap), computed in place, or x itself if there is no cap."""
    return x.div_(cap).tanh_().mul_(cap) if cap else x
