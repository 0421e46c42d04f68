"""lm-eval's tasks, checked as far as they can be without the seconds that it takes to import the harness."""

import glob
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.compose import Config
from pipeline.errors import Problems, Refused
from pipeline.evaluation.checks.perplexity import scoring_window
from pipeline.models.resolve import Model
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import Tasks
from pipeline.store import memo
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import absolute
from pipeline.system.processes import python_module
from pipeline.text import nearest, some

_LIST_NAMES = "from lm_eval.tasks import TaskManager; print(*TaskManager().all_tasks, sep='\\n')"


def plan_tasks(config: Config, model: Model, engine: EngineSpec) -> Tasks | None:
    settings = config.settings.evaluate
    if not settings.tasks:
        return None
    try:
        release = version("lm_eval")
    except PackageNotFoundError:
        raise Refused("evaluate.tasks needs the harness: `pip install lm-eval` (the tasks extra).") from None
    problems, names, files = Problems(), list[str](), dict[Path, dict[str, Any]]()
    for entry in dict.fromkeys(settings.tasks):
        with problems.gather():
            if "/" in entry or entry.endswith((".yaml", ".yml")):
                files |= _task_files(entry)
            else:
                names.append(_known(entry, release))
    problems.check()
    # A group names its members, which are beside it or are the harness's own.
    folders = tuple(dict.fromkeys(str(path.parent) for path, task in files.items() if "group" in task))
    read = [source for path, task in files.items() for source in (path, *_data_files(path, task))]
    tasks = Tasks(
        names=(*names, *map(str, files)),
        folders=folders,
        packaged=bool(names or folders),
        digest=digest_of([sorted(names), sorted(map(file_digest, read))]),
        limit=settings.task_limit,
        num_fewshot=settings.num_fewshot,
        window=scoring_window(config, model, engine, "evaluate.tasks"),
    )
    if engine.backend == "trtllm_torch" and engine.limits.max_beam_width > 1:
        _check_beams(tasks, engine.limits.max_beam_width)
    return tasks


def _check_beams(tasks: Tasks, width: int) -> None:
    """Only the harness knows what its names, groups and includes come to, so this one rule waits for it."""
    command, env = python_module("pipeline.evaluation.checks.tasks.beams")
    asked = json.dumps([tasks.names, tasks.folders, tasks.packaged])
    done = subprocess.run(command, input=asked, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])
        raise Refused(f"lm-eval cannot read evaluate.tasks: {cause}. Check the task files.")
    beams = json.loads(done.stdout.splitlines()[-1])
    if other := [f"{name} (num_beams={asked})" for name, asked in beams.items() if asked != width]:
        raise Refused(
            f"backend=trtllm_torch needs limits.max_beam_width={width} beams in every request, but a task generates "
            f"with its own: {some(other)}. Try generation.num_beams=1 limits.max_beam_width=1, or backend=trtllm."
        )


def _known(name: str, release: str) -> str:
    if not (known := memo.recall("tasks", release, list[str])):
        listing = subprocess.run([sys.executable, "-P", "-c", _LIST_NAMES], capture_output=True, text=True)
        if listing.returncode:
            cause = "".join(listing.stderr.strip().splitlines()[-1:])
            raise Refused(f"lm-eval cannot be loaded: {cause}. Install it again.")
        memo.remember("tasks", release, known := listing.stdout.splitlines())
    if name not in known:
        guess = f"./{name}" if Path(name).exists() else nearest(name, known)
        fix = f"Did you mean {guess}?" if guess else "`lm-eval ls tasks` lists them."
        raise Refused(f"evaluate.tasks names {name}, which is none of lm-eval's tasks. {fix} Give your own by path.")
    return name


def _task_files(entry: str) -> dict[Path, dict[str, Any]]:
    """A file, or every task in a folder."""
    path = absolute(entry)
    if not path.is_dir():
        if not {"task", "group"} & (task := _read(path)).keys():
            raise Refused(f"The task file {entry} has no name. Add a line like `task: my_task`.")
        return {path: task}
    found = {file: _read(file) for file in sorted(path.rglob("*.y*ml"))}
    if not (tasks := {file: task for file, task in found.items() if "task" in task and "group" not in task}):
        raise Refused(f"The folder {entry} holds no task files. Check the path in evaluate.tasks.")
    return tasks


def _read(path: Path) -> dict[str, Any]:
    try:
        task = yaml.load(path.read_bytes(), yaml.BaseLoader)  # reads `!function` as text, and runs nothing
    except OSError as error:
        raise Refused(f"The task file {path} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise Refused(f"The task file {path} is not valid YAML. Mend this: {' '.join(str(error).split())}") from None
    return task if isinstance(task, dict) else {}


def _data_files(path: Path, task: dict[str, Any]) -> Iterator[Path]:
    options = task.get("dataset_kwargs")
    # With a hub data set, or a data_dir, the files are named relative to that.
    local = task.get("dataset_path") in ("json", "csv", "parquet", "text", "arrow")
    if not local or not isinstance(options, dict) or "data_dir" in options:
        return
    for pattern in _strings(options.get("data_files", [])):
        if "://" not in pattern:
            if not (matches := glob.glob(pattern, recursive=True)):  # noqa: PTH207
                raise Refused(
                    f"The task file {path} reads {pattern}, which does not exist. lm-eval looks for it in the "
                    "working folder, not beside the task. Write its full path."
                )
            yield from filter(Path.is_file, map(Path, matches))


def _strings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)]
