"""Runs in lm-eval's own process: evaluates the tasks on the engine, and names their scores as metrics."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind

from pipeline.errors import Failed, Problem, Refused, join_sentences
from pipeline.evaluation.checks.tasks import TASK_PREFIX, TaskRequest, TaskScores
from pipeline.evaluation.checks.tasks.chat import TASK_CHAT_KEY, uses_template
from pipeline.evaluation.checks.tasks.lengths import RequestLength, TooLong
from pipeline.evaluation.checks.tasks.members import read_with_includes
from pipeline.evaluation.checks.tasks.model import EngineModel
from pipeline.evaluation.checks.tasks.samples import write_samples
from pipeline.evaluation.metrics import STDERR_SUFFIX
from pipeline.spec.work import Request
from pipeline.store.files import write_atomically

_BOOTSTRAP_SAMPLES = 1000  # for the standard errors of metrics that are not means
_REPORT_FIELDS = ("results", "versions", "n-shot", "n-samples", "higher_is_better")


class _DoesNotFit(Exception):
    """Ends lm-eval's evaluation before its first request. Its argument is a TooLong."""


class _CheckingTaskManager(TaskManager):  # type: ignore[misc]
    """Loads tasks that each decide on the chat template, and whose requests are all measured before any is run.

    lm-eval has one switch for the template. An evaluation for each kind of task would lose a mixed group's scores.
    """

    def __init__(self, request: TaskRequest, model: EngineModel) -> None:
        super().__init__(include_path=list(request.tasks.folders), include_defaults=request.tasks.packaged)
        self.chat_tasks: list[str] = []  # the names of the tasks that went through the template
        self._request = request
        self._model = model
        self._tasks: dict[str, Any] = {}
        self._builders: dict[str, Callable[[], None]] = {}  # each builds one task's requests

    def load(self, task_list: Any) -> Any:
        """Returns the loaded tasks and groups. Each task will build its requests through `_build_requests`."""
        loaded = super().load([self._index_if_group_file(name) for name in task_list])
        self._tasks = loaded["tasks"]
        for name, task in self._tasks.items():
            task.build_all_requests = partial(self._build_requests, name, task.build_all_requests)
        return loaded

    def _index_if_group_file(self, name: str) -> str:
        """Returns the name under which to load a planned entry. A group's file is first put in the index.

        Given the file's path, lm-eval would take the list of members for the group's name, and fail.
        """
        path = Path(name)
        config = read_with_includes(path) if path.is_absolute() else {}
        if not isinstance(config.get("task"), list) or "group" not in config:
            return name
        group: str = config["group"]
        self.task_index[group] = Entry(name=group, kind=Kind.GROUP, yaml_path=path)
        return group

    def _build_requests(self, name: str, build: Callable[..., None], **options: Any) -> None:
        """Builds a task's requests. After the last task's, raises _DoesNotFit if any task has one that is too long."""
        if uses_template(self._request.tasks.chat, self._tasks[name].get_config("output_type")):
            self.chat_tasks.append(name)
            options["apply_chat_template"] = True
            options["chat_template"] = self._model.apply_chat_template
            options["system_instruction"] = self._request.prompts.system

        self._builders[name] = partial(build, **options)
        try:
            self._builders[name]()
        except Refused as refusal:
            cause = join_sentences(f"the task {name} cannot go through the chat template", refusal.details[0].cause)
            raise Failed(Problem(cause, [{TASK_CHAT_KEY: False}]).sentence()) from None

        if len(self._builders) == len(self._tasks):
            self._check_lengths()

    def _check_lengths(self) -> None:
        """Raises _DoesNotFit if a request is longer than the window.

        lm-eval's own models cut the start off such a request, and so score another question.
        """
        too_long = [length for length in self._request_lengths() if length.num_tokens > self._request.tasks.window]
        if not too_long:
            return

        longest = max(too_long, key=lambda length: length.num_tokens)
        documents = {(length.task, length.doc_id) for length in too_long}
        for name, task in self._tasks.items():
            if task.get_config("num_fewshot"):
                task.set_config("num_fewshot", 0)
                self._builders[name]()
        longest_zero_shot = max(length.num_tokens for length in self._request_lengths())
        raise _DoesNotFit(TooLong(longest, len(documents), longest_zero_shot))

    def _request_lengths(self) -> Iterator[RequestLength]:
        """Yields the length of each request of every task."""
        for name, task in self._tasks.items():
            for request in task.instances:
                yield RequestLength(name, request.doc_id, self._model.required_window(request))


def evaluate(request: TaskRequest, driver: Connection) -> TaskScores | TooLong:
    """Runs the tasks, writes lm-eval's own results and the samples, and returns the scores.

    If a request does not fit in the window, it runs nothing and returns a TooLong.
    """

    def send_to_driver(requests: Sequence[Request]) -> Any:
        driver.send(requests)
        return driver.recv()

    model = EngineModel(request, send_to_driver)
    manager = _CheckingTaskManager(request, model)
    try:
        results = simple_evaluate(
            model=model,
            tasks=list(request.tasks.names),
            limit=request.tasks.limit,
            num_fewshot=request.tasks.num_fewshot,
            task_manager=manager,
            bootstrap_iters=_BOOTSTRAP_SAMPLES,
            torch_random_seed=None,  # a seed would import torch
        )
    except _DoesNotFit as error:
        too_long: TooLong = error.args[0]
        return too_long

    write_samples(request.samples_file, results["samples"], model.answer_details)
    report = {"format_version": 1} | {name: results.get(name) for name in _REPORT_FIELDS}
    report |= {"chat_tasks": manager.chat_tasks, "cut_in_reasoning": model.num_cut_in_reasoning}
    write_atomically(request.report_file, (json.dumps(report, indent=2, default=str) + "\n").encode())
    return TaskScores(_scores_as_metrics(results["results"]), model.num_non_finite)


def _scores_as_metrics(scores_by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Returns lm-eval's scores under our names. "acc_stderr,strict" becomes "task.TASK.acc.strict_stderr"."""
    metrics = {}
    for task, scores in scores_by_task.items():
        for key, value in scores.items():
            score, comma, filter_name = key.partition(",")
            if not comma or not isinstance(value, Real):
                continue
            name = f"{TASK_PREFIX}{task}.{score.removesuffix(STDERR_SUFFIX)}"
            if filter_name != "none":
                name += f".{filter_name}"
            if score.endswith(STDERR_SUFFIX):
                name += STDERR_SUFFIX
            metrics[name] = float(value)
    return metrics
