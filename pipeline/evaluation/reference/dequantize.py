"""The float weights that a quantized folder stands for.

It reads the folder's config for itself, and unpacks by other means than the converter does.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_BESIDE_WEIGHTS = {"qzeros", "scales", "g_idx"}
_EXPERT = re.compile(
    r"(?P<layer>.*\.)(?:mlp|block_sparse_moe)\.experts\.(?P<index>\d+)\.(?P<matrix>\w+)\.(?P<kind>\w+)"
)
_MIXTRAL_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word holds, from its lowest bits


class Dequantizer:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        groups = (config.get("config_groups") or {}).values()
        self._weights: dict[str, Any] = next((group["weights"] for group in groups if group.get("weights")), {})
        self._layout = _word_layout(config)
        self.restored: set[str] = set()

    @staticmethod
    def of(folder: Path, inline: dict[str, Any] | None) -> "Dequantizer | None":
        if inline:
            side = json.loads(file.read_bytes()) if (file := folder / "quantize_config.json").is_file() else {}
            return Dequantizer({key: side[key] for key in side.keys() & {"checkpoint_format", "format"}} | inline)
        for name, method in _SIDE_FILES.items():
            if (folder / name).is_file():
                side = json.loads((folder / name).read_bytes())
                return Dequantizer({"quant_method": method} | side.get("quantization", side))
        return None

    def dequantized(self, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        modules: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in state.items():
            module, _, kind = key.rpartition(".")
            modules[module][kind] = tensor
        for key, tensor in state.items():
            module, _, kind = key.rpartition(".")
            if kind.endswith(("_proj_blocks", "_proj_scales")):
                if (name := key.removesuffix("_blocks")) != key:
                    yield name, _mxfp4(tensor, state[f"{name}_scales"])
            elif kind in ("qweight", "weight_packed") or (kind == "weight" and tensor.element_size() == 1):
                self.restored.add(f"{module}.weight")
                yield f"{module}.weight", self._weight(modules[module]).contiguous()
            elif not _is_quantization_detail(kind):
                yield key, tensor

    def _weight(self, own: dict[str, Any]) -> Any:
        if "qweight" not in own:
            return self._scaled(own)
        return self._awq(own) if self._layout == "awq" else self._gptq(own)

    def _gptq(self, own: dict[str, Any]) -> Any:
        config, scales = self._config, own["scales"].float()
        bits, size = config.get("bits", 4), config.get("group_size", 128)
        levels, zeros = _fields(own["qweight"], bits), _fields(own["qzeros"].T, bits).T[:, : scales.shape[1]]
        if self._layout != "gptq_v2":
            zeros = (zeros + 1) % 2**bits
        groups = own.get("g_idx", torch.arange(len(levels)) // (size if size > 0 else len(levels))).long()
        return ((levels[: len(groups)] - zeros[groups]) * scales[groups]).T

    def _awq(self, own: dict[str, Any]) -> Any:
        def by_output(words: Any) -> Any:
            values = torch.empty(len(words), 8 * words.shape[1])
            for place, output in enumerate(_AWQ_OUTPUTS):
                values[:, output::8] = (words >> 4 * place) & 15
            return values

        levels, zeros, scales = by_output(own["qweight"]), by_output(own["qzeros"]), own["scales"].float()
        size = self._config.get("group_size", self._config.get("q_group_size", 128))
        groups = torch.arange(len(levels)) // (size if size > 0 else len(levels))
        return ((levels - zeros[groups]) * scales[groups]).T

    def _scaled(self, own: dict[str, Any]) -> Any:
        """compressed-tensors, and every kind of FP8."""
        bits, zeros = self._weights.get("num_bits", 8), own.get("weight_zero_point")
        if "weight_packed" in own:
            levels = _fields(own["weight_packed"].T, bits).T[:, : own["weight_shape"][1]] - 2 ** (bits - 1)
        else:
            levels = own["weight"].float()
        outputs, inputs = levels.shape
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _fields(zeros, bits)[:outputs] - 2 ** (bits - 1)
        block = self._config.get("weight_block_size") or self._weights.get("block_structure")
        if str(self._config.get("quant_algo")).upper() in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
            block = [self._config.get("group_size") or 128] * 2
        height, width = block or (1, max(self._weights.get("group_size") or 0, 0) or inputs)
        groups = own.get("weight_g_idx", torch.arange(inputs) // width).long()

        def spread(values: Any) -> Any:
            if values.numel() == 1:
                return values.float().item()
            return values.float().reshape(len(values), -1)[torch.arange(outputs) // height][:, groups]

        scales = spread(own["weight_scale" if "weight_scale" in own else "weight_scale_inv"])
        return (levels if zeros is None else levels - spread(zeros)) * scales


def is_renamed_expert(model_type: str, key: str) -> bool:
    """Whether the tensor is an expert's, under a name that transformers does not load for this family."""
    if model_type not in ("mixtral", "gpt_oss") or not (match := _EXPERT.fullmatch(key)):
        return False
    return ".block_sparse_moe." not in key or match["matrix"] in _MIXTRAL_MATRICES


