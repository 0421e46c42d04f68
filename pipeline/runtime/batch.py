"""Collects the tokens of one forward pass into a `PagedStep`, and records which request each output row is for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.sequences import SamplingGroup
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import LogitEdits, PagedStep, SamplingParams
from pipeline.spec.base import Array


class RequestTable:
    """Each running request's fixed settings, by its `batch_index`: written at its start, and read by every step."""

    def __init__(self, size: int) -> None:
        self.long_rope = np.zeros(size, bool)
        self._temperatures = np.zeros(size, np.float32)
        self._top_ks = np.zeros(size, np.int32)
        self._top_ps = np.ones(size, np.float32)
        self._min_ps = np.zeros(size, np.float32)
        self._seeds = np.zeros(size, np.int64)

    def add(self, request: RequestState) -> None:
        """Writes the settings of a request that is starting."""
        index = request.batch_index
        group = request.group
        self.long_rope[index] = request.long_rope
        if isinstance(group, SamplingGroup):
            self._temperatures[index] = group.generation.temperature
            self._top_ks[index] = group.top_k
            self._top_ps[index] = group.generation.top_p
            self._min_ps[index] = group.generation.min_p
            self._seeds[index] = group.seed

    def sampling_params(self, batch_indices: Array, positions: Array, edits: dict[int, LogitEdits]) -> SamplingParams:
        """Returns the parameters for rows of logits that belong to the requests at `batch_indices`."""
        return SamplingParams(
            temperatures=self._temperatures[batch_indices],
            top_ks=self._top_ks[batch_indices],
            top_ps=self._top_ps[batch_indices],
            min_ps=self._min_ps[batch_indices],
            seeds=self._seeds[batch_indices],
            positions=positions,
            edits=edits,
        )


class PromptLogitRows(NamedTuple):
    """Where a step's output has the logits of a prompt that is being scored."""

    request: RequestState
    returned_rows: slice  # the request's rows in `StepOutput.logits`


class NextTokenRows(NamedTuple):
    """Where a step's output has a request's next token. One more row follows for each draft token."""

    request: RequestState
    first_sampled_row: int | None  # an index into `StepOutput.token_ids`; None if the request samples nothing
    first_returned_row: int | None  # an index into `StepOutput.logits`; None if the request needs no logits
    draft_tokens: Sequence[int]


