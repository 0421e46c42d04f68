"""Runs every check of an endpoint against a run, and decides whether those that passed are enough evidence."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion
from pipeline.stages.observer import Observer
from pipeline.text import pluralize
from pipeline.verify.answers import AnswerChecker, AnswerVerdict, PairedAnswers
from pipeline.verify.defaults import DEFAULTS_CHECK, check_defaults
from pipeline.verify.drift import EXACT, AnswerTrace, rules_out_other_weights
from pipeline.verify.engine import compare_engines, has_another_sampler
from pipeline.verify.findings import Cause, Finding
from pipeline.verify.limits import check_end_tokens, check_limits, max_prompt_len
from pipeline.verify.logprobs import LogprobVerdict, check_logprobs, is_decode_batch_invariant, prefill_varies_by_batch
from pipeline.verify.model_client import ModelClient
from pipeline.verify.prompts import PromptExchange, check_prompts, send_prompt
from pipeline.verify.recorded_run import RecordedRun
from pipeline.verify.scores import EndpointScorer, EndpointScores
from pipeline.verify.teacher_forcing import trace_answer

T = TypeVar("T")
U = TypeVar("U")

_MAX_CONCURRENT_REQUESTS = 16
_MIN_SCORED_TOKENS = 16  # this many matching log probabilities show that the weights are the run's
# These causes are only guesses at why numbers differ.
_GUESSED_CAUSES: tuple[Cause, ...] = ("other weights", "a narrower dtype", "other decoding")


class EndpointComparison:
    """One comparison of an endpoint with a run."""

    def __init__(self, client: ModelClient, recorded: RecordedRun, observer: Observer) -> None:
        self._client = client
        self._recorded = recorded
        self._plan = recorded.plan
        self._observer = observer

    def run(self) -> tuple[list[Finding], list[PromptExchange]]:
        """Returns the finding of every check, and the exchange for each probe and each of the run's prompts."""
        recorded = self._recorded
        engines = compare_engines(recorded.engine, self._client.card, recorded.stated_dtype)
        is_same_engine = engines.is_identical and recorded.stated_dtype in (None, "float32")
        exchanges = self._send_prompts()

        numeric_findings = [engines.finding] if engines.finding else []
        num_scored_tokens = 0
        if recorded.probes:
            logprobs = self._check_logprobs(is_same_engine)
            numeric_findings.append(logprobs.finding)
            num_scored_tokens = logprobs.num_tokens
        verdicts = self._check_answers(exchanges, is_same_engine)
        numeric_findings += [verdict.finding for verdict in verdicts]

        self._observer.doing("asking as a plain client")
        sample_ids = recorded.all_rows[0].prompt_token_ids
        findings = [
            *_unify_causes(numeric_findings),
            *check_prompts(exchanges, self._plan),
            *check_defaults(self._client, recorded),
            *check_end_tokens(self._client, self._plan, sample_ids),
            *check_limits(self._client, self._plan, sample_ids),
        ]
        if not any(finding.cause for finding in findings):
            traces = [trace for verdict in verdicts for trace in verdict.traces]
            shows_weights = _shows_weights(num_scored_tokens, traces, is_same_engine)
            findings += _check_evidence(findings, exchanges, shows_weights)
        return findings, exchanges

    def score(self, exchanges: Sequence[PromptExchange]) -> EndpointScores:
        """Returns the endpoint's scores on the run's labels. Only the rows that `exchanges` lack are sent."""
        scorer = EndpointScorer(self._client, self._recorded, exchanges)
        rows = scorer.rows()
        answers = self._map_in_threads(scorer.answer, rows, "scoring the labelled rows") if rows else []
        return scorer.score(answers)

    def _send_prompts(self) -> list[PromptExchange]:
        """Sends the probes and the run's prompts, and returns their exchanges in that order."""
        prompts: list[Probe | Completion] = [*self._recorded.probes, *self._recorded.rows]
        send = partial(send_prompt, self._client, self._plan, self._recorded.prompt_settings)
        return self._map_in_threads(send, prompts, f"asking {pluralize(len(prompts), 'prompt')}")

    def _check_logprobs(self, is_same_engine: bool) -> LogprobVerdict:
        """Returns the verdict on the probes' log probabilities.

        The same engine is allowed no drift, unless it fails that test and its prefill is found to vary with the batch.
        """
        probes = self._recorded.probes
        if is_same_engine:
            verdict = check_logprobs(self._client, probes, EXACT, max_prompt_len(self._plan))
            if verdict.finding.outcome != "differs":
                return verdict
            longest_prompt = max((probe.row.prompt_token_ids for probe in probes), key=len)
            if not prefill_varies_by_batch(self._client, longest_prompt, self._plan.engine.limits.max_batch_size):
                return verdict
        return check_logprobs(self._client, probes, self._recorded.precision, max_prompt_len(self._plan))

    def _check_answers(self, exchanges: Sequence[PromptExchange], is_same_engine: bool) -> list[AnswerVerdict]:
        """Returns a verdict on the probes' answers and another on the run's own, for each group that exists."""
        must_be_exact = is_same_engine and self._must_repeat_exactly(exchanges)
        checker = AnswerChecker(
            precision=EXACT if must_be_exact else self._recorded.precision,
            trace_answers=self._trace_answers,
            is_our_server=self._client.is_our_server,
            has_other_sampler=has_another_sampler(self._recorded.engine, self._client.card),
        )
        groups = {
            "probes": [exchange for exchange in exchanges if exchange.is_probe],
            "answers": [exchange for exchange in exchanges if not exchange.is_probe],
        }
        return [checker.check(name, _answer_pairs(group)) for name, group in groups.items() if group]

    def _must_repeat_exactly(self, exchanges: Sequence[PromptExchange]) -> bool:
        """Returns whether the run's own engine can be expected to repeat the run's answers token for token.

        If some answers differ, this may send the endpoint batches of several sizes to find out.
        """
        if all(pair.matches for pair in _answer_pairs(exchanges)):
            return True
        may_be_inexact = self._plan.speculation and not self._recorded.config.settings.speculate.exact
        if may_be_inexact and not get_backend(self._plan.engine.backend).runner.is_batch_invariant:
            return False
        limits = self._plan.engine.limits
        return is_decode_batch_invariant(
            self._client, self._recorded.all_rows, limits.max_batch_size, limits.max_seq_len
        )

    def _trace_answers(self, pairs: Sequence[PairedAnswers]) -> list[AnswerTrace | None]:
        """Feeds the endpoint each recorded answer, and returns its trace, or None for one that cannot be traced."""
        trace = partial(trace_answer, self._client, max_prompt_len=max_prompt_len(self._plan))
        return self._map_in_threads(trace, pairs, "feeding the endpoint the run's answers")

    def _map_in_threads(self, function: Callable[[T], U], items: Sequence[T], activity: str) -> list[U]:
        """Returns `function(item)` for each item, in order, and reports the progress under the name `activity`.

        As many run at once as in the run, up to `_MAX_CONCURRENT_REQUESTS`.
        """
        self._observer.doing(activity)
        results = []
        # ThreadPool's threads are daemons, so Ctrl-C need not wait for a response.
        with ThreadPool(min(self._plan.concurrency, _MAX_CONCURRENT_REQUESTS)) as pool:
            for result in pool.imap(function, items):
                results.append(result)
                self._observer.progress(len(results), len(items))
        return results


