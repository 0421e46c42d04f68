"""Takes this machine's absolute paths out of the report files that are forwarded."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath

from pipeline.report import RunComparison
from pipeline.report.rows import RunRow
from pipeline.text import HIDDEN_FOLDER, hide_local_path, short_path

_START = r"(?<![\w./~}<*-])"  # not within a URL, a hub id, a relative path or an interpolation
_WORD = r"""[^\s/'"`,;=:()\[\]{}]+"""
_PATH_IN_SENTENCE = rf"{_START}(?:/{_WORD})+/{_WORD}"
# In a setting, a folder's name may have spaces. A word that starts with a dash is a program's flag.
_PATH_IN_SETTING = re.compile(rf"{_START}(?:/{_WORD}(?: (?!-){_WORD})*)+/{_WORD}")


class _PathHider:
    """Gives each path a stand-in of its own, so that runs which differ in a path still differ."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}
        self._name_counts: Counter[str] = Counter()

    def in_setting(self, value: str) -> str:
        """Returns a setting's value, or a word of a command, with its paths hidden."""
        return _PATH_IN_SETTING.sub(self._stand_in, value) if "/" in value else value

    def in_settings(self, values: Mapping[str, str]) -> dict[str, str]:
        return {key: self.in_setting(value) for key, value in values.items()}

    def in_command(self, words: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self.in_setting, words))

    def in_sentence(self, text: str) -> str:
        """Returns a message with its paths hidden. A path with a space is found only if a setting had that path."""
        if "/" not in text:
            return text
        with_spaces = sorted((path for path in self._stand_ins if " " in path), key=len, reverse=True)
        return re.sub("|".join([*map(re.escape, with_spaces), _PATH_IN_SENTENCE]), self._stand_in, text)

    def in_row(self, row: RunRow) -> RunRow:
        return replace(
            row,
            command=self.in_command(row.command),
            swept=self.in_settings(row.swept),
            settings=self.in_settings(row.settings),
            environment=self.in_settings(row.environment),
            tags=self.in_settings(row.tags),
            error=self.in_sentence(row.error),
        )

    def _stand_in(self, match: re.Match[str]) -> str:
        path = match.group()
        if path not in self._stand_ins:
            self._stand_ins[path] = self._new_stand_in(path)
        return self._stand_ins[path]

    def _new_stand_in(self, path: str) -> str:
        """Returns a path relative to the working folder if it is inside, so that a command still runs there."""
        if path.startswith(HIDDEN_FOLDER):
            return path
        relative = short_path(path)
        if not PurePath(relative).is_absolute():
            return f"./{relative}"  # without the dot, a model's folder would be taken for a hub id

        name = PurePath(path).name
        self._name_counts[name] += 1
        count = self._name_counts[name]
        return hide_local_path(path) if count == 1 else f"{HIDDEN_FOLDER}/{count}/{name}"


def without_local_paths(comparison: RunComparison) -> RunComparison:
    """Returns the comparison with no absolute path in its commands, settings or errors."""
    hider = _PathHider()
    command = hider.in_command(comparison.command)
    return replace(comparison, command=command, rows=[hider.in_row(row) for row in comparison.rows])


def commands_to_forward(comparison: RunComparison) -> list[str]:
    """Returns the commands that repeat the best run, with the path of its record hidden too."""
    return [shlex.join(_PathHider().in_command(shlex.split(command))) for command in comparison.commands]
