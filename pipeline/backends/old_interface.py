"""The flat interface of `Backend`, for the callers that have not moved to its roles yet."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from pipeline.backends.exporter import ContainerRequirements, StartScript, TritonBackend
from pipeline.runtime.engine_core import Runtime
from pipeline.spec.artifacts import MeasuredMemory
from pipeline.spec.plan import Memory


class _Toolchain:
    commands: Callable[..., dict[str, str]]
    check_export: Callable[..., list[str]]
    export: Callable[..., StartScript]


def _package() -> Any:
    import pipeline.backends

    return pipeline.backends


def _toolchain(b: Any) -> Any:
    own = b.exporter.standalone
    return own and SimpleNamespace(commands=own.commands, check_export=own.check, export=own.write)


def _built(name: str, default: Any) -> Any:
    return lambda b: getattr(b.builder, name) if b.builder else lambda engine: default


def _of_runner(name: str) -> Any:
    return lambda b: getattr(b.runner, name)


_OLD: dict[str, Any] = {
    "builds": lambda b: b.builder is not None,
    "on_gpu": lambda b: "gpu" in b.device_types,
    "also_on_cpu": lambda b: len(b.device_types) == 2,
    "computes_on_gpu": lambda b: b.uses_gpu,
    "reads": lambda b: b.setting_names,
    "oldest_sm": lambda b: b.gpu.min_sm,
    "int4_sm": lambda b: b.gpu.int4_min_sm,
    "fp8_cache_sm": lambda b: b.gpu.fp8_kv_cache_min_sm,
    "usual_gpu_batch": lambda b: b.gpu.default_batch_size,
    "tied_to_gpu": lambda b: b.gpu.engine_is_tied,
    "forecast_on": lambda b: lambda device, engine, shard: b.estimate_memory(engine, shard, device),
    "ranks": lambda b: _package().plan_ranks,
    "held_precision": lambda b: b.weight_dtype,
    "activations": lambda b: b.activation_dtype,
    "fixed_settings": lambda b: _package().fixed_settings,
    "rebuild_advice": lambda b: (
        lambda config, engine: _package().rebuild_advice(config, engine, config.settings.engine)
    ),
    "check": lambda b: lambda config, *more: b.check_engine(config, *more, config.settings.engine),
    "build": lambda b: b.builder.build,
    "versions": lambda b: b.builder.versions if b.builder else {},
    "quantizer": lambda b: b.builder and b.builder.quantizer,
    "links_checkpoint": _built("links_checkpoint", False),
    "details": _built("details", {}),
    "holding": _built("packed_layout", None),
    "widened_dtype": lambda b: b.builder.dequantized_dtype,
    "leaner_batch": _built("min_dense_moe_batch", None),
    "build_memory": _built("host_memory_bytes", None),
    "stepped": _of_runner("uses_our_scheduler"),
    "paged": _of_runner("is_paged"),
    "kv_pool": lambda b: _package().kv_pool_of,
    "gives_logprobs": _of_runner("supports_logprobs"),
    "follows_grammars": _of_runner("supports_grammars"),
    "fixed_beams": _of_runner("has_fixed_beam_width"),
    "magnifies_rounding": _of_runner("quantizes_activations"),
    "probe": _of_runner("cpu_probe"),
    "stack": lambda b: b.exporter.container_requirements,
    "toolchain": _toolchain,
    "triton": lambda b: b.exporter.triton,
}
for _name in ("load", "download", "starts_ranks", "needs_open_mpi", "sampler_version", "step_profile"):
    _OLD[_name] = _of_runner(_name)
for _name in ("generation_problems", "sampler_problems"):
    _OLD[_name] = _of_runner(_name)


class OldInterface:
    probe: Any = property(_OLD["probe"])
    forecast_on: Callable[..., Memory]
    widened_dtype: Callable[..., str]
    held_precision: Callable[..., str]
    build: Callable[..., Sequence[MeasuredMemory] | None]
    load: Callable[..., Runtime]
    triton: TritonBackend | None
    stack: Callable[..., ContainerRequirements]
    toolchain: "_Toolchain | None"
    builds: bool
    stepped: bool
    paged: bool
    on_gpu: bool
    sampler_version: int

    def __getattr__(self, name: str) -> Any:
        if name not in _OLD:
            raise AttributeError(name)
        return _OLD[name](self)
