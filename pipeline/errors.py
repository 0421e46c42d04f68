"""The two ways a request ends early: refused before any work, or failed during it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pipeline.text import count

Fix = Mapping[str, object]  # overrides that together mend a problem


class Rebuild(dict[str, object]):
    """A fix that only a new engine can take."""


class Problem(NamedTuple):
    """Why a request cannot be met, as data. `sentence` is the one place that puts it into words."""

    cause: str  # said of the subject, or else of the setting. With neither, it stands alone
    fixes: Sequence[Fix] = ()  # any one of them will do
    advice: str = ""  # what to do that is no override
    key: str | None = None
    value: object = None
    limit: float | None = None
    origin: str | None = None  # where the value was set, unless the user has just typed it
    subject: str = ""  # what is at fault, where that is no setting: "Prompt 3 of 5"
    other: tuple[str, object] | None = None  # a second setting, cited where the cause has {}

    def sentence(self, names: Mapping[str, str] | None = None) -> str:
        """`names` has the reader's own words for keys, such as a server's parameters."""

        def cited(key: str, value: object, origin: str | None = None) -> str:
            return cite((names or {}).get(key, key), value, origin)

        def worded(fix: Fix) -> str:
            return "a new engine built with " * isinstance(fix, Rebuild) + " ".join(map(cited, fix, fix.values()))

        subject = self.subject or (cited(self.key, self.value, self.origin) if self.key else "")
        told = f"{subject} {self.cause.format(cited(*self.other)) if self.other else self.cause}".lstrip()
        if not self.fixes:
            return f"{told}. {self.advice}." if self.advice else told
        return f"{told}. {f'{self.advice}, or try' if self.advice else 'Try'} {' or '.join(map(worded, self.fixes))}."


def cite(key: str, value: object, origin: str | None = None) -> str:
    """`key=value` as it is typed, not as Python writes it."""
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return f"{key}={value}{set_in(origin)}"


def set_in(origin: str | None) -> str:
    return f" (set in {origin})" if origin else ""


def as_problem(problem: Problem | str) -> Problem:
    """Plain text is for what no setting causes or mends, such as a damaged file."""
    return Problem(problem) if isinstance(problem, str) else problem


class Refused(Exception):
    """A request that cannot be met. `problems` has a sentence for each cause, and `details` the same as data."""

    def __init__(self, *problems: Problem | str) -> None:
        distinct = {problem.sentence(): problem for problem in map(as_problem, problems)}
        self.problems, self.details = tuple(distinct), tuple(distinct.values())
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n  ".join([f"Refused: {count(len(self.problems), 'problem')}", *self.problems])

    def about(self, subject: str) -> "Refused":
        return Refused(*(problem._replace(subject=subject) for problem in self.details))


class Failed(Exception):
    """Work that began and could not finish. The first line is the cause."""


class RequestFailed(Failed):
    """One request could not be answered. The engine goes on, and the message is fit for the request's client."""


class Problems:
    """Gathers refusals, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self._found: list[Problem | str] = []

    def add(self, *problems: Problem | str) -> None:
        self._found += problems

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self.add(*refusal.details)

    def refusal(self) -> Refused:
        return Refused(*self._found)

    def check(self) -> None:
        if self._found:
            raise self.refusal()
