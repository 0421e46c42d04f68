"""What both protocols share: a bounded queue before the engine, and answers that arrive in pieces."""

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
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import FinishReason, GenerateOutput, GenerateRequest, Likelihood, PartialOutput, RequestUpdate

_Arrival = Callable[[int, RequestUpdate | Failed], None]
_MOST_PIECES = 64  # that one client's backlog may turn into text before the other clients have a turn


class Busy(Exception):
    """The same request may succeed later."""


class SequenceOutput(NamedTuple):
    """What one sequence has gained. Only its last piece has a finish reason, and the whole answer."""

    number: int
    token_ids: tuple[int, ...]
    text: str
    likelihoods: tuple[Likelihood, ...]
    finish_reason: FinishReason | None = None
    answer: GenerateOutput | None = None


class _Sequence:
    def __init__(self, number: int, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        self._number = number
        self._text = TextStream(Detokenizer.of(request, tokenizer), request.generation.stop)
        self._tokens = self._likelihoods = 0

    def piece(self, update: PartialOutput | GenerateOutput) -> SequenceOutput:
        if isinstance(update, PartialOutput):
            self._tokens += len(update.token_ids)
            self._likelihoods += len(update.likelihoods)
            return SequenceOutput(self._number, update.token_ids, self._text.add(update.token_ids), update.likelihoods)
        tokens, likelihoods = update.token_ids[self._tokens :], update.likelihoods[self._likelihoods :]
        return SequenceOutput(
            self._number, tokens, update.text[self._text.num_chars_sent :], likelihoods, update.finish_reason, update
        )


class _Backlog:
    """The updates that one client has yet to be told of."""

    def __init__(self, sequences: Sequence[_Sequence]) -> None:
        self._sequences = sequences
        self._updates: deque[tuple[int, RequestUpdate | Failed]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def add(self, number: int, update: RequestUpdate | Failed) -> None:
        self._updates.append((number, update))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def batches(self) -> AsyncIterator[list[SequenceOutput]]:
        """Yields the pieces that have queued since the last batch, until every sequence has ended."""
        loop, unfinished = asyncio.get_running_loop(), len(self._sequences)
        while unfinished:
            if self._updates:
                await asyncio.sleep(0)  # lets the loop serve other clients, and see whether this one has left
            else:
                self._waiter = loop.create_future()
                await self._waiter
            batch: list[SequenceOutput] = []
            while self._updates and len(batch) < _MOST_PIECES:
                number, update = self._updates.popleft()
                if isinstance(update, Failed):
                    yield batch
                    raise type(update)(*update.args)
                assert isinstance(update, (PartialOutput, GenerateOutput))
                batch.append(self._sequences[number].piece(update))
                if isinstance(update, GenerateOutput):
                    unfinished -= 1
            yield batch


class _Relay:
    """Hands calls from the engine's threads to the event loop. A step's many updates wake the loop once."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[_Arrival, int, RequestUpdate | Failed]] = deque()
        self._is_scheduled = False

    def call(self, arrive: _Arrival, number: int, update: RequestUpdate | Failed) -> None:
        self._calls.append((arrive, number, update))
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._is_scheduled = False  # first, so that a call that comes after the count below schedules another run
        for _ in range(len(self._calls)):
            arrive, number, update = self._calls.popleft()
            arrive(number, update)


async def whole_answers(batches: AsyncIterator[list[SequenceOutput]]) -> list[SequenceOutput]:
    """Returns the one piece of each request that does not stream, in the order of the requests."""
    return sorted([piece async for batch in batches for piece in batch])


class AsyncEngine:
    """Belongs to one event loop."""

    def __init__(
        self,
        clients: RequestPreprocessor,
        engine: Submitter,
        max_queue: int,
        replicas: Callable[[], int] = lambda: 1,
        waiting_in_batch: Callable[[], int] = lambda: 0,
    ) -> None:
        """`replicas` counts those that are still alive, and `waiting_in_batch` the places that are held but idle."""
        self.clients, self.replicas, self._waiting_in_batch = clients, replicas, waiting_in_batch
        self.admitted = 0  # sequences in a batch or waiting for one
        self._engine, self._max_queue = engine, max_queue

    @property
    def running(self) -> int:
        """Returns how many of the admitted sequences the engine is working on."""
        places = self.clients.engine.limits.max_batch_size * self.replicas()
        return max(0, min(self.admitted, places) - self._waiting_in_batch())

    def check_room(self, sequences: int) -> None:
        batch, replicas = self.clients.engine.limits.max_batch_size, self.replicas()
        each = f" in each of {replicas} replicas" * (replicas > 1)
        bounds = f"the engine's limits.max_batch_size={batch}{each} and serve.max_queue={self._max_queue}"
        room = batch * max(replicas, 1) + self._max_queue  # with none left, the engine says why
        if sequences > room:
            raise Refused(f"The request has {sequences:,} sequences, more than {bounds} hold together. Split it.")
        if self.admitted + sequences > room:
            raise Busy(f"The server is full: {self.admitted:,} sequences are in hand, with {bounds}. Try again soon.")

    @cached_property
    def _relay(self) -> _Relay:
        """Made at the first request, since the loop may not run before then."""
        return _Relay()

    @contextmanager
    def generating(self, requests: Sequence[GenerateRequest]) -> Iterator[AsyncIterator[list[SequenceOutput]]]:
        """A place is freed when the engine is done with it, read or not. Leaving the block frees the others."""
        self.check_room(len(requests))
        backlog = _Backlog([_Sequence(n, request, self.clients.tokenizer) for n, request in enumerate(requests)])
        tickets: dict[int, int] = {}

        def arrive(number: int, update: RequestUpdate | Failed) -> None:
            if isinstance(update, GenerateOutput) and tickets.pop(number, None) is not None:
                self.admitted -= 1
            backlog.add(number, update)

        try:
            for number, request in enumerate(requests):
                tickets[number] = self._engine.submit(request, partial(self._relay.call, arrive, number))
                self.admitted += 1
            yield backlog.batches()
        finally:
            self.admitted -= len(tickets)
            while tickets:
                self._engine.cancel(tickets.popitem()[1])
