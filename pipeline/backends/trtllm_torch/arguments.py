"""The Plan in the words of `LLM`, which are also those of `trtllm-serve`'s YAML."""

from typing import Any

import msgspec
from packaging.version import Version

from pipeline.backends.trtllm.arguments import NO_END, bias_arguments, sampling_arguments
from pipeline.backends.trtllm.memory import Options, pool_tokens, token_budget
from pipeline.backends.trtllm.toolchain import LAST_WITH_ENGINES
from pipeline.config.schema import Settings
from pipeline.runtime.ending import Ending
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec, Source
from pipeline.spec.work import Generation

SAMPLER = "TRTLLMSampler"
_DEFAULT_SAMPLER_SUFFICES = Version("1.3.0rc25")  # and the next release rejects the other


def needs_sampler(engine: EngineSpec) -> bool:
    """Whether the release's default sampler ignores a request's seed, penalties and min_p."""
    release = engine.versions["tensorrt_llm"]
    return Version(LAST_WITH_ENGINES if release == "absent" else release) < _DEFAULT_SAMPLER_SUFFICES


def has_only_a_shape(settings: Settings) -> bool:
    """Whether the preset's shape stands in for the model's folder."""
    return bool(settings.model.shape) and settings.model.weights == "random"


def llm_arguments(engine: EngineSpec, source: Source) -> dict[str, Any]:
    """All but the model."""
    options = Options.of(engine).llm or {}
    planned = {
        "tensor_parallel_size": engine.parallel.tp,
        "pipeline_parallel_size": engine.parallel.pp,
        "dtype": engine.checkpoint.dtype,
        **msgspec.structs.asdict(engine.limits),
        "max_num_tokens": token_budget(engine.limits),
        **({"sampler_type": SAMPLER} if needs_sampler(engine) else {}),
        **({"load_format": "dummy"} if engine.checkpoint.weights == RANDOM_WEIGHTS else {}),
    }
    narrow = {"dtype": "fp8"} if engine.kv_cache == "fp8" else {}
    cache = {"max_tokens": pool_tokens(engine)} | narrow | options.get("kv_cache_config", {})
    pinned = {"revision": source.revision} if source.revision else {}
    return pinned | planned | options | {"kv_cache_config": cache}


def request_arguments(generation: Generation, ending: Ending, engine: EngineSpec) -> dict[str, Any]:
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
    sampling = sampling_arguments(generation, cpp_sampler=needs_sampler(engine))
    return arguments | beams | sampling | bias_arguments(generation, engine.model.vocab_size)
