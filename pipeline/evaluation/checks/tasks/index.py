"""Reads lm-eval's index of tasks. These functions run in a process of their own, as lm-eval takes seconds to import."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml  # no public reader resolves `include` and runs nothing

from pipeline.spec.evaluation import TasksPlan

# The settings that a group passes to its members, as far as they bear on beams.
_INHERITED_KEYS: tuple[str, ...] = ("output_type", "generation_kwargs")


def all_names(*_: object) -> list[str]:
    """Returns the names of lm-eval's own tasks, groups and tags."""
    return list(TaskManager().all_tasks)


def beams_by_task(tasks: TasksPlan, _: object) -> dict[str, int]:
    """Returns `num_beams` for each planned task that generates, with groups and tags expanded to their members."""
    index = TaskManager(include_path=list(tasks.folders), include_defaults=tasks.packaged).task_index
    beams: dict[str, int] = {}
    for name in tasks.names:
        if Path(name).is_absolute():  # a file stands for itself, whatever else in the index has its name
            config = load_yaml(name, resolve_func=False)
            own_name = config.get("group") or config["task"]
            other_entries = {key: entry for key, entry in index.items() if key != own_name}
            beams.update(_find_beams(config, other_entries, from_group={}))
        else:
            beams.update(_find_beams(name, index, from_group={}))
    return beams


def _find_beams(task: Any, index: Mapping[str, Any], from_group: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yields the name and `num_beams` of each generating task under `task`, which is a name or a config.

    `from_group` holds the settings of the enclosing group, which override those of its members' files.
    """
    stated: dict[str, Any] = {"task": task} if isinstance(task, str) else task
    entry = index.get(stated.get("group") or stated["task"])
    if not entry:
        config = from_group | stated
    elif entry.cfg is None:  # the entry is a tag
        for name in sorted(entry.tags):
            yield from _find_beams(stated | {"task": name}, index, from_group)
        return
    else:
        overrides = {key: value for key, value in stated.items() if key != "task"}
        config = entry.cfg | from_group | overrides

    is_group = isinstance(config.get("task"), list)
    if is_group:
        inherited = {key: config[key] for key in _INHERITED_KEYS if key in config}
        for member in config["task"]:
            yield from _find_beams(member, index, inherited)
    elif _generates(config):
        generation_kwargs = config.get("generation_kwargs") or {}
        yield config["task"], generation_kwargs.get("num_beams") or 1


def _generates(config: Mapping[str, Any]) -> bool:
    """Returns whether a task is known to generate text."""
    if "output_type" in config:
        return bool(config["output_type"] == "generate_until")
    # Generating is the default, but a task that is a Python class need not declare its kind.
    return "class" not in config
