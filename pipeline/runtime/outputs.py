"""Hands a step's output to its requests, and collects what their clients are to hear."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pipeline.runtime.batch import Advance, Batch
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.sequences import Branch
from pipeline.runtime.state import RequestState
from pipeline.runtime.step import StepOutput
from pipeline.spec.base import Array
from pipeline.spec.work import FinalOutput, GenerateOutput, RequestUpdate


class OutputProcessor:
    def __init__(self, cache: KvCache, on_finish: Callable[[RequestState], None]) -> None:
        self._cache = cache
        self._on_finish = on_finish
        self._updates: list[tuple[int, RequestUpdate]] = []

    def take_updates(self) -> list[tuple[int, RequestUpdate]]:
        updates, self._updates = self._updates, []
        return updates

    def process(self, batch: Batch, output: StepOutput, now: float) -> None:
        """A request that has ended since the step was launched drops its part of the output."""
        token_ids = output.token_ids.tolist()
        for request, token in zip(batch.plain, token_ids, strict=False):
            if not request.finished:
                self._advance(request, token, None, now)
        for request, returned in batch.prompt_logits:
            if not request.finished:
                request.group.read_prompt(output.logits[returned])
        for advance in batch.advances:
            if not advance.request.finished:
                self._accept(advance, token_ids, output.logits, now)

    def _accept(self, advance: Advance, token_ids: list[int], logits: Array, now: float) -> None:
        """Advances by one token, and by one more for as long as each token is the one that was guessed."""
        request, sampled, returned, guesses = advance
        sequence = request.sequences[0]
        width = len(request.sequences)
        request.num_guessed += len(guesses)
        sequence.num_cached_tokens -= len(guesses)
        for place in range(len(guesses) + 1):
            token = None if sampled is None else token_ids[sampled + place]
            rows = None if returned is None else logits[returned + place : returned + place + width]
            self._advance(request, token, rows, now)
            if request.finished or place == len(guesses) or sequence.token_ids[-1] != guesses[place]:
                return
            sequence.num_cached_tokens += 1
            request.num_accepted += 1

    def _advance(self, request: RequestState, token: int | None, logits: Array | None, now: float) -> None:
        group = request.group
        branches = group.advance(token, logits, now - request.joined)
        if not branches:
            self._updates.append((request.request_id, _answer(request)))
            self._on_finish(request)
            return
        if group.width == 1:
            request.sequences[0].token_ids.append(branches[0].token)
        else:
            self._branch(request, branches)
        if news := group.partial_output():
            self._updates.append((request.request_id, news))

    def _branch(self, request: RequestState, branches: Sequence[Branch]) -> None:
        """A beam's first child continues its sequence. The others are forks, in place of beams that have no child."""
        parents = request.sequences
        continued = {branch.parent for branch in branches}
        childless = [parent for index, parent in enumerate(parents) if index not in continued]
        children = []
        for branch in branches:
            parent = parents[branch.parent]
            if branch.parent in continued:
                continued.remove(branch.parent)
                children.append(parent)
            else:
                children.append(self._cache.fork(request, parent, childless.pop() if childless else None))
        for sequence in childless:
            self._cache.drop(sequence)
        for child, branch in zip(children, branches, strict=True):
            child.token_ids.append(branch.token)
        request.sequences = children


def _answer(request: RequestState) -> FinalOutput:
    answer = request.group.answer()
    if not isinstance(answer, GenerateOutput):
        return answer
    return replace(
        answer,
        cached_tokens=request.num_reused_tokens,
        num_draft_tokens=request.num_guessed,
        num_accepted_tokens=request.num_accepted,
        preemptions=request.num_preemptions,
    )
