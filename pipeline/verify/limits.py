"""The endpoint's limits and end tokens beside the engine's. What it does not report is tried, if that is harmless."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from msgspec.structs import asdict, replace

from pipeline.client import RequestRejected
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.verify.findings import Finding
from pipeline.verify.model_client import Asker


def longest_prompt(plan: Plan) -> int:
    return min(plan.engine.limits.max_input_len, plan.engine.limits.max_seq_len - 1)


def check_end_tokens(asker: Asker, plan: Plan, sample: Sequence[int]) -> Iterator[Finding]:
    """Makes the endpoint pick each end token, since the probes' short answers seldom get there."""
    ends = plan.engine.end_token_ids
    if asker.card.engine or not ends:  # a stated engine has them
        return
    for token in ends:
        try:
            reply = asker.tokens(sample[:1], Generation(2, logit_bias={str(token): 100.0}))
        except RequestRejected as rejection:
            yield Finding("end tokens", "skipped", f"It takes no logit_bias to try them with: {rejection}.")
            return
        if reply.choice.finish_reason == "stop":
            continue
        ids = reply.choice.token_ids
        picked = ids[0] == token if ids else not reply.text  # a special token has no text
        if picked:
            yield Finding("end tokens", "differs", f"It goes on past the end token {token}.", "other decoding")
        else:
            yield Finding("end tokens", "skipped", f"It cannot be made to pick the end token {token}.")
        return
    yield Finding("end tokens", "ok", f"it stops at {', '.join(map(str, ends))}")


def check_limits(asker: Asker, plan: Plan, sample: Sequence[int]) -> Iterator[Finding]:
    """`sample` has token ids that the model knows."""
    card, recorded = asker.card, asdict(plan.engine.limits)
    told = ({"max_seq_len": card.max_model_len} if card.max_model_len else {}) | (
        card.limits if asker.is_ours and isinstance(card.limits, dict) else {}
    )
    reported = [name for name in recorded if name in told]
    if other := [name for name in reported if told[name] != recorded[name]]:
        text = "; ".join(f"{name} is {told[name]} there and {recorded[name]} in the run" for name in other)
        yield Finding("limits", "differs", text, "another limit")
    elif reported:
        yield Finding("limits", "ok", ", ".join(f"{name}={recorded[name]}" for name in reported))
    else:
        yield _try_the_longest(asker, plan, sample)
    if unreported := [name for name in recorded if name not in told]:
        yield Finding("other limits", "skipped", f"The endpoint does not report {', '.join(unreported)}.")


def _try_the_longest(asker: Asker, plan: Plan, sample: Sequence[int]) -> Finding:
    """A longer one is never sent: not every server survives that."""
    length = longest_prompt(plan)
    prompt, what = list(islice(cycle(sample), length)), f"the engine's longest prompt, of {length:,} tokens"
    generation = replace(Generation(1), num_beams=plan.generation.num_beams)
    try:
        read = asker.tokens(prompt, generation).prompt_tokens
    except RequestRejected as rejection:
        try:
            asker.tokens(prompt[:1], generation)
        except RequestRejected:
            return Finding("limits", "skipped", f"It reports none, and takes no token ids to try them: {rejection}.")
        return Finding("limits", "differs", f"It refuses {what}: {rejection}.", "another limit")
    if read is None:
        return Finding("limits", "skipped", f"It answers {what}, but does not say how much of it was read.")
    if read < length:
        return Finding("limits", "differs", f"It reads only {read:,} of {what}.", "another limit")
    return Finding("limits", "ok", f"it takes {what}")
