"""Tiny models, quantized and packed as each tool publishes them. test_makers.py holds these packers to the tools."""

import copy
import json
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import tiny

FP8 = torch.float8_e4m3fn


def words(values, bits):
    """Each row as one long number with its first value lowest, cut into int32."""
    digits = (values.numpy().astype(np.int64)[..., None] >> np.arange(bits)) & 1
    digits = digits.reshape(len(values), -1).astype(np.uint8)
    octets = np.packbits(np.pad(digits, ((0, 0), (0, -digits.shape[1] % 32))), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(octets).view(np.int32))


@dataclass
class Integers:
    """Rounds to the nearest level."""

    bits: int = 4
    size: int | None = 32
    symmetric: bool = True
    reordered: bool = False

    def round(self, weight):
        inputs, top = weight.shape[1], 2**self.bits - 1
        groups = torch.arange(inputs) // (self.size or inputs)
        groups = groups[torch.randperm(inputs)] if self.reordered else groups
        members = [weight[:, groups == group] for group in range(groups.max() + 1)]
        low, high = (torch.stack([end(each, dim=1) for each in members], 1) for end in (torch.amin, torch.amax))
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.symmetric:
            low, high = torch.minimum(low, -high), torch.maximum(high, -low)
        scales = ((high - low) / top).half()
        zeros = torch.full_like(low, (top + 1) // 2) if self.symmetric else (-low / scales).round().clamp(0, top)
        levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
        return (levels - zeros[:, groups]) * scales[:, groups], (levels, scales, zeros, groups)

    def __call__(self, weight):
        restored, rounded = self.round(weight)
        return restored, self.pack(*rounded)


@dataclass
class Gptq(Integers):
    version: str = "gptq"

    @property
    def config(self):
        stated = {"bits": self.bits, "group_size": self.size or -1, "sym": self.symmetric, "desc_act": self.reordered}
        return {"quant_method": "gptq", "checkpoint_format": self.version, **stated}

    def pack(self, levels, scales, zeros, groups):
        qzeros = words(zeros.T - int(self.version == "gptq"), self.bits)
        return {"qweight": words(levels, self.bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


@dataclass
class Awq(Integers):
    symmetric: bool = False

    @property
    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.size, "version": "gemm", "zero_point": True}

    def pack(self, levels, scales, zeros, groups):
        order = torch.arange(len(levels)).reshape(-1, 4, 2).transpose(1, 2).flatten()  # the even ones of eight first
        return {"qweight": words(levels[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


@dataclass
class Compressed(Integers):
    layout: str = "pack-quantized"

    @property
    def config(self):
        how = {"strategy": "group" if self.size else "channel", "actorder": "group" if self.reordered else None}
        return _compressed(
            self.layout, type="int", num_bits=self.bits, group_size=self.size, symmetric=self.symmetric, **how
        )

    def pack(self, levels, scales, zeros, groups):
        tensors, middle = {"weight_scale": scales}, 2 ** (self.bits - 1)
        if self.layout == "pack-quantized":
            tensors |= {"weight_packed": words(levels, self.bits), "weight_shape": torch.tensor(levels.shape)}
            zeros = words(zeros.T, self.bits).T
        else:
            tensors["weight"], zeros = (levels - middle).to(torch.int8), (zeros - middle).to(torch.int8)
        tensors |= {} if self.symmetric else {"weight_zero_point": zeros}
        return tensors | ({"weight_g_idx": groups.int()} if self.reordered else {})


@dataclass
class Fp8:
    config: dict
    block: tuple = (1, 10**6)
    scale: str = "weight_scale"

    def __call__(self, weight):
        rows, columns = (torch.arange(length) // step for length, step in zip(weight.shape, self.block, strict=True))
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], self.block, ceil_mode=True)[0] / 448
        levels = (weight / scales[rows][:, columns]).to(FP8)
        stored = {"weight": levels, self.scale: scales.squeeze() if self.block[0] > 32 else scales}
        return levels.float() * scales[rows][:, columns], stored | {"input_scale": torch.tensor(0.1)}


SCHEMES = {
    "gptq": Gptq(),
    "gptq_act_order": Gptq(symmetric=False, reordered=True),
    "gptq_v2_8bit": Gptq(8, symmetric=False, version="gptq_v2"),
    "gptq_3bit": Gptq(3, None),
    "gptq_2bit": Gptq(2, symmetric=False),
    "awq": Awq(),
    "w4a16": Compressed(),
    "w4a16_zero_points": Compressed(symmetric=False),
    "w4a16_act_order": Compressed(symmetric=False, reordered=True),
    "w8a16": Compressed(8, 64),
    "w8a8": Compressed(8, None, symmetric=False, layout="int-quantized"),
    "fp8_channels": Fp8(_compressed("float-quantized", type="float", num_bits=8, strategy="channel")),
    "fp8_blocks": Fp8({"quant_method": "fp8", "weight_block_size": [32, 64]}, (32, 64), "weight_scale_inv"),
    "fp8_tensors": Fp8({"quant_method": "modelopt", "quant_algo": "FP8"}, (10**3, 10**3)),
}


def publish(model, path, scheme, chosen=lambda name: "_proj" in name, **declared):
    """The copy's `model` has the weights that its files stand for."""
    scheme, reference = SCHEMES.get(scheme) if isinstance(scheme, str) else scheme, copy.deepcopy(model.model)
    shutil.copytree(model.path, path)
    state = load_file(path / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in reference.state_dict().items():
        name = name.replace("model.language_model", "language_model.model")  # as Gemma 3 is saved
        if weight.ndim == 2 and name in state and chosen(name):
            flipped = ".h." in name  # GPT-2's
            restored, tensors = scheme(state.pop(name).T if flipped else state.pop(name))
            weight.copy_(restored.T if flipped else restored)
            state |= {name.removesuffix("weight") + kind: each.contiguous() for kind, each in tensors.items()}
    save_file(state, path / "model.safetensors", {"format": "pt"})
    if (config := scheme.config | declared)["quant_method"] == "modelopt":
        (path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        tiny.edit_json(path / "config.json", quantization_config=config)
    return tiny.Tiny(path, reference)
