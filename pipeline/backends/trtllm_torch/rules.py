"""What TensorRT-LLM's `LLM` API demands."""

from msgspec.structs import replace

from pipeline.backends.trtllm import shared as shared
from pipeline.backends.trtllm.toolchain import installed
from pipeline.backends.trtllm_torch.export import commands
from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.models.hub import open_folder
from pipeline.models.resolve import UNAVAILABLE
from pipeline.planning.backends import Rules
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device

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
_OWNERS = shared.owners(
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


def describe(engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
    options = engine.options | {"llm": settings.backend.options or {}}
    return replace(engine, versions={"tensorrt_llm": installed() or "absent"}, options=options)


def check(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    settings, model = config.settings, engine.model
    if model.family not in _FAMILIES:
        findings.add(
            f"backend=trtllm_torch has no {model.family} model; it has {', '.join(_FAMILIES)}. Try backend=trtllm."
        )
    window = min(filter(None, model.windows), default=engine.limits.max_seq_len)
    if model.family != "mistral" and window < engine.limits.max_seq_len:
        findings.add(
            f"The model has a sliding window of {window:,} tokens, which backend=trtllm_torch is known to apply "
            f"only for mistral. Try limits.max_seq_len={window} or backend=trtllm."
        )
    _check_weights(config, engine, device, findings)
    options = settings.backend.options or {}
    findings.add(*(shared.restated(name, _OWNERS[name]) for name in options if name in _OWNERS))
    if not isinstance(options.get("kv_cache_config", {}), dict):
        findings.add("kv_cache_config in backend.options is not a mapping. Write it as in {max_tokens: 65536}.")
    if settings.launch.name != "local":
        findings.add(
            f"{config.cite('launch.name')} cannot be used: with backend=trtllm_torch, TensorRT-LLM starts its own "
            "ranks, on this host. Try launch=local or backend=trtllm."
        )
    _check_rope(config, engine, findings)
    findings.obstruct("run", *missing())
    shared.note_pool(engine, device, findings)


def missing() -> list[str]:
    version = installed()
    if version and not version.startswith("0."):
        return shared.missing_mpi()
    return [
        f"backend=trtllm_torch needs TensorRT-LLM 1.0 or later, and {version or 'none'} is installed. "
        "Try `pip install -U tensorrt_llm`, or `pipeline export` to serve on another machine."
    ]


def _check_rope(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """It reads config.json with transformers, whose version 4 passes over what version 5 saved."""
    settings, rope = config.settings.model, engine.model.rope
    if not rope or (rope.theta, rope.scaling) == (10_000, None) or engine.checkpoint.weights in _NO_FOLDER:
        return
    published = open_folder(str(settings.source), settings.revision).json("config.json")
    if published.get("rope_parameters") and not published.get("rope_theta"):
        problem = (
            "config.json has rope_parameters, which TensorRT-LLM on transformers 4 ignores, and so gives wrong text. "
            f'Write them as "rope_theta": {rope.theta:.10g}{" and rope_scaling" * bool(rope.scaling)}, '
            "or try backend=trtllm."
        )
        if not installed():
            findings.notes.append(problem)
        elif str(installed("transformers")).startswith("4."):
            findings.obstruct("run", problem)


def _check_weights(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """It reads the published folder, so nothing that convert would do is done."""
    scheme = engine.options.get("quant_algo")
    undone = {
        "dtype.weights": ("quantize", engine.quantization, "Give an FP8 or AWQ model as model.source"),
        "model.adapter": ("merge an adapter", engine.checkpoint.adapter, "Give the merged model as model.source"),
        "model.weights": ("make weights up", engine.checkpoint.weights == RANDOM_WEIGHTS, "Drop it"),
    }
    for key, (what, asked, fix) in undone.items():
        if asked:
            named = config.cite(key) if config.stated(key) else "An adapter"
            findings.add(f"{named} cannot be used: backend=trtllm_torch does not {what}. {fix}, or try backend=trtllm.")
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


RULES = Rules(describe, check, missing, shared.check_layout, shared.check_generation, commands)
