"""Translates the flags and defaults of `trtllm-serve` that map to no single setting.

Each rule changes the settings that one step gives, and adds notes to that step.
"""

from pipeline.importing import programs
from pipeline.importing.steps import ScriptStep, SettingValues

_TEMPERATURE = "generation.temperature"
_MAX_SEQ_LEN = "limits.max_seq_len"
_MAX_BATCH_SIZE = "limits.max_batch_size"
_KV_CACHE_TOKENS = "limits.kv_cache_tokens"
_TRTLLM_KV_CACHE_TOKENS = f"{programs.OPTIONS_PREFIX}kv_cache_config.max_tokens"


def apply_trtllm_serve_rules(step: ScriptStep, settings: SettingValues) -> None:
    """Changes `settings` by the rules of `trtllm-serve`, and adds notes to the step."""
    _apply_trtllm_kv_tokens(step, settings)
    _apply_trtllm_flow(step, settings)
    _apply_default_sampling(step, settings)
    if not _serves_built_engine(step):
        _apply_context_length(step, settings)


def _serves_built_engine(step: ScriptStep) -> bool:
    """Returns whether trtllm-serve's operand is an engine, rather than a published model."""
    return step.producer is not None or programs.INPUT_DIR in step.given


def _apply_trtllm_kv_tokens(step: ScriptStep, settings: SettingValues) -> None:
    """Moves the KV cache size in trtllm-serve's config file from the backend's options to our own setting."""
    num_tokens = settings.get(_TRTLLM_KV_CACHE_TOKENS)
    if type(num_tokens) is int and num_tokens > 0:  # isinstance would accept a bool
        settings[_KV_CACHE_TOKENS] = settings.pop(_TRTLLM_KV_CACHE_TOKENS)
        step.given[_KV_CACHE_TOKENS] = step.given.pop(_TRTLLM_KV_CACHE_TOKENS)


def _apply_trtllm_flow(step: ScriptStep, settings: SettingValues) -> None:
    """Adjusts the settings for whether trtllm-serve runs a built engine, or the published model on PyTorch.

    An engine gets backend=trtllm and loses the backend options. On PyTorch, the beam width becomes
    generation.num_beams.
    """
    if step.producer:  # the operand is the engine, not the model
        settings.pop("model.source", None)

    flow = step.known_value(programs.TRTLLM_FLOW)
    if _serves_built_engine(step) or (flow and flow.value in programs.ENGINE_FLOW_NAMES):
        settings |= programs.ENGINE_FLOW
        step.drop_setting(settings, programs.KV_MEMORY_FRACTION, "The KV cache is sized from the limits.")
        options = [key for key in settings if key.startswith(programs.OPTIONS_PREFIX)]
        for key in options:
            step.drop_setting(settings, key, "Only backend=trtllm_torch takes the arguments of TensorRT-LLM's `LLM`.")
        return

    if flow and flow.value != "pytorch":
        step.leave_out(flow.shown)
    beam_width = settings.get("limits.max_beam_width")
    if beam_width not in (None, 1, "auto"):  # on PyTorch, every request must use exactly that many beams
        settings["generation.num_beams"] = beam_width


def _apply_default_sampling(step: ScriptStep, settings: SettingValues) -> None:
    """Sets how the server samples for a request that does not say, and notes how the recipe differs.

    trtllm-serve reads the model's generation_config.json only if it is told to.
    """
    flag = step.given.get(programs.GENERATION_CONFIG)
    if flag and flag.value is None:
        settings.setdefault(_TEMPERATURE, None)
        return

    reads_model_config = flag is not None and flag.value == "auto"
    if not reads_model_config:
        settings["generation_config"] = False
        if "generation.num_beams" not in settings:
            settings.setdefault(_TEMPERATURE, 1.0)

    note_default_temperature(step, settings)
    if reads_model_config and _TEMPERATURE not in settings:
        step.differences.append(
            f"{step} sampled as the model's generation_config.json says, and so does `pipeline serve`. If that file "
            f"asks for no sampling, `pipeline serve` is greedy, but {step.name} sampled at temperature 1: add "
            f"{_TEMPERATURE}=1 to keep that. `pipeline run` is greedy unless you set {_TEMPERATURE}."
        )


def _apply_context_length(step: ScriptStep, settings: SettingValues) -> None:
    """Notes how the recipe's context and KV cache differ from the server's.

    Drops limits.max_batch_size if each sequence would reserve the model's whole context.
    """
    has_paged_kv_cache = _KV_CACHE_TOKENS in settings
    if _MAX_SEQ_LEN not in settings:
        step.differences.append(
            f"{step} used the model's whole context, but {_MAX_SEQ_LEN}=auto starts at 2,048 tokens. "
            f"For the whole context, add {_MAX_SEQ_LEN}=max."
        )
    elif settings[_MAX_SEQ_LEN] == "max":
        step.differences.append(
            f"{step.given[_MAX_SEQ_LEN]} is the longest context that fits. The recipe has the model's whole context. "
            "If that does not fit, `pipeline plan` gives a length that does."
        )
        if not has_paged_kv_cache:
            reason = (
                "A backend without a paged KV cache reserves the whole context for each sequence, "
                "so the batch is sized to fit."
            )
            step.drop_setting(settings, _MAX_BATCH_SIZE, reason)
    elif settings[_MAX_SEQ_LEN] and settings.get(_MAX_BATCH_SIZE) and not has_paged_kv_cache:
        step.differences.append(
            f"{step} shared one KV cache among its requests, as backend=torch and backend=numba do. With tensorrt or "
            f"onnxruntime the recipe reserves {_MAX_BATCH_SIZE} × {_MAX_SEQ_LEN} tokens. If that does not fit, add "
            "backend=torch, or backend=numba on a CPU."
        )


def note_default_temperature(step: ScriptStep, settings: SettingValues) -> None:
    """Adds a note to the step if the server's default temperature makes the recipe's runs sample too."""
    if settings.get(_TEMPERATURE):
        step.differences.append(
            f"{step} sampled at temperature {settings[_TEMPERATURE]:g} unless a request gave one. So does the recipe, "
            f"in `pipeline run` too. For a greedy run, add {_TEMPERATURE}=0."
        )
