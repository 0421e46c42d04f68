"""Applies a step's output to its requests, and collects the updates for their clients."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pipeline.runtime.batch import NextTokenRows, ScheduledBatch
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.sequences import Continuation
from pipeline.runtime.state import RequestState
from pipeline.runtime.step import StepOutput
from pipeline.spec.base import Array
from pipeline.spec.work import FinalOutput, GenerateOutput, RequestUpdate


class OutputProcessor:
    """Appends each step's tokens to their sequences, and calls `on_finish` for each request that ends."""

    def __init__(self, cache: KvCache, on_finish: Callable[[RequestState], None]) -> None:
        self._cache = cache
        self._on_finish = on_finish
        self._updates: list[tuple[int, RequestUpdate]] = []

    def take_updates(self) -> list[tuple[int, RequestUpdate]]:
        """Returns and clears the queued updates, each as (request id, update)."""
        updates = self._updates
        self._updates = []
        return updates

    def process(self, batch: ScheduledBatch, output: StepOutput, now: float) -> None:
        """Gives each request its rows of a step's output, and queues the resulting updates for `take_updates`.

        A request that has finished since the step was launched is skipped.
        """
        token_ids = output.token_ids.tolist()
        for request, token in zip(batch.plain_decodes, token_ids, strict=False):
            if not request.finished:
                self._advance(request, token, None, now)
        for request, returned_rows in batch.prompt_logit_rows:
            if not request.finished:
                request.group.score_prompt_tokens(output.logits[returned_rows])
        for rows in batch.next_token_rows:
            if not rows.request.finished:
                self._advance_and_verify(rows, token_ids, output.logits, now)

    def _advance_and_verify(self, rows: NextTokenRows, token_ids: list[int], logits: Array, now: float) -> None:
        """Advances a request by one token, and by one more for each leading draft token that equals the sampled one."""
        request, first_sampled_row, first_returned_row, draft_tokens = rows
        sequence = request.sequences[0]
        num_seqs = len(request.sequences)
        request.num_draft_tokens += len(draft_tokens)
        sequence.num_cached_tokens -= len(draft_tokens)  # each counts as cached again once it is accepted
        for offset in range(len(draft_tokens) + 1):
            token = None
            if first_sampled_row is not None:
                token = token_ids[first_sampled_row + offset]
            request_logits = None
            if first_returned_row is not None:
                start = first_returned_row + offset
                request_logits = logits[start : start + num_seqs]
            self._advance(request, token, request_logits, now)

            if request.finished or offset == len(draft_tokens) or sequence.token_ids[-1] != draft_tokens[offset]:
                return
            sequence.num_cached_tokens += 1
            request.num_accepted_tokens += 1

    def _advance(self, request: RequestState, token: int | None, logits: Array | None, now: float) -> None:
        """Extends a request's sequences by one token, or finishes the request. Queues any update for its client."""
        group = request.group
        continuations = group.advance(token, logits, now - request.join_time)
        if not continuations:
            self._updates.append((request.request_id, _final_output(request)))
            self._on_finish(request)
            return
        if group.max_num_seqs == 1:
            request.sequences[0].token_ids.append(continuations[0].token)
        else:
            self._extend_beams(request, continuations)
        if partial_output := group.partial_output():
            self._updates.append((request.request_id, partial_output))

    def _extend_beams(self, request: RequestState, continuations: Sequence[Continuation]) -> None:
        """Replaces a request's sequences with one for each continuation.

        A beam's first child takes over its sequence. The others are forks, in place of beams that have no child.
        """
        parents = request.sequences
        awaiting_first_child = {continuation.parent for continuation in continuations}
        childless = [parent for index, parent in enumerate(parents) if index not in awaiting_first_child]
        children = []
        for continuation in continuations:
            parent = parents[continuation.parent]
            if continuation.parent in awaiting_first_child:
                awaiting_first_child.remove(continuation.parent)
                children.append(parent)
            else:
                replaced = childless.pop() if childless else None
                children.append(self._cache.fork(request, parent, replaced))
        for sequence in childless:
            self._cache.free_sequence(sequence)
        for child, continuation in zip(children, continuations, strict=True):
            child.token_ids.append(continuation.token)
        request.sequences = children


def _final_output(request: RequestState) -> FinalOutput:
    """Returns a finished request's output, with the scheduler's counts filled in if it is a `GenerateOutput`."""
    output = request.group.answer()
    if not isinstance(output, GenerateOutput):
        return output
    return replace(
        output,
        cached_tokens=request.num_reused_tokens,
        num_draft_tokens=request.num_draft_tokens,
        num_accepted_tokens=request.num_accepted_tokens,
        preemptions=request.num_preemptions,
        queue_time_s=request.queue_time_s,
    )
