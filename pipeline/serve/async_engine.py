"""The engine as both servers see it from their event loop: a bounded queue in, and a stream of outputs back."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import NamedTuple

from pipeline.backends import Submitter
from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.decoding import Detokenizer, TextStream
from pipeline.serve.errors import ServerBusy
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import FinishReason, GenerateOutput, GenerateRequest, Likelihood, PartialOutput, RequestUpdate

_UpdateHandler = Callable[[int, RequestUpdate | Failed], None]  # takes a sequence's index and its update
_MAX_OUTPUTS_PER_BATCH = 64  # how many outputs are detokenized for one client before the other clients get a turn


class SequenceOutput(NamedTuple):
    """What one sequence has generated since its previous output. A request that does not stream has one output."""

    sequence_index: int  # the sequence's position among those of the same client request
    request: GenerateRequest
    token_ids: tuple[int, ...]
    text: str
    likelihoods: tuple[Likelihood, ...]
    # Only a sequence's last output has these two.
    finish_reason: FinishReason | None = None
    final: GenerateOutput | None = None


OutputBatches = AsyncIterator[list[SequenceOutput]]


class AsyncEngine:
    """Admits requests up to a limit, submits them to the engine, and streams their outputs. Bound to one event loop."""

    def __init__(
        self,
        preprocessor: RequestPreprocessor,
        submitter: Submitter,
        max_queue: int,
        count_replicas: Callable[[], int] = lambda: 1,
        count_waiting_in_batch: Callable[[], int] = lambda: 0,
        kv_cache_usage: Callable[[], float] | None = None,
    ) -> None:
        """Takes callbacks for the live replicas, the sequences that wait inside a batch, and the KV cache's use.

        The last is None for an engine that does not report it.
        """
        self.kv_cache_usage = kv_cache_usage
        self.preprocessor = preprocessor
        self.count_replicas = count_replicas
        self.num_admitted = 0  # the number of sequences that are running or waiting
        self._submitter = submitter
        self._max_queue = max_queue
        self._count_waiting_in_batch = count_waiting_in_batch

    def count_running(self) -> int:
        """Returns how many of the admitted sequences are being prefilled or decoded."""
        batch_capacity = self.preprocessor.engine.limits.max_batch_size * self.count_replicas()
        num_in_batch = min(self.num_admitted, batch_capacity)
        return max(0, num_in_batch - self._count_waiting_in_batch())

    def count_waiting(self) -> int:
        """Returns how many of the admitted sequences wait for a place in the batch or for KV blocks."""
        return self.num_admitted - self.count_running()

    def check_capacity(self, num_sequences: int) -> None:
        """Raises ServerBusy if this many more sequences do not fit now, or Refused if they could never fit."""
        max_batch_size = self.preprocessor.engine.limits.max_batch_size
        num_replicas = self.count_replicas()
        # With no replica left, the request is let through so that the engine can report why.
        capacity = max_batch_size * max(num_replicas, 1) + self._max_queue
        if self.num_admitted + num_sequences <= capacity:
            return

        limits = f"the engine's limits.max_batch_size={max_batch_size}"
        if num_replicas > 1:
            limits += f" in each of {num_replicas} replicas"
        limits += f" and serve.max_queue={self._max_queue}"
        if num_sequences > capacity:
            raise Refused(f"The request has {num_sequences:,} sequences, more than {limits} hold together. Split it.")
        raise ServerBusy(
            f"The server is full: {self.num_admitted:,} sequences are running or waiting, with {limits}. "
            "Try again soon."
        )

    @contextmanager
    def generate(
        self, requests: Sequence[GenerateRequest], on_finish: Callable[[GenerateOutput], None] = lambda _: None
    ) -> Iterator[OutputBatches]:
        """Submits the requests at once, and yields an iterator over batches of their outputs.

        A sequence stops counting against the limit when the engine finishes it, even if its outputs are unread, and
        `on_finish` is called then. Leaving the block cancels the unfinished sequences. Raises as `check_capacity` does.
        """
        self.check_capacity(len(requests))
        queue = _OutputQueue(requests, self.preprocessor.tokenizer)
        unfinished: dict[int, int] = {}  # the engine's request id, by the index of the sequence

        def handle_update(index: int, update: RequestUpdate | Failed) -> None:
            """Frees a finished sequence's place, and queues the update for the client."""
            if isinstance(update, GenerateOutput) and unfinished.pop(index, None) is not None:
                self.num_admitted -= 1
                on_finish(update)
            queue.put(index, update)

        try:
            for index, request in enumerate(requests):
                sink = partial(self._dispatcher.dispatch, handle_update, index)
                unfinished[index] = self._submitter.submit(request, sink)
                self.num_admitted += 1
            yield queue.batches()
        finally:
            self.num_admitted -= len(unfinished)
            while unfinished:
                _, request_id = unfinished.popitem()
                self._submitter.cancel(request_id)

    @cached_property
    def _dispatcher(self) -> "_UpdateDispatcher":
        """Returns the dispatcher. It is created at the first request, because the loop may not be running before."""
        return _UpdateDispatcher()


