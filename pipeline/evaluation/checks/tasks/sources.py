"""Finds the local files that decide a task's scores: its includes and members, its data, and its scorers' code.

The files are only read. None of the task's code is run.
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

# The names of the conditions that record a task's sources.
HARNESS_VERSION = "lm-eval version"
_FILE_PREFIX = "file "  # a file's condition is this prefix and the file's name

# A file that a scorer's code names counts as a source only if it has one of these suffixes.
_DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".py")


class _FunctionName(str):
    """The `module.function` after a `!function` tag."""


class _TaskLoader(yaml.BaseLoader):
    """Reads every value as text, and marks those that name a function."""


_TaskLoader.add_constructor("!function", lambda _, node: _FunctionName(node.value))


def is_source_condition(name: str) -> bool:
    """Returns whether a condition of the tasks check records a file or lm-eval's version."""
    return name == HARNESS_VERSION or name.startswith(_FILE_PREFIX)


def source_conditions(task_files: Collection[Path], already_digested: Collection[Path]) -> dict[str, str]:
    """Returns a digest for each file that the tasks depend on, other than those `already_digested`.

    Each key is "file NAME", with no folder, so that a project may move. Files of the same name share one digest.
    """
    finder = _SourceFinder()
    for path in task_files:
        finder.add_task(path)

    excluded = {path.resolve() for path in already_digested}
    return _file_conditions([path for path in finder.paths if path not in excluded])


def script_conditions(scripts: Collection[Path]) -> dict[str, str]:
    """Returns a digest for each of these Python files, and for the local modules and data files that they name."""
    finder = _SourceFinder()
    for path in scripts:
        finder.add_script(path)
    return _file_conditions(finder.paths)


def _file_conditions(paths: Collection[Path]) -> dict[str, str]:
    """Returns a digest by "file NAME" for each name among these files and folders."""
    digests_by_name = defaultdict(list)
    for path in paths:
        digests_by_name[_FILE_PREFIX + path.name].append(_digest_file_or_folder(path))
    return {name: digest_of(digests) for name, digests in digests_by_name.items()}


def strings_in(value: Any) -> list[str]:
    """Returns every string in a YAML value, at any depth. The keys of mappings are left out."""
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [text for item in items for text in strings_in(item)]


class _SourceFinder:
    """Follows task files to every local file and folder that they depend on."""

    def __init__(self) -> None:
        self.paths: dict[Path, None] = {}  # a set, in the order in which its members were found

    def add_task(self, path: Path, group_folder: Path | None = None) -> None:
        """Adds a task file and all that it depends on. `group_folder` is where the outermost group's members are."""
        if not self._add_path(path):
            return
        config = _read_task(path)
        self._add_dependencies(config, path.resolve().parent)
        if "group" in config:
            folder = group_folder or path.parent
            for member in _member_files(config, folder):
                self.add_task(member, folder)

    def add_script(self, path: Path) -> None:
        """Adds a Python file and all that it depends on."""
        if self._add_path(path):
            self._add_module_dependencies(path, _local_import_roots())

    def _add_path(self, path: Path) -> bool:
        """Adds a file or folder, and returns True. Returns False if it does not exist or has been added before."""
        if not os.path.exists(path) or path.resolve() in self.paths:  # noqa: PTH110  (Path raises on a long name)
            return False
        self.paths[path.resolve()] = None
        return True

    def _add_dependencies(self, value: Any, folder: Path) -> None:
        """Adds the functions, includes and data that a YAML value names.

        It searches at every depth, since a group's members may be written out in the group's own file.
        """
        if isinstance(value, _FunctionName):
            module = value.rpartition(".")[0]
            self._add_module(module, [folder, *_local_import_roots()])
        elif isinstance(value, list):
            for item in value:
                self._add_dependencies(item, folder)
        elif isinstance(value, dict):
            for name in strings_in(value.get("include", [])):
                self.add_task(folder / name)
            for path in _local_data(value):
                self._add_path(path)
            self._add_dependencies(list(value.values()), folder)

    def _add_module(self, name: str, roots: list[Path]) -> None:
        """Adds a module, the packages above it, and what they depend on.

        A module that is in none of `roots` is taken to be installed, and is left out.
        """
        for root in roots:
            for file in _module_files(name, root):
                if self._add_path(file):
                    self._add_module_dependencies(file, roots)

    def _add_module_dependencies(self, file: Path, roots: list[Path]) -> None:
        """Adds the data files that a Python file names, and the local modules that it imports."""
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # lm-eval reports it, with its line
            return

        named_paths = [folder / text for text in _path_like_strings(tree) for folder in (file.parent, Path.cwd())]
        for path in named_paths:
            if path.suffix in _DATA_SUFFIXES and os.path.isfile(path):  # noqa: PTH113
                self._add_path(path)

        # A scorer reaches its neighbours by putting their folder on sys.path.
        named_folders = [path for path in named_paths if os.path.isdir(path)]  # noqa: PTH112
        roots = list(dict.fromkeys([file.parent, *named_folders, *roots]))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                self._add_from_import(node, file, roots)

    def _add_from_import(self, node: ast.ImportFrom, file: Path, roots: list[Path]) -> None:
        """Adds the modules that a `from ... import ...` statement in `file` may load."""
        if node.level:  # a relative import starts at one of the file's parents
            roots = list(file.resolve().parents)[node.level - 1 : node.level]
        self._add_module(node.module or "", roots)
        for alias in node.names:  # each may be a module
            name = f"{node.module}.{alias.name}" if node.module else alias.name
            self._add_module(name, roots)


