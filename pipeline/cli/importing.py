"""`pipeline import`: the recipe goes to standard output, and all that is said of it to standard error."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from pipeline.cli.commands import Call
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.importing.importer import InputScript, import_scripts
from pipeline.importing.programs import PROGRAMS
from pipeline.importing.shell.files import MAX_SCRIPT_BYTES, decode_script
from pipeline.importing.wrappers import base_name, program_positions
from pipeline.redaction import mask_secrets

_USAGE = "Try `pipeline import build.sh`, or `pipeline import trtllm-build --max_batch_size 8`"
_OPERATORS = ("&&", "||", ";", "|")


def import_commands(words: Sequence[str]) -> int:
    imported = import_scripts(_scripts(words[1:] if "--" in words[:1] else words))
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
            terminal.lines(heading, style)
            terminal.lines("\n".join(f"  {note}" for note in notes))
    return 0


def misplaced(call: Call) -> int:
    raise Refused(f"`import` comes first, and takes no settings or flags of ours. {_USAGE}.")


def _scripts(words: Sequence[str]) -> list[InputScript]:
    if not words and (not sys.stdin or sys.stdin.isatty()):
        raise Refused(f"`pipeline import` needs a script, or commands. {_USAGE}.")
    if _is_one_command(words):
        # Our caller's shell has already split and expanded these words.
        quoted = [word if word in _OPERATORS else re.sub(r"^'(\w+=)", r"\1'", shlex.quote(word)) for word in words]
        return [InputScript(_text(os.fsencode(" ".join(quoted)), "The command"))]
    scripts = [_script(word, number) for number, word in enumerate(words or ["-"], 1)]
    return scripts if scripts[1:] else [replace(scripts[0], name="")]


def _is_one_command(words: Sequence[str]) -> bool:
    """As against files, and texts that each hold whole commands."""
    rest = [word for word in words if not re.match(r"\w+=", word)]
    if len(rest) < 2 or re.search(r"\s", rest[0]):
        return False
    starts = {name.split()[0] for program in PROGRAMS for name in program.names}
    has_flags = any(re.fullmatch(r"--?[A-Za-z][\w-]*(=.*)?", word, re.DOTALL) for word in rest)
    if base_name(rest[0]) in starts or len(list(program_positions(rest))) > 1:
        return True
    if has_flags and (rest[0].startswith("-") or os.path.isfile(rest[0])):  # noqa: PTH113
        raise Refused(f"`pipeline import` has no flags of its own. {_USAGE}.")
    return has_flags


def _script(word: str, number: int) -> InputScript:
    if word == "-":
        return InputScript(_read(sys.stdin.buffer, "Standard input"), "standard input")
    is_text = re.search(r"\s|^\w+=", word) or word.endswith(".py") or word == "trtllm-build"
    if is_text and (word.endswith(".py") or not os.path.exists(word)):  # noqa: PTH110
        return InputScript(_text(os.fsencode(word), "The command"), f"argument {number}")
    try:
        with Path(word).open("rb") as file:
            return InputScript(_read(file, word), word, Path(word))
    except OSError as error:
        raise Refused(mask_secrets(f"{word} cannot be read: {error.strerror}. {_USAGE}.")) from None


def _read(file: BinaryIO, name: str) -> str:
    return _text(file.read(MAX_SCRIPT_BYTES + 1), name)


def _text(data: bytes, name: str) -> str:
    try:
        text = decode_script(data)
    except ValueError as error:
        raise Refused(f"{name} {error}.") from None
    return re.sub(r"(?m)^```\w*$", "", text)  # commands are often copied from Markdown
