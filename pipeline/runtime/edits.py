"""Turns a request's biases, penalties and grammar into the edits to make to each row of its logits."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Self

import numpy as np

from pipeline.runtime.constraints import GrammarMatcher
from pipeline.runtime.step import LogitEdits
from pipeline.spec.work import GenerateRequest


class LogitEditor:
    """The state of one request's logits processors. It describes the edits, and the sampler applies them."""

    def __init__(
        self, request: GenerateRequest, min_tokens_banned_ids: Collection[int], matcher: GrammarMatcher | None
    ) -> None:
        generation = request.generation
        self._generation = generation
        self._matcher = matcher
        self._min_tokens = request.stop_rules.min_tokens
        self._min_tokens_bans = dict.fromkeys(min_tokens_banned_ids, -np.inf)
        self._biases = {int(token): bias for token, bias in (generation.logit_bias or {}).items() if bias}
        self._has_repetition_penalty = generation.repetition_penalty != 1
        self._has_count_penalties = bool(generation.frequency_penalty or generation.presence_penalty)
        self._count_penalties: dict[int, float] = {}  # the frequency and presence penalties so far, by token id
        # Not np.unique, whose first call imports a module, which would count in the first request's time.
        seen_ids = set(request.token_ids) if self._has_repetition_penalty else set()
        self._seen_ids = np.fromiter(seen_ids, np.int32)
        # Whether a row's edits can be known only once the token before it is.
        self.depends_on_tokens = bool(matcher) or self._has_repetition_penalty or self._has_count_penalties
        self.is_needed = self.depends_on_tokens or bool(self._biases or self._min_tokens)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _matcher=copy(self._matcher))
        return other

    @property
    def grammar_failed(self) -> bool:
        """Returns whether the request has a grammar that reached a dead end."""
        return bool(self._matcher and self._matcher.failed)

    def edits(self, position: int, draft_tokens: Sequence[int] = ()) -> list[LogitEdits]:
        """Returns the edits for the answer's token at `position`, and for the token after each draft token.

        The list ends at a draft token that the grammar forbids, since the rows after that one can never be used.
        """
        rows = [self._next_edits(position)]
        lookahead = copy(self) if draft_tokens else self
        for token in draft_tokens:
            bitmask = rows[-1].allowed
            if bitmask is not None and not (bitmask[token // 8] >> (token % 8)) & 1:
                break
            lookahead.accept_token(token)
            rows.append(lookahead._next_edits(position + len(rows)))
        return rows

    def accept_token(self, token: int) -> int:
        """Adds a token to the answer. Returns the token, or an end token instead if the grammar is at a dead end."""
        # These are replaced and never changed in place, because copies and earlier edits share them.
        if self._has_repetition_penalty and token not in self._seen_ids:
            self._seen_ids = np.append(self._seen_ids, np.int32(token))
        if self._has_count_penalties:
            penalty = self._count_penalties.get(token, -self._generation.presence_penalty)
            self._count_penalties = self._count_penalties | {token: penalty - self._generation.frequency_penalty}
        return self._matcher.accept_token(token) if self._matcher else token

    def _next_edits(self, position: int) -> LogitEdits:
        """Returns the edits for the token that follows those accepted, which is at `position` in the answer."""
        penalties = self._count_penalties
        if position < self._min_tokens:
            penalties = penalties | self._min_tokens_bans
        bitmask = self._matcher.allowed() if self._matcher else None
        return LogitEdits(
            biases=self._biases,
            repetition_penalty=self._generation.repetition_penalty,
            seen=self._seen_ids,
            penalties=penalties,
            allowed=bitmask,
        )
