"""Compares the engine that our own server states with the run's."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from pipeline.client import ModelCard
from pipeline.spec.identity import EngineIdentity
from pipeline.stages.identity import COMPUTE_DTYPE, END_TOKENS, KV_CACHE, QUANTIZATION, TOKENIZER, WEIGHTS
from pipeline.verify.findings import Cause, Finding

_DTYPE, _ADAPTER = "dtype", "adapter"
_OF_THE_DTYPE = (_DTYPE, COMPUTE_DTYPE, QUANTIZATION, KV_CACHE)
_CAUSES: dict[str, Cause] = {
    **dict.fromkeys(_OF_THE_DTYPE, "another dtype"),
    _ADAPTER: "another adapter",
    TOKENIZER: "another template",
    END_TOKENS: "other decoding",
}


class Engines(NamedTuple):
    finding: Finding | None = None  # None where the endpoint states no engine
    identical: bool = False  # the same engine on the same kind of device, so no drift is allowed


def compare_engines(run: EngineIdentity, card: ModelCard, stated_dtype: str | None) -> Engines:
    try:
        served = msgspec.convert(card.engine, EngineIdentity)
    except msgspec.ValidationError:
        return Engines()

    ours: dict[str, str | None] = {_DTYPE: run.dtype, _ADAPTER: run.adapter}
    theirs: dict[str, str | None] = {_DTYPE: served.dtype, _ADAPTER: served.adapter}
    same_key = run.key == served.key
    if not (same_key and run.key):  # a key covers the rest of the model
        ours, theirs = run.model | ours, served.model | theirs
    model = differences(ours, theirs)
    runtime = differences(run.runtime, served.runtime)
    excused = [name for name in model if _is_excused(name, ours, theirs, stated_dtype)]
    if faults := [name for name in model if name not in excused]:
        text = "; ".join(model[name] for name in faults)
        return Engines(Finding("engine", "differs", text, _CAUSES.get(faults[0], "other weights")))
    if others := [*model.values(), *runtime.values()]:
        return Engines(Finding("engine", "ok", f"it may round differently: {'; '.join(others)}"))
    if not same_key:
        return Engines(Finding("engine", "differs", _sentence("key", run.key, served.key), "another engine"))
    text = f"the same {run.dtype} engine, on the same kind of device ({run.runtime['device']})"
    # A backend that builds no engine picks its kernels at each start, and TensorRT-RTX swaps them as it runs.
    fixed_kernels = run.key is not None and "tensorrt_rtx version" not in run.runtime
    return Engines(Finding("engine", "ok", text), identical=fixed_kernels)


def has_another_sampler(run: EngineIdentity, card: ModelCard) -> bool:
    """Returns whether our own server states a sampler in which the run's seed gives other tokens."""
    return isinstance(card.engine, dict) and card.engine.get("sampler_version", 1) != run.sampler_version


def differences(run: Mapping[str, str | None], served: Mapping[str, str | None]) -> dict[str, str]:
    """Returns a sentence for each name whose values differ."""
    names = [name for name in {**run, **served} if run.get(name) != served.get(name)]
    return {name: _sentence(name, run.get(name), served.get(name)) for name in names}


def _sentence(name: str, run: str | None, served: str | None) -> str:
    return f"{name}: {served or 'none'} there, {run or 'none'} in the run"


def _is_excused(name: str, run: Mapping[str, str | None], served: Mapping[str, str | None], dtype: str | None) -> bool:
    """Whether a difference in the model is left for the probes to judge."""
    if name in _OF_THE_DTYPE:
        return dtype is not None and dtype == served.get(KV_CACHE if name == KV_CACHE else _DTYPE)
    ours, theirs = run.get(name), served.get(name)
    if name in (WEIGHTS, _ADAPTER) and ours and theirs:
        # A hub id with its commit cannot be compared with the digest of a folder, which may be a copy of it.
        return ("@" in ours) != ("@" in theirs)
    return False
