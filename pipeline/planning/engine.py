"""Describes an engine from the settings: its dtypes, its quantization and the type of its KV cache."""

from collections.abc import Callable, Iterator
from typing import cast, get_args

from pipeline.backends import all_backends, backends_that_load, default_backend, get_backend, overflows_float16
from pipeline.config import Config
from pipeline.config.schema import DtypeSettings
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.planning.hardware import ResolvedHardware
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec, Limits, Packing, Quantization
from pipeline.spec.base import Dtype, KvCache
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings
from pipeline.spec.sizes import DTYPE_BITS
from pipeline.store.digests import digest_of

_BFLOAT16_MIN_SM = 80


def engine_factory(
    config: Config,
    model: Model,
    hardware: ResolvedHardware,
    dtype: DtypeSettings,
    layout: Layout,
    findings: Findings,
) -> Callable[[Limits], EngineSpec]:
    """Returns a function from limits to the model's engine. The limits are chosen last, since they depend on what fits.

    `dtype` and `layout` are those in the settings, unless the engine is a draft. Problems and notes about the dtypes
    are added to `findings`.
    """
    backend = hardware.backend
    device = hardware.device
    checkpoint_spec = CheckpointSpec(
        weights=model.weights,
        adapter=model.adapter,
        model=model.spec,
        parallel=layout,
        dtype=_compute_dtype(config, model, hardware, dtype, findings),
        versions=checkpoint.VERSIONS,
        packing=model.packing,
        adapts_parameters=model.adapts_parameters,
    )
    quantization = _quantization(config, model, device, dtype, findings)
    kv_cache = _kv_cache_dtype(config, model, hardware, dtype, findings)
    tokenizer_digest = digest_of(model.tokenizer_files) if model.tokenizer_files else None
    options = backend.runner.published_options(model)
    lossless_dtype = None
    if backend.builder and backend.builder.narrows_floats:
        lossless_dtype = model.lossless_dtype if checkpoint_spec.dtype == "float32" else checkpoint_spec.dtype

    def make_engine(limits: Limits) -> EngineSpec:
        engine = EngineSpec(
            checkpoint=checkpoint_spec,
            backend=backend.name,
            limits=limits,
            quantization=quantization,
            tokenizer=tokenizer_digest,
            end_token_ids=model.end_token_ids,
            target=device.target,
            options=options,
            kv_cache=kv_cache,
            generation_config=model.generation_config,
            lossless_dtype=lossless_dtype,
        )
        if backend.folder_builder and (quantization or model.adapter):
            engine = backend.folder_builder.describe(engine, model, config)
        return backend.describe(engine, config.settings, device)

    return make_engine


def _compute_dtype(
    config: Config, model: Model, hardware: ResolvedHardware, dtype: DtypeSettings, findings: Findings
) -> Dtype:
    """Returns the dtype of the checkpoint, which a GPU also computes in.

    If the wanted dtype cannot be used, returns one that can, and adds a problem, or a note for `auto`.
    """
    backend = hardware.backend
    wanted = _dtype_for_device(config, model, hardware, dtype, findings)
    usable = backend.compute_dtypes(config, model, hardware.device)
    if wanted in usable:
        return wanted

    reason = f"backend={backend.name} has no {wanted} kernels for this model"
    if dtype.compute == "auto":
        findings.notes.append(f"The model runs in {usable[0]}: {reason}.")
    else:
        findings.add(config.problem("dtype.compute", f"cannot be used: {reason}", {"dtype.compute": usable[0]}))
    return usable[0]


def _dtype_for_device(
    config: Config, model: Model, hardware: ResolvedHardware, dtype: DtypeSettings, findings: Findings
) -> Dtype:
    """Returns the wanted dtype, or with a finding, one that the device has and that the model does not overflow."""
    device = hardware.device
    if hardware.backend.keeps_published_dtype and model.published_dtype in get_args(Dtype):
        return _published_dtype(config, model, hardware, dtype.compute, findings)
    if not device.is_gpu:
        return "float32" if dtype.compute == "auto" else dtype.compute
    if overflows_float16(model.spec):
        return _wide_range_dtype(config, model, device, dtype.compute, findings)

    wanted: Dtype = "bfloat16" if model.published_dtype == "bfloat16" else "float16"
    if dtype.compute != "auto":
        wanted = dtype.compute
    if wanted != "bfloat16" or _has_bfloat16(device):
        return wanted

    if dtype.compute == "auto":
        findings.notes.append(f"The model is published in bfloat16, but runs in float16: {_why_no_bfloat16(device)}.")
    else:
        cause = f"cannot be used: {_why_no_bfloat16(device)}"
        findings.add(config.problem("dtype.compute", cause, {"dtype": "float16"}))
    return "float16"


def _has_bfloat16(device: Device) -> bool:
    """Returns whether the GPU supports bfloat16. A GPU of unknown architecture is assumed to."""
    return not device.sm or device.sm >= _BFLOAT16_MIN_SM


def _why_no_bfloat16(device: Device) -> str:
    return f"bfloat16 needs sm{_BFLOAT16_MIN_SM} or later, and the GPU is {device.target}"


