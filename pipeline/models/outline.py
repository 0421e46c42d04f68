"""The size of a model that the converter cannot describe, from the fields that most configs share.

It is for a backend that reads the published folder itself, and is good for a rough forecast and nothing else.
"""

from typing import Any

from pipeline.models.fields import Fields
from pipeline.spec.model import ModelSpec

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")


def outline(config: Fields) -> ModelSpec:
    """A dense decoder with about as many weights, and as much cache for each token."""
    fields = Fields(config.get("text_config", dict[str, Any], config.raw), config.where)
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    layers, kv_heads = fields.layers("num_hidden_layers"), fields.size("num_key_value_heads", heads)
    head_size = fields.size("head_dim", max(1, hidden // heads))
    attention = 2 * hidden * head_size * (heads + kv_heads)
    if latent := fields.size("kv_lora_rank", 0):  # one vector stands for every head's key and value
        kv_heads, head_size = 1, (latent + fields.size("qk_rope_head_dim", 0) + 1) // 2
    if pattern := fields.get("hybrid_override_pattern", str, ""):  # a layer is attention, Mamba, experts or an MLP
        sizes = {
            "*": attention,
            "M": 3 * fields.size("expand", 2) * hidden**2,
            "E": 2 * hidden * _width(fields, layers),
        }
        weights = sum(sizes.get(kind, 2 * hidden * _dense_width(fields)) for kind in pattern)
    else:
        weights = sum(attention + 3 * hidden * _width(fields, layer) for layer in range(layers))
    width = (weights // layers - 2 * hidden * head_size * (heads + kv_heads)) // (3 * hidden)
    return ModelSpec(
        family=config.get("model_type", str),
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=max(1, round(width / heads)) * heads,  # so that it rules out no tp
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        max_positions=fields.size("max_position_embeddings"),
        norm_eps=0.0,
        tied_head=config.flag("tie_word_embeddings", False),
        windows=_windows(fields, layers),
    )


def _windows(fields: Fields, layers: int) -> tuple[int | None, ...]:
    """So that a backend's rules about windows hold for this model too."""
    size = fields.raw.get("sliding_window")
    in_use = fields.flag("use_sliding_window", "max_window_layers" not in fields.raw)  # Qwen's are off unless asked for
    if type(size) is not int or size < 1 or not in_use:
        return ()
    kinds = fields.get("layer_types", list[str], [])
    return tuple(size if kinds[i : i + 1] in ([], ["sliding_attention"]) else None for i in range(layers))


def _dense_width(fields: Fields) -> int:
    return fields.size("intermediate_size", 4 * fields.size("hidden_size"))


def _width(fields: Fields, layer: int) -> int:
    """Of the layer's MLP, or of all its experts side by side."""
    experts = max(fields.get(name, int, 0) for name in _EXPERTS)
    if experts < 1 or layer < fields.get("first_k_dense_replace", int, 0):
        return _dense_width(fields)
    shared: int = fields.get("n_shared_experts", int, 0)
    return int(experts + shared) * fields.size("moe_intermediate_size", _dense_width(fields))
