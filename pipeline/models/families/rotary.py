"""A config's rotary embedding, from either generation of config files."""

import math

from pipeline.errors import Refused
from pipeline.models.fields import RESTORE_ADVICE, Fields
from pipeline.spec.model import Rope, RopeScaling

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_LONGROPE_NAMES = ("longrope", "su", "yarn")  # Phi-3's configs have given longrope all three names


def read_rope(
    fields: Fields, head_size: int, trained_positions: int, *, partial_rotary: bool = False, longrope: bool = False
) -> tuple[Rope, int]:
    """Returns the rotary embedding, and the model's context length with any scaling.

    The flags say whether the family's own code reads `partial_rotary_factor`, and whether it knows longrope. Raises
    Unconvertible for an unknown type of scaling, or an unknown field among its parameters.
    """
    # transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters.
    older = fields.section("rope_scaling")
    newer = fields.section("rope_parameters")
    rope = older if older.raw else newer
    theta = rope.number("rope_theta", fields.number("rope_theta", 10_000.0))
    if newer.raw.get("rope_theta", theta) != theta:
        raise Refused(f"{fields.where} has both rope_scaling and rope_parameters. Merge them into the second.")

    if partial_rotary:
        width = _partial_width(fields, rope, head_size)
    else:
        rope.require(partial_rotary_factor=1)
        width = head_size

    scaling = _read_scaling(fields, rope, trained_positions, width, longrope=longrope)
    unread = rope.unread_names()
    if unread:
        raise rope.unsupported(unread[0], "leaving it out")
    return Rope(theta, width, scaling=scaling), _max_positions(scaling, trained_positions)


def _partial_width(fields: Fields, rope: Fields, head_size: int) -> int:
    """Returns how many of a head's channels rotate."""
    share = rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1.0))
    width = int(head_size * share)
    if not 0 < width <= head_size:
        raise Refused(f"{fields.where} rotates {width} of a head's {head_size} channels. {RESTORE_ADVICE}.")
    return width


def _read_scaling(
    fields: Fields, rope: Fields, trained_positions: int, width: int, *, longrope: bool
) -> RopeScaling | None:
    """Returns the scaling that the config's `rope` section asks for, or None for none or for dynamic scaling.

    Adds a note to `fields` for what is not applied. Raises Unconvertible for an unknown type.
    """
    original_positions = fields.size("original_max_position_embeddings", 0)
    if not original_positions:
        original_positions = rope.size("original_max_position_embeddings", trained_positions)
    rope.ignore("finetuned", "original_max_position_embeddings")
    implied_factor = trained_positions / original_positions

    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default":
            return None
        case rope_type if longrope and rope_type in _LONGROPE_NAMES:
            return _read_longrope(rope, rope.number("factor", implied_factor), original_positions, width // 2)
        case "dynamic":
            # It changes nothing within the trained length. Beyond it, cached keys would go stale.
            rope.ignore("factor")
            fields.notes.append(f"Dynamic rope scaling is used up to the trained {trained_positions:,} positions only.")
            return None
        case "linear":
            return RopeScaling("linear", rope.number("factor"))
        case "llama3":
            slow_turns = rope.number("low_freq_factor")
            fast_turns = rope.number("high_freq_factor")
            return RopeScaling("llama3", rope.number("factor"), original_positions, slow_turns, fast_turns)
        case "yarn":
            scaling = _read_yarn(rope, rope.number("factor", implied_factor), original_positions)
            fields.notes += _unread_yarn_notes(rope, scaling)
            return scaling
    raise rope.unsupported("rope_type" if "rope_type" in rope.raw else "type", ", ".join(_ROPE_TYPES))


def _max_positions(scaling: RopeScaling | None, trained_positions: int) -> int:
    """Returns the model's context length. Only linear scaling and YaRN can extend the one that the config states."""
    if scaling and scaling.kind == "linear":
        return max(trained_positions, int(trained_positions * scaling.factor))
    if scaling and scaling.kind == "yarn":
        return max(trained_positions, int(scaling.original_positions * scaling.factor))
    return trained_positions


def _unread_yarn_notes(rope: Fields, scaling: RopeScaling) -> list[str]:
    """Returns a note for each YaRN field that other engines apply, but that transformers and we do not."""
    notes = []
    attn_factor = rope.number("attn_factor", 1)
    if attn_factor != 1:
        notes.append(
            f"{rope.cite('attn_factor')} is not read, as in transformers, so YaRN scales attention by "
            f"{scaling.attention_factor:.5g}. Some engines multiply by it, and so scale by "
            f"{scaling.attention_factor * attn_factor:.5g}. The field that counts here is attention_factor."
        )
    for name in ("extrapolation_factor", "apply_yarn_scaling"):
        if rope.get(name, float | bool, 1) != 1:
            notes.append(f"{rope.cite(name)} is not read, as in transformers, though some engines read it.")
    return notes


def longrope_gain(factor: float, original_positions: int) -> float:
    """Returns the `attention_factor` that longrope has when the config states none."""
    if factor > 1 and original_positions > 1:
        return math.sqrt(1 + math.log(factor, original_positions))
    return 1.0


def _read_longrope(rope: Fields, factor: float, original_positions: int, num_pairs: int) -> RopeScaling:
    """Returns Phi-3's scaling, which lists a factor for each pair of rotated channels."""
    return RopeScaling(
        "longrope",
        factor,
        original_positions,
        attention_factor=rope.number("attention_factor", longrope_gain(factor, original_positions)),
        short_factors=rope.numbers("short_factor", num_pairs),
        long_factors=rope.numbers("long_factor", num_pairs),
    )


def _read_yarn(rope: Fields, factor: float, original_positions: int) -> RopeScaling:
    """Returns YaRN's scaling, with transformers' defaults."""
    mscale = rope.get("mscale", float, 0.0)
    mscale_all_dim = rope.get("mscale_all_dim", float, 0.0)
    if mscale and mscale_all_dim:
        default_attention_factor = _yarn_gain(factor, mscale) / _yarn_gain(factor, mscale_all_dim)
    else:
        default_attention_factor = _yarn_gain(factor, 1.0)

    return RopeScaling(
        "yarn",
        factor,
        original_positions,
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        attention_factor=rope.number("attention_factor", default_attention_factor),
        truncate=rope.flag("truncate", "truncate" not in rope.raw),  # transformers takes null for false
    )


def _yarn_gain(factor: float, mscale: float) -> float:
    """Returns what YaRN multiplies the cosines and sines by, as transformers' `get_mscale` does."""
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0
