"""Collects the tokens of one forward pass into a `PagedStep`, and remembers whose each row of the output is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.sequences import Sampling
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import LogitEdits, PagedStep, SamplingParams
from pipeline.spec.base import Array


class RequestTable:
    """What a step needs of each running request, by its `index`. It is written once, and every step gathers from it."""

    def __init__(self, size: int) -> None:
        self.long_rope = np.zeros(size, bool)
        self._temperatures = np.zeros(size, np.float32)
        self._top_ks = np.zeros(size, np.int32)
        self._top_ps = np.ones(size, np.float32)
        self._min_ps = np.zeros(size, np.float32)
        self._seeds = np.zeros(size, np.int64)

    def add(self, request: RequestState) -> None:
        index, group = request.index, request.group
        self.long_rope[index] = request.long_rope
        if isinstance(group, Sampling):
            self._temperatures[index] = group.generation.temperature
            self._top_ks[index] = group.top_k
            self._top_ps[index] = group.generation.top_p
            self._min_ps[index] = group.generation.min_p
            self._seeds[index] = group.seed

    def sampling(self, indices: Array, positions: Array, edits: dict[int, LogitEdits]) -> SamplingParams:
        return SamplingParams(
            self._temperatures[indices],
            self._top_ks[indices],
            self._top_ps[indices],
            self._min_ps[indices],
            self._seeds[indices],
            positions,
            edits,
        )


class PromptLogits(NamedTuple):
    """Where the output has logits of a prompt that is scored."""

    request: RequestState
    returned: slice


class Advance(NamedTuple):
    """Where the output has a request's next token, and one more for each guess."""

    request: RequestState
    sampled: int | None  # the first index in the output's tokens
    returned: int | None  # the first index in the output's logits
    guesses: Sequence[int]


