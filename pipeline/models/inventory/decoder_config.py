"""The fields of a language model's config that its sizes depend on, under the names that publishers give them."""

from typing import Any

from pipeline.models.fields import Fields

# Other names for a field, which transformers or vLLM also read.
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length", "max_sequence_length"),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_topk",
        "moe_top_k",
        "moe_k",
    ),
    "n_shared_experts": ("num_shared_experts",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "state_size": ("ssm_state_size", "mamba_d_state", "linear_key_head_dim", "linear_head_dim"),
}
_NESTED_CONFIGS = ("text_config", "llm_config", "language_config")
_WINDOWED_LAYER_TYPES = ("sliding_attention", "hybrid_sliding")
_LLAMA4_FULL_INTERVAL = 4


def text_section(config: Fields) -> dict[str, Any]:
    """Returns the part of a config that describes the language model. A multimodal model's config nests it."""
    for name in _NESTED_CONFIGS:
        section: dict[str, Any] = config.get(name, dict[str, Any], {})
        if section:
            return section
    return dict(config.raw)


class DecoderConfig:
    """A language model's config. The properties raise Refused if their field is missing or not valid."""

    def __init__(self, raw: dict[str, Any], where: str) -> None:
        raw = {name: value for name, value in raw.items() if value is not None}
        for name, aliases in _ALIASES.items():
            for alias in aliases:
                if alias in raw:
                    raw.setdefault(name, raw[alias])
        if isinstance(raw.get("layers_block_type"), list):  # Nemotron-H, as transformers 5 saves it
            raw.setdefault("num_hidden_layers", len(raw["layers_block_type"]))
        self.fields = Fields(raw, where)

    @property
    def hidden_size(self) -> int:
        return self.fields.size("hidden_size")

    @property
    def num_layers(self) -> int:
        return self.fields.layer_count("num_hidden_layers")

    @property
    def num_heads(self) -> int:
        """Returns the number of query heads. A model of Mamba layers alone may name none, and then has one."""
        if self.count("state_size"):
            return self.fields.size("num_attention_heads", 1)
        return self.fields.size("num_attention_heads")

    @property
    def num_kv_heads(self) -> int:
        """Returns the number of KV heads. A latent cache is one head, which every query head reads."""
        is_multi_query = self.fields.raw.get("multi_query") and not self.fields.raw.get("new_decoder_architecture")
        if self.latent_size or is_multi_query:
            return 1
        return min(self.count("num_key_value_heads") or self.num_heads, self.num_heads)

    @property
    def head_size(self) -> int:
        return self.count("head_dim") or max(1, self.hidden_size // self.num_heads)

    @property
    def latent_size(self) -> int:
        """Returns the values that a layer of latent attention (MLA) caches for a token, or 0 without MLA."""
        if not self.count("kv_lora_rank"):
            return 0
        return self.count("kv_lora_rank") + self.count("qk_rope_head_dim")

    def count(self, name: str) -> int:
        """Returns an optional size, or 0 if the config has none. Of a list with one for each layer, the largest."""
        value = self.fields.raw.get(name)
        values = value if isinstance(value, list) else [value]
        return max((each for each in values if type(each) is int and each > 0), default=0)

    def at_layer(self, name: str, layer: int) -> Any:
        """Returns the layer's entry in a field that lists one for each layer, or None if there is none."""
        entries = self.fields.raw.get(name)
        if isinstance(entries, list) and layer < len(entries):
            return entries[layer]
        return None

    def compression(self, layer: int) -> int | None:
        """Returns how many tokens share one of DeepSeek V4's compressed entries in this layer.

        That is 0 for a layer that has only its window, and None for a model without such a cache.
        """
        ratio = self.at_layer("compress_ratios", layer)
        if type(ratio) is int:
            return max(0, ratio)
        rates = self.fields.get("compress_rates", dict[str, int], None)
        if rates is None:
            return None
        return max(0, int(rates.get(str(self.at_layer("layer_types", layer)), 0)))

    def window(self, layer: int) -> int | None:
        """Returns the most tokens that the layer attends to, by a sliding window or a chunk, or None for all."""
        sliding_window = self.count("sliding_window") or None
        chunk_size = self.count("attention_chunk_size") or None
        if self.compression(layer) is not None:
            return sliding_window

        layer_type = self.at_layer("layer_types", layer)
        if layer_type == "chunked_attention":
            return chunk_size
        if layer_type:
            return sliding_window if layer_type in _WINDOWED_LAYER_TYPES else None

        if chunk_size:
            return chunk_size if self._is_chunked(layer) else None
        full_interval = self.count("sliding_window_pattern")
        if full_interval and (layer + 1) % full_interval == 0:
            return None
        is_off_by_default = "max_window_layers" in self.fields.raw  # as in Qwen
        return sliding_window if self.fields.flag("use_sliding_window", not is_off_by_default) else None

    def _is_chunked(self, layer: int) -> bool:
        """Returns whether a layer of Llama 4 attends in chunks, which its layers with rotary positions do."""
        has_rope = self.at_layer("no_rope_layers", layer)
        if has_rope is None:
            return (layer + 1) % _LLAMA4_FULL_INTERVAL != 0
        return bool(has_rope)
