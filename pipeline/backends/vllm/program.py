"""Finds the `vllm` program that `backend.command` names, which may live in an environment of its own."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from pipeline.store.files import absolute

_PYTHON_NAME = re.compile(r"python[\d.]*t?")
# pip starts a script with these lines if the interpreter's path has a space, or is too long for a shebang.
_SHELL_TRAMPOLINE = "#!/bin/sh\n'''exec' "
_MAX_HEADER_BYTES = 4096


def split_command(command: str) -> list[str]:
    """Returns the command's words, with each path made absolute. A path to a file is one word, even with spaces."""
    words = [command]
    if not _is_file(_absolute_word(command)):
        with suppress(ValueError):  # an unclosed quote may belong to a path
            words = shlex.split(command) or words

    program, *arguments = words
    if os.sep in program:
        program = _absolute_word(program)
    return [program, *(_absolute_word(word) if word.startswith(("./", "../", "~/")) else word for word in arguments)]


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:  # a whole command may be too long for a file's name
        return False


def _absolute_word(path: str) -> str:
    """Returns the absolute path, or the path as it is if it starts in the home folder of an unknown user."""
    try:
        return str(absolute(path))
    except RuntimeError:
        return path


def recorded_command(command: str) -> str:
    """Returns `backend.command` as a record keeps it, so that it names the same program from any folder."""
    words = split_command(command)
    if len(words) == 1 and _is_file(words[0]):
        return words[0]
    return shlex.join(words)


def locate_command(command: str) -> list[str] | None:
    """Returns the command's words with the program's full path, or None if there is no such executable.

    A bare name is looked up on PATH, and then beside this Python, whose environment need not be active.
    """
    name, *arguments = split_command(command)
    program = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return [_absolute_word(program), *arguments] if program else None


def interpreter_of(words: list[str]) -> str | None:
    """Returns the Python that runs a located command, or None for a wrapper, such as a shell script or `uv run`."""
    if _is_python(words[0]):
        return words[0]
    try:
        with Path(words[0]).open("rb") as file:
            header = os.fsdecode(file.read(_MAX_HEADER_BYTES))
        if not header.startswith("#!"):
            return None
        line = header.removeprefix(_SHELL_TRAMPOLINE).removeprefix("#!").partition("\n")[0]
        pythons = [word for word in shlex.split(line) if _is_python(word)]
    except (OSError, ValueError):
        return None
    return shutil.which(pythons[0]) if pythons else None


def _is_python(program: str) -> bool:
    return bool(_PYTHON_NAME.fullmatch(Path(program).name))