class Batch:
    """Adding tokens counts them as cached, so that the next step can be built while this one runs."""

    def __init__(self) -> None:
        # Whose the output is. The first tokens that are drawn are those of `plain`, one each.
        self.plain: list[RequestState] = []
        self.prompt_logits: list[PromptLogits] = []
        self.advances: list[Advance] = []
        self.can_overlap = True

        self.token_ids: list[int] = []
        # For each sequence.
        self._query_starts = [0]
        self._seq_lens: list[int] = []
        self._table_rows: list[int] = []
        self._request_indices: list[int] = []
        # For each token that is drawn.
        self._sampled_tokens: list[int] = []  # as indices of `token_ids`
        self._sampled_requests: list[int] = []
        self._positions: list[int] = []
        self._edits: dict[int, LogitEdits] = {}
        # Tokens whose logits go to the host, and those of them that nothing is drawn from.
        self._returned_tokens: list[int] = []
        self._unsampled_tokens: list[int] = []

    @property
    def num_logit_rows(self) -> int:
        return len(self._sampled_tokens) + len(self._unsampled_tokens)

    @property
    def num_returned_rows(self) -> int:
        return len(self._returned_tokens)

    def add_plain_decodes(self, requests: list[RequestState]) -> None:
        """Does what `add_decode` would for each, several times faster. The batch must be empty."""
        self.plain = requests
        for row, request in enumerate(requests):
            sequence = request.sequences[0]
            self.token_ids.append(_next_token(request, sequence))
            sequence.num_cached_tokens += 1
            request.sampled_row = row
            self._seq_lens.append(sequence.num_cached_tokens)
            self._table_rows.append(sequence.row)
            self._positions.append(sequence.num_cached_tokens - len(request.group.prompt))
        self._request_indices = [request.index for request in requests]
        self._sampled_requests = self._request_indices.copy()
        self._sampled_tokens = list(range(len(requests)))
        self._query_starts = list(range(len(requests) + 1))

    def add_decode(self, request: RequestState, guesses: Sequence[int] = ()) -> None:
        """Adds the next token of each of its sequences, and the guesses after it that its grammar allows."""
        edits = _edits(request, request.sequences[0].num_cached_tokens + 1, guesses)
        if edits:
            guesses = guesses[: len(edits) - 1]
        first_token = len(self.token_ids)
        for sequence in request.sequences:
            self._add_tokens(request, sequence, [_next_token(request, sequence), *guesses])
        self._add_advance(request, range(first_token, len(self.token_ids)), edits, guesses)

    def add_prefill(self, request: RequestState, sequence: SequenceState, stop: int) -> None:
        """Adds the sequence's tokens up to `stop`, with logits for those that the request has not yet had them for."""
        start = sequence.num_cached_tokens
        offset = len(self.token_ids) - start  # from a position to its index in the step
        self._add_tokens(request, sequence, sequence.token_ids[start:stop])
        if request.num_output_tokens:  # it is being recomputed
            return
        last = len(request.group.prompt) - 1
        if scored := range(offset + max(start, request.group.first_unread), offset + min(stop, last)):
            first_returned = self.num_returned_rows
            self._returned_tokens += scored
            self._unsampled_tokens += scored
            self.prompt_logits.append(PromptLogits(request, slice(first_returned, self.num_returned_rows)))
        if stop > last:
            self._add_advance(request, range(offset + last, offset + stop), _edits(request, stop, ()), ())

    def build(self, cache: KvCache, table: RequestTable) -> PagedStep:
        logit_indices = self._sampled_tokens + self._unsampled_tokens
        returned_rows = []
        if self._returned_tokens:
            rows = {token: row for row, token in enumerate(logit_indices)}
            returned_rows = [rows[token] for token in self._returned_tokens]
        return PagedStep(
            token_ids=_int32(self.token_ids),
            query_starts=_int32(self._query_starts),
            seq_lens=_int32(self._seq_lens),
            block_tables=cache.block_tables(self._table_rows, max(self._seq_lens)),
            long_rope=table.long_rope[_int32(self._request_indices)],
            logit_indices=_int32(logit_indices),
            sampling=table.sampling(_int32(self._sampled_requests), _int32(self._positions), self._edits),
            returned_rows=_int32(returned_rows),
            copies=cache.begin_step(),
        )

    def _add_tokens(self, request: RequestState, sequence: SequenceState, token_ids: list[int]) -> None:
        sequence.num_cached_tokens += len(token_ids)
        self.token_ids += token_ids
        self._query_starts.append(len(self.token_ids))
        self._seq_lens.append(sequence.num_cached_tokens)
        self._table_rows.append(sequence.row)
        self._request_indices.append(request.index)

    def _add_advance(
        self, request: RequestState, tokens: range, edits: list[LogitEdits], guesses: Sequence[int]
    ) -> None:
        """Asks for what the request needs of the logits of these tokens, which were just added."""
        group = request.group
        sampled = returned = None
        if isinstance(group, Sampling):
            sampled = request.sampled_row = len(self._sampled_tokens)
            last_position = request.sequences[0].num_cached_tokens - len(group.prompt)
            self._sampled_tokens += tokens
            self._sampled_requests += [request.index] * len(tokens)
            self._positions += range(last_position - len(guesses), last_position + 1)
            self._edits.update(enumerate(edits, sampled))
        else:
            self._unsampled_tokens += tokens
        if group.needs_logits:
            returned = self.num_returned_rows
            self._returned_tokens += tokens
        self.advances.append(Advance(request, sampled, returned, guesses))
        self.can_overlap &= group.can_overlap and not guesses


def logits_step(token_ids: Sequence[int], start: int, block_table: Array, *, long_rope: bool, draft: bool) -> PagedStep:
    """Returns a step of one sequence's tokens from position `start` on, which returns the last one's logits."""
    none = _int32([])
    return PagedStep(
        token_ids=_int32(token_ids),
        query_starts=_int32([0, len(token_ids)]),
        seq_lens=_int32([start + len(token_ids)]),
        block_tables=block_table,
        long_rope=np.array([long_rope]),
        logit_indices=_int32([len(token_ids) - 1]),
        sampling=_NO_REQUESTS.sampling(none, none, {}),
        returned_rows=_int32([0]),
        draft=draft,
    )


def _next_token(request: RequestState, sequence: SequenceState) -> int:
    """Returns the token to feed, or the negative id that stands for it while the previous step is drawing it."""
    if sequence.num_cached_tokens < len(sequence.token_ids):
        return sequence.token_ids[-1]
    return -1 - request.sampled_row


def _edits(request: RequestState, seq_len: int, guesses: Sequence[int]) -> list[LogitEdits]:
    """Returns the edits for the token after `seq_len` tokens, and after each guess, if the request makes any."""
    group = request.group
    if isinstance(group, Sampling) and group.editor:
        return group.editor.edits(seq_len - len(group.prompt), guesses)
    return []


def _int32(values: Sequence[int]) -> Array:
    return np.array(values, np.int32)


_NO_REQUESTS = RequestTable(0)
