"""TensorRT-LLM's `LLM` API, which runs a published folder on PyTorch. Nothing is converted or built."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pipeline.backends.trtllm.memory import Options
from pipeline.backends.trtllm.shared import TensorRtLlm, missing_mpi, owners, restated
from pipeline.backends.trtllm_torch import export
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.hub import open_folder
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE, EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.system.host import installed

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The schemes of published folders that it loads, and the first GPUs with kernels for each.
_LEAST_SM = {
    "FP8": 89,
    "FP8_PER_CHANNEL_PER_TOKEN": 89,
    "FP8_BLOCK_SCALES": 90,
    "W4A16_AWQ": 80,
    "W4A8_AWQ": 89,
    "NVFP4": 100,
}
_NO_FOLDER = (RANDOM_WEIGHTS, UNAVAILABLE)
_OWNERS = owners(
    {
        "model.source": "model model_kwargs",
        "model.revision": "revision",
        "model.tokenizer": "tokenizer tokenizer_revision skip_tokenizer_init",
        "model.weights": "load_format",
        "model.trust_remote_code": "trust_remote_code",
        "evaluate": "gather_generation_logits",
        "serve.host": "host",
        "serve.port": "port",
        "serve.model_name": "served_model_name",
    }
)
_ENGINE_FLOW = {"backend": "trtllm"}


class LlmApi(TensorRtLlm):
    builds = False
    starts_ranks = True
    fixed_beams = True
    reads = ("options",)
    toolchain = export

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        options = msgspec.to_builtins(replace(Options.of(engine), llm=settings.backend.options or {}))
        return replace(engine, versions={"tensorrt_llm": installed("tensorrt_llm") or "absent"}, options=options)

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        findings.add(*_model_problems(engine))
        _check_weights(config, engine, device, findings)
        options = config.settings.backend.options or {}
        findings.add(*(restated(name, _OWNERS[name]) for name in options if name in _OWNERS))
        if not isinstance(options.get("kv_cache_config", {}), dict):
            findings.add("kv_cache_config in backend.options is not a mapping. Write it as in {max_tokens: 65536}.")
        if config.settings.launch.name != "local":
            cause = "cannot be used: with backend=trtllm_torch, TensorRT-LLM starts its own ranks, on this host"
            findings.add(config.problem("launch.name", cause, {"launch": "local"}, _ENGINE_FLOW))
        _check_rope(config, engine, findings)
        findings.obstruct("run", *self.missing())
        self.note_pool(engine, device, findings)

    def missing(self) -> list[Problem]:
        version = installed("tensorrt_llm")
        if version and not version.startswith("0."):
            return missing_mpi()
        cause = f"backend=trtllm_torch needs TensorRT-LLM 1.0 or later, and {version or 'none'} is installed"
        return [
            Problem(cause, (), "Try `pip install -U tensorrt_llm`, or `pipeline export` to serve on another machine")
        ]

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        from pipeline.backends.trtllm_torch.runner import LlmRuntime

        return LlmRuntime(plan)


def _model_problems(engine: EngineSpec) -> Iterator[Problem]:
    model, length = engine.model, engine.limits.max_seq_len
    if model.family not in _FAMILIES:
        yield Problem(
            f"backend=trtllm_torch has no {model.family} model; it has {', '.join(_FAMILIES)}", [_ENGINE_FLOW]
        )
    if model.family != "mistral" and (window := min(filter(None, model.windows), default=length)) < length:
        cause = (
            f"The model has a sliding window of {window:,} tokens, which backend=trtllm_torch is known to apply "
            "only for mistral"
        )
        yield Problem(cause, [{"limits.max_seq_len": window}, _ENGINE_FLOW], value=length, limit=window)


def _check_rope(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """It reads config.json with transformers, whose version 4 passes over what version 5 saved."""
    settings, rope = config.settings.model, engine.model.rope
    if not rope or (rope.theta, rope.scaling) == (10_000, None) or engine.checkpoint.weights in _NO_FOLDER:
        return
    published = open_folder(str(settings.source), settings.revision).json("config.json")
    if published.get("rope_parameters") and not published.get("rope_theta"):
        problem = Problem(
            "config.json has rope_parameters, which TensorRT-LLM on transformers 4 ignores, and so gives wrong text",
            [_ENGINE_FLOW],
            f'Write them as "rope_theta": {rope.theta:.10g}{" and rope_scaling" * bool(rope.scaling)}',
        )
        if not installed("tensorrt_llm"):
            findings.notes.append(problem.sentence())
        elif str(installed("transformers")).startswith("4."):
            findings.obstruct("run", problem)


def _check_weights(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """It reads the published folder, so nothing that convert would do is done."""
    scheme = Options.of(engine).quant_algo
    undone = {
        "dtype.weights": ("quantize", engine.quantization, "Give an FP8 or AWQ model as model.source"),
        "model.adapter": ("merge an adapter", engine.checkpoint.adapter, "Give the merged model as model.source"),
        "model.weights": ("make weights up", engine.checkpoint.weights == RANDOM_WEIGHTS, "Drop it"),
    }
    for key, (what, asked, advice) in undone.items():
        if asked:
            problem = config.problem(
                key, f"cannot be used: backend=trtllm_torch does not {what}", _ENGINE_FLOW, advice=advice
            )
            findings.add(problem if config.stated(key) else problem._replace(subject="An adapter"))
    if scheme and scheme not in _LEAST_SM:
        findings.add(
            f"The model is quantized with {scheme}, in a format that backend=trtllm_torch does not load. Give one "
            f"with an hf_quant_config.json from NVIDIA's Model Optimizer ({', '.join(_LEAST_SM)}), FP8 in blocks of "
            "128, or the unquantized model."
        )
    elif scheme and device.sm and device.sm < _LEAST_SM[scheme]:
        findings.add(
            f"The model is quantized with {scheme}, which needs sm{_LEAST_SM[scheme]} or later, and the GPU is "
            f"{device.target}. Give the unquantized model as model.source."
        )
    elif scheme:
        findings.notes.append(f"The weights are {scheme} as published, and are loaded as they are.")


BACKEND = LlmApi()