def _module_files(name: str, root: Path) -> list[Path]:
    """Returns the paths under `root`, existing or not, that importing a module could run.

    An empty name is the package `root` itself.
    """
    if not name:
        return [root / "__init__.py"]
    parts = name.split(".")
    packages = [root.joinpath(*parts[:depth], "__init__.py") for depth in range(1, len(parts) + 1)]
    return [*packages, root.joinpath(*parts[:-1], f"{parts[-1]}.py")]


def _local_import_roots() -> list[Path]:
    """Returns the working folder and the folders on PYTHONPATH."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path.cwd(), *(Path(folder) for folder in folders if folder)]


def _read_task(path: Path) -> dict[str, Any]:
    """Returns a task file's content, or an empty dict if it is unreadable."""
    try:
        config = yaml.load(path.read_bytes(), _TaskLoader)
    except (OSError, yaml.YAMLError):  # lm-eval reports it, if it needs the file
        return {}
    return config if isinstance(config, dict) else {}


def _member_files(group: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Yields the files under `folder` that define a task, group or tag which the group names."""
    member_names = set(strings_in(group.get("task", [])))
    for path in sorted(folder.rglob("*.yaml")):
        if member_names & _selecting_names(path, set()):
            yield path


def _selecting_names(path: Path, seen: set[Path]) -> set[str]:
    """Returns the names that select a task file: its own and its tags, and those of the files that it includes."""
    if path.resolve() in seen:
        return set()
    seen.add(path.resolve())

    config = _read_task(path)
    own_name = config.get("group") or config.get("task", [])
    names = set(strings_in([own_name, config.get("tag", [])]))
    for included in strings_in(config.get("include", [])):
        names |= _selecting_names(path.parent / included, seen)
    return names


def _local_data(config: dict[str, Any]) -> Iterator[Path]:
    """Yields the files or the folder of a task's local data set. Its paths are relative to the working folder."""
    dataset_kwargs = config.get("dataset_kwargs")
    if not isinstance(dataset_kwargs, dict):
        dataset_kwargs = {}

    folder = Path()
    for name in strings_in([config.get("dataset_path", []), dataset_kwargs.get("data_dir", [])]):
        if (folder / name).is_dir():
            folder /= name

    patterns = strings_in(dataset_kwargs.get("data_files", []))
    for pattern in patterns:
        matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        yield from (folder / match for match in sorted(matches))
    if not patterns and folder != Path():
        yield folder


def _path_like_strings(tree: ast.AST) -> list[str]:
    """Returns the string constants in some code that could be paths, other than those of files that the code writes."""
    nodes_in_writes: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _writes_a_file(node):
            nodes_in_writes.update(ast.walk(node))

    values = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in nodes_in_writes]
    return [text for text in values if isinstance(text, str) and text.strip("/") and text.isprintable()]


def _writes_a_file(call: ast.Call) -> bool:
    """Returns whether a call is to `write_text`, to `write_bytes`, or to `open` in a mode that writes."""
    function = ast.unparse(call.func).rpartition(".")[2]
    if function != "open":
        return function in ("write_text", "write_bytes")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [str(argument.value).strip("bt+") for argument in arguments if isinstance(argument, ast.Constant)]
    return any(mode in ("w", "a", "x") for mode in modes)


def _digest_file_or_folder(path: Path) -> str:
    """Returns a digest of a file, or of a folder's files without the hidden ones and those such as __pycache__."""
    if not path.is_dir():
        return file_digest(path)

    digests = {}
    for file in path.rglob("*"):
        name = file.relative_to(path)
        is_hidden = any(part.startswith((".", "__")) for part in name.parts)
        if file.is_file() and not is_hidden:
            digests[str(name)] = file_digest(file)
    return digest_of(digests)