def _answer_pairs(exchanges: Sequence[PromptExchange]) -> list[PairedAnswers]:
    """Returns the paired answers of the exchanges in which the endpoint answered the run's tokens."""
    return [exchange.answer_pair for exchange in exchanges if exchange.answer_pair]


def _unify_causes(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yields the findings, with each of the `_GUESSED_CAUSES` replaced by the first cause of any earlier finding.

    The findings must be in order from the best-informed check to the least.
    """
    first_cause: Cause | None = None
    for finding in findings:
        if first_cause and finding.cause in _GUESSED_CAUSES:
            yield replace(finding, cause=first_cause)
        else:
            yield finding
        first_cause = first_cause or finding.cause


def _shows_weights(num_scored_tokens: int, traces: Sequence[AnswerTrace], is_same_engine: bool) -> bool:
    """Returns whether enough agreed to show that the endpoint has the run's weights."""
    if is_same_engine and traces:
        return True
    return num_scored_tokens >= _MIN_SCORED_TOKENS or rules_out_other_weights(traces)


def _check_evidence(
    findings: Sequence[Finding], exchanges: Sequence[PromptExchange], shows_weights: bool
) -> list[Finding]:
    """Returns one failing finding if the weights, the template or the defaults are unconfirmed, or an empty list."""
    unconfirmed = []
    if not shows_weights:
        unconfirmed.append("weights")
    if not any(exchange.confirms_template for exchange in exchanges):
        unconfirmed.append("template and tokenizer")
    if not any(finding.check == DEFAULTS_CHECK and finding.outcome == "ok" for finding in findings):
        unconfirmed.append("defaults")
    if not unconfirmed:
        return []

    text = f"Too little could be compared to show that the endpoint has the run's {', '.join(unconfirmed)}."
    return [Finding("evidence", "skipped", text, "too little evidence")]
