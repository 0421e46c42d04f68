"""A decoder, described without reference to its family, and the part of it that one rank holds."""

from typing import Literal

from pipeline.spec.base import Frozen, Positive

Activation = Literal["silu", "gelu", "gelu_new", "relu"]


class RopeScaling(Frozen, frozen=True):
    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_positions: int = 0
    # Between these two counts of turns over the original positions, scaling fades from full to none.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float = 1.0
    truncate: bool = True


class Rope(Frozen, frozen=True):
    theta: float
    width: int  # leading channels of each head that rotate
    interleaved: bool = False  # pairs are neighbours, not one from each half
    scaling: RopeScaling | None = None


class ModelSpec(Frozen, frozen=True):
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    variant: str = ""
    norm: Literal["rms", "layer"] = "rms"
    activation: Activation = "silu"
    # "fused" is a gated MLP whose two input projections are stored as one tensor.
    mlp: Literal["plain", "gated", "fused"] = "gated"
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    rope: Rope | None = None
    qkv_bias: bool = False
    dense_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    # One entry a layer. Empty means full attention, and scores scaled by 1/sqrt(head_size).
    windows: tuple[int | None, ...] = ()
    attention_scales: tuple[float, ...] = ()


class Layout(Frozen, frozen=True):
    tp: Positive = 1  # Tensor parallelism: the ranks that each layer is split across.
    pp: Positive = 1  # Pipeline parallelism: the stages that the layers are dealt out to.

    @property
    def world_size(self) -> int:
        return self.tp * self.pp


class Span(Frozen, frozen=True, array_like=True):
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class Shard(Frozen, frozen=True):
    rank: int
    tp_rank: int
    first_stage: bool
    last_stage: bool
    layers: Span
    heads: Span
    kv_heads: Span
    mlp: Span
    vocab: Span  # equally long on every rank, so the last may reach past the vocabulary
