"""A run's answers beside a baseline's. Agreement cannot stand in for this: each run has its own reference."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pipeline.evaluation.metrics import Metric
from pipeline.spec.evaluation import KeptAnswer
from pipeline.spec.work import Prompt
from pipeline.store import runs
from pipeline.store.digests import digest_of
from pipeline.text import Line, common_prefix_len, shorten

CHANGED_ANSWERS = Metric("changed_answers", "share", "lower", heading="changed")
COMPARED_ANSWERS = Metric("compared_answers", "answers")
MOST_ANSWERS = runs.MAX_KEPT_ANSWERS
_KEPT_CHARS = runs.MAX_KEPT_ANSWER_CHARS
kept_answers = runs.kept_answers
_SHOWN_CHANGES = 5
_SHOWN_BEFORE, _SHOWN_AFTER = 40, 120  # characters on each side of the first that differs


class AnswerPair(NamedTuple):
    position: int  # of the prompt in this run
    was: KeptAnswer
    now: KeptAnswer

    @property
    def changed(self) -> bool:
        return (self.was.tokens, self.was.text) != (self.now.tokens, self.now.text)


def answers_to(prompts: Sequence[Prompt], answers: Iterable[KeptAnswer]) -> tuple[KeptAnswer, ...]:
    asked = {digest_of(prompt.prompt_input) for prompt in prompts[:MOST_ANSWERS]}
    return tuple(answer for answer in answers if answer.prompt in asked)


def pair_answers(theirs: Iterable[KeptAnswer], ours: Iterable[KeptAnswer]) -> list[AnswerPair]:
    """By the prompt, not by its place in the file."""
    before = {answer.prompt: answer for answer in theirs}
    return [AnswerPair(position, before[now.prompt], now) for position, now in enumerate(ours) if now.prompt in before]


def changed_answer_lines(pairs: Iterable[AnswerPair], prompts: Sequence[Prompt]) -> Iterator[Line]:
    changes = [pair for pair in pairs if pair.changed]
    for position, was, now in changes[:_SHOWN_CHANGES]:
        asked = prompts[position].content
        yield Line(
            f"prompt {position + 1}", shorten(asked if isinstance(asked, str) else asked[-1].content, 200), "cyan"
        )
        if was.text == now.text:
            yield Line("", f"other tokens, with the same text in the first {_KEPT_CHARS:,} characters")
        else:
            parting = common_prefix_len(was.text, now.text)
            yield from (Line("was", excerpt_around(was.text, parting)), Line("now", excerpt_around(now.text, parting)))
    if (more := len(changes) - _SHOWN_CHANGES) > 0:
        yield Line("", f"and {more:,} more: see `answers` in the two runs' result.json", "dim")


def excerpt_around(text: str, at: int) -> str:
    start, stop = max(0, at - _SHOWN_BEFORE), at + _SHOWN_AFTER
    return "… " * (start > 0) + (text[start:stop].replace("\n", "\\n") or "(nothing)") + " …" * (stop < len(text))
