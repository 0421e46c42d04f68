"""Compares the endpoint's answers with the recorded ones, and finds the likeliest cause of a difference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.client import CompletionResponse
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.text import common_prefix_len, pluralize
from pipeline.verify.drift import (
    DRIFT,
    EXACT,
    AnswerTrace,
    describe_precision,
    ignores_own_scores,
    is_within_drift,
    rules_out_other_weights,
)
from pipeline.verify.findings import Cause, Finding

# In float32, prefix reuse and speculation move a logit by about 0.00001, which changes about one token in this many.
_POSITIONS_PER_TIE = 50_000


class PairedAnswers(NamedTuple):
    """The run's answer and the endpoint's answer to the same prompt, with the settings that both used."""

    recorded: Completion
    response: CompletionResponse
    generation: Generation

    @property
    def matches(self) -> bool:
        """Returns whether the answers are the same, allowing for servers that strip spaces or separate reasoning."""
        token_ids = self.response.choice.token_ids
        recorded_text = self.recorded.text.strip()
        if token_ids and token_ids == self.recorded.token_ids:
            return True
        if token_ids and not recorded_text:  # empty texts would match whatever the tokens are
            return False

        text = self.response.text.strip()
        if self.response.reasoning:
            recorded_reasoning = self.recorded.reasoning or self.recorded.text
            return self.response.reasoning.strip() in recorded_reasoning and recorded_text.endswith(text)
        return text == recorded_text

    @property
    def is_cut_short(self) -> bool:
        """Returns whether a length limit ended the endpoint's answer before the length of the run's."""
        num_tokens = self.response.completion_tokens
        if num_tokens is None or self.response.choice.finish_reason != "length":
            return False
        return num_tokens < len(self.recorded.token_ids)

    @property
    def num_shared_tokens(self) -> int:
        """Returns how many tokens the answers share before they diverge. Without token ids, this is an estimate."""
        token_ids = self.response.choice.token_ids
        if token_ids:
            return common_prefix_len(token_ids, self.recorded.token_ids)

        recorded_text = self.recorded.text.strip()
        num_shared_chars = common_prefix_len(self.response.text.strip(), recorded_text)
        return len(self.recorded.token_ids) * num_shared_chars // max(1, len(recorded_text))


class AnswerVerdict(NamedTuple):
    """The finding about a group of answers."""

    finding: Finding
    traces: Sequence[AnswerTrace] = ()  # the evidence about the weights. Empty if the finding is that they differ


@dataclass(frozen=True)
class AnswerChecker:
    """Judges whether the differences between an endpoint's answers and a run's are only numerical drift."""

    precision: str  # the key in DRIFT of the drift that is allowed
    # Feeds the recorded answers to the endpoint, and gives a trace for each, or None for one that cannot be traced.
    trace_answers: Callable[[Sequence[PairedAnswers]], Iterable[AnswerTrace | None]]
    is_our_server: bool
    has_other_sampler: bool  # the server's sampler version differs from the run's, so a seed gives other tokens

    def check(self, check_name: str, pairs: Sequence[PairedAnswers]) -> AnswerVerdict:
        """Returns the verdict on a group of answers that share their generation settings.

        If some answers differ, this may send the endpoint more requests, through `trace_answers`.
        """
        if not pairs:
            text = "The endpoint answered none of the prompts as the run had them."
            return AnswerVerdict(Finding(check_name, "skipped", text))

        differing = [pair for pair in pairs if not pair.matches]
        matching_traces = [AnswerTrace(len(pair.recorded.token_ids), num_misses=0) for pair in pairs if pair.matches]
        tally = f"the same for {len(matching_traces):,} of {len(pairs):,}"
        if not differing:
            return AnswerVerdict(Finding(check_name, "ok", tally), matching_traces)

        for pair in differing:
            if pair.is_cut_short:
                return AnswerVerdict(Finding(check_name, "differs", f"{tally}; {_describe_cut(pair)}", "another limit"))

        reason = self._why_incomparable(differing[0].generation)
        if reason:
            text = f"The answers are {tally}, which shows nothing: {reason}."
            return AnswerVerdict(Finding(check_name, "skipped", text))

        # Even without tracing, an answer shows its agreement up to the first token that differs.
        prefix_traces = matching_traces + [AnswerTrace(pair.num_shared_tokens + 1, num_misses=1) for pair in differing]
        forced_traces = list(self.trace_answers(differing))
        if self.precision == EXACT:
            return _judge_exact(check_name, tally, forced_traces, prefix_traces)
        if all(forced_traces):
            traces = matching_traces + [trace for trace in forced_traces if trace]
            return self._judge_drift(check_name, f"{tally}; fed the run's answers", traces, prefix_traces)
        return self._judge_drift(check_name, f"{tally}; up to where they part", prefix_traces, prefix_traces)

    def _why_incomparable(self, generation: Generation) -> str | None:
        """Returns why answers with these settings may differ even with the same weights, or None if they must agree."""
        if not self.is_our_server:
            if generation.temperature:
                return "each server samples in its own way"
            if generation.num_beams > 1:
                return "each server searches beams in its own way"
            if generation.json_schema:
                return "each server follows a schema in its own way"
        if self.has_other_sampler and generation.temperature:
            return "the server has another sampler version than the run"
        return None

    def _judge_drift(
        self, check_name: str, summary: str, traces: Sequence[AnswerTrace], prefix_traces: Sequence[AnswerTrace]
    ) -> AnswerVerdict:
        """Returns the verdict for an endpoint that is allowed some drift. `summary` begins the finding's text."""
        num_positions = sum(trace.num_positions for trace in traces)
        num_misses = sum(trace.num_misses for trace in traces)
        text = f"{summary}, it picks another token at {num_misses:,} of {pluralize(num_positions, 'position')}"
        gaps = [gap for trace in traces for gap in trace.miss_gaps]
        if gaps:
            text += f", by up to {max(gaps):.2f} nats"

        cause = _find_cause(self.precision, traces, prefix_traces)
        if cause:
            return AnswerVerdict(Finding(check_name, "differs", text, cause))
        if not rules_out_other_weights(traces):
            text = f"The answers are {text}, which is too little to judge by."
            return AnswerVerdict(Finding(check_name, "skipped", text), traces)
        text = f"{text}, which is within {describe_precision(self.precision)}"
        return AnswerVerdict(Finding(check_name, "ok", text), traces)


