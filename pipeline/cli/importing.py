"""`pipeline import`: the recipe goes to standard output, and the notes on it to standard error."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from pipeline.cli.command_line import CommandLine
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.importing.importer import InputScript, import_scripts
from pipeline.importing.programs import PROGRAMS
from pipeline.importing.shell.files import MAX_SCRIPT_BYTES, decode_script
from pipeline.importing.wrappers import base_name, program_positions
from pipeline.redaction import mask_secrets

_USAGE = "Try `pipeline import build.sh`, or `pipeline import trtllm-build --max_batch_size 8`"
_SHELL_OPERATORS = ("&&", "||", ";", "|")
_ASSIGNMENT = re.compile(r"\w+=")
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)


def import_command(words: Sequence[str]) -> int:
    """Prints the recipe for the scripts or the command in `words`, which are all that follows `import`."""
    if "--" in words[:1]:
        words = words[1:]
    imported = import_scripts(_read_scripts(words))
    sys.stdout.buffer.write(imported.recipe.encode())  # a recipe is UTF-8, whatever the locale
    sys.stdout.buffer.flush()

    terminal = Terminal(stderr=True)
    for heading, notes, style in (
        ("The commands disagree", imported.mismatches, "bold red"),
        ("Not known from the commands", imported.unknown, "bold yellow"),
        ("Where the recipe differs", imported.differences, "bold"),
        ("Left out of the recipe", imported.left_out, "bold"),
    ):
        if notes:
            terminal.print(heading, style)
            terminal.print("\n".join(f"  {note}" for note in notes))
    return 0


def misplaced_import_command(line: CommandLine) -> int:
    """Raises Refused, for a command line on which `import` is not the first word."""
    raise Refused(f"`import` comes first, and takes no settings or flags of ours. {_USAGE}.")


def _read_scripts(words: Sequence[str]) -> list[InputScript]:
    """Returns the scripts that the words name or spell out. With no words, standard input is the script."""
    if not words and (not sys.stdin or sys.stdin.isatty()):
        raise Refused(f"`pipeline import` needs a script, or commands. {_USAGE}.")
    if _is_one_command(words):
        command = " ".join(map(_requote, words))
        return [InputScript(_decode_script(os.fsencode(command), "The command"))]

    scripts = [_read_script(word, number) for number, word in enumerate(words or ["-"], 1)]
    if len(scripts) == 1:  # notes need not say which script a line is in
        return [replace(scripts[0], name="")]
    return scripts


def _requote(word: str) -> str:
    """Returns the word quoted against a second expansion, since the user's shell has already expanded the word.

    An operator stays bare, and so does the name in an assignment.
    """
    if word in _SHELL_OPERATORS:
        return word
    return re.sub(r"^'(\w+=)", r"\1'", shlex.quote(word))


def _is_one_command(words: Sequence[str]) -> bool:
    """Returns whether the words form one command, rather than each being a file or a text of whole commands.

    Raises Refused if they look like flags that are meant for `import` itself.
    """
    arguments = [word for word in words if not _ASSIGNMENT.match(word)]
    if len(arguments) < 2 or re.search(r"\s", arguments[0]):
        return False
    first = arguments[0]
    known_programs = {name.split()[0] for program in PROGRAMS for name in program.names}
    if base_name(first) in known_programs or len(list(program_positions(arguments))) > 1:
        return True

    has_flags = any(_FLAG.fullmatch(word) for word in arguments)
    if has_flags and (first.startswith("-") or os.path.isfile(first)):  # noqa: PTH113 - Path raises on a long name
        raise Refused(f"`pipeline import` has no flags of its own. {_USAGE}.")
    return has_flags


def _read_script(word: str, number: int) -> InputScript:
    """Returns the script that argument `number` stands for: standard input, commands in quotes, or a file."""
    if word == "-":
        return InputScript(_read_limited(sys.stdin.buffer, "Standard input"), "standard input")
    if _is_command_text(word):
        return InputScript(_decode_script(os.fsencode(word), "The command"), f"argument {number}")
    try:
        with Path(word).open("rb") as file:
            return InputScript(_read_limited(file, word), word, Path(word))
    except OSError as error:
        raise Refused(mask_secrets(f"{word} cannot be read: {error.strerror}. {_USAGE}.")) from None


def _is_command_text(word: str) -> bool:
    """Returns whether an argument holds commands, rather than the name of a file that does."""
    if word.endswith(".py"):  # a program such as run.py, whether or not it exists here
        return True
    looks_like_command = bool(re.search(r"\s", word) or _ASSIGNMENT.match(word)) or word == "trtllm-build"
    return looks_like_command and not os.path.exists(word)  # noqa: PTH110 - Path raises on a long name


def _read_limited(file: BinaryIO, name: str) -> str:
    """Returns a script's text, reading at most one byte past the size limit. Raises Refused if it is no script."""
    return _decode_script(file.read(MAX_SCRIPT_BYTES + 1), name)


def _decode_script(data: bytes, name: str) -> str:
    """Returns the text without the fences of commands copied from Markdown. Raises Refused if it is no script."""
    try:
        text = decode_script(data)
    except ValueError as error:
        raise Refused(f"{name} {error}.") from None
    return _MARKDOWN_FENCE.sub("", text)
