"""Translates a Plan and its requests into the arguments of TensorRT-LLM's `ModelRunnerCpp`."""

from typing import Any

from pipeline.backends.trtllm.options import pool_tokens
from pipeline.config import settings_of
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.stop_checker import resolve_end_ids
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation, StopRules

NO_END = -1  # the end_id that means no end token
_NO_RULES = StopRules()
PENALTIES = ("frequency_penalty", "presence_penalty")
IGNORE_PROMPT_IN_PENALTIES = {"prompt_ignore_length": 2**30}  # TensorRT-LLM cuts this to the prompt's length


def load_arguments(plan: Plan) -> dict[str, Any]:
    """Returns the arguments of `ModelRunnerCpp.from_dir` that follow from the Plan."""
    engine = plan.engine
    limits = plan.engine.limits
    arguments: dict[str, Any] = {
        "max_batch_size": limits.max_batch_size,
        "max_input_len": limits.max_seq_len - 1,  # scoring may exceed the Plan's limit on prompts
        "max_beam_width": limits.max_beam_width,
        "max_tokens_in_paged_kv_cache": pool_tokens(engine, settings_of(plan)),
    }
    windows = [min(window or limits.max_seq_len, limits.max_seq_len) for window in engine.model.windows]
    if any(window < limits.max_seq_len for window in windows):
        arguments["max_attention_window_size"] = windows  # an engine does not record them
    return arguments


def sampling_arguments(generation: Generation, *, cpp_sampler: bool = True) -> dict[str, Any]:
    """Returns the sampling arguments that `SamplingConfig` and `SamplingParams` both take, under the same names.

    For the C++ sampler, the frequency and presence penalties are divided by the temperature.
    """
    arguments: dict[str, Any] = {}
    if generation.num_beams > 1:
        # TensorRT-LLM's defaults are no length penalty, and stopping at the first full set of finished beams.
        arguments |= {"length_penalty": generation.length_penalty, "early_stopping": 0}
    elif generation.temperature:
        # With neither top_k nor top_p, TensorRT-LLM is greedy at any temperature.
        arguments |= {"temperature": generation.temperature, "top_k": generation.top_k, "top_p": generation.top_p}
        if generation.min_p:
            arguments["min_p"] = generation.min_p
    else:
        arguments["top_k"] = 1
    if generation.repetition_penalty != 1:
        arguments["repetition_penalty"] = generation.repetition_penalty

    # OpenAI subtracts these penalties before it divides by the temperature, and the C++ sampler after.
    scale = generation.temperature if generation.temperature and cpp_sampler else 1
    penalties = {name: getattr(generation, name) / scale for name in PENALTIES if getattr(generation, name)}
    if penalties:
        arguments |= penalties | IGNORE_PROMPT_IN_PENALTIES
    return arguments


def bias_arguments(generation: Generation, vocab_size: int) -> dict[str, Any]:
    """Returns {"embedding_bias": a number for every token} for `logit_bias`, or {} if that is unset."""
    if not generation.logit_bias:
        return {}
    biases = [0.0] * vocab_size
    for token, bias in generation.logit_bias.items():
        biases[int(token)] = bias
    return {"embedding_bias": biases}


def generate_arguments(
    generation: Generation, engine: EngineSpec, tokenizer: Tokenizer | None, rules: StopRules = _NO_RULES
) -> tuple[dict[str, Any], list[list[int]]]:
    """Returns a request's arguments, named as in `ModelRunnerCpp.generate`, and its stop words as lists of ids.

    The stop words include the end tokens, except the one that a beam search takes as `end_id`.
    """
    end_ids = sorted(resolve_end_ids(generation, engine.end_token_ids, tokenizer).union(rules.token_ids))
    # There is one end_id, and it is left out of the output. A stop word stays in, and so shows when a row
    # has ended. Only beam search needs an end_id, to set finished beams aside.
    end_id = NO_END
    if end_ids and generation.num_beams > 1:
        end_id = end_ids.pop(0)
    stop_words = [[token_id] for token_id in end_ids]
    # Stop strings as tokens only save time, since the text is searched too. With a filter, a stop string counts only
    # outside reasoning and tool calls, which TensorRT-LLM cannot tell.
    if tokenizer and not rules.new_filter:
        ids_by_stop = {stop: tokenizer.encode(stop, add_special_tokens=False) for stop in generation.stop}
        stop_words += [ids for stop, ids in ids_by_stop.items() if stop in tokenizer.decode(ids)]
    arguments = {
        "max_new_tokens": generation.max_new_tokens,
        "num_beams": generation.num_beams,
        "end_id": end_id,
        "pad_id": max(end_id, 0),
        "random_seed": generation.seed,
    }
    arguments |= sampling_arguments(generation)
    arguments |= bias_arguments(generation, engine.model.vocab_size)
    return arguments, stop_words
