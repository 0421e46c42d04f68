"""What both protocols share: a bounded queue before the engine, and answers that arrive in pieces."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from pipeline.backends import Submitter
from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer.decoding import Decoder, TextStream
from pipeline.serve.clients import ClientRequests
from pipeline.spec.work import FinishReason, Generated, GenerateRequest, Likelihood, Partial, Update


class Busy(Exception):
    """The same request may succeed later."""


class Piece(NamedTuple):
    """What one sequence has gained. Only its last piece has a finish reason, and the whole answer."""

    number: int
    token_ids: tuple[int, ...]
    text: str
    likelihoods: tuple[Likelihood, ...]
    finish_reason: FinishReason | None = None
    answer: Generated | None = None


class _Sequence:
    def __init__(self, number: int, text: TextStream) -> None:
        self._number, self._text = number, text
        self._tokens = self._likelihoods = 0

    def piece(self, update: Partial | Generated) -> Piece:
        if isinstance(update, Partial):
            self._tokens += len(update.token_ids)
            self._likelihoods += len(update.likelihoods)
            return Piece(self._number, update.token_ids, self._text.add(update.token_ids), update.likelihoods)
        tokens, likelihoods = update.token_ids[self._tokens :], update.likelihoods[self._likelihoods :]
        return Piece(self._number, tokens, update.text[self._text.given :], likelihoods, update.finish_reason, update)


class Service:
    """Belongs to one event loop."""

    def __init__(
        self, clients: ClientRequests, engine: Submitter, max_queue: int, replicas: Callable[[], int] = lambda: 1
    ) -> None:
        """`replicas` counts those that are still alive."""
        self.clients, self.replicas = clients, replicas
        self.admitted = 0  # sequences in a batch or waiting for one
        self._engine, self._max_queue = engine, max_queue

    @property
    def places(self) -> int:
        """In the batches."""
        return self.clients.engine.limits.max_batch_size * self.replicas()

    def check_room(self, sequences: int) -> None:
        batch, replicas = self.clients.engine.limits.max_batch_size, self.replicas()
        each = f" in each of {replicas} replicas" * (replicas > 1)
        bounds = f"the engine's limits.max_batch_size={batch}{each} and serve.max_queue={self._max_queue}"
        room = batch * max(replicas, 1) + self._max_queue  # with none left, the engine says why
        if sequences > room:
            raise Refused(f"The request has {sequences:,} sequences, more than {bounds} hold together. Split it.")
        if self.admitted + sequences > room:
            raise Busy(f"The server is full: {self.admitted:,} sequences are in hand, with {bounds}. Try again soon.")

    @contextmanager
    def generating(self, requests: Sequence[GenerateRequest]) -> Iterator[AsyncIterator[Piece]]:
        """A place is freed when the engine is done with it, read or not. Leaving the block frees the others."""
        self.check_room(len(requests))
        loop, tokenizer = asyncio.get_running_loop(), self.clients.tokenizer
        updates: asyncio.Queue[tuple[int, Update | Failed]] = asyncio.Queue()
        streams = (TextStream(Decoder.of(request, tokenizer), request.generation.stop) for request in requests)
        sequences = [_Sequence(number, stream) for number, stream in enumerate(streams)]
        tickets: dict[int, int] = {}

        def arrive(number: int, update: Update | Failed) -> None:
            if isinstance(update, Generated) and tickets.pop(number, None) is not None:
                self.admitted -= 1
            updates.put_nowait((number, update))

        def sink(number: int, update: Update | Failed) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrive, number, update)

        async def pieces() -> AsyncIterator[Piece]:
            while tickets or not updates.empty():
                number, update = await updates.get()
                if isinstance(update, Failed):
                    raise type(update)(*update.args)
                assert isinstance(update, Partial | Generated)
                yield sequences[number].piece(update)

        try:
            for number, request in enumerate(requests):
                tickets[number] = self._engine.submit(request, partial(sink, number))
                self.admitted += 1
            yield pieces()
        finally:
            self.admitted -= len(tickets)
            while tickets:
                self._engine.cancel(tickets.popitem()[1])
