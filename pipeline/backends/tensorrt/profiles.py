"""The shapes that an engine takes. They are derived here from its limits, and read from its manifest elsewhere."""

from pipeline.spec.artifacts import Limits

# For each named dimension of the graph's inputs: its least, usual and greatest size.
Profile = dict[str, tuple[int, int, int]]

PREFILL, DECODE = "prefill", "decode"
PROFILES = (PREFILL, DECODE)  # in the engine's order

# So many 16-bit values fill 256 bytes. Every KV slot then starts at an address that TensorRT can bind.
_CACHE_STEP = 128


def cache_length(limits: Limits) -> int:
    return -(-limits.max_seq_len // _CACHE_STEP) * _CACHE_STEP


def derive_profiles(limits: Limits) -> dict[str, Profile]:
    one, chunk, longest = (1, 1, 1), limits.chunk, cache_length(limits)
    span = (_CACHE_STEP, span_for(longest // 2, longest), longest)
    return {
        PREFILL: {"rows": one, "tokens": (1, chunk, chunk), "picked": (1, 1, limits.picked), "span": span},
        DECODE: {"rows": (1, limits.slots, limits.slots), "tokens": one, "picked": one, "span": span},
    }


def span_for(length: int, longest: int) -> int:
    """How much of the cache a step attends over. It moves in doublings, since each size needs its own CUDA graph."""
    return min(max(_CACHE_STEP, 1 << (length - 1).bit_length()), longest)
