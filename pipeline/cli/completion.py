"""Shell completion. The shell asks `pipeline --complete LINE`, and falls back on file names if it gets no answer."""

import re
import sys
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pipeline.cli.command_line import CommandLine
from pipeline.cli.commands import COMMANDS
from pipeline.cli.flags import VISIBLE_FLAGS
from pipeline.config.keys import KEYS, MAPPING_KEYS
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
_SUBCOMMANDS = {"cache": ("list", "prune"), "completion": tuple(_SCRIPTS)}
_CONFIG_DIR_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_WORDS_BEFORE_A_PATH = ("replay", "resume", "inspect", "verify", *_CONFIG_DIR_FLAGS)
# Only words that need no quotes are offered. A preset's name is a file's, and may hold anything.
_SHELL_SAFE = re.compile(r"[\w.,=+@-]+")


def completion_command(line: CommandLine) -> int:
    """Prints the completion script of the shell that the operand names."""
    (shell,) = line.expect_operands("|".join(_SCRIPTS))
    if shell not in _SCRIPTS:
        raise Refused(f"There is no completion for {shell}. Try {' or '.join(_SCRIPTS)}.")
    sys.stdout.write(_SCRIPTS[shell].lstrip())
    return 0


def completions(partial_line: str) -> list[str]:
    """Returns the completions of the last word of a partly typed command line, sorted."""
    *earlier, word = re.split(r"\s+", partial_line.lstrip())
    candidates = _candidates(word, earlier[1:])
    return sorted({text for text in candidates if text.startswith(word) and _SHELL_SAFE.fullmatch(text)})


def _candidates(word: str, earlier: list[str]) -> list[str]:
    """Returns every word that is valid in the place of `word`, after the arguments `earlier`.

    Returns an empty list where a path is expected, so that the shell completes file names.
    """
    if word.startswith("-"):
        return list(VISIBLE_FLAGS)
    if "=" in word:
        key = word.partition("=")[0]
        prefix = word[: max(word.rfind(","), len(key)) + 1]  # the key, and a sweep's earlier values
        return [prefix + value for value in _values_of(key, earlier)]
    if earlier and earlier[-1] in _SUBCOMMANDS:
        return list(_SUBCOMMANDS[earlier[-1]])
    if _expects_path(word, earlier):
        return []

    keys = [f"{key}." if key in MAPPING_KEYS else f"{key}=" for key in (*_config_groups(earlier), *KEYS)]
    if "." not in word:  # a section's keys are offered once its dot is typed
        keys = [re.sub(r"\..*", ".", key) for key in keys]
    has_command = any(earlier_word in COMMANDS for earlier_word in earlier)
    return keys if has_command else [*COMMANDS, *keys]


def _expects_path(word: str, earlier: list[str]) -> bool:
    """Returns whether the word being typed is a file or a folder, which the shell completes itself."""
    if earlier[:1] == ["import"]:
        return True
    if "report" in earlier:  # it takes any number of folders, and `select` settings
        return not word.startswith("sel")
    return bool(earlier) and earlier[-1] in _WORDS_BEFORE_A_PATH


def _preset_locations(earlier: list[str]) -> Locations:
    """Returns where presets are looked for, with the config folders typed so far unless one of them is missing."""
    words = [part for word in earlier for part in word.split("=", 1)]
    with suppress(Refused):
        return Locations([value for flag, value in pairwise(words) if flag in _CONFIG_DIR_FLAGS])
    return Locations()


def _config_groups(earlier: list[str]) -> list[str]:
    """Returns the names of our config groups and the user's. The user's also come with Hydra's + before them."""
    user_groups = _preset_locations(earlier).user_groups()
    return [*GROUPS, "recipe", *user_groups, *(f"+{group}" for group in user_groups)]


def _values_of(key: str, earlier: list[str]) -> list[str]:
    """Returns a config group's presets, or the fixed choices of a setting."""
    if key in _config_groups(earlier):
        return list(_preset_locations(earlier).options(key.lstrip("+")))
    return _literal_values(KEYS.get(key))


def _literal_values(annotation: Any) -> list[str]:
    """Returns the values of every Literal and bool within a type annotation."""
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    if annotation is bool:
        return ["true", "false"]
    return [value for member in get_args(annotation) for value in _literal_values(member)]
