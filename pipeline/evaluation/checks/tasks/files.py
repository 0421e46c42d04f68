"""lm-eval's tasks, checked as far as they can be without the seconds that it takes to import the harness."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from pipeline.backends import all_backends, backend
from pipeline.config.documents import check_expansion
from pipeline.errors import Failed, Fix, Problem, ProblemCollector, Refused
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks.tasks.sources import HARNESS_VERSION, source_conditions, strings
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import TasksPlan
from pipeline.store import memo
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import absolute
from pipeline.system.host import installed_version
from pipeline.system.processes import SubprocessCall
from pipeline.text import first_line, join_first, nearest


def find_tasks(planning: CheckPlanContext) -> TasksPlan:
    settings, engine = planning.settings, planning.engine
    if not (release := installed_version("lm_eval")):
        raise Refused("evaluate.tasks needs the harness: `pip install lm-eval` (the tasks extra).")
    problems, names, files = ProblemCollector(), list[str](), dict[Path, dict[str, Any]]()
    for entry in dict.fromkeys(settings.tasks):
        with problems.gather():
            if "/" in entry or entry.endswith((".yaml", ".yml")):
                files |= _task_files(entry)
            else:
                names.append(_known(entry, release))
    problems.check()
    planning.check_scores_text("evaluate.tasks")
    # A group names its members, which are beside it or are the harness's own.
    folders = tuple(dict.fromkeys(str(path.parent) for path, task in files.items() if "group" in task))
    for beside in (file for folder in folders for file in Path(folder).rglob("*.yaml")):  # the harness reads them all
        _check_size(beside, set())
    read = [source for path, task in files.items() for source in (path, *_data_files(path, task))]
    sources = source_conditions(files, counted=read)
    if names or folders:  # the harness's own tasks change with it
        sources[HARNESS_VERSION] = release
    tasks = TasksPlan(
        names=(*names, *map(str, files)),
        folders=folders,
        packaged=bool(names or folders),
        digest=digest_of([sorted(names), sorted(map(file_digest, read))]),
        limit=settings.task_limit,
        num_fewshot=settings.num_fewshot,
        window=planning.window,
        sources=sources,
    )
    if backend(engine.backend).fixed_beams and engine.limits.max_beam_width > 1:
        _check_beams(tasks, engine)
    return tasks


def _check_beams(tasks: TasksPlan, engine: EngineSpec) -> None:
    """Only the harness knows what its names, groups and includes come to, so this one rule waits for it."""
    width, beams = engine.limits.max_beam_width, _ask_harness("beams_by_task", tasks, "Check the task files")
    if other := [f"{name} (num_beams={asked})" for name, asked in beams.items() if asked != width]:
        cause = (
            f"needs limits.max_beam_width={width} beams in every request, but a task generates with its own: "
            f"{join_first(other)}"
        )
        fixes: list[Fix] = [{"generation.num_beams": 1, "limits.max_beam_width": 1}]
        fixes += [{"backend": each.name} for each in all_backends() if each.on_gpu and not each.fixed_beams]
        raise Refused(Problem(cause, fixes, "", "backend", engine.backend))


def _ask_harness(function: str, argument: object, advice: str) -> Any:
    try:
        with (
            TemporaryDirectory() as scratch,
            SubprocessCall(f"{__package__}.index:{function}", argument, "lm-eval", Path(scratch, "log"), {}) as call,
        ):
            return call.recv()
    except Failed as failure:
        raise Refused(Problem(f"evaluate.tasks cannot be read: {first_line(failure)}", (), advice)) from None


def _known(name: str, release: str) -> str:
    if not (known := memo.recall("tasks", release, list[str])):
        memo.remember("tasks", release, known := _ask_harness("all_names", None, "Install lm-eval again"))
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


def _check_size(path: Path, seen: set[Path]) -> None:
    """Of a file and those that it includes. Any other fault in them is for their reader to name."""
    if (real := path.resolve()) in seen:
        return
    seen.add(real)
    with suppress(OSError, yaml.YAMLError):
        try:
            if not (root := yaml.compose(path.read_bytes(), yaml.BaseLoader)):
                return
            check_expansion(root)
        except ValueError as error:
            raise Refused(f"The task file {path} cannot be read: {error}.") from None
        except RecursionError:
            raise Refused(f"The task file {path} is nested too deeply to be read. Flatten it.") from None
        for name in _included(root):
            _check_size(real.parent / name, seen)


def _included(root: yaml.Node) -> Iterator[str]:
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "include":
            listed = value.value if isinstance(value, yaml.SequenceNode) else [value]
            yield from (each.value for each in listed if isinstance(each, yaml.ScalarNode))


def _read(path: Path) -> dict[str, Any]:
    _check_size(path, set())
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
    for pattern in strings(options.get("data_files", [])):
        if "://" not in pattern:
            if not (matches := glob.glob(pattern, recursive=True)):  # noqa: PTH207
                raise Refused(
                    f"The task file {path} reads {pattern}, which does not exist. lm-eval looks for it in the "
                    "working folder, not beside the task. Write its full path."
                )
            yield from filter(Path.is_file, map(Path, matches))
