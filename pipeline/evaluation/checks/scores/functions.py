"""The user's own scorers, named as FILE.py:FUNCTION. Planning only reads their files, and scoring runs them."""

import ast
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import Failed, did_you_mean
from pipeline.redaction import PRIVATE_DETAIL
from pipeline.spec.evaluation import row_name
from pipeline.spec.work import Chat, Label
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.text import first_line, short_path

_STDOUT_FD = 1
_STDERR_FD = 2
_ROW = "row"  # the name of a scorer's optional parameter
_SIGNATURES = "(answer, expected) or (answer, expected, row)"


class ScorerName(NamedTuple):
    """The two parts of FILE.py:FUNCTION."""

    file: Path
    function: str

    @staticmethod
    def parse(scorer: str) -> "ScorerName | None":
        """Returns the parts, with an absolute path, or None if the scorer is not written in this form."""
        file, _, function = scorer.rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            return None
        return ScorerName(absolute(file), function)

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.function}"


def why_unusable(name: ScorerName) -> str | None:
    """Returns what is wrong with a scorer and how to mend it, as far as reading its file shows, or else None."""
    try:
        tree = ast.parse(name.file.read_bytes())
    except OSError as error:
        return f"whose file cannot be read: {error.strerror}. Check the path"
    except SyntaxError as error:
        return f"whose file is not valid Python at line {error.lineno}: {error.msg}. Correct it"
    except (ValueError, RecursionError) as error:
        return f"whose file is not valid Python: {first_line(error)}. Correct it"

    bound_names = list(_bound_names(tree))
    if name.function not in bound_names and "*" not in bound_names:
        return f"which its file does not define.{did_you_mean(name.function, bound_names) or ' Check the name'}"

    definition = _plain_definition(tree, name.function)
    if isinstance(definition, ast.AsyncFunctionDef):
        return "which is async. Make it a plain function"
    if definition and not _takes_answer_and_label(definition.args):
        return f"which takes ({ast.unparse(definition.args)}). Make it take {_SIGNATURES}"
    return None


def may_take_row(name: ScorerName) -> bool:
    """Returns whether a usable scorer takes `row`, or might: a function that is imported or decorated is not read."""
    definition = _plain_definition(ast.parse(name.file.read_bytes()), name.function)
    if not definition:
        return True
    return any(isinstance(node, ast.arg) and node.arg == _ROW for node in ast.walk(definition.args))


def _bound_names(tree: ast.Module) -> Iterator[str]:
    """Yields every name that the code defines, assigns or imports, and "*" if it imports all of a module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _plain_definition(tree: ast.Module, function: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Returns the function's definition, or None if a decorator or another binding may give it other parameters."""
    if list(_bound_names(tree)).count(function) != 1:
        return None
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function:
            return None if node.decorator_list else node
    return None


def _takes_answer_and_label(parameters: ast.arguments) -> bool:
    """Returns whether a function can be called with two positional arguments, and with `row` if it names that."""
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    if _ROW in positional[:2] or (len(positional) < 2 and not parameters.vararg):
        return False
    required = positional[2 : len(positional) - len(parameters.defaults)]
    keywords = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    required += [parameter.arg for parameter, default in keywords if default is None]
    return set(required) <= {_ROW}


