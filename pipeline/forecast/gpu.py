"""The time of a step on GPUs: bytes over bandwidth, plus FLOPs over the peak, all-reduces, and a fixed cost."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import yaml

from pipeline.backends import get_backend
from pipeline.config.locations import PACKAGED_DIR
from pipeline.config.schema import HardwareSettings
from pipeline.forecast.formula import SpeedModel, StepTime
from pipeline.forecast.links import ONE_HOST, Links, Network
from pipeline.forecast.model_costs import model_costs
from pipeline.models.loaded_weights import bytes_per_layer_weight
from pipeline.models.sizes import kv_value_bytes, model_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import USUAL_GPUS_PER_HOST, Device
from pipeline.spec.sizes import dtype_bytes
from pipeline.text import GIB

_SCALE_BYTES_PER_WEIGHT = {"int4": 0.03, "fp4": 0.0625, "nvfp4": 0.0625, "mxfp4": 0.03}
_HALF_BYTES = dtype_bytes("float16")  # the size of an activation, a weight of the head, or a dequantized weight
_LOGIT_BYTES = dtype_bytes("float32")
# TensorRT-LLM's KV cache gets this share of the memory that the weights and a reserve leave.
_POOL_SHARE = 0.9
_RESERVED_BYTES = 2 * GIB
_PRESET_MEMORY_TOLERANCE = 0.1


class GpuRates(NamedTuple):
    """One GPU's rates by its specifications, in bytes and FLOPs a second."""

    bandwidth: float  # the memory's bandwidth
    peak: float  # the peak FLOPs in the compute dtype
    product_peak: float  # the peak FLOPs in the type that the layers' weights are multiplied in
    link: float  # the bandwidth between the GPUs of a host
    nvlink: bool
    network: Network = ONE_HOST


_UNKNOWN_RATES = GpuRates(math.nan, math.nan, math.nan, math.nan, nvlink=False)


