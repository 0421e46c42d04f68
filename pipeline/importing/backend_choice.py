"""Picks the backend that FP8 weights, an FP8 KV cache or a paged KV cache needs, and drops what that backend lacks."""

from collections.abc import Mapping

from pipeline.importing import programs
from pipeline.importing.steps import ScriptStep, SettingValues

_BACKEND = "backend.name"
_WEIGHTS_DTYPE = "dtype.weights"
_KV_CACHE_DTYPE = "dtype.kv_cache"
_KV_CACHE_TOKENS = "limits.kv_cache_tokens"


def choose_backend(settings: SettingValues, set_by: Mapping[str, ScriptStep]) -> None:
    """Changes `settings` so that one backend supports them all. `set_by` has the step that gave each setting."""
    if settings.get(_WEIGHTS_DTYPE) == "fp8":
        _choose_for_fp8_weights(settings, set_by)
    elif settings.get(_KV_CACHE_DTYPE) == "fp8" and _BACKEND not in settings:
        _choose_for_fp8_kv_cache(settings, set_by)

    if _KV_CACHE_TOKENS in settings and _BACKEND not in settings:
        settings[_BACKEND] = "torch"
        step = set_by[_KV_CACHE_TOKENS]
        step.differences.append(
            f"{step.given[_KV_CACHE_TOKENS]} sizes a paged KV cache, so the recipe has backend=torch. "
            "Without a GPU, add hardware=cpu."
        )


def _choose_for_fp8_weights(settings: SettingValues, set_by: Mapping[str, ScriptStep]) -> None:
    """Sets a backend that quantizes weights to FP8, in place of the one that the commands imply."""
    backend = "torch" if _KV_CACHE_TOKENS in settings else "tensorrt"
    settings[_BACKEND] = backend
    step = set_by[_WEIGHTS_DTYPE]
    step.differences.append(
        f"{step.given[_WEIGHTS_DTYPE]} calibrated its scales. backend=tensorrt and backend=torch quantize to FP8 "
        f"without calibration, and the recipe has backend={backend}."
    )

    options = [key for key in settings if key.startswith("backend.") and key != _BACKEND]
    for key in options:
        set_by[key].drop_setting(settings, key, "Only backend=trtllm takes trtllm-build's flags.")
    if _KV_CACHE_DTYPE in settings:
        set_by[_KV_CACHE_DTYPE].drop_setting(settings, _KV_CACHE_DTYPE, f"backend={backend} has no FP8 KV cache.")


def _choose_for_fp8_kv_cache(settings: SettingValues, set_by: Mapping[str, ScriptStep]) -> None:
    """Sets backend=trtllm_torch, or drops the FP8 KV cache if that backend lacks a more important setting."""
    step = set_by[_KV_CACHE_DTYPE]
    for key in ("model.adapter", "speculate.name", _WEIGHTS_DTYPE):
        if key in settings:
            reason = f"dtype.kv_cache=fp8 needs backend=trtllm_torch, which does not support {key}."
            step.drop_setting(settings, _KV_CACHE_DTYPE, reason)
            return

    settings |= programs.TORCH_FLOW
    step.differences.append(
        f"{step.given[_KV_CACHE_DTYPE]} needs TensorRT-LLM and a GPU of sm89 or later, so the recipe has "
        "backend=trtllm_torch. For another backend, add dtype.kv_cache=auto."
    )
    if settings.get("prefix_reuse"):
        reason = "backend=trtllm_torch does not support prefix_reuse=true."
        set_by["prefix_reuse"].drop_setting(settings, "prefix_reuse", reason)
