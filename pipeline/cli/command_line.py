"""A parsed command line, which each command's handler is given, and the exit codes that handlers return."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.cli import mistakes
from pipeline.cli.flags import VISIBLE_FLAGS, parse_flags
from pipeline.cli.terminal import Terminal
from pipeline.errors import Problem, Refused

EXIT_CODES = {
    "ok": 0,
    "unchecked": 0,
    "submitted": 0,
    "failed": 1,
    "refused": 2,
    "below_threshold": 3,
    "interrupted": 130,
}
_DEFAULT_COMMAND = "evaluate"
_COMMANDS_WITH_FOLDERS = ("replay", "resume", "report", "inspect", "serve", "export", "verify")


@dataclass(frozen=True)
class CommandLine:
    """The words of one invocation, sorted into command, operands, overrides and flags."""

    command: str
    operands: list[str]
    overrides: list[str]
    flags: Namespace
    config_dirs: list[str]
    argv: list[str]  # all that was typed, from "pipeline" on

    @property
    def names_its_command(self) -> bool:
        """Returns whether the command was typed. In `pipeline dtype=int8` it is only the default."""
        return self.command in self.flags.words

    def expect_operands(self, *names: str) -> list[str]:
        """Returns the operands. Raises Refused unless there is exactly one for each of `names`."""
        if len(self.operands) > len(names):
            raise Refused(mistakes.explain_stray_word(self.operands[len(names)], self.config_dirs))
        if len(self.operands) < len(names):
            usage = " ".join(["pipeline", self.command, *names])
            raise Refused(
                Problem("is missing an argument", advice=f"Try `{usage}`", subject=f"`pipeline {self.command}`")
            )
        return self.operands

    @cached_property
    def terminal(self) -> Terminal:
        """Returns the terminal for messages. Under --json that is standard error, so that the JSON stands alone."""
        return Terminal(stderr=self.flags.json)

    def print_json(self, document: bytes) -> None:
        """Writes the document to standard output if --json was given."""
        if self.flags.json:
            sys.stdout.buffer.write(document)
            sys.stdout.buffer.flush()


def parse_command_line(argv: Sequence[str]) -> CommandLine:
    """Returns the parsed arguments. Raises Refused if a flag is unknown or has a wrong value.

    --config-name becomes an override, and --config-path the first of `config_dirs`.
    """
    flags, unknown = parse_flags(argv)
    if unknown:
        raise Refused(*mistakes.explain_unknown_flags(unknown, argv, VISIBLE_FLAGS))

    command, operands, overrides = _classify_words(flags.words)
    if flags.config_name:
        overrides.append(f"hydra.job.config_name={flags.config_name}")
    config_dirs = list(flags.config_dir)
    if flags.config_path:
        config_dirs.insert(0, flags.config_path)
    return CommandLine(command, operands, overrides, flags, config_dirs, ["pipeline", *argv])


def _classify_words(words: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """Returns the command, which is `evaluate` if none was typed, its operands and the overrides."""
    overrides = [word for word in words if _looks_like_override(word)]
    others = [word for word in words if word not in overrides]
    command, *operands = others or [_DEFAULT_COMMAND]

    # Hydra's users have folders with names like lr=0.1, which are operands although they look like overrides.
    if command in _COMMANDS_WITH_FOLDERS:
        most_operands = {"report": len(words), "verify": 2}.get(command, 1)
        for word in list(overrides):
            if len(operands) < most_operands and os.path.isdir(word):  # noqa: PTH112 - Path raises on a long name
                overrides.remove(word)
                operands.append(word)
    return command, sorted(operands, key=words.index), overrides


def _looks_like_override(word: str) -> bool:
    """Returns whether the word has the form key=value or ~key. A URL does not count, even with `=` in its query."""
    if re.match(r"https?://", word):
        return False
    return "=" in word or bool(re.fullmatch(r"~(hydra/.*|[^/]*)", word))