@dataclass(frozen=True, kw_only=True)
class GpuSpeedModel(SpeedModel):
    """The formula for a replica that has a GPU for each rank."""

    rates: GpuRates
    bytes_per_weight: float  # the size of a weight in the layers, with its share of a scale
    bytes_per_kv_value: float
    bytes_per_dense_weight: float | None = None  # the same outside the experts, if it differs

    def device_time(self, tokens: float, rows: float, cached: float, pairs: float) -> StepTime:
        kernels = self.profile.kernels
        num_layers = self.sizes.num_layers
        bandwidth = kernels.bandwidth_share * self.rates.bandwidth
        hidden_bytes = tokens * _HALF_BYTES * self.sizes.hidden_size
        reading_s, multiplying_s = self._matrix_times(tokens, rows, bandwidth)

        other_bytes = self.bytes_per_kv_value * self.sum_over_layers(self.costs.rank_kv_values, cached, rows)
        other_bytes += 2 * rows * self.costs.rank_state_bytes  # each sequence's state is read and written
        other_bytes += kernels.passes * num_layers * hidden_bytes
        if self.sampled:
            other_bytes += self.profile.sampling_passes * rows * self.sizes.vocab_size * _LOGIT_BYTES

        # A multiplication and an addition, for the scores and again for the values.
        attention_flops = 4 * self.sum_over_layers(self.costs.attention_width, pairs, tokens)
        attention_rate = self.layout.tp * kernels.attention_rate * kernels.peak_share * self.rates.peak
        return StepTime(
            memory=reading_s + other_bytes / bandwidth,
            compute=multiplying_s + attention_flops / attention_rate,
            link=self._link_s(tokens, rows),
            fixed=num_layers * kernels.layer_s,
        )

    def requests_in_paged_cache(self, memory: float, tokens_per_request: int) -> float:
        """Returns how many requests' KV cache and state TensorRT-LLM could hold, on GPUs of this memory."""
        costs = self.costs
        weight_bytes = self._weight_bytes(costs.layer_weights)
        weight_bytes += _HALF_BYTES * (costs.head_weights + costs.idle_weights)
        pool_bytes = _POOL_SHARE * (memory - weight_bytes / self.layout.world_size - _RESERVED_BYTES)

        kv_values = self.sum_over_layers(costs.rank_kv_values, tokens_per_request, queries=1)
        request_bytes = self.bytes_per_kv_value * kv_values
        request_bytes += self.beams * costs.rank_state_bytes
        return pool_bytes * self.layout.pp / request_bytes

    def _matrix_times(self, tokens: float, rows: float, bandwidth: float) -> tuple[float, float]:
        """Returns the seconds to read the weights and the seconds to multiply by them, less their overlap.

        The few weights that every rank holds whole, such as norms, are counted as if tp divided them too.
        """
        kernels = self.profile.kernels
        costs = self.costs
        tp = self.layout.tp

        touched_weights = costs.touched_layer_weights(tokens)
        multiplied_weights = tokens * costs.active_layer_weights
        if self.layout.ep > 1:
            # The step waits for the busiest rank, so it is as if all tp ranks had that rank's work.
            in_experts = costs.busiest_rank_work(self._tokens_at_experts(tokens, rows), self.layout.ep)
            touched_weights = costs.dense_weights + tp * in_experts.touched_weights
            multiplied_weights = tokens * costs.dense_weights + tp * in_experts.multiplied_weights
        weight_bytes = self._weight_bytes(touched_weights) + _HALF_BYTES * costs.head_weights
        reading_s = weight_bytes / (tp * bandwidth * kernels.weight_rate)

        layers_at_peak_s = 2 * multiplied_weights / self.rates.product_peak
        head_at_peak_s = 2 * rows * costs.head_weights / self.rates.peak
        multiplying_s = (layers_at_peak_s + head_at_peak_s) / (tp * kernels.peak_share)

        dequantizing_s = 0.0
        if kernels.dequantizes_weights:
            # That doubles a product's time, until it is cheaper to write each matrix out in 16 bits first.
            writing_out_s = (self.bytes_per_weight + _HALF_BYTES) * touched_weights / (tp * bandwidth)
            dequantizing_s = min(multiplying_s, writing_out_s)

        if reading_s < multiplying_s:
            reading_s *= 1 - kernels.overlap
        else:
            multiplying_s *= 1 - kernels.overlap
        return reading_s, multiplying_s + dequantizing_s

    def _weight_bytes(self, weights: float) -> float:
        """Returns the bytes of so many of the layers' weights, among which are all those outside the experts."""
        if not self.bytes_per_dense_weight:
            return self.bytes_per_weight * weights
        dense_weights = self.costs.dense_weights
        return self.bytes_per_dense_weight * dense_weights + self.bytes_per_weight * (weights - dense_weights)

    def _tokens_at_experts(self, tokens: float, rows: float) -> float:
        """Returns the tokens that reach the experts: this replica's, and those that the others decode meanwhile."""
        return tokens + (self.coupled_replicas - 1) * rows

    @cached_property
    def _links(self) -> Links:
        kernels = self.profile.kernels
        rate = self.rates.link if self.rates.nvlink else self.rates.link * kernels.pcie_share
        return Links(rate, self.rates.network, kernels)

    def _link_s(self, tokens: float, rows: float) -> float:
        """Returns the seconds of a step's collectives, two in each layer, and of its messages between hosts.

        With expert parallelism, the all-to-all gathers every replica's tokens and scatters their sums. That moves as
        many bytes as one all-reduce over all the experts' ranks.
        """
        layout = self.layout
        token_bytes = _HALF_BYTES * self.sizes.hidden_size
        all_to_alls = self.costs.num_moe_layers if layout.ep > 1 else 0
        all_reduces = 2 * self.sizes.num_layers - all_to_alls

        seconds = all_reduces * self._links.all_reduce_s(tokens * token_bytes, layout.tp)
        if all_to_alls:
            gathered_bytes = self._tokens_at_experts(tokens, rows) * token_bytes
            seconds += all_to_alls * self._links.all_reduce_s(gathered_bytes, layout.ep)
        return seconds + self._links.between_stages_s(tokens * token_bytes, layout.tp, layout.pp)


def bytes_per_weight(dtype: str) -> float:
    """Returns the bytes of a weight of this type, with its share of a scale."""
    return dtype_bytes(dtype) + _SCALE_BYTES_PER_WEIGHT.get(dtype, 0)


def layer_weight_bytes(engine: EngineSpec) -> float:
    """Returns roughly the bytes of the weights in all of an engine's layers, over all ranks."""
    costs = model_costs(model_sizes(engine.model), engine.parallel.tp)
    dense_bytes, expert_bytes = _dense_and_expert_bytes(engine)
    return costs.dense_weights * dense_bytes + (costs.layer_weights - costs.dense_weights) * expert_bytes


def _dense_and_expert_bytes(engine: EngineSpec) -> tuple[float, float]:
    """Returns the bytes of a weight outside the experts, and of one within. A publisher may quantize them unlike."""
    backend = get_backend(engine.backend)
    weight_dtype = backend.weight_dtype(engine)
    usual = bytes_per_weight(weight_dtype)
    keeps_packing = engine.checkpoint.packing and weight_dtype == engine.precision
    is_as_published = keeps_packing or model_sizes(engine.model).published_precisions
    if backend.runner.uses_our_scheduler or not is_as_published:
        return usual, usual
    dense = bytes_per_layer_weight(engine, of_experts=False) or usual
    return dense, bytes_per_layer_weight(engine, of_experts=True) or dense


