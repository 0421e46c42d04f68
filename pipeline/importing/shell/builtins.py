"""Simulates the bash builtins that start no other command: tests, `cd`, `exit`, and those that change variables."""

import operator
import posixpath
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from pipeline.importing.shell import unknown
from pipeline.importing.shell.flow import ShellExit, ShellReturn
from pipeline.importing.shell.state import FOLDER, ShellState
from pipeline.importing.shell.variables import ARGUMENTS

Status = bool | None  # whether a command succeeds, or None if only running it would tell
Builtin = Callable[[ShellState, list[str], int], Status]  # a function of the state, the words and the line number

_INTEGER_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ALLEXPORT_OPTION = re.compile(r"(?:^| )(?P<sign>[-+])(?:[a-z]*a|o allexport)")


def find_builtin(words: list[str]) -> Builtin | None:
    """Returns the function that simulates this command, or None if the command is to be recorded as a program."""
    if words[0] == "set" and _ALLEXPORT_OPTION.search(" ".join(words[1:])):
        return _set_allexport
    return _BUILTINS.get(words[0])


def negate(status: Status) -> Status:
    """Returns the opposite status. An unknown status stays unknown."""
    return None if status is None else not status


def _test(state: ShellState, words: list[str], line: int) -> Status:
    """Returns the outcome of `test`, `[` or `[[`, or None if only running the script would tell."""
    name, *arguments = words
    if name == "[":
        arguments = arguments[:-1]
    if unknown.is_in("".join(arguments)):
        return None
    return _evaluate_test(arguments, matches_patterns=name == "[[")


def _evaluate_test(arguments: Sequence[str], *, matches_patterns: bool) -> Status:
    """Returns the outcome of a test of strings or integers, or None for any other test, such as of a file."""
    match arguments:
        case ["!", *rest]:
            return negate(_evaluate_test(rest, matches_patterns=matches_patterns))
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            is_equal = fnmatchcase(left, right) if matches_patterns else left == right
            return not is_equal if sign == "!=" else is_equal
        case [left, sign, right] if sign in _INTEGER_COMPARISONS and _is_unsigned(left) and _is_unsigned(right):
            return bool(_INTEGER_COMPARISONS[sign](int(left), int(right)))
    return None


def _is_unsigned(text: str) -> bool:
    """Returns whether the text is a number with no sign that fits bash's 64 bits."""
    return bool(re.fullmatch(r"\d{1,18}", text))


def _fail(state: ShellState, words: list[str], line: int) -> Status:
    """Simulates `false`."""
    return False


def _exit(state: ShellState, words: list[str], line: int) -> Status:
    """Simulates `exit`."""
    raise ShellExit


def _return(state: ShellState, words: list[str], line: int) -> Status:
    """Simulates `return`, `break` or `continue`."""
    raise ShellReturn


def _set_allexport(state: ShellState, words: list[str], line: int) -> Status:
    """Simulates `set -a` or `set +a`."""
    signs = _ALLEXPORT_OPTION.findall(" ".join(words[1:]))
    state.exports_all = signs[-1] == "-"
    return True


def _change_folder(state: ShellState, words: list[str], line: int) -> Status:
    """Simulates `cd`, `pushd` or `popd`. Without exactly one folder to go to, the working folder becomes unknown.

    The command is recorded too, since the recipe's paths may need checking.
    """
    state.record_command(words, line, {})
    if len(words) == 2 and words[1] != "-":
        state.variables.set(FOLDER, [posixpath.join(state.files().folder, words[1])])
    else:
        state.variables.forget([FOLDER], "is not known")
    return True


def _unset(state: ShellState, words: list[str], line: int) -> Status:
    """Empties the variables that `unset` names."""
    state.variables.values |= {name: [] for name in words[1:]}
    return None


def _shift(state: ShellState, words: list[str], line: int) -> Status:
    """Drops the first of the arguments $1, $2 and so on, or as many as `shift` is told to."""
    arguments = state.variables.values.get(ARGUMENTS)
    if arguments is not None:
        count = "".join(words[1:])
        num_dropped = int(count) if re.fullmatch(r"[0-9]{1,3}", count) else 1
        state.variables.set(ARGUMENTS, arguments[num_dropped:])
    return None


def _read(state: ShellState, words: list[str], line: int) -> Status:
    """Makes unknown the variables that `read` or a similar builtin sets."""
    names = [word for word in words[1:] if word.isidentifier()]
    state.variables.forget(names, "is read when the script runs")
    return None


def _let(state: ShellState, words: list[str], line: int) -> Status:
    """Makes unknown the variables that `let` or `((...))` changes."""
    names = re.findall(r"([A-Za-z_]\w*)\s*(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(words[1:]))
    state.variables.forget(names, "is calculated when the script runs")
    return None


_BUILTINS: dict[str, Builtin] = {
    **dict.fromkeys(("test", "[", "[["), _test),
    **dict.fromkeys(("return", "break", "continue"), _return),
    **dict.fromkeys(("cd", "pushd", "popd"), _change_folder),
    **dict.fromkeys(("read", "mapfile", "readarray", "getopts"), _read),
    "false": _fail,
    "exit": _exit,
    "unset": _unset,
    "shift": _shift,
    "let": _let,
}
