"""Pairs a run's answers with a baseline's, and shows those that changed.

The agreement check cannot replace this comparison, since each run agrees with its own reference.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pipeline.evaluation.metrics import Metric
from pipeline.spec.evaluation import KeptAnswer
from pipeline.spec.work import Prompt
from pipeline.store.digests import digest_of
from pipeline.store.runs import MAX_KEPT_ANSWER_CHARS, MAX_KEPT_ANSWERS
from pipeline.text import Line, common_prefix_len, shorten

CHANGED_ANSWERS = Metric("changed_answers", "share", "lower", heading="changed")
COMPARED_ANSWERS = Metric("compared_answers", "answers")

_MAX_CHANGES_SHOWN = 5
_MAX_PROMPT_CHARS_SHOWN = 200
# How much of an answer is shown on each side of the first character that differs.
_CHARS_SHOWN_BEFORE = 40
_CHARS_SHOWN_AFTER = 120


class AnswerPair(NamedTuple):
    """The baseline's answer and this run's answer to the same prompt."""

    position: int  # the prompt's index in this run
    was: KeptAnswer
    now: KeptAnswer

    @property
    def changed(self) -> bool:
        """Returns whether the answers differ in their tokens or their text."""
        return self.was.tokens != self.now.tokens or self.was.text != self.now.text


def answers_to(prompts: Sequence[Prompt], answers: Iterable[KeptAnswer]) -> tuple[KeptAnswer, ...]:
    """Returns the answers that reply to one of the first `MAX_KEPT_ANSWERS` prompts."""
    prompt_digests = {digest_of(prompt.prompt_input) for prompt in prompts[:MAX_KEPT_ANSWERS]}
    return tuple(answer for answer in answers if answer.prompt in prompt_digests)


def pair_answers(theirs: Iterable[KeptAnswer], ours: Iterable[KeptAnswer]) -> list[AnswerPair]:
    """Returns a pair for each prompt that both runs answered. Prompts are matched by content, not by position."""
    theirs_by_prompt = {answer.prompt: answer for answer in theirs}
    return [
        AnswerPair(position, theirs_by_prompt[answer.prompt], answer)
        for position, answer in enumerate(ours)
        if answer.prompt in theirs_by_prompt
    ]


def changed_answer_lines(pairs: Iterable[AnswerPair], prompts: Sequence[Prompt]) -> Iterator[Line]:
    """Yields the lines that show the first few changed answers: the prompt, and both texts where they diverge."""
    changed = [pair for pair in pairs if pair.changed]
    for position, was, now in changed[:_MAX_CHANGES_SHOWN]:
        content = prompts[position].content
        prompt_text = content if isinstance(content, str) else content[-1].content
        yield Line(f"prompt {position + 1}", shorten(prompt_text, _MAX_PROMPT_CHARS_SHOWN), "cyan")

        if was.text == now.text:
            yield Line("", f"other tokens, with the same text in the first {MAX_KEPT_ANSWER_CHARS:,} characters")
        else:
            first_difference = common_prefix_len(was.text, now.text)
            yield Line("was", excerpt_around(was.text, first_difference))
            yield Line("now", excerpt_around(now.text, first_difference))

    num_hidden = len(changed) - _MAX_CHANGES_SHOWN
    if num_hidden > 0:
        yield Line("", f"and {num_hidden:,} more: see `answers` in the two runs' result.json", "dim")


def excerpt_around(text: str, index: int) -> str:
    """Returns the text around one character, on one line, with an ellipsis at each end that was cut."""
    start = max(0, index - _CHARS_SHOWN_BEFORE)
    stop = index + _CHARS_SHOWN_AFTER
    excerpt = text[start:stop].replace("\n", "\\n") or "(nothing)"
    if start > 0:
        excerpt = f"… {excerpt}"
    if stop < len(text):
        excerpt = f"{excerpt} …"
    return excerpt
