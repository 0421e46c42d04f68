"""What both protocols share: a bounded queue before the engine, and answers that arrive in pieces."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from pipeline.backends import Submitter
from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.serve.clients import ClientRequests
from pipeline.spec.work import FinishReason, Generated, GenerateRequest, Likelihood, Partial, Update

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TextStream:
    """Gives out only text that no later token can change, and that cannot turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # How a token is decoded depends on those just before it, so a few that are settled stay in view.
        self._window: list[int] = []
        self._settled, self._settled_text = 0, ""
        self._in_bytes = False
        self._held = ""
        self.given = 0  # characters so far

    def add(self, tokens: Sequence[int]) -> str:
        text = self._held + "".join(map(self._decode, tokens))
        safe = len(text) - max((_overlap(text, stop) for stop in self._stops), default=0)
        self._held = text[safe:]
        self.given += safe
        return text[:safe]

    def _decode(self, token: int) -> str:
        self._window.append(token)
        # One bad byte makes some decoders replace a whole run of byte tokens, the good ones before it too.
        if _BYTE_TOKEN.fullmatch(self._tokenizer.token(token)):
            self._in_bytes = True
            return ""
        if self._in_bytes and not self._tokenizer.decode([token, token]):  # a special token does not end the run
            return ""
        self._in_bytes = False
        text = self._tokenizer.decode(self._window)
        if text.endswith("\ufffd"):
            return ""
        new = text[len(self._settled_text) :]
        if new.strip():  # decoders drop spaces at the start, so a window never begins with those alone
            del self._window[: self._settled]
            text = self._tokenizer.decode(self._window)
        self._settled, self._settled_text = len(self._window), text
        return new


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of the text that the stop string begins with."""
    return next((length for length in range(min(len(text), len(stop)), 0, -1) if text.endswith(stop[:length])), 0)


class Busy(Exception):
    """The same request may succeed later."""


class Piece(NamedTuple):
    """What one sequence has gained. Only its last piece has a finish reason."""

    number: int
    token_ids: tuple[int, ...]
    text: str
    likelihoods: tuple[Likelihood, ...]
    finish_reason: FinishReason | None = None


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
        return Piece(self._number, tokens, update.text[self._text.given :], likelihoods, update.finish_reason)


class Service:
    """Belongs to one event loop."""

    def __init__(self, clients: ClientRequests, engine: Submitter, max_queue: int) -> None:
        self.clients = clients
        self.admitted = 0  # sequences in the batch or waiting for it
        self._engine, self._max_queue = engine, max_queue

    def check_room(self, sequences: int) -> None:
        batch = self.clients.engine.limits.max_batch_size
        bounds = f"the engine's limits.max_batch_size={batch} and serve.max_queue={self._max_queue}"
        if sequences > batch + self._max_queue:
            raise Refused(f"The request has {sequences:,} sequences, more than {bounds} hold together. Split it.")
        if self.admitted + sequences > batch + self._max_queue:
            raise Busy(f"The server is full: {self.admitted:,} sequences are in hand, with {bounds}. Try again soon.")

    @contextmanager
    def generating(self, requests: Sequence[GenerateRequest]) -> Iterator[AsyncIterator[Piece]]:
        """Leaving the block frees the slot of whatever has not finished."""
        self.check_room(len(requests))
        loop, tokenizer = asyncio.get_running_loop(), self.clients.tokenizer
        updates: asyncio.Queue[tuple[int, Update | Failed]] = asyncio.Queue()
        sequences = [_Sequence(n, TextStream(tokenizer, request.generation.stop)) for n, request in enumerate(requests)]
        tickets: dict[int, int] = {}

        def sink(number: int, update: Update | Failed) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(updates.put_nowait, (number, update))

        async def pieces() -> AsyncIterator[Piece]:
            while tickets:
                number, update = await updates.get()
                if isinstance(update, Failed):
                    raise Failed(*update.args)
                assert isinstance(update, Partial | Generated)
                if isinstance(update, Generated):
                    del tickets[number]
                    self.admitted -= 1
                yield sequences[number].piece(update)

        try:
            for number, request in enumerate(requests):
                tickets[number] = self._engine.submit(request, partial(sink, number))
                self.admitted += 1
            yield pieces()
        finally:
            self.admitted -= len(tickets)
            for ticket in tickets.values():
                self._engine.cancel(ticket)
