"""The quantization that a model's config files declare."""

from typing import Any, NamedTuple

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder

MODELOPT_CONFIG = "hf_quant_config.json"
_AUTOGPTQ_CONFIG = "quantize_config.json"
# Where the first releases of AutoGPTQ and AutoAWQ put the config, and the method that each file implies.
_SIDE_FILES = {_AUTOGPTQ_CONFIG: "gptq", "quant_config.json": "awq"}
_UNSUPPORTED_KEYS = ("quantization", "compression_config")  # the keys of MLX and of early compressed-tensors


class DeclaredQuantization(NamedTuple):
    """A model's quantization config, whether or not the converter can read its weights."""

    method: str  # quant_method, in lower case
    fields: Fields

    @property
    def algo(self) -> str:
        """Returns TensorRT-LLM's name for the scheme, or else the method's own name."""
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
        """Returns whether only activations or the KV cache are quantized, so that the weights are ordinary floats."""
        if self.method == "modelopt":
            return not self.fields.get("quant_algo", str, None)
        if self.method == "compressed-tensors":
            return _is_dense_and_unrotated(self.fields) and not weight_groups(self.fields)
        return False

    @property
    def activation_precisions(self) -> set[str]:
        """Returns the types, such as "int8" or "fp4", to which a compressed-tensors config rounds layers' inputs."""
        if self.method != "compressed-tensors":
            return set()
        precisions = set()
        for group in _config_groups(self.fields).values():
            inputs = group.section("input_activations")
            if inputs.raw:
                number_type = "fp" if inputs.get("type", str, "int") == "float" else "int"
                precisions.add(f"{number_type}{inputs.size('num_bits', 8)}")
        return precisions

    @property
    def fp8_kv_cache(self) -> bool:
        """Returns whether the config asks for an FP8 KV cache."""
        scheme = self.fields.get("kv_cache_scheme", dict[str, Any] | str, {})
        scheme = self.fields.get("kv_cache_quant_algo", str, scheme)
        if isinstance(scheme, dict):
            return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return bool(scheme == "FP8")


def declared_quantization(config: Fields, folder: Folder | None) -> DeclaredQuantization | None:
    """Returns the model's quantization config, from config.json or a file beside it, or None if it has none.

    Raises Refused for a kind of config that no backend reads.
    """
    for name in _UNSUPPORTED_KEYS:
        if config.get(name, Any, None) is not None:
            raise Refused(f"{config.cite(name)} is a quantization that no backend reads. Give the unquantized model.")

    inline = config.get("quantization_config", dict[str, Any], None)
    inline = inline or config.section("text_config").get("quantization_config", dict[str, Any], None)
    if folder and MODELOPT_CONFIG in folder.files:
        return _read_modelopt_file(folder)
    if inline:
        fields = Fields(_with_checkpoint_format(inline, folder), f"quantization_config in {config.where}")
        return DeclaredQuantization(fields.get("quant_method", str, "unnamed").lower(), fields)
    for file, method in _SIDE_FILES.items():
        if folder and file in folder.files:
            fields = Fields(folder.json(file), f"{file} of {folder.name}")
            return DeclaredQuantization(fields.get("quant_method", str, method).lower(), fields)
    return None


def _read_modelopt_file(folder: Folder) -> DeclaredQuantization | None:
    """Returns what Model Optimizer's own file declares, or None if it quantizes nothing."""
    file = Fields(folder.json(MODELOPT_CONFIG), f"{MODELOPT_CONFIG} of {folder.name}")
    fields = Fields(file.get("quantization", dict[str, Any]), file.where)
    if fields.get("quant_algo", str, None) or fields.get("kv_cache_quant_algo", str, None):
        return DeclaredQuantization("modelopt", fields)
    return None


def _with_checkpoint_format(inline: dict[str, Any], folder: Folder | None) -> dict[str, Any]:
    """Returns config.json's quantization config, with the format that only AutoGPTQ's own file may state.

    GPTQ's two formats differ only in a zero point's offset, so the tensors cannot tell which one they are in. Raises
    Refused if the two files name different formats.
    """
    if not folder or _AUTOGPTQ_CONFIG not in folder.files:
        return inline
    inline_format = _stated_format(inline)
    side_format = _stated_format(folder.json(_AUTOGPTQ_CONFIG))
    if not side_format or side_format == inline_format:
        return inline
    if inline_format:
        raise Refused(
            f"{folder.name} is in the format {inline_format} by config.json, but {side_format} by {_AUTOGPTQ_CONFIG}. "
            "Correct one of them."
        )
    return inline | {"checkpoint_format": side_format}


def _stated_format(gptq_config: dict[str, Any]) -> Any:
    """Returns the format that a GPTQ config names under either of its two keys, or None."""
    return gptq_config.get("checkpoint_format", gptq_config.get("format"))


def _config_groups(fields: Fields) -> dict[str, Fields]:
    """Returns compressed-tensors' config_groups, by name."""
    groups = fields.get("config_groups", dict[str, dict[str, Any]], {})
    return {name: Fields(group, f"{name} of {fields.where}") for name, group in groups.items()}


def weight_groups(fields: Fields) -> dict[str, Fields]:
    """Returns the config_groups that quantize weights. The others quantize only activations, such as attention's."""
    return {name: group for name, group in _config_groups(fields).items() if group.get("weights", dict[str, Any], None)}


def _is_dense_and_unrotated(fields: Fields) -> bool:
    """Returns whether a compressed-tensors model has neither a sparse format nor rotations."""
    is_dense = fields.section("sparsity_config").get("format", str, "dense") == "dense"
    return is_dense and not fields.get("transform_config", Any, None)


def _is_fp8_by_channel_and_token(fields: Fields) -> bool:
    """Returns whether a compressed-tensors model has FP8 weights scaled by channel, and inputs scaled by token.

    TensorRT-LLM takes group_0's scheme for the whole model, so every group must have that scheme.
    """
    groups = _config_groups(fields)
    schemes = []
    for group in groups.values():
        weights = group.section("weights").raw
        inputs = group.section("input_activations").raw
        schemes.append((weights.get("type"), weights.get("num_bits"), weights.get("strategy"), inputs.get("strategy")))
    is_uniform = all(scheme == ("float", 8, "channel", "token") for scheme in schemes)
    return "group_0" in groups and is_uniform and _is_dense_and_unrotated(fields)
