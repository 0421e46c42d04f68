"""Constrained decoding: llguidance says which tokens a grammar allows next."""

import json
import re
import sys
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.spelling import TokenBytes
from pipeline.runtime.schema_rewrites import rewritten
from pipeline.spec.base import Array
from pipeline.spec.work import GenerateRequest

# Fixed spacing: logits that favour a line end would never leave free whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # llguidance's mark for a token that is no text


def json_rule(schema: dict[str, Any]) -> str:
    """A schema as the body of a Lark rule. Its own `x-guidance`, which could switch checks off, is replaced."""
    return f"%json {json.dumps(rewritten(schema) | {'x-guidance': _SPACING}, ensure_ascii=False)}"


def schema_grammar(schema: dict[str, Any]) -> str:
    return LLMatcher.grammar_from_lark(f"start: {json_rule(schema)}")


def request_grammar(request: GenerateRequest) -> str | None:
    schema = request.generation.json_schema
    return request.grammar or (schema and schema_grammar(json.loads(schema)))


class _Vocabulary:
    """What llguidance asks of a tokenizer. Its own reader takes only a tokenizer.json, and every added token there
    for a special one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        spelt = map(TokenBytes(tokenizer).of, range(size))
        # One more token is llguidance's end, so that ours can be several, and differ from request to request.
        self.tokens = [text or _SPECIAL + b"<[%d]>" % token for token, text in enumerate([*spelt, b""])]
        self.eos_token_id = size
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that a grammar forces: the usual ones, unless they spell something else."""
        usual = self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        if max(usual, default=0) < len(self.tokens) and b"".join(self.tokens[token] for token in usual) == text:
            return usual
        tokens, start = [], 0
        while start < len(text):  # a space was put first, or the text was normalized or spells a special token
            pieces = (text[start:stop] for stop in range(min(len(text), start + self._longest), start, -1))
            if not (piece := next(filter(self._ids.__contains__, pieces), None)):
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens


@lru_cache(maxsize=2)
def llguidance_tokenizer(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    """For logits of this width. It takes some tenths of a second."""
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size)))


class GrammarMatcher:
    """One sequence's place in its grammar. An end token is allowed only where the text is whole."""

    def __init__(self, grammar: str, tokens: LLTokenizer, end_ids: Collection[int]) -> None:
        self._matcher = LLMatcher(tokens, grammar, log_level=0)
        self._vocab_size = tokens.eos_token
        self._end_ids = sorted(end for end in end_ids if end < self._vocab_size)
        self.broken = False  # llguidance gave up, so the text is not to be taken as whole

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _matcher=self._matcher.deep_copy())
        return other

    def allowed(self) -> Array:
        """Returns the tokens that may come next, as a mask: token t is bit t % 8 of byte t // 8."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        mask[self._vocab_size // 8] &= (1 << self._vocab_size % 8) - 1  # without llguidance's own end token
        accepting = self._matcher.is_accepting()
        for token in self._end_ids:
            bit = np.uint8(1 << token % 8)
            mask[token // 8] = mask[token // 8] | bit if accepting else mask[token // 8] & ~bit
        return mask[: -(-self._vocab_size // 8)]

    def accept_token(self, token: int) -> int:
        """Returns the token, or an end token in its place if the grammar can go no further."""
        if self._matcher.is_accepting() if token in self._end_ids else self._matcher.consume_token(token):
            return token
        self.broken = True
        cause = ":".join(re.split(r"[\n;{'\"]", self._matcher.get_error())[0].split(":")[:2])  # the rest may quote text
        print(f"An answer was cut short, since its grammar could not go on: {cause}", file=sys.stderr, flush=True)
        return self._end_ids[0]
