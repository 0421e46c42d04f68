"""A request's biases, penalties and grammar, as the edits to make to each row of its logits."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Self

import numpy as np

from pipeline.runtime.constraints import GrammarMatcher
from pipeline.runtime.step import LogitEdits
from pipeline.spec.work import GenerateRequest


class LogitEditor:
    def __init__(self, request: GenerateRequest, early_ids: Collection[int], constraint: GrammarMatcher | None) -> None:
        """`early_ids` are banned until the answer has `min_tokens`."""
        self._generation = generation = request.generation
        self._constraint = constraint
        self._min_tokens = request.stop_rules.min_tokens
        self._bans = dict.fromkeys(early_ids, -np.inf)
        self._biases = {int(token): bias for token, bias in (generation.logit_bias or {}).items() if bias}
        self._penalises_repeats = generation.repetition_penalty != 1
        self._counts_tokens = bool(generation.frequency_penalty or generation.presence_penalty)
        # Not np.unique, whose first call imports a module, which would count in the first request's time.
        self._seen = np.fromiter(set(request.token_ids if self._penalises_repeats else ()), np.int32)
        self._penalties: dict[int, float] = {}  # for frequency and presence, by the answer's tokens
        # Whether a row's edits can be known only once the token before it is.
        self.depends_on_tokens = bool(constraint) or self._penalises_repeats or self._counts_tokens
        self.is_needed = self.depends_on_tokens or bool(self._biases or self._min_tokens)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _constraint=copy(self._constraint))
        return other

    @property
    def broken(self) -> bool:
        """Returns whether the grammar could not go on."""
        return bool(self._constraint and self._constraint.broken)

    def edits(self, position: int, guesses: Sequence[int] = ()) -> list[LogitEdits]:
        """Returns the edits for the answer's token at `position`, and for the one after each guess.

        The list ends at a guess that the grammar forbids, since the rows after that one can never be used.
        """
        rows = [self._edits(position)]
        ahead = copy(self) if guesses else self
        for guess in guesses:
            allowed = rows[-1].allowed
            if allowed is not None and not allowed[guess // 8] >> guess % 8 & 1:
                break
            ahead.accept_token(guess)
            rows.append(ahead._edits(position + len(rows)))
        return rows

    def accept_token(self, token: int) -> int:
        """Adds a token to the answer. Returns it, or an end token in its place if the grammar can go no further."""
        # These are replaced and never changed, because copies and earlier edits share them.
        if self._penalises_repeats and token not in self._seen:
            self._seen = np.append(self._seen, np.int32(token))
        if self._counts_tokens:
            penalty = self._penalties.get(token, -self._generation.presence_penalty)
            self._penalties = self._penalties | {token: penalty - self._generation.frequency_penalty}
        return self._constraint.accept_token(token) if self._constraint else token

    def _edits(self, position: int) -> LogitEdits:
        penalties = self._penalties | self._bans if position < self._min_tokens else self._penalties
        allowed = self._constraint.allowed() if self._constraint else None
        return LogitEdits(self._biases, self._generation.repetition_penalty, self._seen, penalties, allowed)
