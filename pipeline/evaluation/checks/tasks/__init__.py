"""lm-evaluation-harness tasks. The harness runs in a process of its own, and the driver answers its requests."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, require
from pipeline.evaluation.checks.tasks.files import find_tasks
from pipeline.evaluation.metrics import STDERR_SUFFIX, Metric
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import EvaluationPlan, TasksPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.system.processes import SubprocessCall
from pipeline.text import Line, Section, format_number, join_first, pluralize, short_path

TASK_PREFIX = "task."  # then the task's name, a dot and its metric
_REPORT = "tasks.json"
# Unless told not to, `datasets` reports each load to its makers, even that of a local file.
_ENV = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "TOKENIZERS_PARALLELISM": "false"}
_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "_error", "kl", ".ter", ".brier_score")


class TaskRequest(Frozen, frozen=True):
    tasks: TasksPlan
    engine: EngineSpec
    tokenizer_files: dict[str, bytes]
    seed: int
    report: Path  # for the harness's own account of its results


class TaskScores(Frozen, frozen=True):
    metrics: dict[str, float]
    num_non_finite: int  # log probabilities


def read_score_directions(run: Path, metrics: Collection[str]) -> dict[str, bool]:
    """Whether higher is better, for each of these metrics whose task says so."""
    if not any(name.startswith(TASK_PREFIX) for name in metrics) or not (file := run / _REPORT).is_file():
        return {}
    try:
        report = json.loads(file.read_bytes())  # it may hold NaN, which msgspec does not read
        tasks: dict[str, dict[str, bool | None]] = report["higher_is_better"] or {}
    except (ValueError, LookupError, TypeError) as error:
        raise Refused(f"{file} is damaged: {error}. Restore it, or remove it.") from None
    declared = {
        f"{TASK_PREFIX}{task}.{score}": higher for task, scores in tasks.items() for score, higher in scores.items()
    }
    scores = (name for name in metrics if not name.endswith(STDERR_SUFFIX))
    found = {name: declared.get(name, declared.get(name.rpartition(".")[0])) for name in scores}  # less its filter
    return {name: bool(higher) for name, higher in found.items() if higher is not None}


class TasksCheck(Check):
    name, order, disabling_overrides = "tasks", 30, {"evaluate.tasks": ()}
    how_to_enable = "Name the task in evaluate.tasks"
    scores_model_quality = True

    def metric(self, name: str) -> Metric | None:
        """A task's scores are not known until it has run."""
        if not name.startswith(TASK_PREFIX):
            return None
        task, _, score = name.removeprefix(TASK_PREFIX).rpartition(".")
        if name.endswith(STDERR_SUFFIX):
            return Metric(name, score, "lower")
        return Metric(name, score, "lower" if name.endswith(_LOWER_IS_BETTER) else "higher", "accuracy", task, 0.01)

    def required_seq_len(self, settings: Settings) -> int:
        return window if (window := settings.evaluate.window) != "auto" and settings.evaluate.tasks else 0

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        if not planning.settings.tasks:
            planning.note_unused("without evaluate.tasks", "task_limit", "num_fewshot")
            return evaluation
        tasks = find_tasks(planning)
        asked = {"task_limit": tasks.limit, "num_fewshot": tasks.num_fewshot, "window": tasks.window}
        conditions = {"tasks": tasks.digest} | tasks.sources | as_conditions("evaluate", asked)
        return self.add_to_plan(evaluation, conditions, tasks=tasks)

    def describe(self, evaluation: EvaluationPlan) -> str:
        tasks = require(evaluation.tasks)
        return f"tasks {join_first([short_path(name) for name in tasks.names])}"

    def measure(self, run: CheckRunContext) -> None:
        plan = run.plan
        tasks = require(plan.evaluation.tasks)
        run.doing("running the tasks")
        request = TaskRequest(tasks, plan.engine, plan.tokenizer_files, plan.generation.seed, run.folder.path / _REPORT)
        with SubprocessCall(
            f"{__name__}.harness:evaluate", request, "lm-eval", run.folder.logs / "tasks.log", _ENV
        ) as harness:
            while not isinstance(asked := harness.recv(), TaskScores):
                answers = {}
                for index, answer in run.ranks.answers(asked):
                    answers[index] = answer
                    run.progress(len(answers), len(asked))
                harness.send([answers[index] for index in range(len(asked))])
        run.metrics |= asked.metrics
        run.higher_is_better |= read_score_directions(run.folder.path, asked.metrics)
        run.num_non_finite += asked.num_non_finite

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """One standard error, since both runs score the same documents. For a share, that is one document or more."""
        # A perfect score has no error of its own.
        return baseline.get(metric + STDERR_SUFFIX) or ours.get(metric + STDERR_SUFFIX, 0.0)

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        tasks = require(plan.evaluation.tasks)
        metrics, lines = result.metrics, []
        scores = [name for name in metrics if name.startswith(TASK_PREFIX) and not name.endswith(STDERR_SUFFIX)]
        for name in scores:
            error = f" ± {metrics[name + STDERR_SUFFIX]:.2g}" if name + STDERR_SUFFIX in metrics else ""
            lines.append(
                Line(
                    f"{name.ljust(max(map(len, scores))).removeprefix(TASK_PREFIX)} ",
                    format_number(metrics[name]) + error,
                )
            )
        return Section("Tasks", lines, [f"up to {pluralize(tasks.limit, 'document')} each"] if tasks.limit else [])


CHECK = TasksCheck()
