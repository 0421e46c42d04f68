"""A decoder, described without reference to its family, and the part of it that one rank holds."""

from typing import Literal, Self

from pipeline.spec.base import Frozen, Positive

Activation = Literal["silu", "gelu", "gelu_new", "relu"]


class RopeScaling(Frozen, frozen=True):
    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    original_positions: int = 0
    # Between these two counts of turns over the original positions, scaling fades from full to none.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float = 1.0
    truncate: bool = True
    # What longrope divides each frequency by: within the original positions, and in sequences that go beyond.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


class Rope(Frozen, frozen=True):
    theta: float
    width: int  # leading channels of each head that rotate
    interleaved: bool = False  # pairs are neighbours, not one from each half
    scaling: RopeScaling | None = None


class Experts(Frozen, frozen=True):
    """Gated MLPs, each `intermediate_size` wide, of which a router chooses some for every token."""

    count: int
    chosen: int
    normalised: bool = True  # the chosen ones' probabilities are divided by their sum
    # An expert computes a * sigmoid(alpha * a) * (b + beta), once a is held below the limit, and b within it.
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    dense_layers: tuple[int, ...] = ()  # these have one MLP instead,
    dense_size: int = 0  # so wide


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
    ropes: tuple[Rope | None, ...] = ()  # where layers differ. Those that have one have `rope`'s width and pairs
    norms: Literal["before", "after", "both"] = "before"  # of each block: on its input, or on its output
    qk_norm_across_heads: bool = False
    parallel_residual: bool = False  # attention and the MLP both read the layer's input
    sinks: bool = False  # each head has one more score in its softmax, which has no value
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's output
    logit_scale: float = 1.0
    # x becomes cap * tanh(x / cap).
    score_cap: float | None = None
    logit_cap: float | None = None
    experts: Experts | None = None

    def experts_at(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None


class Attention(Frozen, frozen=True):
    """One layer's."""

    rope: Rope | None
    window: int | None
    scale: float

    @classmethod
    def at(cls, model: ModelSpec, layer: int) -> Self:
        return cls(
            model.ropes[layer] if model.ropes else model.rope,
            model.windows[layer] if model.windows else None,
            model.attention_scales[layer] if model.attention_scales else model.head_size**-0.5,
        )


class Layout(Frozen, frozen=True):
    tp: Positive = 1
    pp: Positive = 1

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
