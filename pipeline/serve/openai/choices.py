"""What the two completion routes share: a list of choices. A whole answer is one piece, so streams share this code."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.errors import Error
from pipeline.serve.openai.formatting import Reply, Usage, event
from pipeline.serve.openai.protocol import Decoding, Json, StreamOptions, add_format
from pipeline.serve.options import GUIDE_FIELDS
from pipeline.serve.preprocessing import sibling, unsupported
from pipeline.spec.work import GenerateRequest

Alternatives = Annotated[int, Meta(ge=0, le=20)]
_DONE = b"data: [DONE]\n\n"


class ChoicesBody(Decoding, kw_only=True):
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: Json | None = None
    return_token_ids: bool = False

    def settings(self) -> Json:
        settings = super().settings() | {"n": self.n}
        if self.response_format is not None:
            add_format(settings, self.response_format, "response_format")
        return settings

    def is_plain(self) -> bool:
        has_grammar = self.response_format or any(getattr(self, name) is not None for name in GUIDE_FIELDS)
        return self.n == 1 and not has_grammar

    def siblings(self, request: GenerateRequest) -> list[GenerateRequest]:
        """The `n` requests for one prompt."""
        if self.n > 1 and request.generation.num_beams > 1:
            cause = f"n={self.n} is not supported with beam search, which gives only its best beam"
            raise unsupported("n", f"{cause}. Drop one.")
        return [replace(request, stream=self.stream, generation=sibling(request.generation, n)) for n in range(self.n)]


class ChoicesReply(Reply):
    def __init__(self, body: ChoicesBody, requests: Sequence[GenerateRequest], head: Json) -> None:
        super().__init__(requests, streamed=body.stream, n=body.n)
        self._body, self._head = body, head | {"created": int(time.time())}
        self._output_tokens: dict[int, int] = {}  # of each choice that has begun

    def whole(self, answers: Sequence[SequenceOutput]) -> Json:
        return self._envelope(list(map(self.choice, answers)), self.usage)

    def events(self, piece: SequenceOutput) -> bytes:
        choice, options, usage = self.choice(piece), self._body.stream_options, None
        if options.include_usage and options.continuous_usage_stats:  # of this choice alone, as in vLLM
            cached = piece.answer.cached_tokens if piece.answer else 0
            usage = Usage(len(self.requests[piece.number].token_ids), self._output_tokens[piece.number], cached)
        return event(self._envelope([choice], usage))

    def closing(self) -> bytes:
        return event(self._envelope([], self.usage)) + _DONE if self._body.stream_options.include_usage else _DONE

    def failure(self, error: Error) -> bytes:
        return event(error.body()) + _DONE

    def _envelope(self, choices: Sequence[Json], usage: Usage | None) -> Json:
        counts = usage and {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return self._head | {"choices": choices, "usage": counts}

    def choice(self, piece: SequenceOutput) -> Json:
        prompt, first = self.requests[piece.number].token_ids, piece.number not in self._output_tokens
        self._output_tokens[piece.number] = self._output_tokens.get(piece.number, 0) + len(piece.token_ids)
        self.count(piece)
        choice: Json = {"index": piece.number, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._body.return_token_ids:
            choice |= {"token_ids": piece.token_ids} | ({"prompt_token_ids": prompt} if first else {})
        return choice | self._said(piece, first)

    @abstractmethod
    def _said(self, piece: SequenceOutput, first: bool) -> Json:
        """The fields of a choice in which the routes differ."""
