"""Guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Iterable

from pipeline.runtime.speculation.estimates import Odds

# Tokens that match, and how often a guess is taken to be right before any has been tried.
_PRIORS = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.15}


def spelt(tokens: Iterable[int]) -> str:
    """A character for each token, so that Python's own search finds a run of them."""
    return "".join(map(chr, tokens))


def continuation(text: str) -> tuple[int, int] | None:
    """The token that followed the longest earlier match of the text's end, and how long that match is."""
    found = None
    for length in reversed(_PRIORS):
        if length >= len(text) or (at := text.rfind(text[-length:], 0, -1)) < 0:
            break
        found = ord(text[at + length]), length
    return found


class Ngrams:
    def __init__(self) -> None:
        self._odds = Odds()

    def guess(self, text: str) -> tuple[int, float]:
        """The next token, and the chance that it is right."""
        if not (found := continuation(text)):
            return 0, 0.0
        token, length = found
        return token, self._odds.of(length, _PRIORS[length])

    def learn(self, text: str, token: int) -> None:
        """From every token that comes, guessed or not, so that text that never repeats costs no step."""
        if found := continuation(text):
            self._odds.add(found[1], right=found[0] == token)
