"""The two ways that a request ends early, refused before any work or failed during it, and how a refusal is worded."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pipeline.text import pluralize

Fix = Mapping[str, object]  # overrides that together solve a problem


class Rebuild(dict[str, object]):
    """A fix that takes effect only in a newly built engine."""


class Problem(NamedTuple):
    """The reason why a request cannot be met, as data. Only `sentence` turns a problem into words."""

    cause: str  # what is wrong. It is printed after `subject` or `key=value`, and is a whole sentence without them
    fixes: Sequence[Fix] = ()  # alternatives: any one of them is enough
    advice: str = ""  # a remedy that is not an override
    key: str | None = None  # the setting at fault
    value: object = None
    limit: float | None = None  # the bound that was crossed, for callers. The sentence does not print it
    origin: str | None = None  # where the value was set, unless that is the command line
    subject: str = ""  # what is at fault, if `key=value` would not say: "Prompt 3 of 5", or an unknown key
    other: tuple[str, object] | None = None  # a second setting, which replaces the {} in `cause`

    def sentence(self, names: Mapping[str, str] | None = None) -> str:
        """Returns the message: the cause, then the advice and the fixes.

        `names` maps settings to the reader's own names for them, such as a server's request parameters.
        """
        names = names or {}
        cause = self.format_cause(names)
        remedy = self._format_remedy(names)
        if not remedy:
            return cause
        if remedy.endswith((".", "?")):
            return f"{cause}. {remedy}"
        return f"{cause}. {remedy}."

    def format_cause(self, names: Mapping[str, str] | None = None) -> str:
        """Returns the first sentence, without its full stop: what is at fault, and why."""
        names = names or {}
        cause = self.cause
        if self.other:
            other_key, other_value = self.other
            cause = cause.format(cite(names.get(other_key, other_key), other_value))

        if not self.key:
            subject = self.subject + set_in(self.origin)
        else:
            subject = self.subject or cite(names.get(self.key, self.key), self.value, self.origin)
        return f"{subject} {cause}".lstrip()

    def _format_remedy(self, names: Mapping[str, str]) -> str:
        """Returns the advice and the fixes as one sentence, or an empty string if the problem has neither."""
        if not self.fixes:
            return self.advice
        fixes = " or ".join(_format_fix(fix, names) for fix in self.fixes)
        if self.advice:
            return f"{self.advice}, or try {fixes}."
        return f"Try {fixes}."


def _format_fix(fix: Fix, names: Mapping[str, str]) -> str:
    """Returns the fix's overrides as a user would type them."""
    overrides = " ".join(cite(names.get(key, key), value) for key, value in fix.items())
    if isinstance(fix, Rebuild):
        return f"a new engine built with {overrides}"
    return overrides


def cite(key: str, value: object, origin: str | None = None) -> str:
    """Returns `key=value` as a user would type it, followed by where it was set if `origin` is given."""
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return f"{key}={value}{set_in(origin)}"


def set_in(origin: str | None) -> str:
    """Returns " (set in ORIGIN)", or an empty string if there is no origin."""
    return f" (set in {origin})" if origin else ""


def join_sentences(*sentences: str) -> str:
    """Returns the non-empty sentences joined, with no final full stop, as a Problem's cause or advice needs."""
    return ". ".join(sentence.removesuffix(".") for sentence in sentences if sentence)


def as_problem(problem: Problem | str) -> Problem:
    """Returns a Problem as it is, or plain text wrapped in one.

    Text suits faults that no setting causes or fixes, such as a damaged file.
    """
    return Problem(problem) if isinstance(problem, str) else problem


class Refused(Exception):
    """A request that cannot be met. `problems` has each distinct sentence, and `details` has the same as Problems."""

    def __init__(self, *problems: Problem | str) -> None:
        distinct = {problem.sentence(): problem for problem in map(as_problem, problems)}
        self.problems = tuple(distinct)
        self.details = tuple(distinct.values())
        super().__init__(*self.problems)

    def __str__(self) -> str:
        heading = f"Refused: {pluralize(len(self.problems), 'problem')}"
        return "\n  ".join([heading, *self.problems])

    def about(self, subject: str) -> "Refused":
        """Returns a copy in which every problem has this subject."""
        return Refused(*(problem._replace(subject=subject) for problem in self.details))


class Failed(Exception):
    """Work that began and could not finish. The first line of the message is the cause."""


class RequestFailed(Failed):
    """One request could not be answered. The engine keeps running, and the message is safe to send to the client."""


class ProblemCollector:
    """Collects problems, so that one refusal can report all of them."""

    def __init__(self) -> None:
        self._problems: list[Problem | str] = []

    def add(self, *problems: Problem | str) -> None:
        self._problems += problems

    @contextmanager
    def gather(self) -> Iterator[None]:
        """Catches a Refused that the block raises and adds its problems, so that the caller goes on after the block."""
        try:
            yield
        except Refused as refusal:
            self.add(*refusal.details)

    @contextmanager
    def stop_if_refused(self) -> Iterator[None]:
        """Turns a Refused that the block raises into one that also has the problems collected so far."""
        try:
            yield
        except Refused as refusal:
            self.add(*refusal.details)
            raise self.refusal() from None

    def refusal(self) -> Refused:
        """Returns a Refused that holds the problems collected so far."""
        return Refused(*self._problems)

    def check(self) -> None:
        """Raises Refused if any problem has been collected."""
        if self._problems:
            raise self.refusal()


