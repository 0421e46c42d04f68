"""Every flag of the command: how it is parsed, which commands take it, and its line in the help."""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

from pipeline.errors import Refused

SWEEPING_COMMANDS = ("plan", "convert", "build", "run", "evaluate")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class CliFlag(NamedTuple):
    """One flag. Any command accepts it unless `only_with` names some."""

    name: str
    help: str = ""  # a flag without help is neither shown nor completed
    short: str | None = None
    metavar: str | None = None  # None for a switch, which takes no value
    choices: tuple[str, ...] | None = None
    repeats: bool = False  # whether the flag may be given several times, which makes its value a list
    only_with: tuple[str, ...] = ()  # the only commands that take the flag; ignoring --dry-run, say, would do harm

    @property
    def attribute(self) -> str:
        """Returns the name under which argparse stores the flag's value."""
        return self.name.removeprefix("--").replace("-", "_")


_PRUNE = ("cache prune",)
FLAGS = {
    flag.name: flag
    for flag in (
        CliFlag("--multirun", "sweep over every combination of a=1,2 b=x,y", "-m", only_with=SWEEPING_COMMANDS),
        CliFlag(
            "--fail-fast", "stop a sweep at the first point that goes wrong", only_with=(*SWEEPING_COMMANDS, "resume")
        ),
        CliFlag(
            "--deep", "also run a tiny model on each backend and layout, and write a report", only_with=("doctor",)
        ),
        CliFlag(
            "--older-than", "prune what has gone unused this long: 30d, 12h, 10min", metavar="AGE", only_with=_PRUNE
        ),
        CliFlag(
            "--max-size", "prune the least recently used, down to 20GiB or 500MB", metavar="SIZE", only_with=_PRUNE
        ),
        CliFlag("--dry-run", "list what prune would remove, and remove nothing", only_with=_PRUNE),
        CliFlag("--json", "print the outcome as JSON on standard output"),
        CliFlag("--cfg", "print the settings and stop", "-c", "job|hydra|all", choices=("job", "hydra", "all")),
        CliFlag("--package", "with --cfg, print one section or value", "-p", "KEY"),
        CliFlag("--resolve", "with --cfg, fill in your own ${...} too"),
        CliFlag("--info", "show which files are composed, and Hydra's plugins", "-i", "[TOPIC]", choices=_INFO_TOPICS),
        CliFlag("--config-dir", "read presets from DIR, beside ./conf and ./recipes", "-cd", "DIR", repeats=True),
        CliFlag("--config-path", "as --config-dir, ahead of the other folders", "-cp", "DIR"),
        CliFlag("--config-name", "start from another root than config.yaml", "-cn", "NAME"),
        CliFlag("--help", "show help", "-h"),
        CliFlag("--version", "print the version"),
        CliFlag("--complete", metavar="LINE"),  # the completion script passes this flag
    )
}
VISIBLE_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.help)


class _RefusingParser(argparse.ArgumentParser):
    """An argument parser that raises Refused where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message[0].upper()}{message[1:]}. See `pipeline --help`.")


def parse_flags(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns the flags' values, with the other arguments as `words`, and the flags that are unknown."""
    parser = _RefusingParser(prog="pipeline", add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    for flag in FLAGS.values():
        spellings = [flag.name, flag.short] if flag.short else [flag.name]
        if flag.metavar is None:
            parser.add_argument(*spellings, action="store_true")
        elif flag.repeats:
            parser.add_argument(*spellings, action="append", default=[])
        else:
            parser.add_argument(*spellings, choices=flag.choices)
    return parser.parse_known_intermixed_args(_with_info_topic(argv))


def _with_info_topic(argv: Sequence[str]) -> list[str]:
    """Returns the arguments with a bare --info as --info=all, or argparse would take the next word for its topic."""
    words = []
    for word, next_word in pairwise([*argv, ""]):
        is_bare_info = word in ("--info", "-i") and next_word not in _INFO_TOPICS
        words.append(f"{word}=all" if is_bare_info else word)
    return words
