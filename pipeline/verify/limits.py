"""Compares the endpoint's limits and end tokens with the run's. What it does not report is tested, if that is safe."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from msgspec.structs import asdict

from pipeline.backends import has_fixed_limits
from pipeline.client import RequestRejected
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.verify.findings import Finding
from pipeline.verify.model_client import ModelClient

_LIMITS_CHECK = "limits"
_END_TOKENS_CHECK = "end tokens"
_FORCING_BIAS = 100.0


def max_prompt_len(plan: Plan) -> int:
    """Returns the length of the longest prompt that leaves the run's engine room for one new token."""
    limits = plan.engine.limits
    return min(limits.max_input_len, limits.max_seq_len - 1)


def check_end_tokens(client: ModelClient, plan: Plan, sample_ids: Sequence[int]) -> Iterator[Finding]:
    """Yields one finding on whether the endpoint stops at each of the run's end tokens.

    Yields nothing if the run has none, or if the endpoint describes its engine. Each token is forced, since the probes'
    short answers seldom reach one. `sample_ids` are any valid token ids.
    """
    end_token_ids = plan.engine.end_token_ids
    if client.card.engine or not end_token_ids:  # an engine's description has them, and has been compared
        return
    for token_id in end_token_ids:
        finding = _test_end_token(client, token_id, sample_ids[:1])
        if finding:
            yield finding
            return
    yield Finding(_END_TOKENS_CHECK, "ok", f"it stops at {', '.join(map(str, end_token_ids))}")


def _test_end_token(client: ModelClient, token_id: int, prompt_ids: Sequence[int]) -> Finding | None:
    """Forces an end token with `logit_bias`. Returns None if the endpoint stops there, and otherwise a finding."""
    try:
        response = client.generate_from_ids(prompt_ids, Generation(2, logit_bias={str(token_id): _FORCING_BIAS}))
    except RequestRejected as rejection:
        text = f"The endpoint takes no logit_bias to test them with: {rejection}."
        return Finding(_END_TOKENS_CHECK, "skipped", text)
    if response.choice.finish_reason == "stop":
        return None

    generated_ids = response.choice.token_ids
    was_generated = generated_ids[0] == token_id if generated_ids else not response.text  # a special token has no text
    if was_generated:
        text = f"The endpoint goes on past the end token {token_id}."
        return Finding(_END_TOKENS_CHECK, "differs", text, "other decoding")
    return Finding(_END_TOKENS_CHECK, "skipped", f"The endpoint cannot be made to pick the end token {token_id}.")


def check_limits(client: ModelClient, plan: Plan, sample_ids: Sequence[int]) -> Iterator[Finding]:
    """Yields the finding on the endpoint's limits, and another that lists any limits that it does not report.

    Higher limits pass unless the run's were built into its engine. If the endpoint reports none, it is tested with
    a long prompt that repeats `sample_ids`.
    """
    run_limits = asdict(plan.engine.limits)
    served_limits = _reported_limits(client)
    reported = [name for name in run_limits if name in served_limits]
    unreported = [name for name in run_limits if name not in served_limits]
    differing = [name for name in reported if served_limits[name] != run_limits[name]]
    phrases = [f"{name} is {served_limits[name]} there and {run_limits[name]} in the run" for name in differing]
    are_higher = all(type(served_limits[name]) is int and served_limits[name] > run_limits[name] for name in differing)

    if differing and are_higher and not has_fixed_limits(plan.engine):
        yield Finding(_LIMITS_CHECK, "ok", f"it takes all that the run did: {'; '.join(phrases)}")
    elif differing:
        yield Finding(_LIMITS_CHECK, "differs", "; ".join(phrases), "another limit")
    elif reported:
        yield Finding(_LIMITS_CHECK, "ok", ", ".join(f"{name}={run_limits[name]}" for name in reported))
    else:
        yield _test_longest_prompt(client, plan, sample_ids)

    if unreported:
        yield Finding("other limits", "skipped", f"The endpoint does not report {', '.join(unreported)}.")


def _reported_limits(client: ModelClient) -> dict[str, Any]:
    """Returns the limits that the endpoint lists in /v1/models, under our names."""
    card = client.card
    limits = {}
    if card.max_model_len:
        limits["max_seq_len"] = card.max_model_len
    if client.is_our_server and isinstance(card.limits, dict):
        limits |= card.limits
    return limits


def _test_longest_prompt(client: ModelClient, plan: Plan, sample_ids: Sequence[int]) -> Finding:
    """Returns the finding on whether the endpoint reads the whole of the longest prompt that the run's engine takes.

    A longer prompt is never sent, because not every server survives one.
    """
    length = max_prompt_len(plan)
    prompt_ids = list(islice(cycle(sample_ids), length))
    prompt_name = f"the engine's longest prompt, of {length:,} tokens"
    generation = Generation(1, num_beams=plan.generation.num_beams)
    try:
        num_read = client.generate_from_ids(prompt_ids, generation).prompt_tokens
    except RequestRejected as rejection:
        if _accepts(client, prompt_ids[:1], generation):
            text = f"The endpoint refuses {prompt_name}: {rejection}."
            return Finding(_LIMITS_CHECK, "differs", text, "another limit")
        text = f"The endpoint reports no limits, and takes no token ids to test them with: {rejection}."
        return Finding(_LIMITS_CHECK, "skipped", text)

    if num_read is None:
        text = f"The endpoint answers {prompt_name}, but does not say how many of them it read."
        return Finding(_LIMITS_CHECK, "skipped", text)
    if num_read < length:
        text = f"The endpoint reads only {num_read:,} tokens of {prompt_name}."
        return Finding(_LIMITS_CHECK, "differs", text, "another limit")
    return Finding(_LIMITS_CHECK, "ok", f"it takes {prompt_name}")


def _accepts(client: ModelClient, prompt_ids: Sequence[int], generation: Generation) -> bool:
    """Returns whether the endpoint answers a prompt of token ids."""
    try:
        client.generate_from_ids(prompt_ids, generation)
    except RequestRejected:
        return False
    return True
