"""A guess at a model's tensors, from the fields that most configs share."""

from collections.abc import Iterator
from typing import Any

from pipeline.models.inventory.decoder_config import DecoderConfig
from pipeline.models.inventory.listing import ListedTensor

Shapes = dict[str, tuple[int, ...]]  # by the name of a module within a layer

_CONV_KERNEL = 4


def guess_tensors(config: DecoderConfig, *, tied_head: bool) -> Iterator[ListedTensor]:
    """Yields the matrices that a usual decoder with this config has."""
    embedding_shape = (config.fields.size("vocab_size"), config.hidden_size)
    yield ListedTensor("model.embed_tokens.weight", embedding_shape)
    if not tied_head:
        yield ListedTensor("lm_head.weight", embedding_shape)
    for layer in range(config.num_layers):
        for module, shape in _layer(config, layer).items():
            yield ListedTensor(f"model.layers.{layer}.{module}.weight", shape)


def _layer(config: DecoderConfig, layer: int) -> Shapes:
    """Returns the shapes in one layer."""
    pattern = config.fields.get("hybrid_override_pattern", str, "")
    if layer < len(pattern):
        return _single_block(config, pattern[layer])

    mixer = _recurrence(config) if _is_recurrent(config, layer) else _attention(config)
    interval = config.count("interleave_moe_layer_step") or 1
    has_experts = layer >= config.count("first_k_dense_replace") and (layer + 1) % interval == 0
    if config.count("num_experts") and has_experts:
        return mixer | _mixture(config, gated=True)
    return mixer | _mlp("mlp", config.hidden_size, _dense_width(config), gated=True)


def _single_block(config: DecoderConfig, kind: str) -> Shapes:
    """Returns a layer of Nemotron-H, which is one of attention, Mamba, experts and an MLP. Its MLPs have no gate."""
    if kind == "*":
        return _attention(config)
    if kind == "M":
        return _recurrence(config)
    if kind == "E" and config.count("num_experts"):
        return _mixture(config, gated=False)
    return _mlp("mlp", config.hidden_size, _dense_width(config), gated=False)


def _is_recurrent(config: DecoderConfig, layer: int) -> bool:
    """Returns whether the layer has linear attention or Mamba in place of attention."""
    kda_layers = config.fields.section("linear_attn_config").get("kda_layers", list[Any], [])  # counted from 1
    return layer + 1 in kda_layers or config.at_layer("layer_types", layer) in ("linear_attention", "mamba")


def _attention(config: DecoderConfig) -> Shapes:
    """Returns the projections of attention, which is latent if the config says so."""
    hidden_size = config.hidden_size
    if not config.latent_size:
        width = config.num_heads * config.head_size
        kv_shape = (config.num_kv_heads * config.head_size, hidden_size)
        shapes = {"q_proj": (width, hidden_size), "k_proj": kv_shape, "v_proj": kv_shape}
    else:
        width = config.num_heads * (config.count("v_head_dim") or 128)
        query_rank = config.count("q_lora_rank")
        shapes = {
            "q_a_proj": (query_rank, hidden_size),
            "q_b_proj": (width + config.num_heads * config.count("qk_rope_head_dim"), query_rank or hidden_size),
            "kv_a_proj_with_mqa": (config.latent_size, hidden_size),
            "kv_b_proj": (2 * width, config.count("kv_lora_rank")),
        }
    shapes["o_proj"] = (hidden_size, width)
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _recurrence(config: DecoderConfig) -> Shapes:
    """Returns the tensors of Mamba, or of linear attention, which has more projections."""
    linear = DecoderConfig(dict(config.fields.section("linear_attn_config").raw), config.fields.where)
    linear_width = linear.count("num_heads") * linear.count("head_dim")
    linear_width = linear_width or config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    width = linear_width or (config.count("expand") or 2) * config.hidden_size
    projections = 4 if linear_width else 2
    return {
        "self_attn.in_proj": (projections * width, config.hidden_size),
        "self_attn.conv1d": ((projections - 1) * width, 1, _CONV_KERNEL),
        "self_attn.out_proj": (config.hidden_size, width),
    }


def _mixture(config: DecoderConfig, *, gated: bool) -> Shapes:
    """Returns the router, the routed experts and any shared ones."""
    hidden_size = config.hidden_size
    num_experts = config.count("num_experts")
    width = config.count("moe_intermediate_size") or config.count("intermediate_size") or _dense_width(config)
    latent_size = config.count("moe_latent_size")

    shapes: Shapes = {"mlp.gate": (num_experts, hidden_size)}
    for name, shape in _mlp("mlp.experts", latent_size or hidden_size, width, gated=gated).items():
        shapes[name] = (num_experts, *shape)
    if latent_size:
        shapes["mlp.latent_proj"] = (2 * latent_size, hidden_size)
    shared_width = config.count("shared_expert_intermediate_size") or config.count("n_shared_experts") * width
    if shared_width:
        shapes |= _mlp("mlp.shared_experts", hidden_size, shared_width, gated=gated)
    return shapes


def _mlp(module: str, hidden_size: int, width: int, *, gated: bool) -> Shapes:
    """Returns the projections of one MLP."""
    shapes: Shapes = {f"{module}.up_proj": (width, hidden_size), f"{module}.down_proj": (hidden_size, width)}
    if gated:
        shapes[f"{module}.gate_proj"] = (width, hidden_size)
    return shapes


def _dense_width(config: DecoderConfig) -> int:
    """Returns the width of a dense MLP, which is 4 × hidden_size unless the config states it."""
    return config.count("intermediate_size_mlp") or config.count("intermediate_size") or 4 * config.hidden_size
