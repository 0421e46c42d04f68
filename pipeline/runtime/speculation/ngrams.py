"""Prompt lookup: proposes that a sequence goes on as it did the last time that it ended with the same n-gram."""

from collections.abc import Iterable

from pipeline.runtime.speculation.estimates import AcceptanceRates

# The n-gram sizes that are tried, and the acceptance rate that is assumed for each before any has been seen.
_PRIOR_BY_NGRAM_SIZE = {8: 0.85, 5: 0.7, 3: 0.5, 2: 0.3, 1: 0.15}


def to_token_string(token_ids: Iterable[int]) -> str:
    """Returns a string with one character for each token, so that Python's own search can find an n-gram."""
    return "".join(map(chr, token_ids))


def find_ngram_match(token_string: str) -> tuple[int, int] | None:
    """Returns the token that last followed a sequence's final n-gram, and n, for the largest n that matches.

    Returns None if even the last token has not occurred before.
    """
    match = None
    for size in reversed(_PRIOR_BY_NGRAM_SIZE):
        if size >= len(token_string):
            break
        start = token_string.rfind(token_string[-size:], 0, -1)
        if start < 0:
            break
        match = (ord(token_string[start + size]), size)
    return match


class NgramProposer:
    """Proposes draft tokens by prompt lookup, and tracks the acceptance rate of each n-gram size."""

    def __init__(self) -> None:
        self._acceptance = AcceptanceRates()

    def propose(self, token_string: str) -> tuple[int, float]:
        """Returns the next draft token, and the chance that it is accepted. The chance is 0 if nothing matches."""
        match = find_ngram_match(token_string)
        if not match:
            return 0, 0.0
        token, size = match
        return token, self._acceptance.estimate(size, _PRIOR_BY_NGRAM_SIZE[size])

    def observe(self, token_string: str, next_token: int) -> None:
        """Records whether a lookup would have given the token that came next.

        Call this for every token, proposed or not, so that the rates are learnt without verifying any draft token.
        """
        match = find_ngram_match(token_string)
        if match:
            token, size = match
            self._acceptance.add(size, accepted=token == next_token)
