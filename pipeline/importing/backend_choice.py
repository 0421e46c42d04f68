"""Picks the backend that FP8 weights need, and drops what that backend lacks."""

from collections.abc import Mapping

from pipeline.importing.steps import ScriptStep, SettingValues

_BACKEND = "backend.name"
_WEIGHTS_DTYPE = "dtype.weights"
_KV_CACHE_DTYPE = "dtype.kv_cache"
_KV_CACHE_TOKENS = "limits.kv_cache_tokens"


def choose_backend(settings: SettingValues, set_by: Mapping[str, ScriptStep]) -> None:
    """Sets backend.name where FP8 weights call for it, and drops the settings that then conflict.

    `set_by` has the step that gave each setting. Each choice and each dropped setting is noted in that step.
    """
    if settings.get(_WEIGHTS_DTYPE) == "fp8":
        _choose_for_fp8_weights(settings, set_by)


def _choose_for_fp8_weights(settings: SettingValues, set_by: Mapping[str, ScriptStep]) -> None:
    """Sets backend=tensorrt, or torch if a KV cache size is given, in place of the backend that the commands imply.

    Drops the other backend.* settings and dtype.kv_cache, which neither backend takes.
    """
    backend = "torch" if _KV_CACHE_TOKENS in settings else "tensorrt"
    settings[_BACKEND] = backend
    step = set_by[_WEIGHTS_DTYPE]
    # Upstream's quantize.py finds its FP8 scales by running sample text through the model, and we do not.
    step.differences.append(
        f"{step.given[_WEIGHTS_DTYPE]} calibrated its scales. backend=tensorrt and backend=torch quantize to FP8 "
        f"without calibration, and the recipe has backend={backend}."
    )

    options = [key for key in settings if key.startswith("backend.") and key != _BACKEND]
    for key in options:
        set_by[key].drop_setting(settings, key, "Only backend=trtllm takes trtllm-build's flags.")
    if _KV_CACHE_DTYPE in settings:
        set_by[_KV_CACHE_DTYPE].drop_setting(settings, _KV_CACHE_DTYPE, f"backend={backend} has no FP8 KV cache.")
