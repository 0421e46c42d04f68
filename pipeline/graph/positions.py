"""Rotary tables and ALiBi slopes."""

import math

import numpy as np

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Rope


def rotary_tables(rope: Rope, positions: int, *, long: bool = False) -> tuple[Array, Array]:
    """Cosines and sines, [positions, width / 2]. Angles are rounded to float32, as they were in training."""
    angles = np.outer(np.arange(positions, dtype=np.float32), _frequencies(rope, long).astype(np.float32))
    gain = rope.scaling.attention_factor if rope.scaling else 1.0
    return (np.cos(angles) * gain).astype(np.float32), (np.sin(angles) * gain).astype(np.float32)


def engine_rotary_tables(engine: EngineSpec, rope: Rope) -> tuple[Array, Array]:
    """Returns cosines and sines for every position. Longrope's rows for long sequences follow its short ones."""
    length, switch = engine.limits.max_seq_len, engine.rope_switch
    if not switch:
        return rotary_tables(rope, length)
    short_cos, short_sin = rotary_tables(rope, switch)
    long_cos, long_sin = rotary_tables(rope, length, long=True)
    return np.concatenate([short_cos, long_cos]), np.concatenate([short_sin, long_sin])


def _frequencies(rope: Rope, long: bool) -> Array:
    pairs = np.arange(rope.width // 2)
    plain: Array = rope.theta ** (-2 * pairs / rope.width)
    if (scaling := rope.scaling) is None:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor
    if scaling.kind == "longrope":
        divided: Array = plain / (scaling.long_factors if long else scaling.short_factors)
        return divided
    # Fast pairs are kept, slow ones are stretched, and those between are blended.
    if scaling.kind == "llama3":
        turns = plain * scaling.original_positions / (2 * math.pi)
        kept = (turns - scaling.slow_turns) / max(scaling.fast_turns - scaling.slow_turns, 1e-9)
    else:
        first, last = (
            rope.width / 2 * math.log(scaling.original_positions / (2 * math.pi * turns), rope.theta)
            for turns in (scaling.fast_turns, scaling.slow_turns)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.width - 1)
        kept = 1 - (pairs - first) / (last - first or 0.001)
    kept = np.clip(kept, 0, 1)
    blended: Array = plain * (kept + (1 - kept) / scaling.factor)
    return blended


def alibi_slopes(num_heads: int) -> Array:
    """A geometric series over the largest power of two of heads; the rest fall between its terms."""
    whole = 2 ** int(math.log2(num_heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(num_heads - whole) + 0.5])
    slopes: Array = np.exp2(-8 * steps / whole).astype(np.float32)
    return slopes
