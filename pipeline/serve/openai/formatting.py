"""What a client is told, whatever the route."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.errors import Error
from pipeline.serve.openai.protocol import Json
from pipeline.spec.work import GenerateRequest


@dataclass
class Usage:
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Reply(ABC):
    """Either `whole`, or the events of a stream. Each prompt has `n` requests, and is counted once."""

    def __init__(self, requests: Sequence[GenerateRequest], *, streamed: bool, n: int = 1) -> None:
        self.requests, self.streamed, self._n = requests, streamed, n
        self.usage = Usage(sum(len(request.token_ids) for request in requests[::n]))

    def count(self, piece: SequenceOutput) -> None:
        self.usage.output_tokens += len(piece.token_ids)
        if answer := piece.answer:
            self.usage.cached_tokens += 0 if piece.number % self._n else answer.cached_tokens
            self.usage.guessed_tokens += answer.num_draft_tokens
            self.usage.accepted_tokens += answer.num_accepted_tokens
            self.usage.preemptions += answer.preemptions

    @abstractmethod
    def whole(self, answers: Sequence[SequenceOutput]) -> Json: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, piece: SequenceOutput) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: Error) -> bytes:
        """In place of `closing`."""


def event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