def _describe_cut(pair: PairedAnswers) -> str:
    """Returns a phrase with the lengths of an answer that was cut short, and of the run's."""
    return (
        f"answer {pair.recorded.index + 1:,} is cut at {pair.response.completion_tokens} tokens, "
        f"where the run's has {len(pair.recorded.token_ids):,}"
    )


def _judge_exact(
    check_name: str, tally: str, forced_traces: Sequence[AnswerTrace | None], prefix_traces: Sequence[AnswerTrace]
) -> AnswerVerdict:
    """Returns the verdict for the very same engine, whose answer may diverge only where two tokens tie.

    One unexplained divergence is tolerated for every `_POSITIONS_PER_TIE` positions.
    """
    leads = [trace.lead_at_divergence for trace in forced_traces if trace and trace.lead_at_divergence is not None]
    num_ties = sum(abs(lead) <= DRIFT[EXACT].margin for lead in leads)
    num_unexplained = len(forced_traces) - num_ties
    num_positions = sum(trace.num_positions for trace in prefix_traces)
    if num_unexplained > num_positions // _POSITIONS_PER_TIE:
        text = f"{tally}, and the same engine is allowed no drift"
        return AnswerVerdict(Finding(check_name, "differs", text, "other decoding"))
    return AnswerVerdict(Finding(check_name, "ok", f"{tally}; the others part where two tokens tie"), prefix_traces)


def _find_cause(precision: str, traces: Sequence[AnswerTrace], prefix_traces: Sequence[AnswerTrace]) -> Cause | None:
    """Returns the likeliest cause of the differences, or None if the allowed drift explains them."""
    bounds = DRIFT[precision]
    has_scores = any(trace.lead_at_divergence is not None or trace.miss_gaps for trace in traces)
    if not is_within_drift(bounds, traces):
        half_precision = DRIFT["bfloat16"]
        if has_scores and bounds < half_precision and is_within_drift(half_precision, traces):
            return "a narrower dtype"
        return "other weights"

    # The weights are right. Scores show whether each answer diverged at a tie. Without scores, go by how soon it did.
    if has_scores:
        return "other decoding" if ignores_own_scores(bounds, traces) else None
    return None if is_within_drift(bounds, prefix_traces) else "other decoding"
