"""What only lm-eval's index knows. It is asked in a process of its own, since the harness takes seconds to import."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml  # no public reader resolves `include` and runs nothing

from pipeline.spec.evaluation import TasksPlan


def _beams(task: Any, index: Mapping[str, Any], from_group: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Of each generating task under `task`: a name, or a config. What a group says overrides its members."""
    stated = {"task": task} if isinstance(task, str) else task
    if entry := index.get(stated.get("group") or stated["task"]):
        if entry.cfg is None:  # a tag
            for name in sorted(entry.tags):
                yield from _beams(stated | {"task": name}, index, from_group)
            return
        own = {key: value for key, value in stated.items() if key != "task"}
        config = entry.cfg | from_group | own
    else:
        config = from_group | stated
    if isinstance(config.get("task"), list):
        passed = {key: config[key] for key in ("output_type", "generation_kwargs") if key in config}
        for member in config["task"]:
            yield from _beams(member, index, passed)
    # A task that is a Python class need not declare its kind. Any other generates unless it says otherwise.
    elif config.get("output_type", None if "class" in config else "generate_until") == "generate_until":
        yield config["task"], (config.get("generation_kwargs") or {}).get("num_beams") or 1


def all_names(*_: object) -> list[str]:
    return list(TaskManager().all_tasks)


def beams_by_task(tasks: TasksPlan, _: object) -> dict[str, int]:
    index = TaskManager(include_path=list(tasks.folders), include_defaults=tasks.packaged).task_index
    found: dict[str, int] = {}
    for name in tasks.names:
        if Path(name).is_absolute():  # a file stands for itself, whatever else has its name
            config = load_yaml(name, resolve_func=False)
            others = {key: entry for key, entry in index.items() if key != (config.get("group") or config["task"])}
            found.update(_beams(config, others, {}))
        else:
            found.update(_beams(name, index, {}))
    return found
