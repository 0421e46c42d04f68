"""In lm-eval's own process: runs the tasks, and names their scores as metrics."""

import json
from collections.abc import Sequence
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from pipeline.evaluation.checks.tasks import TASK, Scores, TaskRequest
from pipeline.evaluation.checks.tasks.model import EngineModel
from pipeline.evaluation.metrics import STDERR
from pipeline.spec.work import Request

_BOOTSTRAP_SAMPLES = 1000  # for the standard errors of metrics that are not means


def evaluate(asked: TaskRequest, driver: Connection) -> Scores:
    def ask(requests: Sequence[Request]) -> Any:
        driver.send(requests)
        return driver.recv()

    model, tasks = EngineModel(asked, ask), asked.tasks
    results = simple_evaluate(
        model=model,
        tasks=list(tasks.names),
        limit=tasks.limit,
        num_fewshot=tasks.num_fewshot,
        task_manager=TaskManager(include_path=list(tasks.folders), include_defaults=tasks.packaged),
        bootstrap_iters=_BOOTSTRAP_SAMPLES,
        log_samples=False,
        torch_random_seed=None,  # which would import torch
    )
    kept = {part: results.get(part) for part in ("results", "versions", "n-shot", "n-samples", "higher_is_better")}
    asked.report.write_text(json.dumps({"format_version": 1} | kept, indent=2, default=str) + "\n")

    metrics: dict[str, float] = {"truncated_task_requests": model.truncated}
    directions = {}
    for task, row in results["results"].items():
        for key, value in row.items():
            metric, comma, kept_by = key.partition(",")  # as in "acc_stderr,none"
            if comma and isinstance(value, Real):
                plain = metric.removesuffix(STDERR)
                name = f"{TASK}{task}.{plain}" + f".{kept_by}" * (kept_by != "none")
                metrics[name + metric.removeprefix(plain)] = float(value)
                if (direction := results["higher_is_better"].get(task, {}).get(plain)) is not None:
                    directions[name] = bool(direction)
    return Scores(metrics, directions, model.non_finite)
