"""The speed of a Plan for a GPU, before anything is built."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache

import msgspec
import yaml

from pipeline.backends import backend
from pipeline.config.locations import PACKAGED
from pipeline.config.schema import HardwareSettings, Settings
from pipeline.forecast.formula import Deployment, Rates
from pipeline.models.tensors import FLOAT_BYTES
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import Scenario
from pipeline.spec.forecast import Forecast, Load, Range
from pipeline.spec.hardware import Device
from pipeline.spec.work import Prompt
from pipeline.text import GIB

# The measured figure is within such a factor of the forecast for at least three published figures in four.
USUAL, UNDER_LOAD = 1.35, 2.2
_EXTRAPOLATED = 2.0  # a judgement, since nothing was there to fit it to
_FITTED_GPUS = ("a100_40gb", "a100_80gb", "b200", "gh200", "h100", "h200", "l40s", "rtx_pro_6000")
WEIGHT_BYTES = {**FLOAT_BYTES, "int8": 1, "fp8": 1, "int4": 0.53, "fp4": 0.5625, "mxfp4": 0.53}  # with their scales
_UNMEASURED_PROMPT = 128


def load_of(settings: Settings, scenario: Scenario | None, prompts: Sequence[Prompt], count: int) -> Load:
    """The scenario, or else the prompts, which are all queued at once."""
    if scenario:
        return Load(scenario.input_len, scenario.output_len, scenario.concurrency, scenario.arrival_rate)
    mean = sum(len(prompt.token_ids) for prompt in prompts) / len(prompts) if prompts else _UNMEASURED_PROMPT
    return Load(math.ceil(mean), settings.generation.max_new_tokens, max(count, 1))


def forecast(engine: EngineSpec, device: Device, settings: Settings, load: Load) -> Forecast | None:
    """None for a CPU, and for a GPU whose rates are not known."""
    stated = settings.hardware
    has_rates = stated.bandwidth_gb_s and stated.float16_tflops
    if not (gpu := device.is_gpu and (stated if has_rates else _preset_for(device))):
        return None
    deployment = _deployment(engine, device, gpu, settings.generation.num_beams)
    fullest = deployment.at(load, load.concurrency or deployment.batch)
    steady = deployment.at_rate(load, load.arrival_rate) if load.arrival_rate else fullest
    speeds, offered = steady or fullest, (load.arrival_rate or math.inf) * load.output_len
    unknowns = list(_unknowns(engine, device, gpu, load))
    spread = _EXTRAPOLATED if unknowns else USUAL
    throughput = Range(*(min(each, offered) for each in msgspec.structs.astuple(_range(fullest.tokens_per_s, spread))))
    crowded = speeds.running > 1 or (load.concurrency or 1) > 1
    whose = "that you stated" if gpu.name == "auto" else f"of hardware={gpu.name}"
    basis = f"It rests on the rates {whose}, and on published figures of TensorRT-LLM."
    return Forecast(
        load,
        speeds.running,
        steady and _range(1000 * steady.ttft_s, max(spread, UNDER_LOAD) if crowded else spread),
        _range(1000 * speeds.tpot_s, spread),
        throughput,
        speeds.prefill.bound,
        speeds.decode.bound,
        basis + f" None of those is for {' or '.join(unknowns)}, so the ranges are wider." * bool(unknowns),
        round(offered / fullest.tokens_per_s, 3) if load.arrival_rate else None,
        _price(stated.price_per_hour * engine.parallel.world_size, throughput) if stated.price_per_hour else None,
    )


def _deployment(engine: EngineSpec, device: Device, gpu: HardwareSettings, beams: int) -> Deployment:
    chosen, dtype = backend(engine.backend), engine.checkpoint.dtype
    held = chosen.held_precision(engine)
    peak = 1e12 * (gpu.float16_tflops or 0) / (2 if dtype == "float32" else 1)
    # Narrow weights alone save bytes, and no FLOPs.
    in_fp8 = "fp8" in (engine.quantization and held, chosen.activations(engine)) or held == "fp4"
    product_peak = 1e12 * gpu.fp8_tflops if in_fp8 and gpu.fp8_tflops else peak
    nvlink = gpu.link == "nvlink" and engine.parallel.tp <= (device.ranks or engine.parallel.tp)
    rates = Rates(1e9 * (gpu.bandwidth_gb_s or 0), peak, product_peak, 1e9 * gpu.link_gb_s, nvlink)
    kv_bytes = 1 if engine.kv_cache == "fp8" else FLOAT_BYTES[dtype]
    memory = device.memory if chosen.paged and device.memory else math.inf  # otherwise the batch is known to fit
    batch = engine.limits.max_batch_size
    return Deployment(engine.model, engine.parallel, rates, WEIGHT_BYTES[held], kv_bytes, batch, memory, beams)


def _unknowns(engine: EngineSpec, device: Device, gpu: HardwareSettings, load: Load) -> Iterator[str]:
    """What sets this plan apart from all that the formula was fitted to."""
    chosen = backend(engine.backend)
    if not chosen.has_published_speeds:
        yield "this package's own runner, which nobody has measured"
    if gpu.name not in _FITTED_GPUS:
        yield "this GPU"
    if (held := chosen.held_precision(engine)) in ("float32", "int8", "int4", "mxfp4"):
        yield held
    if (device.ranks or engine.parallel.world_size) < engine.parallel.world_size:
        yield "several hosts"
    if load.arrival_rate:
        yield "an arrival rate"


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
    files = sorted((PACKAGED / "conf" / "hardware").glob("*.yaml"))
    presets = (msgspec.convert(yaml.safe_load(file.read_bytes()), HardwareSettings) for file in files)
    return [preset for preset in presets if preset.sm]


def _range(expected: float, spread: float) -> Range:
    return Range(*(float(f"{each:.3g}") for each in (expected / spread, expected, expected * spread)))


def _price(an_hour: float, tokens_per_s: Range) -> Range:
    speeds = (tokens_per_s.high, tokens_per_s.expected, tokens_per_s.low)
    return Range(*(float(f"{an_hour / 3600 / speed * 1e6:.3g}") for speed in speeds))
