"""The tasks check: runs lm-eval in a process of its own, and has the engine answer its requests."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from pipeline.config import settings_of
from pipeline.config.schema import PromptSettings, Settings
from pipeline.errors import Failed, Fix, Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, require
from pipeline.evaluation.checks.tasks.chat import TASK_CHAT_KEY, chat_conditions, without_template
from pipeline.evaluation.checks.tasks.files import plan_tasks
from pipeline.evaluation.checks.tasks.lengths import TooLong, too_long_problem
from pipeline.evaluation.metrics import STDERR_SUFFIX, Metric
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import EvaluationPlan, TasksPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult
from pipeline.store.runs import StoredRun
from pipeline.system.processes import SubprocessCall
from pipeline.text import Line, Section, format_number, join_first, pluralize, short_path

TASK_PREFIX = "task."  # a score's name is task.TASK.METRIC, followed by .FILTER if the task has filters
_REPORT_FILE = "tasks.json"
# Unless told not to, `datasets` reports each load to its makers, even that of a local file.
_HARNESS_ENV = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "TOKENIZERS_PARALLELISM": "false"}
_LOWER_IS_BETTER_SUFFIXES = ("perplexity", "bits_per_byte", "_error", "kl", ".ter", ".brier_score")


class TaskRequest(Frozen, frozen=True):
    """What the driver sends to lm-eval's process to start it."""

    tasks: TasksPlan
    engine: EngineSpec
    tokenizer_files: dict[str, bytes]
    seed: int
    report_file: Path  # where lm-eval's own results are written
    samples_file: Path
    prompts: PromptSettings  # the system prompt, template arguments and date, for tasks that use the chat template


class TaskScores(Frozen, frozen=True):
    """The last message from lm-eval's process."""

    metrics: dict[str, float]
    num_non_finite: int  # the number of log probabilities that were NaN or infinite


