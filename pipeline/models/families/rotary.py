"""A config's rotary embedding, from either generation of config files."""

import math

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.spec.model import Rope, RopeScaling

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
_LONGROPE = ("longrope", "su", "yarn")  # Phi-3's configs have had all three names for it


def read_rope(
    fields: Fields, head_size: int, trained: int, *, partial: bool = False, longrope: bool = False
) -> tuple[Rope, int]:
    """Also how many positions it gives the model. The flags say what the family's own code reads."""
    # transformers 4 writes rope_theta and rope_scaling; 5 writes both into rope_parameters.
    older, newer = fields.section("rope_scaling"), fields.section("rope_parameters")
    rope = older if older.raw else newer
    theta = rope.number("rope_theta", fields.number("rope_theta", 10_000.0))
    if newer.raw.get("rope_theta", theta) != theta:
        raise Refused(f"{fields.where} has both rope_scaling and rope_parameters. Merge them into the second.")
    width = head_size
    if partial:
        width = int(head_size * rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1.0)))
        if not 0 < width <= head_size:
            raise Refused(
                f"{fields.where} rotates {width} of a head's {head_size} channels. Restore the published file."
            )
    else:
        rope.require(partial_rotary_factor=1)
    original = fields.size("original_max_position_embeddings", 0) or rope.size(
        "original_max_position_embeddings", trained
    )
    rope.ignore("finetuned", "original_max_position_embeddings")

    scaling, positions = None, trained
    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default":
            pass
        case kind if longrope and kind in _LONGROPE:
            scaling = _longrope(rope, rope.number("factor", trained / original), original, width // 2)
        case "dynamic":
            # It changes nothing within the trained length. Beyond it, cached keys would go stale.
            rope.ignore("factor")
            fields.notes.append(f"Dynamic rope scaling is used up to the trained {trained:,} positions only.")
        case "linear":
            scaling = RopeScaling("linear", rope.number("factor"))
            positions = int(trained * scaling.factor)
        case "llama3":
            turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            scaling = RopeScaling("llama3", rope.number("factor"), original, *turns)
        case "yarn":
            scaling = _yarn(rope, rope.number("factor", trained / original), original)
            fields.notes += _other_engines_fields(rope, scaling)
            positions = int(original * scaling.factor)
        case _:
            raise rope.unsupported("rope_type" if "rope_type" in rope.raw else "type", ", ".join(_KINDS))
    if unread := rope.unread_names():
        raise rope.unsupported(unread[0], "leaving it out")
    return Rope(theta, width, scaling=scaling), max(positions, trained)


def _other_engines_fields(rope: Fields, scaling: RopeScaling) -> list[str]:
    notes = []
    if (factor := rope.number("attn_factor", 1)) != 1:
        notes.append(
            f"{rope.cite('attn_factor')} is not read, as in transformers, so YaRN scales attention by "
            f"{scaling.attention_factor:.5g}. Some engines multiply by it, and so scale by "
            f"{scaling.attention_factor * factor:.5g}. The field that counts here is attention_factor."
        )
    for name in ("extrapolation_factor", "apply_yarn_scaling"):
        if rope.get(name, float | bool, 1) != 1:
            notes.append(f"{rope.cite(name)} is not read, as in transformers, though some engines read it.")
    return notes


def longrope_gain(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(factor, original)) if factor > 1 and original > 1 else 1.0


def _longrope(rope: Fields, factor: float, original: int, pairs: int) -> RopeScaling:
    return RopeScaling(
        "longrope",
        factor,
        original,
        attention_factor=rope.number("attention_factor", longrope_gain(factor, original)),
        short_factors=rope.numbers("short_factor", pairs),
        long_factors=rope.numbers("long_factor", pairs),
    )


def _yarn(rope: Fields, factor: float, original: int) -> RopeScaling:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    mscale, all_dims = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    attention = gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1.0)
    return RopeScaling(
        "yarn",
        factor,
        original,
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        attention_factor=rope.number("attention_factor", attention),
        truncate=rope.flag("truncate", "truncate" not in rope.raw),  # transformers takes null for false
    )
