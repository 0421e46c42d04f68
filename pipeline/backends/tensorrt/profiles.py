"""The shapes that an engine takes. They are derived here from its limits, and read from its manifest elsewhere."""

from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.model import ModelSpec

# For each named dimension of the graph's inputs: its minimum, optimal and maximum size.
Profile = dict[str, tuple[int, int, int]]

PREFILL = "prefill"
DECODE = "decode"
PROFILES = (PREFILL, DECODE)  # in the engine's order
# The logits in the graph's `top` output. Nothing reads that output, but removing it would change every cache key.
TOP_K = 128
MAX_FUSED_HEAD_SIZE = 256

# A KV slot's length is a multiple of this, so that every slot is aligned to 256 bytes, as TensorRT needs.
_CACHE_STEP = 128
_PREFILL_CHUNK = 2048  # a chunk is long, since each step reads all the weights and waits for the host
_MAX_IN_PLACE_TOKENS = 16384  # a little beyond this, no decode kernel of TensorRT's reads the cache in place


def cache_length(engine: EngineSpec) -> int:
    """Returns the positions in a KV slot: max_seq_len, and an empty one for any attention sinks, rounded up."""
    needed = engine.limits.max_seq_len + int(engine.model.sinks)
    return -(-needed // _CACHE_STEP) * _CACHE_STEP


def slices_kv_cache(limits: Limits) -> bool:
    """Returns whether a step attends over a copy of the used part of the cache, not over all of it in place."""
    return limits.max_seq_len > _MAX_IN_PLACE_TOKENS


def head_padding(model: ModelSpec) -> int:
    """Returns the zeros to add to each head. TensorRT fails on sizes such as 100, and has no fused kernel for 8."""
    return max(16 - model.head_size, -model.head_size % 8)


def is_unfused(model: ModelSpec) -> bool:
    """Returns whether attention is written out in plain operators, since TensorRT's own cannot cap its scores."""
    return bool(model.score_cap)


def materializes_scores(engine: EngineSpec) -> bool:
    """Returns whether attention stores a score for each head, token and position: with no fused kernel, or ALiBi."""
    model = engine.model
    no_kernel = engine.checkpoint.dtype == "float32" or model.head_size > MAX_FUSED_HEAD_SIZE or is_unfused(model)
    return no_kernel or model.positions == "alibi"


def prefill_chunk(engine: EngineSpec) -> int:
    """Returns the most tokens in a prefill step: fewer where each token takes much scratch memory."""
    if materializes_scores(engine) or engine.model.experts or engine.model.sinks:
        return engine.limits.chunk
    return min(_PREFILL_CHUNK, engine.limits.max_seq_len)


def derive_profiles(engine: EngineSpec) -> dict[str, Profile]:
    """Returns the optimization profiles for prefill and decode. "picked" counts the tokens that get logits."""
    limits = engine.limits
    one = (1, 1, 1)
    chunk = prefill_chunk(engine)
    longest = cache_length(engine)
    prefill: Profile = {"rows": one, "tokens": (1, chunk, chunk), "picked": (1, 1, limits.num_logits)}
    decode: Profile = {"rows": (1, limits.slots, limits.slots), "tokens": one, "picked": one}
    # Decoding needs room for two rows or two tokens, or TensorRT expands int8 weights at every step.
    # Two tokens would make it copy the cache, and two rows would double the copy that a slice is.
    if slices_kv_cache(limits):
        prefill["span"] = decode["span"] = (_CACHE_STEP, span_for(longest // 2, longest), longest)
        decode["tokens"] = (1, 1, 2)
    else:
        decode["rows"] = (1, limits.slots, max(2, limits.slots))
    return {PREFILL: prefill, DECODE: decode}


def max_decode_tokens(engine: EngineSpec) -> int:
    """Returns the most tokens that the decode profile has room for."""
    decode = derive_profiles(engine)[DECODE]
    return decode["rows"][2] * decode["tokens"][2]


def span_for(length: int, longest: int) -> int:
    """Returns how many positions of a sliced cache a step attends over, for sequences of up to `length` tokens.

    The span grows in powers of two, since each change of it invalidates a CUDA graph.
    """
    return min(max(_CACHE_STEP, 1 << (length - 1).bit_length()), longest)
