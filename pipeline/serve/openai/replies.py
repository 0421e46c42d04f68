"""Answers in the forms of the two completion routes. A whole answer is one piece, so streams share this code."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.models.tokenizer.decoding import Decoder, TextStream
from pipeline.serve.openai.errors import Error
from pipeline.serve.openai.requests import Body, Choice
from pipeline.serve.openai.spelling import Spelling
from pipeline.serve.service import Piece
from pipeline.spec.work import Likelihood

Json = dict[str, Any]
_DONE = b"data: [DONE]\n\n"


@dataclass
class Usage:
    prompt_tokens: int
    output_tokens: int = 0


class Reply(ABC):
    """What a client is told: either `whole`, or the events of a stream."""

    def __init__(self, choices: Sequence[Choice], *, streamed: bool, n: int = 1) -> None:
        self.requests, self.streamed = [choice.request for choice in choices], streamed
        self.usage = Usage(sum(len(request.token_ids) for request in self.requests[::n]))

    def count(self, piece: Piece) -> None:
        self.usage.output_tokens += len(piece.token_ids)

    @abstractmethod
    def whole(self, answers: Sequence[Piece]) -> Json: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, piece: Piece) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: Error) -> bytes:
        """In place of `closing`."""


def event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class _ChoicesReply(Reply):
    def __init__(self, body: Body, choices: Sequence[Choice], spelling: Spelling, head: Json) -> None:
        super().__init__(choices, streamed=body.stream, n=body.n)
        self._body, self._choices, self._spelling = body, choices, spelling
        self._head = head | {"created": int(time.time())}
        self._begun: set[int] = set()

    def whole(self, answers: Sequence[Piece]) -> Json:
        return self._envelope(list(map(self.choice, answers)), usage=True)

    def events(self, piece: Piece) -> bytes:
        return event(self._envelope([self.choice(piece)], usage=False))

    def closing(self) -> bytes:
        return event(self._envelope([], usage=True)) + _DONE if self._body.stream_options.include_usage else _DONE

    def failure(self, error: Error) -> bytes:
        return event(error.body()) + _DONE

    def _envelope(self, choices: Sequence[Json], *, usage: bool) -> Json:
        counts = {
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.output_tokens,
            "total_tokens": self.usage.prompt_tokens + self.usage.output_tokens,
        }
        return self._head | {"choices": choices, "usage": counts if usage else None}

    def choice(self, piece: Piece) -> Json:
        asked, first = self._choices[piece.number], piece.number not in self._begun
        self._begun.add(piece.number)
        if asked.prompt_only:
            piece = piece._replace(token_ids=(), text="", likelihoods=piece.likelihoods[:-1], finish_reason="length")
        self.count(piece)
        choice: Json = {"index": piece.number, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._body.return_token_ids:
            choice |= {"token_ids": piece.token_ids} | ({"prompt_token_ids": asked.request.token_ids} if first else {})
        return choice | self._said(asked, piece, first)

    @abstractmethod
    def _said(self, asked: Choice, piece: Piece, first: bool) -> Json:
        """The fields of a choice in which the routes differ."""


class CompletionReply(_ChoicesReply):
    def __init__(self, body: Body, choices: Sequence[Choice], model: str, spelling: Spelling) -> None:
        super().__init__(body, choices, spelling, {"id": new_id("cmpl-"), "object": "text_completion", "model": model})
        self._offsets: dict[int, TextStream] = {}
        self._unechoed = {n: list[int]() for n, choice in enumerate(choices) if choice.echoed is not None}

    def _said(self, asked: Choice, piece: Piece, first: bool) -> Json:
        request, said = asked.request, {"text": self._echo(asked, piece) + piece.text}
        if request.logprobs is None:
            return said
        if first:
            counted = replace(request, continues_text=False) if request.score_prompt else request
            self._offsets[piece.number] = TextStream(Decoder.of(counted, self._spelling.tokenizer))
        return said | {"logprobs": self._logprobs(piece, request.token_ids if first and request.score_prompt else ())}

    def _echo(self, asked: Choice, piece: Piece) -> str:
        """Token ids may end inside a character, so their text waits for the answer's first."""
        if (tokens := self._unechoed.get(piece.number)) is None:
            return ""
        tokens += piece.token_ids
        if isinstance(asked.echoed, list) and not (piece.text or piece.finish_reason):
            return ""
        del self._unechoed[piece.number]
        if isinstance(asked.echoed, str):
            return asked.echoed
        return Decoder.of(asked.request, self._spelling.tokenizer).parted(asked.request.token_ids, tokens)[0]

    def _logprobs(self, piece: Piece, prompt: Sequence[int]) -> Json:
        tokens = [*prompt, *piece.token_ids]
        likelihoods: list[Likelihood | None] = [*([None] if prompt else []), *piece.likelihoods]
        text, offsets = self._offsets[piece.number], []
        for token in tokens:
            offsets.append(text.given)
            text.add([token])
        return {
            "tokens": list(map(self._spelling.name, tokens)),
            "token_logprobs": [known.logprob if known else None for known in likelihoods],
            "top_logprobs": [self._top(*pair) for pair in zip(tokens, likelihoods, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, known: Likelihood | None) -> dict[str, float] | None:
        """The alternatives and the token itself. Of two that are spelt alike, the likelier stays."""
        if known is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in (*known.top, (token, known.logprob)):
            top.setdefault(self._spelling.name(other), logprob)
        return top


class ChatReply(_ChoicesReply):
    def __init__(self, body: Body, choices: Sequence[Choice], model: str, spelling: Spelling) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, choices, spelling, {"id": new_id("chatcmpl-"), "object": kind, "model": model})

    def _said(self, asked: Choice, piece: Piece, first: bool) -> Json:
        message = ({"role": "assistant"} if first else {}) | {"content": piece.text}
        said: Json = {"delta" if self.streamed else "message": message}
        if asked.request.logprobs is not None:
            said["logprobs"] = {"content": logprob_entries(piece, self._spelling, first=first)}
        return said


def logprob_entries(piece: Piece, spelling: Spelling, *, first: bool) -> list[Json]:
    def entry(token: int, logprob: float, place: int) -> Json:
        data = spelling.utf8(token, first=first and not place)
        if data is None:
            return {"token": spelling.name(token), "logprob": logprob, "bytes": None}
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

    return [
        entry(token, known.logprob, place) | {"top_logprobs": [entry(*other, place) for other in known.top]}
        for place, (token, known) in enumerate(zip(piece.token_ids, piece.likelihoods, strict=True))
    ]
