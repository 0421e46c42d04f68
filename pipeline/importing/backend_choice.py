"""FP8 weights, an FP8 KV cache and a paged one each need a certain backend, which cannot do all that the others can."""

from collections.abc import Mapping
from typing import Any

from pipeline.importing import programs
from pipeline.importing.steps import Step

_BACKEND, _KV_CACHE, _WEIGHTS = "backend.name", "dtype.kv_cache", "dtype.weights"
_POOL = "limits.kv_cache_tokens"


def choose_backend(values: dict[str, Any], setters: Mapping[str, Step]) -> None:
    """Changes `values` so that one backend can do them all. `setters` has the step that stated each."""

    def drop(key: str, why: str) -> None:
        if key in values:
            setters[key].drop(values, key, why)

    if values.get(_WEIGHTS) == "fp8":
        step = setters[_WEIGHTS]
        chosen = values[_BACKEND] = "torch" if _POOL in values else "tensorrt"
        step.differences.append(
            f"{step.facts[_WEIGHTS]} calibrated its scales. Here FP8 needs no calibration, and is made by "
            f"backend=tensorrt or backend=torch. The recipe has {chosen}."
        )
        for key in [key for key in values if key.startswith("backend.") and key != _BACKEND]:
            drop(key, "Only backend=trtllm takes trtllm-build's flags.")
        drop(_KV_CACHE, f"backend={chosen} has no FP8 KV cache.")
    elif values.get(_KV_CACHE) == "fp8" and _BACKEND not in values:
        if rivals := [key for key in ("model.adapter", "speculate.name", _WEIGHTS) if key in values]:
            drop(_KV_CACHE, f"dtype.kv_cache=fp8 needs backend=trtllm_torch, which cannot take {rivals[0]}.")
        else:
            step = setters[_KV_CACHE]
            values |= programs.TORCH_FLOW
            step.differences.append(
                f"{step.facts[_KV_CACHE]} needs TensorRT-LLM and a GPU from sm89 on, so the recipe has "
                "backend=trtllm_torch. For another backend, add dtype.kv_cache=auto."
            )
            if values.get("prefix_reuse"):
                drop("prefix_reuse", "backend=trtllm_torch does not take prefix_reuse=true.")
    if _POOL in values and _BACKEND not in values:
        step = setters[_POOL]
        values[_BACKEND] = "torch"
        step.differences.append(
            f"{step.facts[_POOL]} sizes a paged KV cache, so the recipe has backend=torch. "
            "Without a GPU, add hardware=cpu."
        )
