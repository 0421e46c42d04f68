"""What a layer keeps of earlier tokens: a KV cache that grows with them, or a state of fixed size."""

from collections.abc import Sequence

from msgspec.structs import replace

from pipeline.models.inventory.decoder_config import DecoderConfig
from pipeline.models.inventory.listing import ListedTensor
from pipeline.spec.sizes import LayerSizes

# The names that publishers give attention's projections.
KEYS = ("k_proj", "wk", "key")
VALUES = ("v_proj", "wv", "value")
OUTPUTS = ("o_proj", "out_proj", "wo", "dense", "c_proj", "o_b_proj", "wo_b")
_FUSED = ("qkv_proj", "query_key_value", "c_attn", "W_pack", "Wqkv", "wqkv")

_HALF_BYTES = 2
_FLOAT32_BYTES = 4
_STATE_DTYPE_FIELDS = ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")


def with_attention(layer: LayerSizes, config: DecoderConfig, index: int, tensors: Sequence[ListedTensor]) -> LayerSizes:
    """Returns the layer with the width, the window and the cache of its attention, which has these tensors."""
    own = [tensor for tensor in tensors if "indexer" not in tensor.name]
    indexer_values = config.count("index_head_dim") if len(own) < len(tensors) else 0
    layer = replace(layer, window=config.window(index))

    compression = config.compression(index)
    if compression is not None:  # one vector is both key and value, for every head
        return replace(
            layer,
            attention_width=config.num_heads * config.head_size,
            kv_values=config.head_size,
            kv_split="replicated",
            extra_kv_values=(config.head_size + indexer_values) // compression if compression else 0,
        )

    width = _channels(config, own, OUTPUTS) or config.num_heads * config.head_size
    layer = replace(layer, attention_width=width, extra_kv_values=indexer_values)
    if config.latent_size:
        blocks = sum(tensor.leaf == "kv_b_proj" and tensor.is_matrix for tensor in own)  # LongCat has two in a layer
        return replace(layer, kv_values=max(1, blocks) * config.latent_size, kv_split="replicated")
    if index >= config.num_layers - config.count("num_kv_shared_layers"):  # it reads an earlier layer's cache
        return layer

    keys = _channels(config, own, KEYS)
    if not keys:
        fused_kv_values = max(0, _channels(config, own, _FUSED) - width)
        return replace(layer, kv_values=fused_kv_values or 2 * config.num_kv_heads * config.head_size)

    values = _channels(config, own, VALUES) or keys  # Gemma 4 computes both from one projection, and caches both
    num_kv_heads = values * config.num_heads // width
    if num_kv_heads != config.num_kv_heads:
        layer = replace(layer, num_kv_heads=num_kv_heads)
    return replace(layer, kv_values=keys + values)


def state_bytes(config: DecoderConfig, tensors: Sequence[ListedTensor]) -> int:
    """Returns the bytes of one sequence's state in a recurrent module, as vLLM keeps it in a 16-bit model.

    A convolution keeps its last inputs. The recurrence keeps a vector for each channel of its output.
    """
    kernels = [tensor for tensor in tensors if "conv" in tensor.leaf and len(tensor.shape) == 3]
    conv_values = sum(kernel.shape[0] * (kernel.shape[-1] - 1) for kernel in kernels)

    kda_head_size = config.fields.section("linear_attn_config").size("head_dim", 0) or config.count("linear_head_dim")
    state_size = kda_head_size or config.count("state_size")
    if not kernels:  # plain linear attention
        state_size = state_size or config.head_size
    is_float32 = kda_head_size or any(config.fields.raw.get(name) == "float32" for name in _STATE_DTYPE_FIELDS)
    value_bytes = _FLOAT32_BYTES if is_float32 else _HALF_BYTES
    return _HALF_BYTES * conv_values + value_bytes * state_size * _channels(config, tensors, OUTPUTS)


def _channels(config: DecoderConfig, tensors: Sequence[ListedTensor], leaves: Sequence[str]) -> int:
    """Returns the other side of the projection from or to the hidden state that has one of these names, or 0."""
    weights = (tensor.weights for tensor in tensors if tensor.leaf in leaves and tensor.is_matrix)
    return next(weights, 0) // config.hidden_size