class UserScorer:
    """A scorer of the user's, loaded and ready to call."""

    def __init__(self, name: ScorerName, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        try:
            self._takes_row = _ROW in inspect.signature(function).parameters
        except ValueError:  # some functions that are written in C have no signature
            self._takes_row = False

    def score(self, answer: str, label: Label, prompt: str | Chat, index: int) -> float:
        """Returns the answer's score. Raises Failed, naming the row, unless the function returns a finite number."""
        label = deepcopy(label)  # the function may change what it is given
        keywords = {_ROW: _as_row(label, prompt)} if self._takes_row else {}
        try:
            with _printing_to_stderr():
                result = self._function(answer, label.expected, **keywords)
            is_number = isinstance(result, Real | Decimal | np.bool_)
            if is_number and math.isfinite(result):
                return float(result)
        except (Exception, SystemExit) as error:
            cause = f"The scorer {self._name} raised {type(error).__name__} on {row_name(index, None)}."
            raise _failure(cause, f"{row_name(index, label.id)}: {_describe(error, self._name)}") from error

        returned = str(result) if is_number or result is None else f"a {type(result).__name__}"
        cause = f"The scorer {self._name} returned {returned} for {row_name(index, None)}."
        raise _failure(f"{cause} Return a bool or a finite number.", row_name(index, label.id))


@contextmanager
def loaded_scorers(names: Sequence[ScorerName]) -> Iterator[list[UserScorer]]:
    """Runs each file once, and yields the scorers. Raises Failed if a file raises, or lacks its function.

    During the block a file can import its neighbours. Those are forgotten afterwards, so that a later run in this
    process sees an edit, or another folder's module of the same name.
    """
    original_path = list(sys.path)
    earlier_modules = set(sys.modules)
    folders = [str(name.file.parent) for name in names]
    sys.path[:0] = folders
    try:
        modules: dict[Path, ModuleType] = {}
        scorers = []
        for name in names:
            if name.file not in modules:
                modules[name.file] = _run_file(name)
            function = getattr(modules[name.file], name.function, None)
            if not callable(function):
                raise Failed(f"The scorer {name} is not a function. Define it at the top level of its file.")
            scorers.append(UserScorer(name, function))
        yield scorers
    finally:
        sys.path[:] = original_path
        _forget_local_modules(set(sys.modules) - earlier_modules, folders)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Sends what a scorer or its subprocess prints to standard error, since standard output may be JSON."""
    sys.stdout.flush()
    original = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, _STDOUT_FD)
        os.close(original)


def _run_file(name: ScorerName) -> ModuleType:
    """Returns the module that running a scorer's file makes. Raises Failed if the file raises."""
    module = ModuleType(f"scorer_{digest_of(str(name.file))}")  # the file's own name may be that of a library
    module.__file__ = str(name.file)
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    try:
        with _printing_to_stderr():
            exec(compile(name.file.read_bytes(), name.file, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        cause = f"The scorer {name} raised {type(error).__name__} while its file was loaded."
        raise _failure(cause, _describe(error, name)) from error
    return module


def _forget_local_modules(module_names: set[str], folders: Sequence[str]) -> None:
    """Removes from `sys.modules` the modules among these that were found in one of the folders."""
    for module_name in module_names:
        file = str(getattr(sys.modules[module_name], "__dict__", {}).get("__file__"))
        package = module_name.partition(".")[0]
        is_package_member = any(file.startswith(f"{folder}{os.sep}{package}{os.sep}") for folder in folders)
        if package != __name__.partition(".")[0] and (is_package_member or str(Path(file).parent) in folders):
            del sys.modules[module_name]


def _as_row(label: Label, prompt: str | Chat) -> dict[str, Any]:
    """Returns a scorer's `row`: the columns of the prompt file, with `prompt`, `id` and `expected` by those names."""
    content = prompt if isinstance(prompt, str) else [message.as_dict() for message in prompt]
    return label.columns | {"prompt": content, "id": label.id, "expected": label.expected}


def _failure(cause: str, detail: str) -> Failed:
    """Returns the error for a scorer. `detail` may quote the user's data, so it is marked as private."""
    return Failed(f"{cause}\n{PRIVATE_DETAIL} {detail}")


def _describe(error: BaseException, name: ScorerName) -> str:
    """Returns an exception's type and message, and the last line of the scorer's file that it passed through."""
    text = type(error).__name__
    if str(error).strip():
        text += f": {first_line(error)}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(name.file)]
    if lines:
        text += f" (line {lines[-1]})"
    return text
