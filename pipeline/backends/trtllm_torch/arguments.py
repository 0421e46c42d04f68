"""Translates a Plan and its requests into the arguments of `LLM`, which `trtllm-serve`'s YAML also takes."""

from typing import Any

import msgspec

from pipeline.backends.trtllm.arguments import NO_END, bias_arguments, sampling_arguments
from pipeline.backends.trtllm.options import TOKEN_BUDGET, TrtllmOptions, pool_tokens, token_budget
from pipeline.backends.trtllm_torch.sampler import CPP_SAMPLER, uses_cpp_sampler
from pipeline.config.schema import Settings
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.work import Generation


def llm_arguments(engine: EngineSpec, settings: Settings) -> dict[str, Any]:
    """Returns all of `LLM`'s arguments except the model."""
    arguments = {
        "tensor_parallel_size": engine.parallel.tp,
        "pipeline_parallel_size": engine.parallel.pp,
        "dtype": engine.checkpoint.dtype,
        **msgspec.structs.asdict(engine.limits),
        TOKEN_BUDGET: token_budget(engine),
    }
    if uses_cpp_sampler(engine):
        arguments["sampler_type"] = CPP_SAMPLER
    if engine.checkpoint.weights == RANDOM_WEIGHTS:
        arguments["load_format"] = "dummy"

    options = TrtllmOptions.of(engine).llm or {}
    arguments |= options
    arguments["kv_cache_config"] = _kv_cache_config(engine, settings, options.get("kv_cache_config", {}))
    return arguments


def _kv_cache_config(engine: EngineSpec, settings: Settings, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `kv_cache_config`: our defaults, overridden by the user's entries in `backend.options`."""
    # By default upstream shares cached prompts among all clients, down to a single token.
    cache: dict[str, Any] = {"max_tokens": pool_tokens(engine, settings), "enable_block_reuse": False}
    if overrides.get("enable_block_reuse"):
        cache["enable_partial_reuse"] = False
    if engine.kv_cache == "fp8":
        cache["dtype"] = "fp8"
    return cache | overrides


def request_arguments(generation: Generation, stop_checker: StopChecker, engine: EngineSpec) -> dict[str, Any]:
    """Returns the arguments of `SamplingParams`, without stop strings: the caller searches the text, and aborts."""
    end_id, *other_end_ids = sorted(stop_checker.end_ids) or [NO_END]
    arguments: dict[str, Any] = {
        "max_tokens": generation.max_new_tokens,
        "end_id": end_id,
        "pad_id": max(end_id, 0),
        "stop_token_ids": other_end_ids or None,
        "include_stop_str_in_output": True,
        "detokenize": False,
        "seed": generation.seed,
    }
    if generation.num_beams > 1:
        arguments |= {"use_beam_search": True, "best_of": generation.num_beams, "n": generation.num_beams}
    arguments |= sampling_arguments(generation, cpp_sampler=uses_cpp_sampler(engine))
    arguments |= bias_arguments(generation, engine.model.vocab_size)
    return arguments
