"""A step on a GPU takes the sum of bytes over bandwidth, FLOPs over the peak, all-reduces, and a fixed cost."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import yaml

from pipeline.backends import backend
from pipeline.config.locations import PACKAGED_DIR
from pipeline.config.schema import HardwareSettings
from pipeline.forecast.formula import Replica, Step, Weights, weights_of
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout, ModelSpec
from pipeline.text import GIB

WEIGHT_BYTES = {**FLOAT_BYTES, "int8": 1, "fp8": 1, "int4": 0.53, "fp4": 0.5625, "mxfp4": 0.53}  # with their scales
_USABLE, _RESERVED = 0.9, 2 * GIB  # of the memory that the weights leave, what TensorRT-LLM's KV cache gets
_LOGIT_BYTES = 4


class Rates(NamedTuple):
    """One GPU's, by its specifications, in bytes and FLOPs a second."""

    bandwidth: float
    peak: float  # in 16 bits
    product_peak: float  # in the type that the layers' weights are multiplied in
    link: float
    nvlink: bool


class Widths(NamedTuple):
    """In bytes."""

    weight: float  # one of the layers' weights, with its share of a scale
    kv: float  # one number in the KV cache

    @staticmethod
    def of(engine: EngineSpec) -> "Widths":
        kv = 1 if engine.kv_cache == "fp8" else FLOAT_BYTES[engine.checkpoint.dtype]
        return Widths(WEIGHT_BYTES[backend(engine.backend).held_precision(engine)], kv)

    def layers(self, model: ModelSpec) -> float:
        """All their weights."""
        weights = weights_of(model)
        return self.weight * (weights.shared + weights.experts * weights.expert)

    def kv_per_token(self, model: ModelSpec, tp: int) -> float:
        return 2 * model.num_layers * -(-model.num_kv_heads // tp) * model.head_size * self.kv


@dataclass(frozen=True, kw_only=True)
class OnGpus(Replica):
    rates: Rates
    widths: Widths

    @cached_property
    def _weights(self) -> Weights:
        return weights_of(self.model)

    def step(self, tokens: float, requests: float, cached: float, pairs: float) -> Step:
        model, rates, weights, tp = self.model, self.rates, self._weights, self.layout.tp
        kernels = self.profile.kernels
        bandwidth = kernels.bandwidth_share * rates.bandwidth
        hidden_bytes = tokens * 2 * model.hidden_size

        layer_weights = weights.shared + weights.touched(tokens) * weights.expert
        reading = (self.widths.weight * layer_weights + 2 * weights.head) / (tp * bandwidth * kernels.weight_rate)
        products = 2 * tokens * weights.active / rates.product_peak + 2 * requests * weights.head / rates.peak
        multiplying = products / (tp * kernels.peak_share)
        widening = 0.0
        if kernels.widens_weights:
            # It doubles a product's time, until it is cheaper to write each matrix out in 16 bits first.
            widening = min(multiplying, (self.widths.weight + 2) * layer_weights / (tp * bandwidth))
        if reading < multiplying:
            reading *= 1 - kernels.overlap
        else:
            multiplying *= 1 - kernels.overlap

        other_bytes = cached * self.widths.kv_per_token(model, tp) + kernels.passes * model.num_layers * hidden_bytes
        if self.sampled:
            other_bytes += self.profile.sampling_passes * requests * model.vocab_size * _LOGIT_BYTES
        scores = 4 * pairs * model.num_layers * model.num_heads * model.head_size
        scoring = scores / (tp * kernels.attention_rate * kernels.peak_share * rates.peak)

        link = rates.link if rates.nvlink else rates.link * kernels.pcie_share
        all_reduce = kernels.all_reduce_s * math.log2(tp) + 2 * (tp - 1) / tp * hidden_bytes / link
        return Step(
            memory=reading + other_bytes / bandwidth,
            compute=multiplying + widening + scoring,
            link=2 * model.num_layers * all_reduce,
            fixed=model.num_layers * kernels.layer_s,
        )


def paged_tokens(model: ModelSpec, layout: Layout, widths: Widths, memory: float) -> float:
    """Returns the tokens that TensorRT-LLM's KV cache holds, in what the weights leave of each GPU."""
    held = (widths.layers(model) + 4 * weights_of(model).head) / layout.world_size
    return _USABLE * (memory - held - _RESERVED) * layout.pp / widths.kv_per_token(model, layout.tp)


def specifications(device: Device, stated: HardwareSettings) -> HardwareSettings | None:
    """Those that were stated, or else a matching preset's."""
    return stated if stated.bandwidth_gb_s and stated.float16_tflops else _preset_for(device)


def rates_of(engine: EngineSpec, device: Device, gpu: HardwareSettings) -> Rates:
    chosen = backend(engine.backend)
    held = chosen.held_precision(engine)
    peak = 1e12 * (gpu.float16_tflops or 0) / (2 if engine.checkpoint.dtype == "float32" else 1)
    # Narrow weights alone save bytes, and no FLOPs.
    in_fp8 = "fp8" in (engine.quantization and held, chosen.activations(engine)) or held == "fp4"
    product_peak = 1e12 * gpu.fp8_tflops if in_fp8 and gpu.fp8_tflops else peak
    nvlink = gpu.link == "nvlink" and engine.parallel.tp <= (device.ranks or engine.parallel.tp)
    return Rates(1e9 * (gpu.bandwidth_gb_s or 0), peak, product_peak, 1e9 * gpu.link_gb_s, nvlink)


def _preset_for(device: Device) -> HardwareSettings | None:
    """For a GPU that was found here. A MIG slice has too little of its card's memory to match."""
    words = set(re.split(r"[^a-z0-9]+", device.name.lower()))

    def matches(gpu: HardwareSettings) -> bool:
        named = gpu.name == device.name or set(re.split(r"_\d+gb|_|(?<=rtx)", gpu.name)) - {""} <= words
        return (
            named and gpu.sm == device.sm and math.isclose(device.memory or 0, float(gpu.memory_gib) * GIB, rel_tol=0.1)
        )

    return next(filter(matches, _presets()), None)


@cache
def _presets() -> list[HardwareSettings]:
    files = sorted((PACKAGED_DIR / "conf" / "hardware").glob("*.yaml"))
    presets = (msgspec.convert(yaml.safe_load(file.read_bytes()), HardwareSettings) for file in files)
    return [preset for preset in presets if preset.sm]
