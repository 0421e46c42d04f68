"""ChatGLM2, 3 and GLM-4: grouped queries, a fused MLP, and rotary pairs of neighbours on half of each head."""

from typing import Any

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.parts import Naming
from pipeline.spec.model import ModelSpec, Rope, RopeScaling

ARCHITECTURES: tuple[str, ...] = ("ChatGLMModel", "ChatGLMForConditionalGeneration", "ChatGLMForCausalLM")
VARIANTS: tuple[str, ...] = ("chatglm2", "chatglm3", "glm4")

_GLM4_VOCAB_SIZE = 151_552


def describe(fields: Fields, variant: str | None) -> ModelSpec:
    """Returns the decoder that the config describes."""
    if "position_encoding_2d" in fields.raw:
        raise Refused(f"{fields.where} is the first ChatGLM, which is not supported. Use ChatGLM2 or 3.")
    if fields.raw.get("quantization_bit"):
        raise Refused(f"{fields.cite('quantization_bit')}: already quantized. Give the unquantized model.")
    fields.require(
        rmsnorm=True,
        post_layer_norm=True,
        original_rope=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=None,
        tie_word_embeddings=False,
    )
    # These choose kernels and precision. The layer scaling is undone before the softmax.
    fields.ignore("apply_query_key_layer_scaling", "attention_softmax_in_fp32", "bias_dropout_fusion")
    fields.ignore("fp32_residual_connection", "quantization_bit", "prefix_projection", "vocab_size")
    fields.ignore("multi_query_group_num", "num_hidden_layers")

    num_heads = fields.size("num_attention_heads")
    head_size = fields.size("kv_channels", 128)
    is_grouped = fields.flag("multi_query_attention", False)
    rope_ratio = fields.number("rope_ratio", 1.0)
    variant = variant or _detect_variant(fields)
    return ModelSpec(
        family="chatglm",
        variant=variant,
        vocab_size=fields.size("padded_vocab_size"),
        hidden_size=fields.size("hidden_size"),
        intermediate_size=fields.size("ffn_hidden_size"),
        num_layers=fields.layer_count("num_layers"),
        num_heads=num_heads,
        num_kv_heads=fields.size("multi_query_group_num", 1) if is_grouped else num_heads,
        head_size=head_size,
        max_positions=fields.size("seq_length", 2048),
        norm_eps=fields.number("layernorm_epsilon", 1e-5),
        mlp="fused",
        rope=_rope(variant, rope_ratio, head_size),
        qkv_bias=fields.flag("add_qkv_bias", False),
    )


def _rope(variant: str, rope_ratio: float, head_size: int) -> Rope:
    """Returns the rotary embedding. `rope_ratio` stretches positions in version 2, and raises the base after that."""
    if variant != "chatglm2":
        return Rope(10_000 * rope_ratio, head_size // 2, interleaved=True)
    scaling = RopeScaling("linear", rope_ratio) if rope_ratio != 1 else None
    return Rope(10_000.0, head_size // 2, interleaved=True, scaling=scaling)


def _detect_variant(fields: Fields) -> str:
    """Returns the variant, mainly from the tokenizer, since the configs are alike. Raises Refused if nothing tells.

    GLM-4 has another tokenizer, and version 2 has no role tokens.
    """
    tokenizer = fields.sibling_text("tokenization_chatglm.py") + fields.sibling_text("tokenizer_config.json")
    if "ChatGLM4Tokenizer" in tokenizer or fields.size("padded_vocab_size") == _GLM4_VOCAB_SIZE:
        return "glm4"
    if "<|user|>" in tokenizer:
        return "chatglm3"
    if "[Round " in tokenizer:
        return "chatglm2"
    saved_from = str(fields.raw.get("_name_or_path", "")).lower()
    named = [variant for variant in VARIANTS if variant in saved_from]
    if len(named) == 1:
        return named[0]
    raise Refused(
        f"{fields.where} fits both ChatGLM2 and ChatGLM3, which differ in their chat format and rope_ratio, and the "
        "folder does not say which this is. Set model.variant=chatglm2 or model.variant=chatglm3."
    )


def naming(model: ModelSpec) -> Naming:
    """Returns the names of the model's tensors in its published files."""
    return Naming(
        prefix="transformer.",
        layer="encoder.layers",
        outer={"embedding.word_embeddings": "embedding", "encoder.final_layernorm": "final_norm"},
        inner={
            "input_layernorm": "attention_norm",
            "self_attention.query_key_value": "q k v",
            "self_attention.dense": "dense",
            "post_attention_layernorm": "mlp_norm",
            "mlp.dense_h_to_4h": "fc gate",
            "mlp.dense_4h_to_h": "proj",
        },
        head="transformer.output_layer",
    )


def checkpoint_config(model: ModelSpec) -> dict[str, Any]:
    """Returns the family's own fields in a TensorRT-LLM checkpoint's config.json."""
    return {
        "architecture": "ChatGLMForCausalLM",
        "chatglm_version": model.variant,
        "hidden_act": "swiglu",
        "rotary_pct": model.rope.width / model.head_size if model.rope else None,
        "rmsnorm": True,
        "add_qkv_bias": model.qkv_bias,
        "add_bias_linear": False,
        "apply_query_key_layer_scaling": False,
    }