class ScheduledBatch:
    """The tokens that the scheduler has chosen for one step.

    Adding tokens counts them as cached, so that the next step can be scheduled while this one runs.
    """

    def __init__(self) -> None:
        # Which request each row of the output is for. The first sampled tokens are those of `plain_decodes`, one each.
        self.plain_decodes: list[RequestState] = []
        self.prompt_logit_rows: list[PromptLogitRows] = []
        self.next_token_rows: list[NextTokenRows] = []
        self.can_overlap = True  # the next step may be launched before this one's output is read

        self.token_ids: list[int] = []
        # These have an entry for each sequence.
        self._query_starts = [0]
        self._seq_lens: list[int] = []
        self._table_rows: list[int] = []
        self._batch_indices: list[int] = []
        # These describe the rows of logits that are sampled from.
        self._sampled_indices: list[int] = []  # indices into `token_ids`
        self._sampled_batch_indices: list[int] = []
        self._sampled_positions: list[int] = []
        self._edits: dict[int, LogitEdits] = {}
        # Indices into `token_ids`: of tokens whose logits go to the host, and of those among them that are not sampled.
        self._returned_indices: list[int] = []
        self._unsampled_indices: list[int] = []

    @property
    def num_logit_rows(self) -> int:
        """Returns how many rows of logits the step computes."""
        return len(self._sampled_indices) + len(self._unsampled_indices)

    @property
    def num_returned_rows(self) -> int:
        """Returns how many rows of logits the step sends to the host."""
        return len(self._returned_indices)

    def add_plain_decodes(self, requests: list[RequestState]) -> None:
        """Adds the next token of requests whose group `is_plain`, several times faster than `add_decode` would.

        The batch must be empty. Sets each request's `sampled_row`.
        """
        self.plain_decodes = requests
        for row, request in enumerate(requests):
            sequence = request.sequences[0]
            self.token_ids.append(_next_input_id(request, sequence))
            sequence.num_cached_tokens += 1
            request.sampled_row = row
            self._seq_lens.append(sequence.num_cached_tokens)
            self._table_rows.append(sequence.table_row)
            self._sampled_positions.append(sequence.num_cached_tokens - len(request.group.prompt))
        self._batch_indices = [request.batch_index for request in requests]
        self._sampled_batch_indices = self._batch_indices.copy()
        self._sampled_indices = list(range(len(requests)))
        self._query_starts = list(range(len(requests) + 1))

    def add_decode(self, request: RequestState, draft_tokens: Sequence[int] = ()) -> None:
        """Adds the next token of each of a request's sequences, then its draft tokens up to any its grammar forbids."""
        edits = _logit_edits(request, request.sequences[0].num_cached_tokens + 1, draft_tokens)
        if edits:
            draft_tokens = draft_tokens[: len(edits) - 1]
        first_index = len(self.token_ids)
        for sequence in request.sequences:
            self._add_tokens(request, sequence, [_next_input_id(request, sequence), *draft_tokens])
        self._add_next_token_rows(request, range(first_index, len(self.token_ids)), edits, draft_tokens)

    def add_prefill(self, request: RequestState, sequence: SequenceState, stop: int) -> None:
        """Adds a sequence's uncached tokens before position `stop`, with rows for the logits that the request needs.

        A request that already has output tokens is being recomputed, and gets no rows.
        """
        start = sequence.num_cached_tokens
        offset = len(self.token_ids) - start  # from a position to its index in `token_ids`
        self._add_tokens(request, sequence, sequence.token_ids[start:stop])
        if request.num_output_tokens:  # a request that is being recomputed has had these logits already
            return

        last_position = len(request.group.prompt) - 1
        first_scored = max(start, request.group.first_logits_position)
        scored_indices = range(offset + first_scored, offset + min(stop, last_position))
        if scored_indices:
            first_row = self.num_returned_rows
            self._returned_indices += scored_indices
            self._unsampled_indices += scored_indices
            self.prompt_logit_rows.append(PromptLogitRows(request, slice(first_row, self.num_returned_rows)))
        if stop > last_position:
            edits = _logit_edits(request, stop, ())
            self._add_next_token_rows(request, range(offset + last_position, offset + stop), edits, ())

    def build_step(self, cache: KvCache, table: RequestTable) -> PagedStep:
        """Returns the step for the executor. The batch must not be empty.

        The cache's pending copies move into the step, so call this only once.
        """
        logit_indices = self._sampled_indices + self._unsampled_indices
        returned_rows = []
        if self._returned_indices:
            row_by_index = {index: row for row, index in enumerate(logit_indices)}
            returned_rows = [row_by_index[index] for index in self._returned_indices]
        sampled_batch_indices = _int32(self._sampled_batch_indices)
        return PagedStep(
            token_ids=_int32(self.token_ids),
            query_starts=_int32(self._query_starts),
            seq_lens=_int32(self._seq_lens),
            block_tables=cache.block_tables(self._table_rows, max(self._seq_lens)),
            long_rope=table.long_rope[_int32(self._batch_indices)],
            logit_indices=_int32(logit_indices),
            sampling=table.sampling_params(sampled_batch_indices, _int32(self._sampled_positions), self._edits),
            returned_rows=_int32(returned_rows),
            copies=cache.begin_step(),
        )

    def _add_tokens(self, request: RequestState, sequence: SequenceState, token_ids: list[int]) -> None:
        """Adds one sequence's input tokens, and counts them as cached."""
        sequence.num_cached_tokens += len(token_ids)
        self.token_ids += token_ids
        self._query_starts.append(len(self.token_ids))
        self._seq_lens.append(sequence.num_cached_tokens)
        self._table_rows.append(sequence.table_row)
        self._batch_indices.append(request.batch_index)

    def _add_next_token_rows(
        self, request: RequestState, indices: range, edits: list[LogitEdits], draft_tokens: Sequence[int]
    ) -> None:
        """Adds a row of logits for each of the tokens just added at `indices`, to be sampled, returned or both.

        Sets the request's `sampled_row`, if it samples. Turns `can_overlap` off if the next step cannot be scheduled
        without these rows' output.
        """
        group = request.group
        first_sampled_row = None
        if isinstance(group, SamplingGroup):
            first_sampled_row = len(self._sampled_indices)
            request.sampled_row = first_sampled_row
            last_position = request.sequences[0].num_cached_tokens - len(group.prompt)
            self._sampled_indices += indices
            self._sampled_batch_indices += [request.batch_index] * len(indices)
            self._sampled_positions += range(last_position - len(draft_tokens), last_position + 1)
            self._edits.update(enumerate(edits, first_sampled_row))
        else:
            self._unsampled_indices += indices

        first_returned_row = None
        if group.needs_logits:
            first_returned_row = self.num_returned_rows
            self._returned_indices += indices
        self.next_token_rows.append(NextTokenRows(request, first_sampled_row, first_returned_row, draft_tokens))
        if draft_tokens or not group.can_overlap:
            self.can_overlap = False


def single_sequence_step(
    token_ids: Sequence[int], start: int, block_table: Array, *, long_rope: bool, draft: bool
) -> PagedStep:
    """Returns a step that feeds one sequence these tokens from position `start` on, for the last token's logits."""
    no_rows = _int32([])
    return PagedStep(
        token_ids=_int32(token_ids),
        query_starts=_int32([0, len(token_ids)]),
        seq_lens=_int32([start + len(token_ids)]),
        block_tables=block_table,
        long_rope=np.array([long_rope]),
        logit_indices=_int32([len(token_ids) - 1]),
        sampling=_EMPTY_TABLE.sampling_params(no_rows, no_rows, {}),
        returned_rows=_int32([0]),
        draft=draft,
    )


def _next_input_id(request: RequestState, sequence: SequenceState) -> int:
    """Returns the token to feed a sequence, or `-1 - row` while the previous step is still sampling it in that row."""
    if sequence.num_cached_tokens < len(sequence.token_ids):
        return sequence.token_ids[-1]
    return -1 - request.sampled_row


def _logit_edits(request: RequestState, seq_len: int, draft_tokens: Sequence[int]) -> list[LogitEdits]:
    """Returns the edits for the token after `seq_len` tokens and after each draft token, or [] with no editor."""
    group = request.group
    if isinstance(group, SamplingGroup) and group.editor:
        return group.editor.edits(seq_len - len(group.prompt), draft_tokens)
    return []


def _int32(values: Sequence[int]) -> Array:
    """Returns the values as an int32 array."""
    return np.array(values, np.int32)


_EMPTY_TABLE = RequestTable(0)
