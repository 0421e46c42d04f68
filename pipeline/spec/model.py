"""A decoder, described without reference to its family, and the part of a decoder that one rank holds."""

from typing import Literal, Self

from msgspec import UNSET, UnsetType

from pipeline.spec.base import Frozen, Positive
from pipeline.spec.sizes import ModelSizes

Activation = Literal["silu", "gelu", "gelu_new", "relu"]


class RopeScaling(Frozen, frozen=True):
    """How rotary frequencies are stretched to reach beyond the context that the model was first trained on."""

    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    original_positions: int = 0
    # A frequency is fully scaled if it makes fewer than `slow_turns` over the original positions, and not at all if
    # it makes more than `fast_turns`. Between the two, the scaling fades.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float = 1.0  # multiplies the cosines and sines
    truncate: bool = True  # yarn rounds the ends of its fade outwards, to whole pairs of channels
    # What longrope divides each frequency by: within the original positions, and in sequences that go beyond.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


class Rope(Frozen, frozen=True):
    """Rotary position embeddings."""

    theta: float
    width: int  # the leading channels of each head that rotate
    interleaved: bool = False  # a pair is two neighbouring channels, not one channel from each half
    scaling: RopeScaling | None = None


class Experts(Frozen, frozen=True):
    """A mixture of experts: gated MLPs, each `intermediate_size` wide, of which a router chooses some for a token."""

    count: int
    chosen: int  # how many experts each token is routed to
    normalised: bool = True  # the chosen experts' probabilities are divided by their sum
    # An expert computes a * sigmoid(alpha * a) * (b + beta), with a clamped below `limit`, and b within ±`limit`.
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    dense_layers: tuple[int, ...] = ()  # the layers that have one MLP in place of experts
    dense_size: int = 0  # the width of that MLP


class ModelSpec(Frozen, frozen=True):
    """Everything about a model's architecture that the decoder needs to compute it."""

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
    variant: str = ""  # the version of Baichuan or ChatGLM, which their config.json does not name
    norm: Literal["rms", "layer"] = "rms"
    activation: Activation = "silu"
    # "fused" is a gated MLP whose two input projections are stored as one tensor.
    mlp: Literal["plain", "gated", "fused"] = "gated"
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    rope: Rope | None = None
    qkv_bias: bool = False
    dense_bias: bool = False  # attention's output projection has a bias
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    # These three have one entry for each layer, or none if the layers are alike.
    windows: tuple[int | None, ...] = ()  # empty means full attention
    attention_scales: tuple[float, ...] = ()  # empty means 1/sqrt(head_size)
    ropes: tuple[Rope | None, ...] = ()  # empty means `rope`. Each entry has the width and the pairing of `rope`
    norms: Literal["before", "after", "both"] = "before"  # whether a block's input or its output is normalised
    qk_norm_across_heads: bool = False
    parallel_residual: bool = False  # attention and the MLP both read the layer's input
    sinks: bool = False  # each head has one more score in its softmax, which has no value
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each block's output
    logit_scale: float = 1.0
    # With a cap, x becomes cap * tanh(x / cap).
    score_cap: float | None = None
    logit_cap: float | None = None
    experts: Experts | None = None
    # The sizes, if they do not follow from the fields above. While unset, this is in no JSON and no key.
    sizes: ModelSizes | UnsetType = UNSET

    @property
    def has_guessed_sizes(self) -> bool:
        """Returns whether the sizes are only a guess, which must refuse no plan."""
        return self.sizes is not UNSET and self.sizes.is_guess

    def experts_at(self, layer: int) -> Experts | None:
        """Returns the layer's experts, or None if the layer has one dense MLP."""
        if self.experts and layer not in self.experts.dense_layers:
            return self.experts
        return None


class Attention(Frozen, frozen=True):
    """The settings of one layer's attention."""

    rope: Rope | None
    window: int | None
    scale: float

    @classmethod
    def at(cls, model: ModelSpec, layer: int) -> Self:
        """Returns the settings of the model's layer with this index."""
        return cls(
            rope=model.ropes[layer] if model.ropes else model.rope,
            window=model.windows[layer] if model.windows else None,
            scale=model.attention_scales[layer] if model.attention_scales else model.head_size**-0.5,
        )


class Layout(Frozen, frozen=True):
    """The degrees of tensor, pipeline and expert parallelism of one replica."""

    tp: Positive = 1
    pp: Positive = 1
    ep: Positive = 1  # the ranks that whole experts are divided over, which is tp × dp. With 1, tp splits each expert

    @property
    def world_size(self) -> int:
        return self.tp * self.pp


class Span(Frozen, frozen=True, array_like=True):
    """The indices from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class Shard(Frozen, frozen=True):
    """The layers, heads, MLP channels and vocabulary that one rank holds."""

    rank: int
    tp_rank: int
    first_stage: bool
    last_stage: bool
    layers: Span
    heads: Span
    kv_heads: Span
    mlp: Span
    vocab: Span  # every rank's span is equally long, so the last may reach past the vocabulary
