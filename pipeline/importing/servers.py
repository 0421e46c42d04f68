"""Translates the flags and defaults of `vllm serve` and `trtllm-serve` that map to no single setting.

Each rule changes the settings that one step gives, and adds notes to that step.
"""

import re
from dataclasses import replace

from pipeline.importing import programs
from pipeline.importing.adapters import apply_vllm_adapters
from pipeline.importing.steps import ScriptStep, SettingValues

_TEMPERATURE = "generation.temperature"
_MAX_SEQ_LEN = "limits.max_seq_len"
_MAX_BATCH_SIZE = "limits.max_batch_size"
_KV_CACHE_TOKENS = "limits.kv_cache_tokens"
_TRTLLM_KV_CACHE_TOKENS = f"{programs.OPTIONS_PREFIX}kv_cache_config.max_tokens"

_VLLM_DEFAULT_BLOCK_SIZE = 16
_SPECULATION_METHODS = {"ngram": "ngram", "[ngram]": "ngram", "ngram_gpu": "ngram", "draft_model": "draft"}
# Given no method, vLLM tells a draft head from a whole draft model by its checkpoint. We have only the name.
_DRAFT_HEAD_NAME = re.compile(r"eagle|medusa|mtp|dflash|speculator|accelerator", re.IGNORECASE)


def apply_server_rules(step: ScriptStep, settings: SettingValues) -> None:
    """Changes `settings` by the rules of `vllm serve` or `trtllm-serve`, and adds notes to the step.

    Does nothing for any other program.
    """
    if step.program is programs.VLLM:
        _apply_vllm_kv_blocks(step, settings)
        _apply_default_sampling(step, settings)
        _apply_context_length(step, settings)
        _note_default_host(step, settings)
        _apply_speculation(step, settings)
        _apply_quantization(step, settings)
        apply_vllm_adapters(step, settings)
    elif step.program is programs.TRTLLM_SERVE:
        _apply_trtllm_kv_tokens(step, settings)
        _apply_trtllm_flow(step, settings)
        _apply_default_sampling(step, settings)
        if not _serves_built_engine(step):
            _apply_context_length(step, settings)


def _serves_built_engine(step: ScriptStep) -> bool:
    """Returns whether trtllm-serve's operand is an engine, rather than a published model."""
    return step.producer is not None or programs.INPUT_DIR in step.given


def _apply_vllm_kv_blocks(step: ScriptStep, settings: SettingValues) -> None:
    """Sets limits.kv_cache_tokens from vLLM's number of KV cache blocks. A block size alone is left out."""
    num_blocks = step.given.get(programs.NUM_KV_BLOCKS)
    block_size = step.given.get(programs.KV_BLOCK_SIZE)
    if num_blocks:
        tokens_per_block = block_size.value if block_size else _VLLM_DEFAULT_BLOCK_SIZE
        num_tokens = None
        if num_blocks.value and tokens_per_block:
            num_tokens = num_blocks.value * tokens_per_block
        settings[_KV_CACHE_TOKENS] = num_tokens
        step.given[_KV_CACHE_TOKENS] = replace(num_blocks, value=num_tokens)
    elif block_size:
        step.leave_out(block_size.shown, "Each backend has a block size of its own.")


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

    vLLM reads the model's generation_config.json unless it is told not to, and trtllm-serve only if it is told to.
    """
    flag = step.given.get(programs.GENERATION_CONFIG)
    if flag and flag.value is None:
        settings.setdefault(_TEMPERATURE, None)
        return

    reads_model_config = flag.value == "auto" if flag else step.program is programs.VLLM
    if not reads_model_config:
        settings["generation_config"] = False
        if "generation.num_beams" not in settings:
            settings.setdefault(_TEMPERATURE, 1.0)

    if settings.get(_TEMPERATURE):
        step.differences.append(
            f"{step} sampled at temperature {settings[_TEMPERATURE]:g} unless a request gave one. So does the recipe, "
            f"in `pipeline run` too. For a greedy run, add {_TEMPERATURE}=0."
        )
    elif reads_model_config and _TEMPERATURE not in settings:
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


def _note_default_host(step: ScriptStep, settings: SettingValues) -> None:
    """Notes that we listen only on loopback, if vLLM was left to listen on every address."""
    if "serve.host" not in settings:
        step.differences.append(
            f"{step} listened on every address, but `pipeline serve` listens on 127.0.0.1. "
            "To accept other hosts, add serve.host=0.0.0.0 and set PIPELINE_API_KEY."
        )


def _apply_speculation(step: ScriptStep, settings: SettingValues) -> None:
    """Sets n-gram or draft-model speculation, and leaves vLLM's other methods out."""
    method = step.given.get(programs.SPECULATION_METHOD)
    draft_model = step.given.get("speculate.model")
    flag = method or draft_model
    if not flag:
        step.drop_setting(settings, "speculate.max_guesses", "No flag names a speculation method or a draft model.")
        return

    if flag.value is None:
        name = None
    elif flag.value in _SPECULATION_METHODS:
        name = _SPECULATION_METHODS[flag.value]
    elif not method and not _DRAFT_HEAD_NAME.search(flag.value):
        name = "draft"
    else:
        reason = "That method is not supported. It affects only speed: try speculate=ngram or speculate=self."
        if method:
            step.leave_out(method.shown, reason)
        step.drop_setting(settings, "speculate.model", reason)
        step.drop_setting(settings, "speculate.max_guesses", reason)
        return

    if name == "ngram":
        settings.pop("speculate.model", None)
    elif name == "draft" and settings.get("speculate.model") is None:
        name = None
        settings["speculate.model"] = None
        if not draft_model:
            step.unknown.append(f"{flag} names no draft model.")
    settings["speculate.name"] = name


def _apply_quantization(step: ScriptStep, settings: SettingValues) -> None:
    """Adds a note on --quantization, whose effect depends on how the model is published.

    For fp8, dtype.weights becomes unknown, for the user to set. Any other method is left out.
    """
    method = step.known_value(programs.QUANTIZATION)
    if not method:
        return
    if method.value == "fp8":
        settings["dtype.weights"] = None
        step.unknown.append(
            f"{method} quantizes a float model, and changes nothing in one that is published in FP8. "
            "For a float model, add dtype=fp8."
        )
    else:
        reason = "A model that is published quantized runs as it is. To quantize a float one, set dtype=int8 or int4."
        step.leave_out(method.shown, reason)
