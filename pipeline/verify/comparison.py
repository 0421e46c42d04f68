"""Runs every check of an endpoint against a run, and decides whether those that passed are enough."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from msgspec.structs import replace

from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion
from pipeline.stages.observer import Observer
from pipeline.text import pluralize
from pipeline.verify.answers import Answer, Judged, check_answers
from pipeline.verify.defaults import DEFAULTS, check_defaults
from pipeline.verify.drift import EXACT, AnswerTrace, follow, rules_out_other_weights
from pipeline.verify.engine import compare_engines, has_another_sampler
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.limits import check_end_tokens, check_limits, longest_prompt
from pipeline.verify.logprobs import Scores, check_scores, repeats_itself, scores_by_its_batch
from pipeline.verify.model_client import Asker
from pipeline.verify.prompts import Exchange, ask, check_prompts
from pipeline.verify.recorded_run import RecordedRun

T = TypeVar("T")
U = TypeVar("U")
_MOST_AT_ONCE = 16
_FEWEST_SCORES = 16
_GUESSES: tuple[Cause, ...] = ("other weights", "a narrower dtype", "other decoding")  # at why numbers differ


def compare(asker: Asker, recorded: RecordedRun, observer: Observer) -> tuple[list[Finding], list[Exchange]]:
    plan = recorded.plan

    def each(work: Callable[[T], U], items: Sequence[T], activity: str) -> Iterator[U]:
        observer.doing(activity)
        # Its threads are daemons, so Ctrl-C need not wait for an answer.
        with ThreadPool(min(plan.concurrency, _MOST_AT_ONCE)) as pool:
            for done, outcome in enumerate(pool.imap(work, items), 1):
                observer.progress(done, len(items))
                yield outcome

    def trace(answer: Answer) -> AnswerTrace | None:
        return follow(asker, answer.row, answer.reply, answer.generation, longest_prompt(plan))

    def traces(differing: Sequence[Answer]) -> Iterator[AnswerTrace | None]:
        return each(trace, differing, "feeding it the run's answers")

    engines = compare_engines(recorded.engine, asker.card, recorded.stated_dtype)
    exact = engines.identical and recorded.stated_dtype in (None, "float32")
    asked: list[Probe | Completion] = [*recorded.probes, *recorded.rows]
    work = partial(ask, asker, plan, recorded.prompt_settings)
    exchanges = list(each(work, asked, f"asking {pluralize(len(asked), 'prompt')}"))

    numbers = [engines.finding] if engines.finding else []
    scored_places = 0
    if recorded.probes:
        scores = _compare_scores(asker, recorded, exact=exact)
        numbers.append(scores.finding)
        scored_places = scores.places
    precision = EXACT if exact and _can_repeat(asker, recorded, exchanges) else recorded.precision
    other_sampler = has_another_sampler(recorded.engine, asker.card)
    judged: list[Judged] = []
    for check, group in (("probes", exchanges[: len(recorded.probes)]), ("answers", exchanges[len(recorded.probes) :])):
        if group:
            answers = [exchange.answer for exchange in group if exchange.answer]
            one = check_answers(check, answers, precision, traces, ours=asker.is_ours, other_sampler=other_sampler)
            judged.append(one)
    numbers += [one.finding for one in judged]

    observer.doing("asking as a plain client")
    findings = [
        *_with_one_cause(numbers),
        *check_prompts(exchanges, plan),
        *check_defaults(asker, recorded),
        *check_end_tokens(asker, plan, recorded.all_rows[0].prompt_token_ids),
        *check_limits(asker, plan, recorded.all_rows[0].prompt_token_ids),
    ]
    followed = [trace for one in judged for trace in one.traces]
    shows_weights = scored_places >= _FEWEST_SCORES or rules_out_other_weights(followed) or (exact and bool(followed))
    if not any(finding.cause for finding in findings):
        findings += _lacking_evidence(findings, exchanges, shows_weights)
    return findings, exchanges


def _compare_scores(asker: Asker, recorded: RecordedRun, *, exact: bool) -> Scores:
    """Holds the very same engine to the probes' own figures, unless it shows that its batch changes them."""
    plan = recorded.plan
    if exact:
        scores = check_scores(asker, recorded.probes, EXACT, longest_prompt(plan))
        if scores.finding.outcome != "differs":
            return scores
        prompt = max((probe.row.prompt_token_ids for probe in recorded.probes), key=len)
        if not scores_by_its_batch(asker, prompt, plan.engine.limits.max_batch_size):
            return scores
    return check_scores(asker, recorded.probes, recorded.precision, longest_prompt(plan))


def _can_repeat(asker: Asker, recorded: RecordedRun, exchanges: Sequence[Exchange]) -> bool:
    """Whether the very same engine has to repeat the run's answers token for token."""
    if all(exchange.answer.same for exchange in exchanges if exchange.answer):
        return True
    if recorded.plan.speculation and not recorded.config.settings.speculate.exact:
        return False
    limits = recorded.plan.engine.limits
    return repeats_itself(asker, recorded.all_rows, limits.max_batch_size, limits.max_seq_len)


def _with_one_cause(findings: Sequence[Finding]) -> Iterator[Finding]:
    """They come best informed first, so the first cause replaces the later guesses."""
    known: Cause | None = None
    for finding in findings:
        yield replace(finding, cause=known) if known and finding.cause in _GUESSES else finding
        known = known or finding.cause


def _lacking_evidence(findings: Sequence[Finding], exchanges: Sequence[Exchange], shows_weights: bool) -> list[Finding]:
    shown = {
        "weights": shows_weights,
        "template and tokenizer": any(exchange.shows_template for exchange in exchanges),
        "defaults": any(finding.check == DEFAULTS and finding.outcome == "ok" for finding in findings),
    }
    lacking = [name for name, is_shown in shown.items() if not is_shown]
    if not lacking:
        return []
    text = f"Too little could be compared to show that the endpoint has the run's {', '.join(lacking)}."
    return [Finding("evidence", "skipped", text, "too little evidence")]