def gpu_speed_model(engine: EngineSpec, rates: GpuRates, *, beams: int, sampled: bool) -> GpuSpeedModel:
    """Returns the formula for an engine on GPUs that have these rates."""
    backend = get_backend(engine.backend)
    dense_bytes, expert_bytes = _dense_and_expert_bytes(engine)
    return GpuSpeedModel(
        sizes=model_sizes(engine.model),
        layout=engine.parallel,
        beams=beams,
        sampled=sampled,
        profile=backend.runner.step_profile(engine),
        rates=rates,
        bytes_per_weight=expert_bytes,
        bytes_per_dense_weight=dense_bytes,
        bytes_per_kv_value=kv_value_bytes(engine),
    )


def requests_in_paged_cache(engine: EngineSpec, memory: float, tokens_per_request: int, beams: int) -> float:
    """Returns how many requests TensorRT-LLM could hold of an engine, on GPUs of this memory and of any speed."""
    model = gpu_speed_model(engine, _UNKNOWN_RATES, beams=beams, sampled=False)
    return model.requests_in_paged_cache(memory, tokens_per_request)


def gpu_rates(engine: EngineSpec, gpu: HardwareSettings, gpus_per_host: int) -> GpuRates:
    """Returns the rates of a GPU with these specifications, for the engine's types, in hosts of this size."""
    peak = 1e12 * (gpu.float16_tflops or 0)
    if engine.checkpoint.dtype == "float32":
        peak /= 2

    product_peak = peak
    if gpu.fp8_tflops and _multiplies_in_fp8(engine):
        product_peak = 1e12 * gpu.fp8_tflops

    network = Network(max(gpus_per_host, gpu.nvlink_gpus or 0), 1e9 * gpu.network_gb_s)
    bandwidth = 1e9 * (gpu.bandwidth_gb_s or 0)
    return GpuRates(bandwidth, peak, product_peak, 1e9 * gpu.link_gb_s, nvlink=gpu.link == "nvlink", network=network)


def count_gpus_per_host(engine: EngineSpec, device: Device, replicas: int) -> int:
    """Returns the ranks on the fullest host. GPUs that nobody has counted are taken to come in the usual hosts."""
    num_ranks = device.ranks or engine.parallel.world_size * replicas
    if device.count or num_ranks <= USUAL_GPUS_PER_HOST:
        return num_ranks
    runner = get_backend(engine.backend).runner
    return runner.ranks_per_host(engine.model, engine.parallel, replicas, USUAL_GPUS_PER_HOST) or num_ranks


def _multiplies_in_fp8(engine: EngineSpec) -> bool:
    """Returns whether the layers' products run at FP8's rate. Quantized weights alone save bytes, but no FLOPs."""
    backend = get_backend(engine.backend)
    weight_dtype = backend.weight_dtype(engine)
    if weight_dtype == "fp4" or (weight_dtype == "fp8" and engine.quantization):
        return True
    return backend.activation_dtype(engine) == "fp8"


def gpu_specifications(device: Device, stated: HardwareSettings) -> HardwareSettings | None:
    """Returns `stated` if it has both a bandwidth and TFLOPS, or else the preset that matches the GPU, or None."""
    if stated.bandwidth_gb_s and stated.float16_tflops:
        return stated
    return matching_preset(device)


def matching_preset(device: Device) -> HardwareSettings | None:
    """Returns the packaged preset that describes the device, or None if none does."""
    return next((preset for preset in gpu_presets() if _matches(preset, device)), None)


def _matches(preset: HardwareSettings, device: Device) -> bool:
    """Returns whether a preset describes a GPU that was found here. A MIG slice has too little memory to match."""
    device_words = set(re.split(r"[^a-z0-9]+", device.name.lower()))
    preset_words = set(re.split(r"_\d+gb|_|(?<=rtx)", preset.name)) - {""}
    if preset.name != device.name and not preset_words <= device_words:
        return False
    preset_memory = float(preset.memory_gib) * GIB
    return preset.sm == device.sm and math.isclose(device.memory or 0, preset_memory, rel_tol=_PRESET_MEMORY_TOLERANCE)


@cache
def gpu_presets() -> list[HardwareSettings]:
    """Returns the packaged hardware presets that describe a GPU."""
    files = sorted((PACKAGED_DIR / "conf" / "hardware").glob("*.yaml"))
    presets = (msgspec.convert(yaml.safe_load(file.read_bytes()), HardwareSettings) for file in files)
    return [preset for preset in presets if preset.sm]
