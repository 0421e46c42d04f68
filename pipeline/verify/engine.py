"""Compares the engine that our own server describes in /v1/models with the run's engine."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from pipeline.client import ModelCard
from pipeline.spec.identity import EngineIdentity
from pipeline.stages.identity import COMPUTE_DTYPE, END_TOKENS, KV_CACHE, QUANTIZATION, TOKENIZER, WEIGHTS
from pipeline.verify.findings import Cause, Finding

_Properties = Mapping[str, str | None]

_CHECK = "engine"
_DTYPE = "dtype"
_ADAPTER = "adapter"
_DTYPE_PROPERTIES = (_DTYPE, COMPUTE_DTYPE, QUANTIZATION, KV_CACHE)
# The cause that a difference in each property points to. A difference in any other property means other weights.
_CAUSE_BY_PROPERTY: dict[str, Cause] = {
    **dict.fromkeys(_DTYPE_PROPERTIES, "another dtype"),
    _ADAPTER: "another adapter",
    TOKENIZER: "another template",
    END_TOKENS: "other decoding",
}


class EngineVerdict(NamedTuple):
    """The outcome of comparing the endpoint's engine with the run's."""

    finding: Finding | None = None  # None if the endpoint describes no engine
    is_identical: bool = False  # the same engine on the same kind of device, so no drift is allowed


def compare_engines(run: EngineIdentity, card: ModelCard, stated_dtype: str | None) -> EngineVerdict:
    """Returns the verdict on the endpoint's engine, with no finding if the card describes no engine.

    `stated_dtype` is the dtype that the user says the endpoint should have.
    """
    try:
        served = msgspec.convert(card.engine, EngineIdentity)
    except msgspec.ValidationError:
        return EngineVerdict()

    is_same_key = run.key == served.key
    key_covers_model = is_same_key and bool(run.key)
    run_model = _model_properties(run, key_covers_model)
    served_model = _model_properties(served, key_covers_model)
    model_differences = describe_differences(run_model, served_model)

    faults = [name for name in model_differences if not _is_left_to_probes(name, run_model, served_model, stated_dtype)]
    if faults:
        text = "; ".join(model_differences[name] for name in faults)
        return EngineVerdict(Finding(_CHECK, "differs", text, _CAUSE_BY_PROPERTY.get(faults[0], "other weights")))

    harmless = [*model_differences.values(), *describe_differences(run.runtime, served.runtime).values()]
    if harmless:
        return EngineVerdict(Finding(_CHECK, "ok", f"it may round differently: {'; '.join(harmless)}"))
    if not is_same_key:
        text = _describe_difference("key", run.key, served.key)
        return EngineVerdict(Finding(_CHECK, "differs", text, "another engine"))

    text = f"the same {run.dtype} engine, on the same kind of device ({run.runtime['device']})"
    # A backend that builds no engine picks its kernels at each start, and TensorRT-RTX swaps them as it runs.
    has_fixed_kernels = run.key is not None and "tensorrt_rtx version" not in run.runtime
    return EngineVerdict(Finding(_CHECK, "ok", text), is_identical=has_fixed_kernels)


def has_another_sampler(run: EngineIdentity, card: ModelCard) -> bool:
    """Returns whether our own server has a sampler version in which the run's seed gives other tokens."""
    return isinstance(card.engine, dict) and card.engine.get("sampler_version", 1) != run.sampler_version


def describe_differences(run: _Properties, served: _Properties) -> dict[str, str]:
    """Returns a phrase for each property whose values differ, by the property's name."""
    names = [name for name in {**run, **served} if run.get(name) != served.get(name)]
    return {name: _describe_difference(name, run.get(name), served.get(name)) for name in names}


def _describe_difference(name: str, run_value: str | None, served_value: str | None) -> str:
    return f"{name}: {served_value or 'none'} there, {run_value or 'none'} in the run"


def _model_properties(engine: EngineIdentity, key_covers_model: bool) -> _Properties:
    """Returns the model's properties to compare, by name: only the dtype and the adapter if `key_covers_model`."""
    always_compared = {_DTYPE: engine.dtype, _ADAPTER: engine.adapter}
    if key_covers_model:
        return always_compared
    return {**engine.model, **always_compared}


def _is_left_to_probes(name: str, run: _Properties, served: _Properties, stated_dtype: str | None) -> bool:
    """Returns whether a difference in this property is no fault in itself, so that the probes must judge it."""
    if name in _DTYPE_PROPERTIES:
        served_dtype = served.get(KV_CACHE if name == KV_CACHE else _DTYPE)
        return stated_dtype is not None and stated_dtype == served_dtype

    run_value = run.get(name)
    served_value = served.get(name)
    if name in (WEIGHTS, _ADAPTER) and run_value and served_value:
        # A hub id with its commit cannot be compared with the digest of a folder, which may be a copy of that commit.
        return ("@" in run_value) != ("@" in served_value)
    return False
