"""The published folder that `LLM` reads.

Given a hub id, TensorRT-LLM downloads the whole repository, which often holds the weights in two or three formats.
So only the files that it reads are fetched, and it is given their folder.
"""

from collections.abc import Callable
from pathlib import Path

from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan

_SMALL_FILES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")  # configs, the tokenizer and the model's code


def needed_files(plan: Plan, folder: Folder) -> list[str]:
    """Returns the names of the files that TensorRT-LLM reads, with the weights last."""
    small = sorted(name for name in folder.files if "/" not in name and name.endswith(_SMALL_FILES))
    if plan.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return small
    return small + weight_files(folder)


def fetch_model(plan: Plan, doing: Callable[[str], None] = lambda _: None) -> Path:
    """Returns the model's folder on this machine, having downloaded what it lacked."""
    folder = open_folder(plan.source.name, plan.source.revision)
    missing = [name for name in needed_files(plan, folder) if not folder.is_local(name)]
    for number, name in enumerate(missing, 1):
        doing(f"downloading {name} ({number} of {len(missing)})")
        folder.fetch(name)
    return folder.path