def standardize_experts(model_type: str, state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with its experts as transformers publishes them, since quantizers save them in other ways.

    The state must hold floats, and all of a layer's experts or none.
    """
    if not any(is_renamed_expert(model_type, key) for key in state):
        return state
    experts = {key: match for key in state if (match := _EXPERT.fullmatch(key))}
    rest = {key: tensor for key, tensor in state.items() if key not in experts}
    if model_type == "mixtral":
        renamed = {key.replace(".mlp.gate.", ".block_sparse_moe.gate."): tensor for key, tensor in rest.items()}
        for key, match in experts.items():
            matrix = _MIXTRAL_MATRICES.get(match["matrix"], match["matrix"])
            renamed[f"{match['layer']}block_sparse_moe.experts.{match['index']}.{matrix}.{match['kind']}"] = state[key]
        return renamed

    count = 1 + max(int(match["index"]) for match in experts.values())
    for block in {f"{match['layer']}mlp.experts" for match in experts.values()}:
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            # gpt-oss keeps the outputs on the last axis, with those of gate and up taking turns.
            gate, up, down = (
                torch.stack([state[f"{block}.{index}.{matrix}.{kind}"].t() for index in range(count)])
                for matrix in ("gate_proj", "up_proj", "down_proj")
            )
            rest[f"{block}.gate_up_proj{suffix}"] = torch.stack([gate, up], dim=-1).flatten(-2)
            rest[f"{block}.down_proj{suffix}"] = down
    return rest


def _is_quantization_detail(kind: str) -> bool:
    """Whether the tensor serves only to unpack a weight, or to round activations or the KV cache."""
    return kind in _BESIDE_WEIGHTS or kind.startswith(("weight_", "input_")) or kind.endswith(("_scale", "_zero_point"))


def _word_layout(config: dict[str, Any]) -> str:
    """Returns how `qweight` and `qzeros` are packed: as awq, gptq or gptq_v2."""
    method = str(config.get("quant_method")).lower()
    if method == "auto-round":
        packer = config.get("packing_format") or "gptq"
        if packer.endswith("awq"):
            return "awq"
        return "gptq" if packer.endswith("gptq") else "gptq_v2"
    if method == "awq":
        return "awq"
    return str(config.get("checkpoint_format", config.get("format", "gptq")))


def _mxfp4(blocks: Any, scales: Any) -> Any:
    """A code is a sign, two bits of exponent and one of mantissa. The result is [experts, in, out], as floats are."""
    codes = torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(-2)
    exponent, mantissa = (codes // 2 % 4).float(), codes % 2 / 2
    values = torch.where(exponent > 0, (1 + mantissa) * 2 ** (exponent - 1), mantissa) * (1 - 2 * (codes // 8).float())
    return (values * 2 ** (scales.float() - 127)[..., None]).flatten(-2).transpose(1, 2).contiguous()


def _fields(words: Any, bits: int) -> Any:
    """Each column of words is one long number, cut into fields from its low end."""
    unsigned = torch.nn.functional.pad(words.long() & 0xFFFFFFFF, (0, 0, 0, 1))
    pairs = unsigned[:-1] | (unsigned[1:] & 0xFF) << 32
    starts = torch.arange(32 * len(words) // bits) * bits
    return (pairs[starts // 32] >> (starts % 32)[:, None] & 2**bits - 1).float()
