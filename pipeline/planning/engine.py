"""From settings to the description of an engine."""

from collections.abc import Callable

from pipeline.config.compose import Config
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.planning.backends import rules_of
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec, Limits, Quantization
from pipeline.spec.base import Dtype
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device
from pipeline.store.digests import digest_of

_BFLOAT16_SM = 80


def engine_maker(
    config: Config, backend: str, model: Model, device: Device, findings: Findings
) -> Callable[[Limits], EngineSpec]:
    """All of the engine but its limits, which depend on what fits."""
    settings, dtype = config.settings, config.settings.dtype
    compute = _compute_dtype(config, model, device, findings)
    group_size = usual_group_size(device) if dtype.group_size == "auto" else dtype.group_size
    quantization = None if dtype.weights == "auto" else Quantization(dtype.weights, group_size, dtype.method)
    source = CheckpointSpec(model.weights, model.adapter, model.spec, settings.parallel, compute, checkpoint.VERSIONS)
    tokenizer = digest_of(model.tokenizer_files) if model.tokenizer_files else None
    published = {"quant_algo": model.quant_algo} if model.quant_algo else {}

    def make(limits: Limits) -> EngineSpec:
        engine = EngineSpec(
            source, backend, limits, quantization, tokenizer, model.end_token_ids, device.target, options=published
        )
        return rules_of(backend).describe(engine, settings, device)

    return make


def usual_group_size(device: Device) -> int:
    return 64 if device.is_gpu else 32


def _compute_dtype(config: Config, model: Model, device: Device, findings: Findings) -> Dtype:
    asked = config.settings.dtype.compute
    if not device.is_gpu:
        return "float32" if asked == "auto" else asked
    wanted = asked if asked != "auto" else "bfloat16" if model.published_dtype == "bfloat16" else "float16"
    if wanted != "bfloat16" or not device.sm or device.sm >= _BFLOAT16_SM:
        return wanted
    cause = f"bfloat16 needs sm{_BFLOAT16_SM} or later, and the GPU is {device.target}"
    if asked == "auto":
        findings.notes.append(f"The model is published in bfloat16, but runs in float16: {cause}.")
    else:
        findings.add(f"{config.cite('dtype.compute')} cannot be used: {cause}. Try dtype=float16.")
    return "float16"
