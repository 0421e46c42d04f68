"""Checks the values of the flags in `backend.options` that a plan rests on, or that must agree with its limits."""

from collections.abc import Iterator
from typing import Any

from pipeline.backends.rules import option_problem
from pipeline.backends.vllm.arguments import needed_logprobs
from pipeline.backends.vllm.memory import offloaded_bytes
from pipeline.backends.vllm.options import flag_name, read_amount, read_count, read_share, read_tokens, stated_flag
from pipeline.config import Config
from pipeline.errors import Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Findings

_TOKEN_BUDGET = "max-num-batched-tokens"
_READER_AND_MEANING = {
    "block-size": (read_count, "a positive whole number"),
    "cpu-offload-gb": (read_amount, "a number of 0 or more"),
    "gpu-memory-utilization": (read_share, "a number above 0 and at most 1"),
    _TOKEN_BUDGET: (read_tokens, "a positive whole number, such as 8192 or 8K"),
}


def check_option_values(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds a problem for each value that vLLM would not start with, and notes what the forecast leaves out."""
    for option, value in (config.settings.backend.options or {}).items():
        if value is None:
            continue
        findings.add(*_value_problems(config, engine, option, value))
        if flag_name(option) == "max-logprobs" and str(value) != "-1":  # -1 is no limit
            findings.add_obstacles("evaluate", *_logprobs_problems(config, engine, option, value))
    if offloaded_bytes(engine):
        findings.notes.append("The forecast of speed is too high: it leaves out the time to read offloaded weights.")


def _value_problems(config: Config, engine: EngineSpec, option: str, value: Any) -> Iterator[Problem]:
    """Yields a problem if vLLM cannot read the value, or if it is a token budget that is too small for the limits."""
    name = flag_name(option)
    if name not in _READER_AND_MEANING:
        return
    read, meaning = _READER_AND_MEANING[name]
    number = read(value)
    if number is None:
        yield option_problem(config, option, f"={value}, which is not {meaning}")
    elif name == _TOKEN_BUDGET:
        least, reason = _least_token_budget(engine)
        if number < least:
            yield option_problem(config, option, f"={value}, and vLLM needs {least:,} {reason}", least)


def _least_token_budget(engine: EngineSpec) -> tuple[int, str]:
    """Returns the fewest tokens a step that vLLM starts with, and what they are needed for."""
    limits = engine.limits
    is_unchunked = stated_flag(engine, "enable-chunked-prefill") is False
    if (is_unchunked or stated_flag(engine, "no-enable-chunked-prefill")) and limits.max_seq_len > limits.slots:
        return limits.max_seq_len, "for a whole sequence, without chunked prefill"
    return limits.slots, "for a token from each sequence of the batch"


def _logprobs_problems(config: Config, engine: EngineSpec, option: str, value: Any) -> Iterator[Problem]:
    """Yields a problem if the stated `--max-logprobs` is lower than an evaluation asks for."""
    needed = needed_logprobs(engine)
    if (read_count(value) or 0) < needed:
        yield option_problem(config, option, f"={value}, and the checks ask for {needed} log probabilities", needed)
