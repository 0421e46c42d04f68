"""Decides which labelled rows an endpoint is scored on, and by which scorers. It runs none of the user's code."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.errors import Problem, Refused, cite
from pipeline.evaluation.checks.scores import CHECK as SCORES
from pipeline.evaluation.checks.scores.functions import ScorerName, may_take_row, why_unusable
from pipeline.evaluation.checks.scores.paired import RowScores, scores_by_key
from pipeline.evaluation.checks.scores.planning import ROWS_CONDITION, SCORERS_KEY, score_conditions, scorer_metric
from pipeline.evaluation.checks.scores.scoring import scorer_sources, user_scorer_names
from pipeline.requests.workload import read_given_prompts
from pipeline.spec.evaluation import ScoresPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import Completion
from pipeline.spec.work import NO_LABEL, Label, Prompt, PromptRow
from pipeline.store.row_scores import read_row_scores
from pipeline.store.runs import StoredRun
from pipeline.store.scored_rows import scored_rows
from pipeline.text import join_first

_FILE_KEY = "prompts.file"
_READING_KEYS = ("prompts.format", "prompts.column", "prompts.ignore_columns", "evaluate.expected")
_TOLERANCE_KEYS = ("evaluate.tolerance", "evaluate.tolerances")
SCORING_KEYS = (_FILE_KEY, *_READING_KEYS, SCORERS_KEY, *_TOLERANCE_KEYS)


@dataclass(frozen=True)
class EndpointScoring:
    """What the endpoint is scored on, and the run's scores to compare with."""

    plan: ScoresPlan | None = None  # it has only the scorers that will run, and is None if none will
    prompts: Sequence[Prompt] = ()  # each has its label, and no tokens
    run_scores: RowScores | None = None
    skipped: str | None = None  # why some or all of the run's scores are not compared
    notes: tuple[str, ...] = ()


def plan_scoring(
    run: StoredRun, plan: Plan, config: Config, override_keys: Collection[str], *, is_original: bool
) -> EndpointScoring:
    """Returns how to score the endpoint. Raises Refused if the rows, the labels or the scorers are not the run's.

    `is_original` says that the record is where its run wrote it, and so is neither an export nor someone's copy.
    """
    recorded = plan.evaluation.scores
    if not recorded:
        _refuse_keys(override_keys, SCORING_KEYS, "needs scores, and the run has none", "Verify a run that had labels")
        return EndpointScoring()
    _check_tolerances(config, recorded)

    if SCORERS_KEY in override_keys:
        scorers = _stated_scorers(config, recorded)
        if not scorers:
            return EndpointScoring()
        unnamed = []
    else:
        unnamed = [] if is_original else list(user_scorer_names(recorded.scorers))
        scorers = [scorer for scorer in recorded.scorers if scorer not in unnamed]
    scores = replace(recorded, scorers=tuple(scorers), metrics=tuple(map(scorer_metric, scorers)))
    _check_scorer_files(scores)

    prompts = _labelled_prompts(run, config, override_keys, scores)
    if not prompts:
        return EndpointScoring(skipped=f"The labels are not in this folder. Add {_FILE_KEY}= with the run's file.")
    run_scores = _run_scores(run, prompts)
    if not run_scores or _has_other_columns(plan, scores, prompts):
        cause = "does not have the rows and labels that the run was scored on"
        raise Refused(config.problem(_FILE_KEY, cause, advice="Give the run's own file, or evaluate a run on this one"))

    notes = tuple(f"Scoring runs the code of {name}." for name in user_scorer_names(scorers).values())
    skipped = _explain_unnamed(recorded, unnamed) if unnamed else None
    return EndpointScoring(scores if scorers else None, prompts, run_scores, skipped, notes)


def as_row(index: int, prompt: Prompt) -> Completion:
    """Returns a labelled prompt as a row that has yet to be answered and scored."""
    return Completion(
        index=index,
        prompt=prompt.content,
        prompt_token_ids=(),
        token_ids=(),
        text="",
        finish_reason="stop",
        system=prompt.system,
        chat_template_kwargs=prompt.template_args,
        id=prompt.label.id,
        expected=prompt.label.expected,
        scores={},
    )


def _refuse_keys(override_keys: Collection[str], refused_keys: Sequence[str], cause: str, advice: str) -> None:
    """Raises Refused for each override of one of `refused_keys`."""
    keys = [key for key in override_keys if key.startswith(tuple(refused_keys))]
    if keys:
        raise Refused(*(Problem(cause, advice=advice, key=key, subject=key) for key in keys))


