"""Finds and validates the tasks in `evaluate.tasks`, as far as that is possible without importing lm-eval."""

import glob
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from pipeline.backends import all_backends, get_backend
from pipeline.config.documents import check_expansion
from pipeline.errors import Failed, Fix, Problem, ProblemCollector, Refused, closest_match
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks.tasks.chat import requested_task_chat, simplest_task_chat, uses_template
from pipeline.evaluation.checks.tasks.members import TaskIndex, TaskKind, expand_tasks
from pipeline.evaluation.checks.tasks.sources import HARNESS_VERSION, source_conditions, strings_in
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import TasksPlan
from pipeline.store import memo
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import absolute
from pipeline.system.host import installed_version
from pipeline.system.processes import SubprocessCall
from pipeline.text import first_line, join_first

_TaskConfig = dict[str, Any]  # the content of a task file, with every value as text
_LOCAL_DATASET_FORMATS = ("json", "csv", "parquet", "text", "arrow")


def plan_tasks(planning: CheckPlanContext) -> TasksPlan:
    """Returns the plan of `evaluate.tasks`. Raises Refused if a task is unknown, is unreadable or cannot run."""
    settings = planning.settings
    harness_version = installed_version("lm_eval")
    if not harness_version:
        raise Refused("evaluate.tasks needs lm-eval: `pip install lm-eval` (the tasks extra).")
    packaged_index = cache(partial(_read_packaged_index, harness_version))
    names, configs = _resolve_entries(settings.tasks, packaged_index)
    planning.check_can_score_text("evaluate.tasks")

    # A group names its members, which are in its folder or are lm-eval's own.
    group_folders = tuple(dict.fromkeys(str(path.parent) for path, config in configs.items() if "group" in config))
    for folder in group_folders:
        for file in Path(folder).rglob("*.yaml"):  # lm-eval reads them all
            _check_alias_expansion(file, set())

    digested_files = []
    for path, config in configs.items():
        digested_files += [path, *_data_files(path, config)]
    sources = source_conditions(configs, already_digested=digested_files)
    uses_packaged_tasks = bool(names or group_folders)
    if uses_packaged_tasks:  # they change with lm-eval's version
        sources[HARNESS_VERSION] = harness_version

    entries = (*names, *map(str, configs))
    members = expand_tasks(entries, group_folders, packaged_index)
    _check_beams(members, planning.engine)
    task_chat = simplest_task_chat(requested_task_chat(planning), members)
    return TasksPlan(
        names=entries,
        folders=group_folders,
        packaged=uses_packaged_tasks,
        digest=digest_of([sorted(names), sorted(map(file_digest, digested_files))]),
        limit=settings.task_limit,
        num_fewshot=settings.num_fewshot,
        window=planning.scoring_window,
        sources=sources,
        chat=task_chat,
        chat_tasks=tuple(task.name for task in members if uses_template(task_chat, task.output_type)),
    )


def _resolve_entries(
    entries: Iterable[str], packaged_index: Callable[[], TaskIndex]
) -> tuple[list[str], dict[Path, _TaskConfig]]:
    """Returns the entries that name lm-eval's own tasks, and the content by path of the other entries' task files.

    Raises Refused with the problems of all the entries that are unknown or unreadable.
    """
    names = []
    configs: dict[Path, _TaskConfig] = {}
    problems = ProblemCollector()
    for entry in dict.fromkeys(entries):
        with problems.gather():
            if "/" in entry or entry.endswith((".yaml", ".yml")):
                configs |= _read_file_or_folder(entry)
            else:
                _check_packaged_name(entry, packaged_index())
                names.append(entry)
    problems.check()
    return names, configs


def _check_beams(tasks: Sequence[TaskKind], engine: EngineSpec) -> None:
    """Raises Refused if the engine has a fixed beam width, and a task generates with another."""
    beam_width = engine.limits.max_beam_width
    if not get_backend(engine.backend).runner.has_fixed_beam_width or beam_width <= 1:
        return

    mismatches = [
        f"{task.name} (num_beams={task.num_beams})" for task in tasks if task.num_beams not in (None, beam_width)
    ]
    if not mismatches:
        return

    cause = (
        f"needs limits.max_beam_width={beam_width} beams in every request, but a task generates with its own: "
        f"{join_first(mismatches)}"
    )
    fixes: list[Fix] = [{"generation.num_beams": 1, "limits.max_beam_width": 1}]
    for other in all_backends():
        if "gpu" in other.device_types and not other.runner.has_fixed_beam_width:
            fixes.append({"backend": other.name})
    raise Refused(Problem(cause, fixes, key="backend", value=engine.backend))