_MAX_TYPOS = 2
_MIN_LETTERS_FOR_A_TYPO = 3
_MIN_LETTERS_FOR_A_WRONG_LETTER = 5
_MIN_LETTERS_FOR_TWO_TYPOS = 8
_MIN_CHARS_FOR_AN_ABBREVIATION = 4


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean CHOICE?", to end a message with, or an empty string if `closest_match` finds nothing."""
    match = closest_match(name, choices)
    return f" Did you mean {match}?" if match else ""


def closest_match(name: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `name` is a misspelling of, or None if `name` is no misspelling of any choice.

    Names are compared word by word, ignoring case and separators. A match has a typo or two (`temprature`), or is the
    only choice with one more word (`max_batch` for `max_batch_size`). A name that only looks like a choice does not
    match: `min_tokens` is not `max_tokens`, `top_a` is not `top_k`, and `int3` is not `int4`.
    """
    words = _split_words(name)
    if not words:
        return None

    typos: dict[str, int] = {}
    longer: list[str] = []
    for choice in dict.fromkeys(choices):
        choice_words = _split_words(choice)
        if (num_typos := _count_typos(words, choice_words)) is not None:
            typos[choice] = num_typos
        elif _lacks_one_word(words, choice_words):
            longer.append(choice)

    if typos:
        return min(typos, key=typos.__getitem__)
    return longer[0] if len(longer) == 1 else None


def expand_abbreviation(name: str, choices: Iterable[str]) -> str | None:
    """Returns the only choice that starts with `name`, such as `evaluate` for `eval`.

    Returns None if no choice or several do, or if `name` is too short to count as an abbreviation.
    """
    if len(name) < _MIN_CHARS_FOR_AN_ABBREVIATION:
        return None
    matches = {choice for choice in choices if choice.startswith(name)}
    return matches.pop() if len(matches) == 1 else None


def _split_words(name: str) -> list[str]:
    """Returns the name's runs of letters and digits, in lower case."""
    return re.findall(r"[^\W_]+", name.lower())


def _lacks_one_word(words: list[str], choice_words: list[str]) -> bool:
    """Returns whether `words` is `choice_words` with exactly one word left out."""
    if len(choice_words) != len(words) + 1:
        return False
    return any(choice_words[:index] + choice_words[index + 1 :] == words for index in range(len(choice_words)))


def _count_typos(words: list[str], choice_words: list[str]) -> int | None:
    """Returns the number of typos between the typed words and a choice's, or None if they differ by more than typos."""
    if "".join(words) == "".join(choice_words):
        return 0
    if len(words) != len(choice_words):
        return None

    total = 0
    for word, choice_word in zip(words, choice_words, strict=True):
        num_typos = _count_typos_in_word(word, choice_word, is_whole_name=len(words) == 1)
        if num_typos is None:
            return None
        total += num_typos
    return total if total <= _MAX_TYPOS else None


def _count_typos_in_word(word: str, choice: str, *, is_whole_name: bool) -> int | None:
    """Returns the edit distance between two words, or None if they differ in digits, or too much for their length."""
    if word == choice:
        return 0
    length = max(len(word), len(choice))
    if length < _MIN_LETTERS_FOR_A_TYPO or abs(len(word) - len(choice)) > _MAX_TYPOS:
        return None
    if re.findall(r"\d+", word) != re.findall(r"\d+", choice):  # another number is another size or version
        return None

    # Changing one letter of a short name gives another name, as v100 and h100 are.
    has_wrong_letter = len(word) == len(choice) and sorted(word) != sorted(choice)
    if is_whole_name and has_wrong_letter and length < _MIN_LETTERS_FOR_A_WRONG_LETTER:
        return None

    distance = _edit_distance(word, choice)
    allowed = _MAX_TYPOS if length >= _MIN_LETTERS_FOR_TWO_TYPOS else 1
    return distance if distance <= allowed else None


def _edit_distance(first: str, second: str) -> int:
    """Returns the fewest insertions, deletions, replacements and swaps of neighbours that make two words equal."""
    # distances[i][j] is the distance between first[:i] and second[:j].
    distances = [list(range(len(second) + 1))]
    for i in range(1, len(first) + 1):
        row = [i]
        for j in range(1, len(second) + 1):
            replaced = distances[i - 1][j - 1] + int(first[i - 1] != second[j - 1])
            best = min(replaced, distances[i - 1][j] + 1, row[j - 1] + 1)
            if i > 1 and j > 1 and first[i - 2 : i] == second[j - 2 : j][::-1]:
                best = min(best, distances[i - 2][j - 2] + 1)
            row.append(best)
        distances.append(row)
    return distances[-1][-1]
