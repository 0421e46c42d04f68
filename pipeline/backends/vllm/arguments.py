"""Translates a Plan into the flags of `vllm serve`. A run, `pipeline serve` and an export all start from these."""

import json
from typing import Any

from pipeline.backends.published import uses_preset_shape
from pipeline.backends.vllm.kv_cache import default_token_budget, kv_cache_bytes
from pipeline.backends.vllm.options import stated_flags, with_flags
from pipeline.config import settings_of
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.plan import Plan

# Long names without their dashes, and values as `vllm serve --config` takes them.
Flags = dict[str, Any]

MAX_LOGPROBS = 20  # vLLM's default limit on the alternatives to a token
MAX_STOP_STRINGS = 4  # vLLM's default limit on those of a request
NO_TELEMETRY_ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# llguidance is what the planner checks a schema with. With free white space, a model may write newlines for ever.
STRUCTURED_OUTPUT_FLAGS = {"structured-outputs-config": {"backend": "guidance", "disable_any_whitespace": True}}
_NGRAM_SPECULATION = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}


def engine_flags(plan: Plan) -> Flags:
    """Returns the flags that decide what the engine computes, which leaves out the model, address and hosts."""
    settings = settings_of(plan)
    engine = plan.engine
    flags: Flags = {
        "dtype": engine.checkpoint.dtype,  # `auto` would run a float32 model in 16 bits
        "tensor-parallel-size": engine.parallel.tp,
        "pipeline-parallel-size": engine.parallel.pp,
        "max-model-len": engine.limits.max_seq_len,
        "max-num-seqs": engine.limits.slots,
        "enable-prompt-tokens-details": True,
        "generation-config": "vllm",  # or else generation_config.json fills in what a request leaves out
        "model-impl": "vllm",  # or else an unknown architecture runs on transformers' code
    }
    if plan.replicas > 1:
        flags["data-parallel-size"] = plan.replicas
    if engine.parallel.ep > 1:
        flags["enable-expert-parallel"] = True
    cache_bytes = kv_cache_bytes(plan)
    if cache_bytes:
        flags["kv-cache-memory-bytes"] = cache_bytes
    if engine.kv_cache == "fp8":
        flags["kv-cache-dtype"] = "fp8"
    if engine.checkpoint.weights == RANDOM_WEIGHTS:
        flags["load-format"] = "dummy"
    if uses_preset_shape(settings) and "text_config" in (settings.model.shape or {}):
        flags["language-model-only"] = True  # a shape has no image processor to load
    if settings.model.trust_remote_code:
        flags["trust-remote-code"] = True
    if settings.prefix_reuse != "auto":  # vLLM's default is on, for the architectures where it is sound
        flags["enable-prefix-caching"] = settings.prefix_reuse
    if plan.generation.json_schema:
        flags |= STRUCTURED_OUTPUT_FLAGS
    if plan.speculation:
        flags["speculative-config"] = _NGRAM_SPECULATION | {"num_speculative_tokens": plan.speculation.max_guesses}
    flags |= _raised_limit_flags(plan) | _compilation_flags(plan)
    return with_flags(flags, stated_flags(settings.backend.options))


def needed_logprobs(engine: EngineSpec) -> int:
    """Returns the most alternatives to a token that the checks or a beam search, with two for each beam, ask for."""
    return max(MAX_LOGPROBS, 2 * engine.limits.max_beam_width)


def _raised_limit_flags(plan: Plan) -> Flags:
    """Returns the flags for those of vLLM's limits whose defaults are too low for the batch or the beams."""
    engine = plan.engine
    flags: Flags = {}
    if engine.limits.slots > default_token_budget(engine, plan.device):  # or else vLLM does not start
        flags["max-num-batched-tokens"] = engine.limits.slots
    if needed_logprobs(engine) > MAX_LOGPROBS:
        flags["max-logprobs"] = needed_logprobs(engine)
    return flags


def _compilation_flags(plan: Plan) -> Flags:
    """Returns the flags that turn compilation off on a CPU, where it takes a minute, or without CUDA graphs."""
    if plan.device.is_gpu and settings_of(plan).backend.cuda_graphs:
        return {}
    if not plan.device.is_gpu and plan.engine.parallel.pp > 1:
        # With --enforce-eager it skips the warm-up that its pipeline stages need, and dies at the first request.
        return {"compilation-config": {"mode": 2, "backend": "eager"}}
    return {"enforce-eager": True}


def command_words(flags: Flags) -> list[str]:
    """Returns the flags as the words of a command line."""
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            words.append(f"--no-{name}")
        elif isinstance(value, dict):
            words.append(f"--{name}={json.dumps(value)}")
        elif isinstance(value, list) and name == "middleware":  # it is repeated, where others take several words
            words += [f"--{name}={item}" for item in value]
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(f"--{name}={value}")
    return words
