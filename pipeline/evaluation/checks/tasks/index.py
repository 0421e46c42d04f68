"""Reads the index of lm-eval's own tasks. It runs in a process of its own, as lm-eval takes seconds to import."""

from lm_eval.tasks import TaskManager

from pipeline.evaluation.checks.tasks.members import TaskIndex, outline


def read_index(*_: object) -> TaskIndex:
    """Returns the outline of each of lm-eval's own tasks, groups and tags, by name."""
    index: TaskIndex = {}
    for name, entry in TaskManager().task_index.items():
        is_tag = entry.cfg is None
        index[name] = sorted(entry.tags) if is_tag else outline(entry.cfg)
    return index
