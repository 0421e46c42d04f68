"""How a model is quantized, by its own account."""

from typing import Any, NamedTuple

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder

MODELOPT_CONFIG = "hf_quant_config.json"
# Where the first releases of AutoGPTQ and AutoAWQ put it.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OTHER_KEYS = ("quantization", "compression_config")  # MLX's, and that of compressed-tensors' first releases
_Section = dict[str, Any]


class DeclaredQuantization(NamedTuple):
    method: str
    fields: Fields

    @property
    def algo(self) -> str:
        """TensorRT-LLM's name for it. One that it has no name for keeps its own, in lower case."""
        if self.method == "modelopt":
            algo: str = self.fields.get("quant_algo", str, self.method)
            return "FP8_BLOCK_SCALES" if algo == "fp8_pb_wo" else algo
        if self.method == "fp8" and self.fields.raw.get("weight_block_size") == [128, 128]:
            return "FP8_BLOCK_SCALES"
        if self.method == "compressed-tensors" and _is_fp8_by_channel_and_token(self.fields):
            return "FP8_PER_CHANNEL_PER_TOKEN"
        return self.method

    @property
    def has_float_weights(self) -> bool:
        """Whether only activations or the KV cache are quantized, so that the weights are an ordinary model's."""
        if self.method == "modelopt":
            return not self.fields.get("quant_algo", str, None)
        return self.method == "compressed-tensors" and _is_plain(self.fields) and not weight_groups(self.fields)

    @property
    def fp8_kv_cache(self) -> bool:
        scheme = self.fields.get("kv_cache_scheme", _Section | str, {})
        asked = self.fields.get("kv_cache_quant_algo", str, scheme)
        return bool(
            asked == "FP8" or (isinstance(asked, dict) and (asked.get("type"), asked.get("num_bits")) == ("float", 8))
        )


def declared_quantization(config: Fields, folder: Folder | None) -> DeclaredQuantization | None:
    """Returns the folder's quantization config, or None if it has none."""
    for name in _OTHER_KEYS:
        if config.get(name, Any, None) is not None:
            raise Refused(f"{config.cite(name)} is a quantization that no backend reads. Give the unquantized model.")
    inline = config.get("quantization_config", _Section, None)
    if folder and MODELOPT_CONFIG in folder.files:
        whole = Fields(folder.json(MODELOPT_CONFIG), f"{MODELOPT_CONFIG} of {folder.name}")
        fields = Fields(whole.get("quantization", _Section), whole.where)
        is_quantized = fields.get("quant_algo", str, None) or fields.get("kv_cache_quant_algo", str, None)
        return DeclaredQuantization("modelopt", fields) if is_quantized else None
    if inline:
        fields = Fields(_with_side_format(inline, folder), f"quantization_config in {config.where}")
        return DeclaredQuantization(fields.get("quant_method", str, "unnamed").lower(), fields)
    for file, method in _SIDE_FILES.items():
        if folder and file in folder.files:
            fields = Fields(folder.json(file), f"{file} of {folder.name}")
            return DeclaredQuantization(fields.get("quant_method", str, method).lower(), fields)
    return None


def _with_side_format(inline: _Section, folder: Folder | None) -> _Section:
    """GPTQ's two formats differ only in a zero point's offset, and either file may be the one that says which."""
    if not folder or "quantize_config.json" not in folder.files:
        return inline
    ours, side = (
        each.get("checkpoint_format", each.get("format")) for each in (inline, folder.json("quantize_config.json"))
    )
    if ours and side and ours != side:
        raise Refused(
            f"{folder.name} is in the format {ours} by config.json, but {side} by quantize_config.json. Mend one."
        )
    return inline | {"checkpoint_format": side} if side and not ours else inline


def _config_groups(fields: Fields) -> dict[str, Fields]:
    groups = fields.get("config_groups", dict[str, _Section], {})
    return {name: Fields(group, f"{name} of {fields.where}") for name, group in groups.items()}


def weight_groups(fields: Fields) -> dict[str, Fields]:
    """Returns the groups that quantize weights. The others quantize only activations, such as attention's inputs."""
    return {name: group for name, group in _config_groups(fields).items() if group.get("weights", _Section, None)}


def _is_plain(fields: Fields) -> bool:
    """Whether a compressed-tensors model has neither rotations nor a sparse format."""
    is_dense = fields.section("sparsity_config").get("format", str, "dense") == "dense"
    return is_dense and not fields.get("transform_config", Any, None)


def _is_fp8_by_channel_and_token(fields: Fields) -> bool:
    """TensorRT-LLM takes group_0's scheme for the whole model, so every group must have that scheme."""
    groups = _config_groups(fields)
    schemes = []
    for group in groups.values():
        weights, inputs = group.section("weights").raw, group.section("input_activations").raw
        schemes.append((weights.get("type"), weights.get("num_bits"), weights.get("strategy"), inputs.get("strategy")))
    is_uniform = all(scheme == ("float", 8, "channel", "token") for scheme in schemes)
    return "group_0" in groups and is_uniform and _is_plain(fields)