def _read_packaged_index(harness_version: str) -> TaskIndex:
    """Returns the index of lm-eval's own tasks, which is remembered for each version. Raises Refused if that fails."""
    index = memo.recall("task_index", harness_version, TaskIndex)
    if index:
        return index
    try:
        with (
            TemporaryDirectory() as scratch,
            SubprocessCall(f"{__package__}.index:read_index", None, "lm-eval", Path(scratch, "log"), {}) as call,
        ):
            fresh_index: TaskIndex = call.recv()
    except Failed as failure:
        cause = f"evaluate.tasks cannot be read: {first_line(failure)}"
        raise Refused(Problem(cause, advice="Install lm-eval again")) from None
    memo.remember("task_index", harness_version, fresh_index)
    return fresh_index


def _check_packaged_name(name: str, known_names: Collection[str]) -> None:
    """Raises Refused if lm-eval has no task of this name."""
    if name in known_names:
        return

    suggestion = f"./{name}" if Path(name).exists() else closest_match(name, known_names)
    advice = f"Did you mean {suggestion}?" if suggestion else "`lm-eval ls tasks` lists them."
    raise Refused(f"evaluate.tasks names {name}, which is none of lm-eval's tasks. {advice} Give your own by path.")


def _read_file_or_folder(entry: str) -> dict[Path, _TaskConfig]:
    """Returns the content of a task file, or of each one under a folder, by path. A folder's groups are left out.

    Raises Refused if a file is unreadable, or if the entry gives no task.
    """
    path = absolute(entry)
    if not path.is_dir():
        config = _read_task_file(path)
        if "task" not in config and "group" not in config:
            raise Refused(f"The task file {entry} has no name. Add a line like `task: my_task`.")
        return {path: config}

    configs = {file: _read_task_file(file) for file in sorted(path.rglob("*.y*ml"))}
    tasks = {file: config for file, config in configs.items() if "task" in config and "group" not in config}
    if not tasks:
        raise Refused(f"The folder {entry} holds no task files. Check the path in evaluate.tasks.")
    return tasks


def _read_task_file(path: Path) -> _TaskConfig:
    """Returns a task file's content, or {} if the YAML is not a mapping. Raises Refused if the file is unreadable."""
    _check_alias_expansion(path, set())
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # reads `!function` as text, and runs nothing
    except OSError as error:
        raise Refused(f"The task file {path} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise Refused(f"The task file {path} is not valid YAML: {cause}") from None
    return config if isinstance(config, dict) else {}


def _check_alias_expansion(path: Path, seen: set[Path]) -> None:
    """Raises Refused if the YAML aliases of a file, or of one that it includes, expand too far or nest too deeply.

    Any other fault in the files is left for their reader to report.
    """
    real_path = path.resolve()
    if real_path in seen:
        return
    seen.add(real_path)

    with suppress(OSError, yaml.YAMLError):
        try:
            root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
            if not root:
                return
            check_expansion(root)
        except ValueError as error:
            raise Refused(f"The task file {path} cannot be read: {error}.") from None
        except RecursionError:
            raise Refused(f"The task file {path} is nested too deeply to be read. Flatten it.") from None
        for name in _included_names(root):
            _check_alias_expansion(real_path.parent / name, seen)


def _included_names(root: yaml.Node) -> Iterator[str]:
    """Yields the file names under a task's `include`."""
    if not isinstance(root, yaml.MappingNode):
        return
    for key, value in root.value:
        if key.value == "include":
            nodes = value.value if isinstance(value, yaml.SequenceNode) else [value]
            yield from (node.value for node in nodes if isinstance(node, yaml.ScalarNode))


def _data_files(path: Path, config: _TaskConfig) -> Iterator[Path]:
    """Yields the local files under a task's `data_files`. Raises Refused if a pattern there matches nothing."""
    dataset_kwargs = config.get("dataset_kwargs")
    if not isinstance(dataset_kwargs, dict):
        return
    # With a hub data set, or a data_dir, the files are named relative to that.
    if config.get("dataset_path") not in _LOCAL_DATASET_FORMATS or "data_dir" in dataset_kwargs:
        return

    for pattern in strings_in(dataset_kwargs.get("data_files", [])):
        if "://" in pattern:
            continue
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not matches:
            raise Refused(
                f"The task file {path} reads {pattern}, which does not exist. lm-eval looks for it in the "
                "working folder, not beside the task. Write its full path."
            )
        yield from filter(Path.is_file, map(Path, matches))
