"""The Plan in the words of `LLM`, which are also those of `trtllm-serve`'s YAML."""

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
    """All but the model."""
    options = TrtllmOptions.of(engine).llm or {}
    planned = {
        "tensor_parallel_size": engine.parallel.tp,
        "pipeline_parallel_size": engine.parallel.pp,
        "dtype": engine.checkpoint.dtype,
        **msgspec.structs.asdict(engine.limits),
        TOKEN_BUDGET: token_budget(engine),
        **({"sampler_type": CPP_SAMPLER} if uses_cpp_sampler(engine) else {}),
        **({"load_format": "dummy"} if engine.checkpoint.weights == RANDOM_WEIGHTS else {}),
    }
    cache = _kv_cache_config(engine, settings, options.get("kv_cache_config", {}))
    return planned | options | {"kv_cache_config": cache}


def _kv_cache_config(engine: EngineSpec, settings: Settings, asked: dict[str, Any]) -> dict[str, Any]:
    # By default upstream shares cached prompts among all clients, down to a single token.
    cache: dict[str, Any] = {"max_tokens": pool_tokens(engine, settings), "enable_block_reuse": False}
    if asked.get("enable_block_reuse"):
        cache["enable_partial_reuse"] = False
    if engine.kv_cache == "fp8":
        cache["dtype"] = "fp8"
    return cache | asked


def request_arguments(generation: Generation, ending: StopChecker, engine: EngineSpec) -> dict[str, Any]:
    """For `SamplingParams`. Stop strings are not among them: the caller searches the text, and aborts."""
    end_id, *other_ends = sorted(ending.end_ids) or [NO_END]
    width = generation.num_beams
    beams = {"use_beam_search": True, "best_of": width, "n": width} if width > 1 else {}
    arguments = {
        "max_tokens": generation.max_new_tokens,
        "end_id": end_id,
        "pad_id": max(end_id, 0),
        "stop_token_ids": other_ends or None,
        "include_stop_str_in_output": True,
        "detokenize": False,
        "seed": generation.seed,
    }
    sampling = sampling_arguments(generation, cpp_sampler=uses_cpp_sampler(engine))
    return arguments | beams | sampling | bias_arguments(generation, engine.model.vocab_size)