async def collect_outputs(batches: OutputBatches) -> list[SequenceOutput]:
    """Waits for requests that do not stream, and returns the one output of each, in the order of the requests."""
    outputs = [output async for batch in batches for output in batch]
    return sorted(outputs, key=lambda output: output.sequence_index)


class _UpdateDispatcher:
    """Passes updates from the engine's threads to the event loop, waking the loop once for all those of a step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending: deque[tuple[_UpdateHandler, int, RequestUpdate | Failed]] = deque()
        self._is_scheduled = False

    def dispatch(self, handler: _UpdateHandler, index: int, update: RequestUpdate | Failed) -> None:
        """Schedules `handler(index, update)` on the event loop. Any thread may call this."""
        self._pending.append((handler, index, update))
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._run_pending)

    def _run_pending(self) -> None:
        """Calls the handlers of the updates that have arrived. Runs on the event loop."""
        # Cleared first, so that an update that arrives after the count below schedules another run.
        self._is_scheduled = False
        for _ in range(len(self._pending)):
            handler, index, update = self._pending.popleft()
            handler(index, update)


class _OutputQueue:
    """Holds the updates that one client has not read yet, and detokenizes them as they are read."""

    def __init__(self, requests: Sequence[GenerateRequest], tokenizer: Tokenizer) -> None:
        self._builders = [_OutputBuilder(index, request, tokenizer) for index, request in enumerate(requests)]
        self._updates: deque[tuple[int, RequestUpdate | Failed]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, index: int, update: RequestUpdate | Failed) -> None:
        """Queues an update of the sequence at `index`, and wakes the reader."""
        self._updates.append((index, update))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def batches(self) -> OutputBatches:
        """Yields lists of the queued outputs, a bounded number at a time, until every sequence has finished.

        Raises Failed if the engine reports a failure, after yielding the outputs that came before it, which may be an
        empty list.
        """
        loop = asyncio.get_running_loop()
        num_unfinished = len(self._builders)
        while num_unfinished:
            if self._updates:
                await asyncio.sleep(0)  # lets the loop serve other clients, and notice if this client has left
            else:
                self._waiter = loop.create_future()
                await self._waiter

            batch: list[SequenceOutput] = []
            while self._updates and len(batch) < _MAX_OUTPUTS_PER_BATCH:
                index, update = self._updates.popleft()
                if isinstance(update, Failed):
                    yield batch
                    raise type(update)(*update.args)  # a copy, since every client gets the same exception
                assert isinstance(update, (PartialOutput, GenerateOutput))
                batch.append(self._builders[index].build(update))
                if isinstance(update, GenerateOutput):
                    num_unfinished -= 1
            yield batch


class _OutputBuilder:
    """Turns the engine's updates for one sequence into outputs, detokenizing incrementally."""

    def __init__(self, index: int, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        self._index = index
        self._request = request
        self._text_stream = TextStream(Detokenizer.of(request, tokenizer), request.generation.stop)
        self._num_sent_tokens = 0
        self._num_sent_likelihoods = 0

    def build(self, update: PartialOutput | GenerateOutput) -> SequenceOutput:
        """Returns the part of the update that no earlier output had. `GenerateOutput` repeats the whole sequence."""
        if isinstance(update, PartialOutput):
            self._num_sent_tokens += len(update.token_ids)
            self._num_sent_likelihoods += len(update.likelihoods)
            text = self._text_stream.add(update.token_ids)
            return SequenceOutput(self._index, self._request, update.token_ids, text, update.likelihoods)

        return SequenceOutput(
            self._index,
            self._request,
            token_ids=update.token_ids[self._num_sent_tokens :],
            text=update.text[self._text_stream.num_chars_sent :],
            likelihoods=update.likelihoods[self._num_sent_likelihoods :],
            finish_reason=update.finish_reason,
            final=update,
        )
