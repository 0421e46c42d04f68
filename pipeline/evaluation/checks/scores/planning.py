"""Checks `evaluate.scorers` and the prompts' labels against each other, before any answer is generated."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.config import Config
from pipeline.errors import Fix, Problem, Refused, closest_match
from pipeline.evaluation.check import as_conditions
from pipeline.evaluation.checks.scores.builtin import TEXT_SCORERS, UnusableLabel
from pipeline.evaluation.checks.scores.functions import ScorerName, may_take_row, why_unusable
from pipeline.evaluation.checks.scores.json_scorer import (
    JSON_SCORER,
    MAX_FIELDS,
    choose_fields,
    parse_json,
    right_values,
)
from pipeline.evaluation.checks.scores.names import RESERVED_SUFFIXES, SCORE_PREFIX
from pipeline.evaluation.checks.scores.scoring import scorer_sources, user_scorer_names
from pipeline.spec.evaluation import ScoresPlan, row_name
from pipeline.spec.work import Prompt
from pipeline.store.digests import digest_of
from pipeline.store.scored_rows import label_text
from pipeline.text import join_first, pluralize

SCORERS_KEY = "evaluate.scorers"
ROWS_CONDITION = "labelled rows"
SCORE_NOTHING: Fix = {SCORERS_KEY: ()}
_BUILTIN_NAMES = (*TEXT_SCORERS, JSON_SCORER)


def plan_scores(config: Config, prompts: Sequence[Prompt], notes: list[str]) -> ScoresPlan:
    """Returns the plan for scoring labelled prompts, and adds to `notes`. Raises Refused for a bad scorer or label."""
    scorers = config.settings.evaluate.scorers
    labels = [prompt.label.expected for prompt in prompts]
    problems = [*_scorer_problems(config), *_label_problems(scorers, prompts), *_answered_problems(prompts)]
    if problems:
        raise Refused(*problems)

    lists_are_answers = all(isinstance(label, list) for label in labels)
    json_fields: dict[str, str] = {}
    if JSON_SCORER in scorers:
        values_of_rows = (right_values(label, lists_are_answers=lists_are_answers) for label in labels)
        json_fields, num_left_out = choose_fields(values_of_rows)
        if num_left_out:
            notes.append(
                f"json gives no score of its own to {pluralize(num_left_out, 'field')}: "
                f"only the {MAX_FIELDS} commonest get one, and only if their metrics are spelled differently."
            )
    notes += _label_notes(scorers, labels, lists_are_answers=lists_are_answers)

    with_absolute_paths = {
        scorer: f"{name.file}:{name.function}" for scorer, name in user_scorer_names(scorers).items()
    }
    return ScoresPlan(
        scorers=tuple(with_absolute_paths.get(scorer, scorer) for scorer in scorers),
        metrics=tuple(map(scorer_metric, scorers)),
        num_rows=len(prompts),
        json_fields=json_fields,
        lists_are_answers=lists_are_answers,
        sources=scorer_sources(scorers),
    )


def score_conditions(plan: ScoresPlan, prompts: Sequence[Prompt]) -> dict[str, str]:
    """Returns what decides the scores, other than the answers: the labelled rows, the scorers and their files.

    Neither the order of the rows nor that of the scorers counts, and nor does the folder of a scorer's file.
    """
    reads_columns = any(map(may_take_row, user_scorer_names(plan.scorers).values()))
    row_digests = []
    for prompt in prompts:
        label = prompt.label if reads_columns else prompt.label.expected
        row_digests.append(digest_of([prompt.prompt_input, label]))
    scorers = as_conditions("evaluate", {"scorers": sorted(map(_short_name, plan.scorers))})
    return {ROWS_CONDITION: digest_of(sorted(row_digests))} | scorers | plan.sources


def scorer_metric(scorer: str) -> str:
    """Returns the metric of one of `evaluate.scorers`, such as "score.exact"."""
    return SCORE_PREFIX + _short_name(scorer)


def _short_name(scorer: str) -> str:
    """Returns a built-in scorer's name, or the FUNCTION of FILE.py:FUNCTION."""
    return scorer.rpartition(":")[2]


