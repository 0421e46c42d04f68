"""The shapes that an engine takes. They are derived here from its limits, and read from its manifest elsewhere."""

from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.model import ModelSpec

# For each named dimension of the graph's inputs: its least, usual and greatest size.
Profile = dict[str, tuple[int, int, int]]

PREFILL, DECODE = "prefill", "decode"
PROFILES = (PREFILL, DECODE)  # in the engine's order
TOP_K = 128  # of the graph's `top` output. Nothing reads it, but removing it would change every engine's cache key
MAX_FUSED_HEAD_SIZE = 256

# So many 16-bit values fill 256 bytes. Every KV slot then starts at an address that TensorRT can bind.
_CACHE_STEP = 128
_PREFILL_CHUNK = 2048  # each step reads all the weights and waits for the host
_LONGEST_IN_PLACE = 16384  # a little beyond it, TensorRT has no decode kernel that reads the cache where it lies


def cache_length(engine: EngineSpec) -> int:
    """Sinks take one more position, which stays empty."""
    return -(-(engine.limits.max_seq_len + engine.model.sinks) // _CACHE_STEP) * _CACHE_STEP


def slices_kv_cache(limits: Limits) -> bool:
    """Whether a step attends over a copy of the part of the cache that is in use, or else over all of it in place."""
    return limits.max_seq_len > _LONGEST_IN_PLACE


def head_padding(model: ModelSpec) -> int:
    """Zeros for attention to add to each head. TensorRT fails on sizes such as 100, and has no fused kernel for 8."""
    return max(16 - model.head_size, -model.head_size % 8)


def is_unfused(model: ModelSpec) -> bool:
    """TensorRT's attention has no cap on its scores, so such a model's is written out."""
    return bool(model.score_cap)


def materializes_scores(engine: EngineSpec) -> bool:
    """Whether attention takes memory for each head, token and position: with no fused kernel, or for ALiBi."""
    model = engine.model
    no_kernel = engine.checkpoint.dtype == "float32" or model.head_size > MAX_FUSED_HEAD_SIZE or is_unfused(model)
    return no_kernel or model.positions == "alibi"


def prefill_chunk(engine: EngineSpec) -> int:
    costly = materializes_scores(engine) or engine.model.experts or engine.model.sinks  # in scratch, for each token
    return engine.limits.chunk if costly else min(_PREFILL_CHUNK, engine.limits.max_seq_len)


def derive_profiles(engine: EngineSpec) -> dict[str, Profile]:
    limits = engine.limits
    one, chunk, longest = (1, 1, 1), prefill_chunk(engine), cache_length(engine)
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


def decode_tokens(engine: EngineSpec) -> int:
    """The most that the decode profile has room for."""
    decode = derive_profiles(engine)[DECODE]
    return decode["rows"][2] * decode["tokens"][2]


def span_for(length: int, longest: int) -> int:
    """How much of a sliced cache a step attends over. It moves in doublings, since a change voids a CUDA graph."""
    return min(max(_CACHE_STEP, 1 << (length - 1).bit_length()), longest)
