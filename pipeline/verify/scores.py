"""Scores the endpoint's answers to the labelled rows, and compares those scores with the run's."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.client import CompletionResponse, RequestRejected
from pipeline.evaluation.checks.scores.paired import ScoreChange, compare_scores, lowest_passing_score
from pipeline.evaluation.checks.scores.scoring import ScoreTotals, load_scorers
from pipeline.requests.tools.events import join_events
from pipeline.requests.tools.formats import HARMONY_CHANNELS, MISTRAL_THINK_TAGS, THINK_TAGS, OutputFormat
from pipeline.requests.tools.parser import OutputParser
from pipeline.spec.record import Completion
from pipeline.store.digests import digest_of
from pipeline.store.scored_rows import scored_rows
from pipeline.verify.findings import Finding
from pipeline.verify.labels import as_row
from pipeline.verify.model_client import ModelClient, prompt_fields
from pipeline.verify.prompts import PromptExchange
from pipeline.verify.recorded_run import RecordedRun

_CHECK = "scores"


class EndpointScores(NamedTuple):
    """What scoring the endpoint found."""

    findings: list[Finding]
    changes: list[ScoreChange]
    metrics: dict[str, float]


class EndpointScorer:
    """Gets the endpoint's answer to each labelled row, and scores those. An answer that is at hand is used again."""

    def __init__(self, client: ModelClient, recorded: RecordedRun, exchanges: Sequence[PromptExchange]) -> None:
        self._client = client
        self._recorded = recorded
        self._scoring = recorded.scoring
        self._exchanges = {digest_of(each.recorded.prompt_input): each for each in exchanges if not each.is_probe}

    def rows(self) -> list[Completion]:
        """Returns the rows to answer, or [] if no scorer will run."""
        if not self._scoring.plan:
            return []
        return [as_row(index, prompt) for index, prompt in enumerate(self._scoring.prompts)]

    def answer(self, row: Completion) -> str | None:
        """Returns what a client gets for the row, without reasoning, or None if the endpoint refuses the row."""
        plan = self._recorded.plan
        exchange = self._exchanges.get(digest_of(row.prompt_input))
        if exchange and (exchange.text_response or exchange.rejection):
            response = exchange.text_response
        elif exchange and exchange.recorded.dropped_tokens:  # only the run's tokens say where it cut the prompt
            response = exchange.response
        else:
            fields = prompt_fields(row, self._recorded.prompt_settings if plan.workload.chat else None)
            try:
                response = self._client.generate(fields, plan.generation)
            except RequestRejected:
                response = None

        if not response:
            return None
        if not plan.workload.chat:
            return response.text
        return without_reasoning(response, exchange.recorded if exchange else None)

    def score(self, answers: Sequence[str | None]) -> EndpointScores:
        """Returns the findings on the answers to `rows`. Raises Failed if a scorer of the user's fails."""
        scoring = self._scoring
        findings = [Finding(_CHECK, "skipped", scoring.skipped)] if scoring.skipped else []
        if not (scoring.plan and scoring.run_scores):
            return EndpointScores(findings, [], {})

        totals = ScoreTotals()
        rows = []
        with load_scorers(scoring.plan) as scorers:
            for row, prompt, answer in zip(self.rows(), scoring.prompts, answers, strict=True):
                scores = scorers.score(answer or "", prompt.label, prompt.content, row.index)
                totals.add(scores)
                rows.append(replace(row, scores=scores))

        scored = list(scored_rows(rows))
        names = dict.fromkeys([*scoring.plan.metrics, *(self._recorded.config.settings.evaluate.tolerances or ())])
        changes = list(filter(None, (compare_scores(name, scoring.run_scores, scored) for name in names)))
        findings += map(self._judge, changes)
        if None in answers:
            text = f"The endpoint refuses {answers.count(None):,} of the labelled rows, which are scored as empty."
            findings.append(Finding("labelled rows", "differs", text, "lower scores"))
        return EndpointScores(findings, changes, totals.metrics())

    def _judge(self, change: ScoreChange) -> Finding:
        """Returns the finding on one score, by the same rule as a baseline's."""
        settings = self._recorded.config.settings.evaluate
        general_tolerance = None if settings.tolerance == "auto" else settings.tolerance
        tolerance = (settings.tolerances or {}).get(change.metric, general_tolerance)
        bound = lowest_passing_score(change.metric, change.before, tolerance, is_within_chance=change.is_within_chance)

        text = (
            f"{change.format_mean(change.after)} there and {change.format_mean(change.before)} in the run: "
            f"{change.summary}"
        )
        if change.after >= bound:
            return Finding(change.metric, "ok", text)
        is_another_draw = self._recorded.plan.generation.temperature > 0 and not self._client.is_our_server
        if is_another_draw and change.is_within_chance and tolerance is None:
            return Finding(change.metric, "skipped", f"{text}. Each server samples in its own way.")
        return Finding(change.metric, "differs", text, "lower scores")


def without_reasoning(response: CompletionResponse, recorded: Completion | None) -> str:
    """Returns a chat's answer without its reasoning, which a server with no reasoning parser leaves in the content.

    `recorded` is the run's answer to the same prompt, if the record has that.
    """
    text = response.text
    if response.reasoning:
        return text
    if recorded and recorded.answer is not None and text.strip() == recorded.text.strip():
        return recorded.answer

    for reasoning in (THINK_TAGS, MISTRAL_THINK_TAGS, HARMONY_CHANNELS):
        opens = text.lstrip().startswith(reasoning.opening)
        # A template may open the reasoning in the prompt. gpt-oss's does not, and other models have its closing.
        only_closes = not opens and reasoning != HARMONY_CHANNELS and reasoning.closing in text
        if opens or only_closes:
            parser = OutputParser(OutputFormat(reasoning, starts_in_reasoning=only_closes))
            is_truncated = response.choice.finish_reason == "length"
            return join_events([*parser.feed(text), *parser.finish(is_truncated=is_truncated)]).content
    return text
