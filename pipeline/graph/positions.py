"""Rotary tables and ALiBi slopes."""

import math

import numpy as np

from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Rope


def rotary_tables(rope: Rope, positions: int, *, long: bool = False) -> tuple[Array, Array]:
    """Returns cosines and sines, [positions, width / 2], times the scaling's attention factor.

    `long` picks longrope's factors for long sequences. The angles are rounded to float32, as in training.
    """
    angles = np.outer(np.arange(positions, dtype=np.float32), _frequencies(rope, long).astype(np.float32))
    gain = rope.scaling.attention_factor if rope.scaling else 1.0
    return (np.cos(angles) * gain).astype(np.float32), (np.sin(angles) * gain).astype(np.float32)


def engine_rotary_tables(engine: EngineSpec, rope: Rope) -> tuple[Array, Array]:
    """Returns cosines and sines for every position. Longrope's rows for long sequences follow its short ones."""
    length = engine.limits.max_seq_len
    switch = engine.rope_switch
    if not switch:
        return rotary_tables(rope, length)
    short_cos, short_sin = rotary_tables(rope, switch)
    long_cos, long_sin = rotary_tables(rope, length, long=True)
    return np.concatenate([short_cos, long_cos]), np.concatenate([short_sin, long_sin])


def _frequencies(rope: Rope, long: bool) -> Array:
    """Returns the angle by which each pair of channels turns from one position to the next, after any scaling."""
    pairs = np.arange(rope.width // 2)
    unscaled: Array = rope.theta ** (-2 * pairs / rope.width)
    scaling = rope.scaling
    if scaling is None:
        return unscaled
    if scaling.kind == "linear":
        return unscaled / scaling.factor
    if scaling.kind == "longrope":
        factors = scaling.long_factors if long else scaling.short_factors
        divided: Array = unscaled / factors
        return divided

    # Llama 3 and YaRN keep the fast pairs, stretch the slow ones, and blend those between.
    if scaling.kind == "llama3":
        turns = unscaled * scaling.original_positions / (2 * math.pi)
        kept_share = (turns - scaling.slow_turns) / max(scaling.fast_turns - scaling.slow_turns, 1e-9)
    else:
        first = _pair_with_turns(rope, scaling.original_positions, scaling.fast_turns)
        last = _pair_with_turns(rope, scaling.original_positions, scaling.slow_turns)
        if scaling.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, rope.width - 1)
        kept_share = 1 - (pairs - first) / (last - first or 0.001)
    kept_share = np.clip(kept_share, 0, 1)
    blended: Array = unscaled * (kept_share + (1 - kept_share) / scaling.factor)
    return blended


def _pair_with_turns(rope: Rope, positions: int, turns: float) -> float:
    """Returns the index, as a fraction, of the pair of channels that makes so many full turns in `positions`."""
    return rope.width / 2 * math.log(positions / (2 * math.pi * turns), rope.theta)


def alibi_slopes(num_heads: int) -> Array:
    """Returns each head's ALiBi slope.

    They are a geometric series over the largest power of two of heads. The other heads' slopes lie in between.
    """
    power_of_two = 2 ** int(math.log2(num_heads))
    steps = np.concatenate([np.arange(1, power_of_two + 1), np.arange(num_heads - power_of_two) + 0.5])
    slopes: Array = np.exp2(-8 * steps / power_of_two).astype(np.float32)
    return slopes
