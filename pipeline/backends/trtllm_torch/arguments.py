"""The Plan in the words of `LLM`, which are also those of `trtllm-serve`'s YAML."""

from typing import Any

import msgspec

from pipeline.backends.trtllm.arguments import NO_END, sampling_arguments
from pipeline.backends.trtllm.memory import Options, token_budget
from pipeline.runtime.ending import Ending
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.work import Generation


def llm_arguments(engine: EngineSpec, source: Source) -> dict[str, Any]:
    """All but the model."""
    planned = {
        "tensor_parallel_size": engine.parallel.tp,
        "pipeline_parallel_size": engine.parallel.pp,
        "dtype": engine.checkpoint.dtype,
        **msgspec.structs.asdict(engine.limits),
        "max_num_tokens": token_budget(engine.limits),
    }
    pinned = {"revision": source.revision} if source.revision else {}
    return pinned | planned | (Options.of(engine).llm or {})


def request_arguments(generation: Generation, ending: Ending) -> dict[str, Any]:
    """For `SamplingParams`. Stop strings are not among them: the caller searches the text, and aborts."""
    end_id, *other_ends = sorted(ending.end_ids) or [NO_END]
    beams = {"use_beam_search": True, "best_of": generation.num_beams} if generation.num_beams > 1 else {}
    arguments = {
        "max_tokens": generation.max_new_tokens,
        "end_id": end_id,
        "pad_id": max(end_id, 0),
        "stop_token_ids": other_ends or None,
        "include_stop_str_in_output": True,
        "detokenize": False,
        "seed": generation.seed,
    }
    return arguments | beams | sampling_arguments(generation)
