"""From settings to the description of an engine."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import cast, get_args

from msgspec.structs import replace

from pipeline.backends import Backend, all_backends, default_backend, overflows_float16, readers_of
from pipeline.config import Config
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.requests.limits import FixedLimits
from pipeline.spec.artifacts import CheckpointSpec, EngineSpec, Limits, Quantization
from pipeline.spec.base import Dtype, KvCache
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings
from pipeline.spec.work import Generation
from pipeline.store.digests import digest_of

_BFLOAT16_SM = 80
_FIRST_SEQ_LEN = 2048
USUAL_BATCH = 8
_FULLEST = 0.95  # that a batch grows to. A build may need more than was forecast, and would then be wasted


def engine_maker(
    config: Config, backend: Backend, model: Model, device: Device, findings: Findings
) -> Callable[[Limits], EngineSpec]:
    """All of the engine but its limits, which depend on what fits."""
    settings, dtype = config.settings, config.settings.dtype
    compute = _published_dtype(config, backend, model, device, findings) or _compute_dtype(
        config, model, device, findings
    )
    group_size = device.usual_group_size if dtype.group_size == "auto" else dtype.group_size
    quantization = None if dtype.weights == "auto" else Quantization(dtype.weights, group_size, dtype.method)
    if model.scheme and quantization:
        if not model.packing or model.packing.precision != quantization.weights:
            cause = f"cannot be used: the model is published in {model.scheme.algo}, and is never quantized twice"
            findings.add(config.problem("dtype.weights", cause, {"dtype": "auto"}, advice="Give the unquantized model"))
        quantization = None
    source = CheckpointSpec(
        model.weights,
        model.adapter,
        model.spec,
        settings.parallel.layout,
        compute,
        checkpoint.VERSIONS,
        model.packing,
        adapts_parameters=model.adapts_parameters,
    )
    tokenizer = digest_of(model.tokenizer_files) if model.tokenizer_files else None
    if not quantization or quantization.weights == "fp8":
        when = "on a model that is already quantized" if model.scheme else "without dtype=int8 or int4"
        findings.notes += config.unused_setting_notes(when, "dtype.group_size", "dtype.method")
    published = {"quant_algo": model.scheme.algo} if model.scheme and not backend.builds else {}
    published |= {"outlined": model.outlined} if model.outlined else {}
    kv_cache = _kv_cache(config, backend, model, device, findings)

    def make(limits: Limits) -> EngineSpec:
        engine = EngineSpec(
            source, backend.name, limits, quantization, tokenizer, model.end_token_ids, device.target, options=published
        )
        engine = replace(engine, kv_cache=kv_cache, generation_config=model.generation_config)
        return backend.describe(engine, settings, device)

    return make


def _kv_cache(config: Config, backend: Backend, model: Model, device: Device, findings: Findings) -> KvCache:
    least, usual = backend.fp8_cache_sm, {"dtype.kv_cache": "auto"}
    if config.settings.dtype.kv_cache == "auto":  # a backend that reads the folder follows it
        return "fp8" if model.fp8_kv_cache and not backend.builds else "auto"
    if least is None:
        others = [{"backend": other.name} for other in all_backends() if other.fp8_cache_sm and device.is_gpu]
        cause = f"cannot be used: backend={backend.name} has no kernels for such a cache"
        findings.add(config.problem("dtype.kv_cache", cause, usual, *others))
    elif device.sm and device.sm < least:
        findings.add(
            config.problem("dtype.kv_cache", f"needs sm{least} or later, and the GPU is {device.target}", usual)
        )
    return "fp8"


def _published_dtype(
    config: Config, backend: Backend, model: Model, device: Device, findings: Findings
) -> Dtype | None:
    """A backend that reads the published folder computes in the dtype of its config.json."""
    if backend.builds or (published := model.published_dtype) not in get_args(Dtype):
        return None
    if config.settings.dtype.compute not in ("auto", published):
        cause = f"cannot be used: backend={backend.name} computes in the model's published dtype, {published}"
        findings.add(config.problem("dtype.compute", cause, {"dtype.compute": published}))
    if published == "float16" and overflows_float16(model.spec):
        cause = f"is published in float16, which {model.spec.family} overflows, and backend={backend.name} uses that"
        advice = "Set the dtype in its config.json to bfloat16"
        findings.add(
            config.problem(
                "model.source", cause, {"backend": default_backend(on_gpu=True, sm=device.sm).name}, advice=advice
            )
        )
    return cast(Dtype, published)


def _compute_dtype(config: Config, model: Model, device: Device, findings: Findings) -> Dtype:
    asked = config.settings.dtype.compute
    if not device.is_gpu:
        return "float32" if asked == "auto" else asked
    if overflows_float16(model.spec):
        return _wide_range_dtype(config, model, device, findings)
    wanted = asked if asked != "auto" else "bfloat16" if model.published_dtype == "bfloat16" else "float16"
    if wanted != "bfloat16" or not device.sm or device.sm >= _BFLOAT16_SM:
        return wanted
    cause = f"bfloat16 needs sm{_BFLOAT16_SM} or later, and the GPU is {device.target}"
    if asked == "auto":
        findings.notes.append(f"The model is published in bfloat16, but runs in float16: {cause}.")
    else:
        findings.add(config.problem("dtype.compute", f"cannot be used: {cause}", {"dtype": "float16"}))
    return "float16"


def _wide_range_dtype(config: Config, model: Model, device: Device, findings: Findings) -> Dtype:
    """Returns the type that a GPU computes in for a model that overflows float16."""
    asked = config.settings.dtype.compute
    has_bfloat16 = not device.sm or device.sm >= _BFLOAT16_SM
    usual: Dtype = "bfloat16" if has_bfloat16 else "float32"
    overflows = f"{model.spec.family} overflows float16"
    too_old = f"bfloat16 needs sm{_BFLOAT16_SM} or later, and the GPU is {device.target}"
    if asked == "float32":
        return asked
    if asked == "auto" and not has_bfloat16:
        findings.notes.append(f"The model runs in float32: {overflows}, {too_old}.")
    elif asked not in ("auto", usual):
        cause = overflows if asked == "float16" else too_old
        findings.add(config.problem("dtype.compute", f"cannot be used: {cause}", {"dtype.compute": usual}))
    return usual


def packing_notes(engine: EngineSpec, backend: Backend, model: Model, device: Device) -> Iterator[str]:
    """What becomes of the publisher's levels."""
    if not (packing := engine.checkpoint.packing) or not backend.builds:
        return
    groups = f" in groups of {packing.group_size}" if packing.group_size else ""
    published = f"The weights are {packing.precision[:-1]}{packing.bits}{groups}, as published ({packing.format})"
    if mxfp4 := packing.format == "mxfp4":
        published = "The experts are MXFP4, as published"
    if held := backend.holding(engine):
        wider = f", in {held.bits} bits, and are counted so" * ((4 if mxfp4 else packing.bits) < held.bits)
        yield f"{published}. Their levels and scales are kept{wider}."
        if packing.reordered and engine.model.experts:
            yield "Each expert has its own order of inputs, so the experts are widened, and are counted so."
    else:
        wide = backend.widened_dtype(engine)
        where = f" on {engine.target}" if engine.target else ""
        yield (
            f"{published}. backend={backend.name} has no kernel for that{where}, so they are widened to {wide}, "
            "and are counted so."
        )
        for other in readers_of(model) if device.is_gpu else ():
            yield f"backend={other.name} loads them as they are, on a GPU that has the format."


