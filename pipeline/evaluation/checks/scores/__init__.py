"""The scores check: scores the run's own answers against the labels in its prompt file."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from pipeline.errors import Fix, Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, require
from pipeline.evaluation.checks.scores.display import score_lines, wrong_row_lines
from pipeline.evaluation.checks.scores.names import COUNT_SUFFIX, SCORE_PREFIX, is_field_score, is_score
from pipeline.evaluation.checks.scores.planning import SCORE_NOTHING, SCORERS_KEY, plan_scores, score_conditions
from pipeline.evaluation.checks.scores.scoring import Scorers, ScoreTotals, load_scorers
from pipeline.evaluation.metrics import Metric
from pipeline.requests.builder import RequestBuilder
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion, RunResult
from pipeline.store.runs import StoredRun
from pipeline.text import Section, pluralize


class ScoresCheck(Check):
    """Measures `score.NAME` for each of `evaluate.scorers`. Only a baseline or `select` bounds the scores."""

    name = "scores"
    order = 5  # first, so that a scorer that raises ends the run before the slower checks
    disabling_overrides: ClassVar[Fix] = SCORE_NOTHING
    how_to_enable = "Give prompts.file a column of right answers, and name the scorer in evaluate.scorers"
    scores_model_quality = True

    def find_metric(self, name: str) -> Metric | None:
        """Returns a description inferred from the name, or None if the name is not that of a score or its figures."""
        if not name.startswith(SCORE_PREFIX):
            return None
        if not is_score(name):
            return Metric(name, unit="rows" if name.endswith(COUNT_SUFFIX) else "")
        if is_field_score(name):
            return Metric(name, kind="accuracy")
        return Metric(name, kind="accuracy", heading=name.removeprefix(SCORE_PREFIX), tolerance=0.01)

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        if not _has_answers_to_score(planning):
            return evaluation
        scores = plan_scores(planning.config, planning.prompts, planning.findings.notes)
        return self.add_to_plan(evaluation, score_conditions(scores, planning.prompts), scores=scores)

    def describe(self, evaluation: EvaluationPlan) -> str:
        scores = require(evaluation.scores)
        return f"{', '.join(scores.metrics)} on {pluralize(scores.num_rows, 'labelled row')}"

    def measure(self, run: CheckRunContext) -> None:
        """Adds the scores to the metrics and to generations.jsonl. Raises Failed if a scorer of the user's fails."""
        run.report_status("scoring the answers")
        totals = ScoreTotals()
        with load_scorers(require(run.plan.evaluation.scores)) as scorers:
            run.folder.replace_generations(_scored_generations(run, scorers, totals))
        run.metrics |= totals.metrics()

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        rows = list(StoredRun(Path(result.run_dir)).read_scored_rows())
        lines = [*score_lines(result.metrics, rows), *wrong_row_lines(plan, rows)]
        return Section("Scores", lines, [pluralize(require(plan.evaluation.scores).num_rows, "labelled row")])


def _has_answers_to_score(planning: CheckPlanContext) -> bool:
    """Returns whether the run scores its answers. Raises Refused if the user asked for scores that it cannot give."""
    config = planning.config
    settings = planning.settings
    if not settings.scorers:
        planning.note_unused(f"with {SCORERS_KEY}=[]", "expected")
        return False
    if not planning.prompts:  # the plan is a server's, or its prompts were refused
        return False

    has_labels = any(prompt.label.expected is not None for prompt in planning.prompts)
    if not (has_labels or settings.expected or config.changed(SCORERS_KEY)):
        if config.stated(SCORERS_KEY):  # not refused, since a run's config.yaml states every default
            planning.findings.notes.append("Nothing is scored, since no prompt has a right answer.")
        return False
    if planning.model.weights == RANDOM_WEIGHTS:
        planning.findings.notes.append("The answers of random weights mean nothing, so they are not scored.")
        return False
    if not has_labels:
        key = "evaluate.expected" if settings.expected else SCORERS_KEY
        advice = 'Give a prompts.file with a column called "expected", or name its column in evaluate.expected'
        raise Refused(config.problem(key, "needs right answers, and no prompt has one", SCORE_NOTHING, advice=advice))
    if not planning.model.tokenizer and planning.model.weights != UNAVAILABLE_WEIGHTS:
        cause = "scores text, and the engine has no tokenizer"
        raise Refused(config.problem(SCORERS_KEY, cause, SCORE_NOTHING, advice="Give one as model.tokenizer"))
    return True


def _scored_generations(run: CheckRunContext, scorers: Scorers, totals: ScoreTotals) -> Iterator[Completion]:
    """Yields each row of generations.jsonl with its scores, and adds those to `totals`."""
    plan = run.plan
    builder = RequestBuilder.for_plan(plan)
    for prompt, row in zip(plan.prompts, run.folder.generations(), strict=True):
        answer = builder.content(prompt, plan.generation, row)
        scores = scorers.score(answer, prompt.label, prompt.content, row.index)
        totals.add(scores)
        run.report_progress(row.index + 1, len(plan.prompts))
        yield replace(row, answer=None if answer == row.text else answer, scores=scores)


CHECK = ScoresCheck()
