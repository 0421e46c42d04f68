"""Turns the tensors of a quantized folder into the float weights that they stand for.

It reads the folder's config for itself, and unpacks by other means than the converter does.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_METHOD_BY_CONFIG_FILE = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_EXPERT_KEY = re.compile(
    r"(?P<layer>.*\.)(?:mlp|block_sparse_moe)\.experts\.(?P<index>\d+)\.(?P<matrix>\w+)\.(?P<kind>\w+)"
)
_MIXTRAL_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_AWQ_OUTPUT_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the outputs that a 32-bit word holds, from its lowest bits


class Dequantizer:
    """Unpacks GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 weights, as a folder's config describes them."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.dequantized_keys: set[str] = set()  # the names of the [out, in] matrices that `dequantize` has unpacked
        self._config = config
        self._word_layout = _find_word_layout(config)
        # compressed-tensors describes its weights in a group of the config.
        groups = (config.get("config_groups") or {}).values()
        self._weights_config: dict[str, Any] = next((group["weights"] for group in groups if group.get("weights")), {})

    @staticmethod
    def for_folder(folder: Path, quantization_config: dict[str, Any] | None) -> "Dequantizer | None":
        """Returns the folder's dequantizer, or None if it is not quantized. `quantization_config` is config.json's."""
        if quantization_config:
            gptq_file = folder / "quantize_config.json"
            gptq_config = json.loads(gptq_file.read_bytes()) if gptq_file.is_file() else {}
            formats = {key: gptq_config[key] for key in ("checkpoint_format", "format") if key in gptq_config}
            return Dequantizer(formats | quantization_config)

        for name, method in _METHOD_BY_CONFIG_FILE.items():
            if (folder / name).is_file():
                config = json.loads((folder / name).read_bytes())
                return Dequantizer({"quant_method": method} | config.get("quantization", config))
        return None

    def dequantize(self, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields each tensor with its name, unpacked if it is quantized. Scales and zero points are left out.

        The names of the linear layers' weights that it unpacks are added to `dequantized_keys`.
        """
        tensors_by_module: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in state.items():
            module, _, kind = key.rpartition(".")
            tensors_by_module[module][kind] = tensor

        for key, tensor in state.items():
            module, _, kind = key.rpartition(".")
            is_quantized = kind in ("qweight", "weight_packed") or (kind == "weight" and tensor.element_size() == 1)
            if kind.endswith("_proj_blocks"):
                name = key.removesuffix("_blocks")
                yield name, _dequantize_mxfp4(tensor, state[f"{name}_scales"])
            elif is_quantized:
                self.dequantized_keys.add(f"{module}.weight")
                yield f"{module}.weight", self._dequantize_module(tensors_by_module[module]).contiguous()
            elif not _is_quantization_parameter(kind):
                yield key, tensor

    def _dequantize_module(self, tensors: dict[str, Any]) -> Any:
        """Returns a linear layer's weight as [out, in]. The keys of `tensors` are names such as "qweight"."""
        if "qweight" not in tensors:
            return self._dequantize_scaled(tensors)
        if self._word_layout == "awq":
            return self._dequantize_awq(tensors)
        return self._dequantize_gptq(tensors)

    def _dequantize_gptq(self, tensors: dict[str, Any]) -> Any:
        """Returns the weight of a GPTQ layer, whose words hold consecutive inputs."""
        bits = self._config.get("bits", 4)
        scales = tensors["scales"].float()
        levels = _unpack_columns(tensors["qweight"], bits)
        zeros = _unpack_columns(tensors["qzeros"].T, bits).T[:, : scales.shape[1]]
        if self._word_layout != "gptq_v2":  # the first format stores each zero point less one
            zeros = (zeros + 1) % 2**bits

        default_groups = _group_of_each_input(len(levels), self._config.get("group_size", 128))
        groups = tensors.get("g_idx", default_groups).long()
        return ((levels[: len(groups)] - zeros[groups]) * scales[groups]).T

    def _dequantize_awq(self, tensors: dict[str, Any]) -> Any:
        """Returns the weight of an AWQ layer, whose words hold eight outputs each."""
        levels = _unpack_awq(tensors["qweight"])
        zeros = _unpack_awq(tensors["qzeros"])
        scales = tensors["scales"].float()
        group_size = self._config.get("group_size", self._config.get("q_group_size", 128))
        groups = _group_of_each_input(len(levels), group_size)
        return ((levels - zeros[groups]) * scales[groups]).T

    def _dequantize_scaled(self, tensors: dict[str, Any]) -> Any:
        """Returns the weight of a layer in compressed-tensors, or in any kind of FP8."""
        bits = self._weights_config.get("num_bits", 8)
        offset = 2 ** (bits - 1)  # packed values are stored unsigned
        if "weight_packed" in tensors:
            unsigned = _unpack_columns(tensors["weight_packed"].T, bits).T
            levels = unsigned[:, : tensors["weight_shape"][1]] - offset
        else:
            levels = tensors["weight"].float()
        num_outputs, num_inputs = levels.shape

        zeros = tensors.get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack_columns(zeros, bits)[:num_outputs] - offset

        block_height, block_width = self._scale_block_shape(num_inputs)
        block_of_row = torch.arange(num_outputs) // block_height
        block_of_column = tensors.get("weight_g_idx", torch.arange(num_inputs) // block_width).long()

        def expand_to_weights(values: Any) -> Any:
            if values.numel() == 1:
                return values.float().item()
            return values.float().reshape(len(values), -1)[block_of_row][:, block_of_column]

        if zeros is not None:
            levels = levels - expand_to_weights(zeros)
        scale_key = "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"
        return levels * expand_to_weights(tensors[scale_key])

    def _scale_block_shape(self, num_inputs: int) -> tuple[int, int]:
        """Returns the numbers of outputs and of inputs that share one scale."""
        if str(self._config.get("quant_algo")).upper() in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
            size = self._config.get("group_size") or 128
            return size, size

        block = self._config.get("weight_block_size") or self._weights_config.get("block_structure")
        if block:
            height, width = block
            return height, width
        group_size = self._weights_config.get("group_size") or 0
        return 1, group_size if group_size > 0 else num_inputs


def is_renamed_expert(model_type: str, key: str) -> bool:
    """Returns whether a tensor is an expert's, under a name that transformers does not load for this family."""
    if model_type not in ("mixtral", "gpt_oss"):
        return False
    match = _EXPERT_KEY.fullmatch(key)
    if not match:
        return False
    return ".block_sparse_moe." not in key or match["matrix"] in _MIXTRAL_MATRICES


def standardize_experts(model_type: str, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with its experts as transformers publishes them, since quantizers save them in other ways.

    The state must hold floats, and all of a layer's experts or none.
    """
    if not any(is_renamed_expert(model_type, key) for key in state):
        return state
    if model_type == "mixtral":
        return {_mixtral_name(key): tensor for key, tensor in state.items()}
    return _stack_gpt_oss_experts(state)


def _mixtral_name(key: str) -> str:
    """Returns the name that a tensor has in the published Mixtral."""
    match = _EXPERT_KEY.fullmatch(key)
    if not match:
        return key.replace(".mlp.gate.", ".block_sparse_moe.gate.")
    matrix = _MIXTRAL_MATRICES.get(match["matrix"], match["matrix"])
    return f"{match['layer']}block_sparse_moe.experts.{match['index']}.{matrix}.{match['kind']}"


def _stack_gpt_oss_experts(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with each layer's separate experts stacked into gpt-oss's fused tensors."""
    matches = {key: match for key in state if (match := _EXPERT_KEY.fullmatch(key))}
    num_experts = 1 + max(int(match["index"]) for match in matches.values())

    def stack(prefix: str, matrix: str, kind: str) -> Any:
        # gpt-oss keeps the outputs on the last axis.
        return torch.stack([state[f"{prefix}.{index}.{matrix}.{kind}"].t() for index in range(num_experts)])

    stacked = {key: tensor for key, tensor in state.items() if key not in matches}
    for prefix in {f"{match['layer']}mlp.experts" for match in matches.values()}:
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            gate = stack(prefix, "gate_proj", kind)
            up = stack(prefix, "up_proj", kind)
            stacked[f"{prefix}.gate_up_proj{suffix}"] = torch.stack([gate, up], dim=-1).flatten(-2)  # interleaved
            stacked[f"{prefix}.down_proj{suffix}"] = stack(prefix, "down_proj", kind)
    return stacked


def _is_quantization_parameter(kind: str) -> bool:
    """Returns whether a tensor serves only to unpack a weight, or to quantize activations or the KV cache."""
    return (
        kind in ("qzeros", "scales", "g_idx")
        or kind.startswith(("weight_", "input_"))
        or kind.endswith(("_scale", "_proj_scales", "_zero_point"))
    )


def _find_word_layout(config: dict[str, Any]) -> str:
    """Returns how `qweight` and `qzeros` are packed: as awq, gptq or gptq_v2."""
    method = str(config.get("quant_method")).lower()
    if method == "auto-round":
        packing_format = config.get("packing_format") or "gptq"
        if packing_format.endswith("awq"):
            return "awq"
        return "gptq" if packing_format.endswith("gptq") else "gptq_v2"
    if method == "awq":
        return "awq"
    return str(config.get("checkpoint_format", config.get("format", "gptq")))


def _group_of_each_input(num_inputs: int, group_size: int) -> Any:
    """Returns each input's group index. A size that is not positive puts all inputs in one group."""
    if group_size <= 0:
        group_size = num_inputs
    return torch.arange(num_inputs) // group_size


def _dequantize_mxfp4(blocks: Any, scales: Any) -> Any:
    """Returns MXFP4 experts as floats of the shape [experts, in, out], which unquantized ones have.

    A byte holds two codes. A code is a sign, two bits of exponent and one of mantissa. A scale is a power of two.
    """
    codes = torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(-2)
    sign = 1 - 2 * (codes // 8).float()
    exponent = (codes // 2 % 4).float()
    mantissa = codes % 2 / 2
    values = torch.where(exponent > 0, (1 + mantissa) * 2 ** (exponent - 1), mantissa) * sign
    block_scales = 2 ** (scales.float() - 127)
    return (values * block_scales[..., None]).flatten(-2).transpose(1, 2).contiguous()


def _unpack_awq(words: Any) -> Any:
    """Returns the 4-bit values of AWQ's words as floats, with eight columns for each column of words."""
    values = torch.empty(len(words), 8 * words.shape[1])
    for nibble, output in enumerate(_AWQ_OUTPUT_ORDER):
        values[:, output::8] = (words >> (4 * nibble)) & 15
    return values


def _unpack_columns(words: Any, bits: int) -> Any:
    """Returns the values in columns of 32-bit words, as floats. A column is one long number, cut from its low end."""
    unsigned = torch.nn.functional.pad(words.long() & 0xFFFFFFFF, (0, 0, 0, 1))
    # A value may straddle two words, so each word is extended by the low byte of the next.
    extended = unsigned[:-1] | ((unsigned[1:] & 0xFF) << 32)
    start_bits = torch.arange(32 * len(words) // bits) * bits
    shifted = extended[start_bits // 32] >> (start_bits % 32)[:, None]
    return (shifted & (2**bits - 1)).float()