class TasksCheck(Check):
    """Measures the scores of `evaluate.tasks`. It has no bounds of its own: only a baseline bounds the scores."""

    name = "tasks"
    order = 30
    disabling_overrides: ClassVar[Fix] = {"evaluate.tasks": ()}
    how_to_enable = "Name the task in evaluate.tasks"
    scores_model_quality = True

    def find_metric(self, name: str) -> Metric | None:
        """Returns a description inferred from the name, or None if the name is not that of a task's score.

        A task's scores cannot be declared, since they are unknown until the task has run.
        """
        if not name.startswith(TASK_PREFIX):
            return None
        task, _, score = name.removeprefix(TASK_PREFIX).rpartition(".")
        if name.endswith(STDERR_SUFFIX):
            return Metric(name, unit=score, better="lower")
        return Metric(
            name,
            unit=score,
            better="lower" if name.endswith(_LOWER_IS_BETTER_SUFFIXES) else "higher",
            kind="accuracy",
            heading=task,
            tolerance=0.01,
        )

    def required_seq_len(self, settings: Settings) -> int:
        if settings.evaluate.tasks and settings.evaluate.window != "auto":
            return settings.evaluate.window
        return 0

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        if not planning.settings.tasks:
            planning.note_unused("without evaluate.tasks", "task_limit", "num_fewshot", "task_chat")
            return evaluation

        tasks = plan_tasks(planning)
        settings = {"task_limit": tasks.limit, "num_fewshot": tasks.num_fewshot, "window": tasks.window}
        conditions = {"tasks": tasks.digest} | tasks.sources | as_conditions("evaluate", settings)
        conditions |= chat_conditions(planning, tasks.chat)
        return self.add_to_plan(evaluation, conditions, tasks=tasks)

    def matching_overrides(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Fix | None:
        """Returns the override that turns the chat template off, if that is all that the baseline differs in."""
        return {TASK_CHAT_KEY: False} if without_template(ours) == theirs else None

    def describe(self, evaluation: EvaluationPlan) -> str:
        tasks = require(evaluation.tasks)
        names = [short_path(name) for name in tasks.names]
        return f"tasks {join_first(names)} ({_describe_template_use(tasks.chat_tasks)})"

    def measure(self, run: CheckRunContext) -> None:
        run.report_status("running the tasks")
        scores = _run_harness(run)
        run.metrics |= scores.metrics
        run.higher_is_better |= read_score_directions(run.folder.path, scores.metrics)
        run.num_non_finite += scores.num_non_finite

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """Returns the score's standard error. One is enough, since both runs score the same documents."""
        stderr = metric + STDERR_SUFFIX
        return baseline.get(stderr) or ours.get(stderr, 0.0)  # a perfect score has a standard error of zero

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        metrics = result.metrics
        names = [name for name in metrics if name.startswith(TASK_PREFIX) and not name.endswith(STDERR_SUFFIX)]
        width = 1 + max(map(len, names), default=0) - len(TASK_PREFIX)
        lines = []
        for name in names:
            text = format_number(metrics[name])
            if name + STDERR_SUFFIX in metrics:
                text += f" ± {metrics[name + STDERR_SUFFIX]:.2g}"
            label = name.removeprefix(TASK_PREFIX).ljust(width)
            lines.append(Line(label, text))

        record = StoredRun(Path(result.run_dir))
        report = _read_report(record.path)
        if report.get("cut_in_reasoning"):
            answers = pluralize(report["cut_in_reasoning"], "answer")
            text = f"{answers} ran out of tokens while reasoning, and counted as empty. Raise the task's max_gen_toks."
            lines.append(Line("cut short".ljust(width), text, "yellow"))
        if record.task_samples_file.exists():
            lines.append(Line("samples".ljust(width), short_path(record.task_samples_file), wrap=False))

        tasks = require(plan.evaluation.tasks)
        details = [f"up to {pluralize(tasks.limit, 'document')} each"] if tasks.limit else []
        # The report is the last word, as a task that is a Python class can set its kind when it is loaded.
        details.append(_describe_template_use(report.get("chat_tasks", tasks.chat_tasks)))
        return Section("Tasks", lines, details)


def _describe_template_use(chat_tasks: Sequence[str]) -> str:
    """Returns a phrase that says which tasks go through the chat template."""
    return f"chat template for {join_first(chat_tasks)}" if chat_tasks else "no chat template"


def _read_report(run_folder: Path) -> dict[str, Any]:
    """Returns the run's tasks.json, or {} if there is no such file. Raises Refused if the file is damaged."""
    file = run_folder / _REPORT_FILE
    if not file.is_file():
        return {}
    try:
        report: dict[str, Any] = json.loads(file.read_bytes())  # it may hold NaN, which msgspec does not read
        report["higher_is_better"] = report["higher_is_better"] or {}
    except (ValueError, LookupError, TypeError) as error:
        raise Refused(f"{file} is damaged: {error}. Restore it, or remove it.") from None
    return report


def read_score_counts(run_folder: Path, metrics: Collection[str]) -> dict[str, int]:
    """Returns the number of examples behind each of the metrics that is a task's, from the run's tasks.json."""
    if not any(name.startswith(TASK_PREFIX) for name in metrics):
        return {}
    counts: dict[str, int] = {}
    for task, samples in _read_report(run_folder).get("n-samples", {}).items():
        counts |= {name: samples["effective"] for name in metrics if name.startswith(f"{TASK_PREFIX}{task}.")}
    return counts


def read_score_directions(run_folder: Path, metrics: Collection[str]) -> dict[str, bool]:
    """Returns whether higher is better, for each of the metrics whose task declared that in the run's tasks.json.

    The result is empty if there is no such file. Raises Refused if the file is damaged.
    """
    if not any(name.startswith(TASK_PREFIX) for name in metrics):
        return {}

    by_task: dict[str, dict[str, bool | None]] = _read_report(run_folder).get("higher_is_better", {})
    declared = {
        f"{TASK_PREFIX}{task}.{score}": higher for task, scores in by_task.items() for score, higher in scores.items()
    }
    directions = {}
    for name in metrics:
        without_filter = name.rpartition(".")[0]
        higher = declared.get(name, declared.get(without_filter))
        if higher is not None and not name.endswith(STDERR_SUFFIX):
            directions[name] = bool(higher)
    return directions


def _run_harness(run: CheckRunContext) -> TaskScores:
    """Starts lm-eval's process, answers each list of requests that it sends, and returns its scores.

    Raises Failed, with no request run, if any is too long.
    """
    plan = run.plan
    record = StoredRun(run.folder.path)
    request = TaskRequest(
        tasks=require(plan.evaluation.tasks),
        engine=plan.engine,
        tokenizer_files=plan.tokenizer_files,
        seed=plan.generation.seed,
        report_file=record.path / _REPORT_FILE,
        samples_file=record.task_samples_file,
        prompts=replace(settings_of(plan).prompts, date=plan.workload.date),
    )
    log = run.folder.logs / "tasks.log"
    with SubprocessCall(f"{__name__}.harness:evaluate", request, "lm-eval", log, _HARNESS_ENV) as harness:
        while True:
            message = harness.recv()
            if isinstance(message, TaskScores):
                return message
            if isinstance(message, TooLong):
                raise Failed(too_long_problem(message, plan, record.read_request().automatic).sentence())
            harness.send(_answer_in_order(run, message))


def _answer_in_order(run: CheckRunContext, requests: Sequence[Any]) -> list[object]:
    """Returns the engine's output for each request, in the order of the requests."""
    outputs = {}
    for index, output in run.ranks.answers(requests):
        outputs[index] = output
        run.report_progress(len(outputs), len(requests))
    return [outputs[index] for index in range(len(requests))]


CHECK = TasksCheck()
