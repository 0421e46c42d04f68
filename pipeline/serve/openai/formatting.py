"""The interface between a route and the code that sends its response."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from pipeline.serve.async_engine import AsyncEngine, SequenceOutput
from pipeline.serve.openai.errors import ErrorInfo
from pipeline.serve.openai.protocol import Json
from pipeline.serve.openai.token_text import TokenRenderer
from pipeline.spec.work import GenerateRequest


class ServedModel(NamedTuple):
    """What a route needs to prepare a request and to format its response."""

    name: str
    engine: AsyncEngine
    token_renderer: TokenRenderer


@dataclass
class TokenUsage:
    """The token counts of one HTTP request. The access log has these fields under the same names."""

    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    guessed_tokens: int = 0  # draft tokens that speculation proposed
    accepted_tokens: int = 0  # draft tokens that were accepted
    preemptions: int = 0


class OutputFormatter(ABC):
    """Formats the engine's outputs for one HTTP request, as a whole response or as server-sent events.

    The outputs are counted in `usage` as they are formatted.
    """

    def __init__(self, num_prompt_tokens: int, choices_per_prompt: int = 1) -> None:
        self.usage = TokenUsage(num_prompt_tokens)
        self._choices_per_prompt = choices_per_prompt

    @abstractmethod
    def format_response(self, outputs: Sequence[SequenceOutput]) -> Json:
        """Returns the body of a response that is not streamed, given the one output of each sequence."""

    def format_stream_start(self) -> bytes:
        """Returns the events that come before the first output."""
        return b""

    @abstractmethod
    def format_stream_output(self, output: SequenceOutput) -> bytes:
        """Returns the events for one output."""

    @abstractmethod
    def format_stream_end(self) -> bytes:
        """Returns the events that end a stream that succeeded."""

    @abstractmethod
    def format_stream_error(self, error: ErrorInfo) -> bytes:
        """Returns the events that end a stream that failed."""

    def _add_to_usage(self, output: SequenceOutput) -> None:
        """Adds an output's counts to `usage`. A prompt's cached tokens count once, however many choices it has."""
        self.usage.output_tokens += len(output.token_ids)
        final = output.final
        if final is None:
            return

        if output.sequence_index % self._choices_per_prompt == 0:
            self.usage.cached_tokens += final.cached_tokens
        self.usage.guessed_tokens += final.num_draft_tokens
        self.usage.accepted_tokens += final.num_accepted_tokens
        self.usage.preemptions += final.preemptions


class PreparedRequest(NamedTuple):
    """A validated HTTP request: the sequences to generate, and the formatter for their outputs."""

    requests: Sequence[GenerateRequest]
    formatter: OutputFormatter
    stream: bool


def encode_event(content: Json) -> bytes:
    """Returns one server-sent event."""
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def random_id(prefix: str) -> str:
    """Returns the prefix followed directly by 24 random hex digits."""
    return prefix + secrets.token_hex(12)
