"""The local files that decide a task's scores: its includes and members, its data, and its scorers' code.

They are found by reading. None of the task's code is run.
"""

import ast
import glob
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.store.digests import digest_of, file_digest

HARNESS_VERSION = "lm-eval version"
_FILE = "file "  # then a file's name
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".py")


class _Function(str):
    """The `module.function` after a `!function` tag."""


class _Loader(yaml.BaseLoader):
    """Reads every value as text."""


_Loader.add_constructor("!function", lambda _, node: _Function(node.value))


def is_source(condition: str) -> bool:
    return condition == HARNESS_VERSION or condition.startswith(_FILE)


def source_conditions(task_files: Collection[Path], counted: Collection[Path]) -> dict[str, str]:
    """Returns a digest for each file that the tasks depend on, but for those `counted` elsewhere.

    Files go by their names alone, so that a project may move.
    """
    sources = _Sources()
    for path in task_files:
        sources.add_task(path)
    known = {path.resolve() for path in counted}
    digests = defaultdict(list)
    for path in sources.files:
        if path not in known:
            digests[_FILE + path.name].append(_digest(path))
    return {name: digest_of(each) for name, each in digests.items()}


class _Sources:
    def __init__(self) -> None:
        self.files: dict[Path, None] = {}  # in the order in which they were found

    def _is_new(self, path: Path) -> bool:
        """Adds a file or folder, and returns whether it exists and was not there before."""
        if not os.path.exists(path) or path.resolve() in self.files:  # noqa: PTH110  (Path raises on a long name)
            return False
        self.files[path.resolve()] = None
        return True

    def add_task(self, path: Path, group_folder: Path | None = None) -> None:
        if not self._is_new(path):
            return
        task = _read_task(path)
        self._add_settings(task, path.resolve().parent)
        if "group" in task:
            folder = group_folder or path.parent
            for member in _members(task, folder):
                self.add_task(member, folder)

    def _add_settings(self, value: Any, folder: Path) -> None:
        """Goes through every level, since a group's members may be written out in its own file."""
        if isinstance(value, _Function):
            self._add_module(value.rpartition(".")[0], [folder, *_import_path()])
        elif isinstance(value, list):
            for item in value:
                self._add_settings(item, folder)
        elif isinstance(value, dict):
            for name in strings(value.get("include", [])):
                self.add_task(folder / name)
            for path in _local_data(value):
                self._is_new(path)
            self._add_settings(list(value.values()), folder)

    def _add_module(self, name: str, roots: list[Path]) -> None:
        """Adds a module and the packages above it. One that is in none of `roots` is installed, and is left out."""
        parts = name.split(".") if name else []
        for root in roots:
            packages = [root.joinpath(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1)]
            modules = [root.joinpath(*parts[:-1], f"{parts[-1]}.py")] if parts else [root / "__init__.py"]
            for file in (*packages, *modules):
                if self._is_new(file):
                    self._add_what_it_reads(file, roots)

    def _add_what_it_reads(self, file: Path, roots: list[Path]) -> None:
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # the harness reports it, with its line
            return
        named = [folder / text for text in _named_paths(tree) for folder in (file.parent, Path.cwd())]
        for path in named:
            if path.suffix in _DATA_SUFFIXES and os.path.isfile(path):  # noqa: PTH113
                self._is_new(path)
        # A scorer reaches its neighbours by putting their folder on sys.path.
        folders = [path for path in named if os.path.isdir(path)]  # noqa: PTH112
        roots = list(dict.fromkeys([file.parent, *folders, *roots]))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                places = list(file.resolve().parents)[node.level - 1 : node.level] if node.level else roots
                self._add_module(node.module or "", places)
                for alias in node.names:  # each may be a module
                    self._add_module(f"{node.module}.{alias.name}" if node.module else alias.name, places)


def strings(value: Any) -> list[str]:
    """Returns every string in a YAML value, at any depth."""
    if isinstance(value, str):
        return [value]
    return [text for item in (value.values() if isinstance(value, dict) else value) for text in strings(item)]


def _read_task(path: Path) -> dict[str, Any]:
    try:
        task = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError):  # the harness reports it, if it needs the file
        return {}
    return task if isinstance(task, dict) else {}


def _members(group: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Yields the files under `folder` that define a task, group or tag which the group names."""
    named = set(strings(group.get("task", [])))
    for path in sorted(folder.rglob("*.yaml")):
        if named & _names_of(path, set()):
            yield path


def _names_of(path: Path, seen: set[Path]) -> set[str]:
    """Returns the names that select a task file. It may inherit its tags."""
    if path.resolve() in seen:
        return set()
    seen.add(path.resolve())
    task = _read_task(path)
    names = set(strings([task.get("group") or task.get("task", []), task.get("tag", [])]))
    for included in strings(task.get("include", [])):
        names |= _names_of(path.parent / included, seen)
    return names


def _local_data(task: dict[str, Any]) -> Iterator[Path]:
    """Yields the files or the folder of a local data set. Its paths are relative to the working folder."""
    options = task.get("dataset_kwargs")
    options = options if isinstance(options, dict) else {}
    folder = Path()
    for name in strings([task.get("dataset_path", []), options.get("data_dir", [])]):
        if (folder / name).is_dir():
            folder /= name
    patterns = strings(options.get("data_files", []))
    for pattern in patterns:
        matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        yield from (folder / match for match in sorted(matches))
    if not patterns and folder != Path():
        yield folder


def _named_paths(tree: ast.AST) -> list[str]:
    """Returns the strings in some code that could be paths, but for those of files that it writes."""
    written: set[ast.AST] = set()
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _writes(call):
            written.update(ast.walk(call))
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in written)
    return [text for text in constants if isinstance(text, str) and text.strip("/") and text.isprintable()]


def _writes(call: ast.Call) -> bool:
    name = ast.unparse(call.func).rpartition(".")[2]
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(argument.value).strip("bt+") for argument in arguments if isinstance(argument, ast.Constant)]
    return name in ("write_text", "write_bytes") or (name == "open" and bool({"w", "a", "x"} & set(modes)))


def _import_path() -> list[Path]:
    listed = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path.cwd(), *(Path(folder) for folder in listed if folder)]


def _digest(path: Path) -> str:
    if not path.is_dir():
        return file_digest(path)
    inside = {file.relative_to(path): file for file in path.rglob("*") if file.is_file()}
    shown = {
        name: file for name, file in inside.items() if not any(part.startswith((".", "__")) for part in name.parts)
    }
    return digest_of({str(name): file_digest(file) for name, file in shown.items()})