def resolve_limits(
    fixed: FixedLimits,
    generation: Generation,
    needed: int,
    fullness: Callable[[Limits], float],
    wanted_batch: Callable[[Limits], int] = lambda _: 1,
    usual_sequences: int = USUAL_BATCH,
) -> Limits:
    """The sequence length moves in doublings, so that small changes to the prompts reuse the engine.

    `fullness` is the share of a device's memory that some limits take. Where it fits, the batch holds
    `usual_sequences`, beams included, and never fewer than USUAL_BATCH requests.
    """
    seq_len = fixed.max_seq_len or _FIRST_SEQ_LEN
    needed = max(needed, (fixed.max_input_len or 0) + generation.max_new_tokens)
    while not fixed.max_seq_len and seq_len < needed:
        seq_len *= 2
    seq_len = min(seq_len, fixed.model.max_positions)

    def with_batch(batch: int) -> Limits:
        return Limits(batch, fixed.max_input_len or seq_len - 1, seq_len, fixed.max_beam_width or generation.num_beams)

    if fixed.max_batch_size:
        return with_batch(fixed.max_batch_size)
    usual = with_batch(max(USUAL_BATCH, usual_sequences // with_batch(1).max_beam_width))
    while usual.max_batch_size > 1 and fullness(usual) > 1:
        usual = with_batch(usual.max_batch_size // 2)
    if (wanted := wanted_batch(usual)) <= usual.max_batch_size:
        return usual

    def is_crowded(batch: int) -> bool:
        return fullness(with_batch(batch)) > _FULLEST

    if is_crowded(wanted):
        wanted = bisect_left(range(1, wanted), True, usual.max_batch_size, key=is_crowded)
    return with_batch(wanted)