def _check_tolerances(config: Config, recorded: ScoresPlan) -> None:
    """Raises Refused if evaluate.tolerances names anything but a score of the run."""
    names = [*recorded.metrics, *recorded.json_fields.values()]
    for name in config.settings.evaluate.tolerances or ():
        if name not in names:
            key = f"evaluate.tolerances.{name}"
            advice = f"Name one of {join_first(names)}"
            raise Refused(Problem("is not for a score of the run", advice=advice, key=key, subject=key))


def _stated_scorers(config: Config, recorded: ScoresPlan) -> list[str]:
    """Returns the scorers that the user named. Raises Refused unless each stands for another of the run's."""
    scorers = list(config.settings.evaluate.scorers)
    unused = {scorer_metric(scorer): bool(ScorerName.parse(scorer)) for scorer in recorded.scorers}
    for scorer in scorers:
        is_users_own = unused.pop(scorer_metric(scorer), None)
        if is_users_own != bool(ScorerName.parse(scorer)):
            advice = f"Name some of {', '.join(_typed_scorers(recorded))}, once each"
            raise Refused(config.problem(SCORERS_KEY, f"names {scorer}, which the run did not use", advice=advice))
    return scorers


def _check_scorer_files(scores: ScoresPlan) -> None:
    """Raises Refused if a file of the user's scorers is missing, or is not as it was in the run."""
    names = user_scorer_names(scores.scorers)
    for scorer, name in names.items():
        is_same = not why_unusable(name) and scorer_sources([scorer]).items() <= scores.sources.items()
        if not is_same:
            fix = {SCORERS_KEY: [other for other in scores.scorers if other != scorer]}
            cause = f"names {name}, which is missing or has changed since the run"
            advice = "Give the path of the file as it was"
            raise Refused(Problem(cause, [fix], advice, key=SCORERS_KEY, subject=SCORERS_KEY))


def _reads_columns(scores: ScoresPlan) -> bool:
    return any(map(may_take_row, user_scorer_names(scores.scorers).values()))


def _labelled_prompts(
    run: StoredRun, config: Config, override_keys: Collection[str], scores: ScoresPlan
) -> list[Prompt]:
    """Returns the rows of a prompts.file among the overrides, or else the record's, or [] if that lacks them."""
    if _FILE_KEY in override_keys:
        given = read_given_prompts(config)
        labels = given.labels or [NO_LABEL] * len(given.prompts)
        return list(_with_labels(map(PromptRow.of, given.prompts), labels))

    _refuse_keys(override_keys, _READING_KEYS, f"says how to read {_FILE_KEY}, which is not given", "Drop it")
    if run.prompts_file.is_file():
        return list(_with_labels(map(PromptRow.of, run.read_prompts()), run.read_labels()))
    if _reads_columns(scores):  # an export's answers have their labels, but not the other columns
        return []
    rows = list(run.generations())
    labels = [Label(row.id, row.expected) for row in rows]
    return list(_with_labels((PromptRow.of(row.prompt_input) for row in rows), labels))


def _with_labels(rows: Iterator[PromptRow], labels: Sequence[Label]) -> Iterator[Prompt]:
    """Yields each row as a prompt with its label and no tokens."""
    for row, label in zip(rows, labels, strict=True):
        yield Prompt(row.prompt, (), system=row.system, template_args=row.chat_template_kwargs or None, label=label)


def _run_scores(run: StoredRun, prompts: Sequence[Prompt]) -> RowScores:
    """Returns the run's scores for each of the prompts, or {} if it was scored on other rows or labels."""
    keys = {row.key for row in scored_rows(as_row(index, prompt) for index, prompt in enumerate(prompts))}
    if not run.generations_file.is_file():
        return read_row_scores(run.path, keys)
    scores = scores_by_key(run.read_scored_rows())
    return scores if scores.keys() == keys else {}


def _has_other_columns(plan: Plan, scores: ScoresPlan, prompts: Sequence[Prompt]) -> bool:
    """Returns whether a scorer reads the rows' other columns, and those are not the run's."""
    if not _reads_columns(scores):
        return False
    return score_conditions(scores, prompts)[ROWS_CONDITION] != plan.evaluation.conditions[SCORES.name][ROWS_CONDITION]


def _typed_scorers(recorded: ScoresPlan) -> list[str]:
    """Returns the run's scorers as they would be typed in the folder of their files."""
    return [Path(scorer).name for scorer in recorded.scorers]


def _explain_unnamed(recorded: ScoresPlan, unnamed: Sequence[str]) -> str:
    """Returns why the user's own scorers are not run, and the override that runs them."""
    return (
        f"{', '.join(map(scorer_metric, unnamed))} would run code that an export or a copied record names. "
        f"To run your own copy, add {cite(SCORERS_KEY, _typed_scorers(recorded))}."
    )
