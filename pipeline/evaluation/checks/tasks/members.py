"""Expands groups and tags into their tasks, and tells what kind each is, without importing lm-eval."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

# The outline of each task and group, and the members' names of each tag.
TaskIndex = dict[str, dict[str, Any] | list[str]]

GENERATE = "generate_until"  # lm-eval's default `output_type`
ROLLING = "loglikelihood_rolling"
_INHERITED_KEYS = ("output_type", "num_beams")  # the parts of an outline that a group passes to its members


class TaskKind(NamedTuple):
    """What a task asks of the engine."""

    name: str
    output_type: str
    num_beams: int | None  # None unless the task is known to generate


class _OutlineLoader(yaml.SafeLoader):
    """Reads a task file's values with their types, and a `!function` as its name."""


_OutlineLoader.add_constructor("!function", lambda _, node: node.value)


def outline(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the few parts of a task's or a group's config that planning needs."""
    parts: dict[str, Any] = {key: str(config[key]) for key in ("group", "output_type", "class") if key in config}
    if isinstance(config.get("generation_kwargs"), dict):
        parts["num_beams"] = config["generation_kwargs"].get("num_beams") or 1

    task = config.get("task")
    if isinstance(task, list):
        parts["task"] = [outline(member) if isinstance(member, dict) else {"task": str(member)} for member in task]
    elif task is not None:
        parts["task"] = str(task)
    return parts


def expand_tasks(names: Sequence[str], folders: Sequence[str], packaged: Callable[[], TaskIndex]) -> list[TaskKind]:
    """Returns the tasks under these names and absolute paths. Any fault in their files is left for lm-eval to report.

    A group's members are looked for in `folders`, and then in `packaged()`, which is called only if it is needed.
    """
    local = _index_folders(folders)

    def look_up(name: str) -> dict[str, Any] | list[str]:
        return local[name] if name in local else packaged().get(name, {})

    tasks: list[TaskKind] = []
    for name in names:
        if Path(name).is_absolute():  # a file stands for itself, whatever else has its name
            tasks += _tasks_in(outline(read_with_includes(Path(name))), look_up, parents=())
        else:
            tasks += _tasks_named({"task": name}, look_up, parents=())
    return list(dict.fromkeys(tasks))


_LookUp = Callable[[str], dict[str, Any] | list[str]]


def _tasks_named(member: dict[str, Any], look_up: _LookUp, parents: tuple[str, ...]) -> Iterator[TaskKind]:
    """Yields the tasks that a group's member stands for. The member's settings override those in the index.

    `parents` names the groups and tags around the member, so that one which holds itself comes to an end.
    """
    name = str(member.get("group") or member.get("task"))
    if name in parents:
        return
    parents = (*parents, name)

    entry = look_up(name)
    if isinstance(entry, list):
        for tagged in entry:
            yield from _tasks_named(member | {"task": tagged}, look_up, parents)
    elif entry:
        yield from _tasks_in(entry | _inherited(member), look_up, parents)
    else:  # the member is written out in its group's file
        yield from _tasks_in(member, look_up, parents)


def _tasks_in(config: dict[str, Any], look_up: _LookUp, parents: tuple[str, ...]) -> Iterator[TaskKind]:
    """Yields the task that an outline describes, or each task under it if it is a group's."""
    if isinstance(config.get("task"), list):
        for member in config["task"]:
            yield from _tasks_named(_inherited(config) | member, look_up, parents)
    elif "task" in config:
        output_type = config.get("output_type", GENERATE)
        is_known = "output_type" in config or "class" not in config  # a Python class need not declare its kind
        num_beams = config.get("num_beams", 1) if is_known and output_type == GENERATE else None
        yield TaskKind(config["task"], output_type, num_beams)


def _inherited(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a group, or a member's entry in one, imposes on the tasks under it."""
    return {key: config[key] for key in _INHERITED_KEYS if key in config}


def _index_folders(folders: Sequence[str]) -> TaskIndex:
    """Returns the index of the tasks, groups and tags that the files under the folders define."""
    index: TaskIndex = {}
    tags: dict[str, list[str]] = {}
    for folder in folders:
        for path in sorted(Path(folder).rglob("*.yaml")):
            config = read_with_includes(path)
            name = config.get("group") or config.get("task")
            if not isinstance(name, str):
                continue
            index.setdefault(name, outline(config))
            for tag in _as_names(config.get("tag")):
                tags.setdefault(tag, []).append(name)
    return {**tags, **index}


def read_with_includes(path: Path, parents: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Returns a task file's content over that of the files it includes. An unreadable file counts as empty."""
    path = path.resolve()
    if path in parents:
        return {}
    try:
        config = yaml.load(path.read_bytes(), _OutlineLoader)
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    if not isinstance(config, dict):
        return {}

    included: dict[str, Any] = {}
    for name in _as_names(config.get("include")):
        included |= read_with_includes(path.parent / name, (*parents, path))
    return included | config


def _as_names(value: object) -> list[str]:
    """Returns the names in a YAML value that may be one name, a list of them, or missing."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]
