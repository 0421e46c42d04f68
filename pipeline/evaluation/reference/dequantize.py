"""The float weights that a quantized folder stands for.

It reads the folder's config for itself, and unpacks by other means than the converter does.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_BESIDE_WEIGHTS = {"qzeros", "scales", "g_idx", "k_scale", "v_scale", "kv_scale", "output_scale"}
_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word holds, from its lowest bits


class Scheme:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        groups = list((config.get("config_groups") or {}).values())
        self._weights = groups[0]["weights"] if groups else {}
        self.restored: set[str] = set()

    @staticmethod
    def of(folder: Path, inline: dict[str, Any] | None) -> "Scheme | None":
        if inline:
            side = json.loads(file.read_bytes()) if (file := folder / "quantize_config.json").is_file() else {}
            return Scheme({key: side[key] for key in side.keys() & {"checkpoint_format", "format"}} | inline)
        for name, method in _SIDE_FILES.items():
            if (folder / name).is_file():
                return Scheme({"quant_method": method} | json.loads((folder / name).read_bytes()))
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
            elif kind not in _BESIDE_WEIGHTS and not kind.startswith(("weight_", "input_")):
                yield key, tensor

    def _weight(self, own: dict[str, Any]) -> Any:
        if "qweight" not in own:
            return self._scaled(own)
        return self._awq(own) if self._config["quant_method"].lower() == "awq" else self._gptq(own)

    def _gptq(self, own: dict[str, Any]) -> Any:
        config, scales = self._config, own["scales"].float()
        bits, size = config.get("bits", 4), config.get("group_size", 128)
        levels, zeros = _fields(own["qweight"], bits), _fields(own["qzeros"].T, bits).T[:, : scales.shape[1]]
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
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
        height, width = block or (1, max(self._weights.get("group_size") or 0, 0) or inputs)
        groups = own.get("weight_g_idx", torch.arange(inputs) // width).long()

        def spread(values: Any) -> Any:
            if values.numel() == 1:
                return values.float().item()
            return values.float().reshape(len(values), -1)[torch.arange(outputs) // height][:, groups]

        scales = spread(own["weight_scale" if "weight_scale" in own else "weight_scale_inv"])
        return (levels if zeros is None else levels - spread(zeros)) * scales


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
