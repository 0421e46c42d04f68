"""Answers and errors in the protocol's forms. A whole answer is one piece, so streams share this code."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import Response
from msgspec.structs import replace
from starlette.exceptions import HTTPException

from pipeline.errors import Failed, Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.decoding import Decoder, TextStream
from pipeline.serve.openai.requests import Body, ChatBody, Choice
from pipeline.serve.service import Busy, Piece
from pipeline.spec.work import Likelihood

Json = dict[str, Any]
HANDLED = (Refused, Busy, Failed, HTTPException)
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Spelling:
    """How a token is shown beside its probability."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Decoded after another, since a first token loses its leading space.
        self._anchor = tokenizer.encode("a", framed=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def text(self, token: int) -> str | None:
        """None for a special token, or for part of a character."""
        text = self.tokenizer.decode([*self._anchor, token])[self._anchor_length :]
        return text if text and "\ufffd" not in text else None

    def name(self, token: int) -> str:
        return self.text(token) or self.tokenizer.token(token)


class Reply:
    def __init__(self, body: Body, choices: Sequence[Choice], model: str, spelling: Spelling) -> None:
        self._body, self._choices, self._spelling = body, choices, spelling
        self._chat = isinstance(body, ChatBody)
        kind = "text_completion" if not self._chat else "chat.completion.chunk" if body.stream else "chat.completion"
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._offsets: dict[int, TextStream] = {}  # of each choice that has begun
        self._unechoed = {n: list[int]() for n, choice in enumerate(choices) if choice.echoed is not None}
        self.prompt_tokens = sum(len(choice.request.token_ids) for choice in choices[:: body.n])
        self.completion_tokens = 0

    def envelope(self, choices: Sequence[Json], *, usage: bool) -> Json:
        counts = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return self._head | {"choices": choices, "usage": counts if usage else None}

    def choice(self, piece: Piece) -> Json:
        asked, first = self._choices[piece.number], piece.number not in self._offsets
        if first:
            counted = replace(asked.request, continues_text=False) if asked.request.score_prompt else asked.request
            self._offsets[piece.number] = TextStream(Decoder.of(counted, self._spelling.tokenizer))
        if asked.prompt_only:
            piece = Piece(piece.number, (), "", piece.likelihoods[:-1], "length")
        self.completion_tokens += len(piece.token_ids)
        choice: Json = {"index": piece.number, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._chat:
            role = {"role": "assistant"} if first else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": piece.text}
        else:
            choice["text"] = self._echo(asked, piece) + piece.text
        if asked.request.logprobs is not None:
            prompt = asked.request.token_ids if first and asked.request.score_prompt else ()
            choice["logprobs"] = self._chat_logprobs(piece) if self._chat else self._logprobs(piece, prompt)
        if self._body.return_token_ids:
            choice |= {"token_ids": piece.token_ids} | ({"prompt_token_ids": asked.request.token_ids} if first else {})
        return choice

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

    def _chat_logprobs(self, piece: Piece) -> Json:
        content = [
            self._entry(token, known.logprob) | {"top_logprobs": [self._entry(*other) for other in known.top]}
            for token, known in zip(piece.token_ids, piece.likelihoods, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spelling.text(token)
        return {"token": self._spelling.name(token), "logprob": logprob, "bytes": list(text.encode()) if text else None}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


def described(error: Exception) -> tuple[dict[str, Any], int]:
    """The body and the status."""
    match error:
        case Refused():
            status, message = 400, " ".join(error.problems)
        case Busy():
            status, message = 429, str(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:  # its own words name processes and files, which are the operator's business
            status, message = 500, "The engine has failed, and the server is stopping."
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}, status