def _scorer_problems(config: Config) -> Iterator[Problem]:
    """Yields a problem for each scorer that is unknown or unusable, or whose metric would be another's."""
    scorers = config.settings.evaluate.scorers
    for position, scorer in enumerate(scorers):
        name = ScorerName.parse(scorer)
        earlier = scorers[:position]
        if scorer in earlier:
            yield config.problem(SCORERS_KEY, f"names {scorer} twice", {SCORERS_KEY: list(dict.fromkeys(scorers))})
        elif not name:
            if scorer not in _BUILTIN_NAMES:
                yield _unknown_scorer_problem(config, scorer)
        elif name.function in (*_BUILTIN_NAMES, *map(_short_name, earlier)) or name.function.endswith(
            RESERVED_SUFFIXES
        ):
            cause = f"names {name}, and the metric {SCORE_PREFIX}{name.function} has another meaning"
            yield config.problem(SCORERS_KEY, cause, advice="Rename the function")
        elif reason := why_unusable(name):
            cause, _, advice = reason.rpartition(". ")
            yield config.problem(SCORERS_KEY, f"names {name}, {cause}", advice=advice)


def _unknown_scorer_problem(config: Config, scorer: str) -> Problem:
    """Returns the problem with a scorer that is neither built in nor written as FILE.py:FUNCTION."""
    cause = f"names {scorer}, which is not a scorer"
    match = closest_match(scorer, _BUILTIN_NAMES)
    if not match:
        return config.problem(SCORERS_KEY, cause, advice=f"Use {', '.join(_BUILTIN_NAMES)} or FILE.py:FUNCTION")
    mended = [match if each == scorer else each for each in config.settings.evaluate.scorers]
    return config.problem(SCORERS_KEY, cause, {SCORERS_KEY: list(dict.fromkeys(mended))})


def _label_problems(scorers: Sequence[str], prompts: Sequence[Prompt]) -> Iterator[Problem]:
    """Yields one problem for the rows that have no label, and one for each way in which labels do not suit a scorer."""
    unlabelled = []
    unusable: dict[tuple[str, str], list[str]] = {}  # the rows' names, by the scorer and the cause
    for index, prompt in enumerate(prompts):
        label = prompt.label
        if label.expected is None:
            unlabelled.append(row_name(index, label.id))
            continue
        for scorer in scorers:
            try:
                _read_label(scorer, label.expected)
            except UnusableLabel as error:
                unusable.setdefault((scorer, str(error)), []).append(row_name(index, label.id))

    if unlabelled:
        cause = f"There is no label for {join_first(unlabelled)}"
        yield Problem(cause, [SCORE_NOTHING], "Give every row its right answer", value=len(unlabelled))
    for (scorer, fault), rows in unusable.items():
        cause = f"cannot score {join_first(rows)}, whose label {fault}"
        fix = {SCORERS_KEY: [other for other in scorers if other != scorer]}
        yield Problem(cause, [fix], "Correct the label", value=len(rows), subject=f"The scorer {scorer}")


def _answered_problems(prompts: Sequence[Prompt]) -> Iterator[Problem]:
    """Yields a problem for the chats that end with their right answer, as the rows of a training file do."""
    answered = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt.content, str):
            continue
        last = prompt.content[-1]
        if last.role == "assistant" and last.content.strip() == label_text(prompt.label.expected).strip():
            answered.append(row_name(index, prompt.label.id))
    if answered:
        cause = f"The right answer is already the last message of {join_first(answered)}, so the model would see it"
        yield Problem(cause, [SCORE_NOTHING], "Remove that message", value=len(answered))


def _read_label(scorer: str, expected: Any) -> None:
    """Raises UnusableLabel if a built-in scorer cannot score by this label."""
    if scorer == JSON_SCORER:
        right_values(expected, lists_are_answers=True)
    elif scorer in TEXT_SCORERS:
        TEXT_SCORERS[scorer].read_label(expected)


def _label_notes(scorers: Sequence[str], labels: Sequence[Any], *, lists_are_answers: bool) -> Iterator[str]:
    """Yields a note where the scorers may read the labels in another way than the user meant."""
    if JSON_SCORER in scorers:
        if lists_are_answers and right_values(labels[0], lists_are_answers=True) == [labels[0]]:
            yield "Every label is a list, so json takes each list as one answer, and not as several right answers."
        return
    if not {"exact", "contains"}.intersection(scorers):
        return

    texts = [label.strip() for label in labels if isinstance(label, str)]
    if any(text.startswith("{") and isinstance(parse_json(text), dict) for text in texts):
        yield f"Labels that are JSON text are compared as text. To compare them as data, try {SCORERS_KEY}=json."
    elif any(text.startswith("[") and text.endswith("]") for text in texts):  # pandas writes a list as Python does
        yield "A label that is text is one answer, even if it looks like a list. For several, use a list in JSON Lines."