def _published_dtype(
    config: Config, model: Model, hardware: ResolvedHardware, requested: str, findings: Findings
) -> Dtype:
    """Returns the dtype in the model's config.json, which a backend that reads the published folder computes in.

    Adds a problem if another dtype was requested, or if the model overflows the published one.
    """
    published = cast(Dtype, model.published_dtype)
    name = hardware.backend.name
    if requested not in ("auto", published):
        cause = f"cannot be used: backend={name} computes in the model's published dtype, {published}"
        findings.add(config.problem("dtype.compute", cause, {"dtype.compute": published}))
    if published == "float16" and overflows_float16(model.spec):
        cause = f"is published in float16, which {model.spec.family} overflows, and backend={name} uses that"
        fix = {"backend": default_backend(on_gpu=True, sm=hardware.device.sm).name}
        findings.add(config.problem("model.source", cause, fix, advice="Set the dtype in its config.json to bfloat16"))
    return published


def _wide_range_dtype(config: Config, model: Model, device: Device, requested: str, findings: Findings) -> Dtype:
    """Returns bfloat16 or float32, for a GPU and a model that overflows float16.

    Adds a problem if the requested dtype cannot be used, or a note if `auto` falls back to float32.
    """
    if requested == "float32":
        return "float32"

    usable: Dtype = "bfloat16" if _has_bfloat16(device) else "float32"
    overflow = f"{model.spec.family} overflows float16"
    if requested == "auto" and usable == "float32":
        findings.notes.append(f"The model runs in float32: {overflow}, {_why_no_bfloat16(device)}.")
    elif requested not in ("auto", usable):
        reason = overflow if requested == "float16" else _why_no_bfloat16(device)
        findings.add(config.problem("dtype.compute", f"cannot be used: {reason}", {"dtype.compute": usable}))
    return usable


def _quantization(
    config: Config, model: Model, device: Device, dtype: DtypeSettings, findings: Findings
) -> Quantization | None:
    """Returns how the builder quantizes the weights, or None if they stay as they were published.

    Adds a problem if a quantized model would be quantized again, and notes on settings that have no effect.
    """
    group_keys = ("dtype.group_size", "dtype.method")
    if model.scheme:
        published_precision = model.packing.precision if model.packing else None
        if dtype.weights not in ("auto", published_precision):
            cause = f"cannot be used: the model is published in {model.scheme.algo}, and is never quantized twice"
            findings.add(config.problem("dtype.weights", cause, {"dtype": "auto"}, advice="Give the unquantized model"))
        findings.notes += config.unused_setting_notes("on a model that is already quantized", *group_keys)
        return None

    if dtype.weights in ("auto", "fp8"):
        findings.notes += config.unused_setting_notes("without dtype=int8 or int4", *group_keys)
    if dtype.weights == "auto":
        return None
    group_size = device.usual_group_size if dtype.group_size == "auto" else dtype.group_size
    return Quantization(dtype.weights, group_size, dtype.method)


def _kv_cache_dtype(
    config: Config, model: Model, hardware: ResolvedHardware, dtype: DtypeSettings, findings: Findings
) -> KvCache:
    """Returns the type of the KV cache. Adds a problem if the backend or the GPU has no FP8 cache."""
    backend = hardware.backend
    device = hardware.device
    if dtype.kv_cache == "auto":  # a backend that reads the published folder does what the model's config asks
        return "fp8" if model.fp8_kv_cache and not backend.builder else "auto"

    min_sm = backend.gpu.fp8_kv_cache_min_sm
    fixes = [{"dtype.kv_cache": "auto"}]
    if min_sm is None:
        if device.is_gpu:
            fixes += [{"backend": other.name} for other in all_backends() if other.gpu.fp8_kv_cache_min_sm]
        cause = f"cannot be used: backend={backend.name} has no kernels for such a cache"
        findings.add(config.problem("dtype.kv_cache", cause, *fixes))
    elif device.sm and device.sm < min_sm:
        cause = f"needs sm{min_sm} or later, and the GPU is {device.target}"
        findings.add(config.problem("dtype.kv_cache", cause, *fixes))
    return "fp8"


def published_quantization_notes(engine: EngineSpec, model: Model, device: Device) -> Iterator[str]:
    """Yields notes on how the builder stores weights that were published quantized."""
    packing = engine.checkpoint.packing
    builder = get_backend(engine.backend).builder
    if not (packing and builder):
        return

    published = _describe_packing(packing)
    layout = builder.packed_layout(engine)
    if layout:
        published_bits = DTYPE_BITS["mxfp4"] if packing.format == "mxfp4" else packing.bits
        wider = f", in {layout.bits} bits, and are counted so" if published_bits < layout.bits else ""
        yield f"{published}. Their levels and scales are kept{wider}."
        if packing.reordered and engine.model.experts:
            yield "Each expert has its own order of inputs, so the experts are widened, and are counted so."
        return

    on_gpu = f" on {engine.target}" if engine.target else ""
    yield (
        f"{published}. backend={engine.backend} has no kernel for that{on_gpu}, so they are widened to "
        f"{builder.dequantized_dtype(engine)}, and are counted so."
    )
    if device.is_gpu:
        for other in backends_that_load(model):
            yield f"backend={other.name} loads them as they are, on a GPU that has the format."


def _describe_packing(packing: Packing) -> str:
    """Returns a sentence, without its full stop, that says how the weights were published."""
    if packing.format == "mxfp4":
        return "The experts are MXFP4, as published"
    number_type = "int" if packing.number == "int" else "fp"
    groups = f" in groups of {packing.group_size}" if packing.group_size else ""
    return f"The weights are {number_type}{packing.bits}{groups}, as published ({packing.format})"
