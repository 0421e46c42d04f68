"""Shell completion. The shell asks `pipeline --complete LINE`, and falls back on file names if it gets no answer."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pipeline.cli.commands import COMMANDS, Call
from pipeline.config.keys import KEYS, MAPPINGS
from pipeline.config.locations import Locations
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused

_SCRIPTS = {
    "bash": r"""
_pipeline() {
    local line=${COMP_LINE:0:COMP_POINT} word
    word=${line##*[[:space:]]}
    mapfile -t COMPREPLY < <("$1" --complete="$line" 2>/dev/null)
    [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY == *[=.] ]] && compopt -o nospace
    return 0
}
complete -o default -F _pipeline pipeline
""",
    "zsh": r"""
_pipeline() {
    local -a found=(${(f)"$($words[1] --complete="${words[1,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then
        compadd -Q -S '' -- ${(M)found:#*[=.]}
        compadd -Q -- ${found:#*[=.]}
    else
        compset -P '*='
        _files
    fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _pipeline pipeline
""",
}
_SECOND_WORDS = {"cache": ("list", "prune"), "completion": tuple(_SCRIPTS)}
_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_PLAIN = re.compile(r"[\w.,=+@-]+")  # what needs no quotes; a preset's name is a file's, and may hold anything


def completion(call: Call) -> int:
    (shell,) = call.expect("|".join(_SCRIPTS))
    if shell not in _SCRIPTS:
        raise Refused(f"There is no completion for {shell}. Try {' or '.join(_SCRIPTS)}.")
    sys.stdout.write(_SCRIPTS[shell].lstrip())
    return 0


def complete(line: str, flags: Iterable[str]) -> list[str]:
    """The words that the last one in `line` could become."""
    *before, word = re.split(r"\s+", line.lstrip())
    before = before[1:]
    command = [each for each in before if each in COMMANDS]
    if word.startswith("-"):
        candidates = list(flags)
    elif "=" in word:
        key = word.partition("=")[0]
        typed = word[: max(word.rfind(","), len(key)) + 1]  # earlier values of a sweep
        candidates = [typed + value for value in _values(key, before)]
    elif before and before[-1] in _SECOND_WORDS:
        candidates = list(_SECOND_WORDS[before[-1]])
    elif _is_a_folder(before, word):
        candidates = []
    else:
        names = [f"{key}{'.' if key in MAPPINGS else '='}" for key in (*_groups(before), *KEYS)]
        # A section's keys are offered once its dot is typed.
        candidates = [
            *(() if command else COMMANDS),
            *(re.sub(r"\..*", ".", n) if "." not in word else n for n in names),
        ]
    return sorted({each for each in candidates if each.startswith(word) and _PLAIN.fullmatch(each)})


def _is_a_folder(before: list[str], word: str) -> bool:
    if before[:1] == ["import"]:
        return True
    if "report" in before:  # which takes any number of them
        return not word.startswith("sel")
    return bool(before) and before[-1] in ("replay", "resume", "inspect", "verify", *_FOLDER_FLAGS)


def _locations(before: list[str]) -> Locations:
    words = [part for each in before for part in each.split("=", 1)]
    with suppress(Refused):
        return Locations([value for flag, value in pairwise(words) if flag in _FOLDER_FLAGS])
    return Locations()


def _groups(before: list[str]) -> list[str]:
    own = _locations(before).own_groups()
    return [*GROUPS, "recipe", *own, *(f"+{group}" for group in own)]


def _values(key: str, before: list[str]) -> list[str]:
    return list(_locations(before).options(key.lstrip("+"))) if key in _groups(before) else _keywords(KEYS.get(key))


def _keywords(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return ["true", "false"] if kind is bool else [word for member in get_args(kind) for word in _keywords(member)]
