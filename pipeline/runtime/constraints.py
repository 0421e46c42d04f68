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
from pipeline.runtime.schema_rewrites import rewrite_schema
from pipeline.spec.base import Array
from pipeline.spec.work import GenerateRequest

# With flexible whitespace, a model whose logits favour a newline would write newlines for ever.
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL_TOKEN_PREFIX = b"\xff"  # llguidance's mark for a token that is not text


def json_rule(schema: dict[str, Any]) -> str:
    """Returns a JSON schema, as `rewrite_schema` leaves it, as the body of a Lark rule with fixed whitespace.

    The schema's own `x-guidance` is replaced, since it could switch checks off.
    """
    compiled_schema = rewrite_schema(schema) | {"x-guidance": _FIXED_SPACING}
    return f"%json {json.dumps(compiled_schema, ensure_ascii=False)}"


def schema_grammar(schema: dict[str, Any]) -> str:
    """Returns the llguidance grammar whose texts are the JSON values that a schema allows."""
    return LLMatcher.grammar_from_lark(f"start: {json_rule(schema)}")


def request_grammar(request: GenerateRequest) -> str | None:
    """Returns the grammar that a request's answer must follow: its own, or else its JSON schema's, or else None."""
    if request.grammar:
        return request.grammar
    schema = request.generation.json_schema
    return schema_grammar(json.loads(schema)) if schema else None


class _LlguidanceVocabulary:
    """A tokenizer in the form that llguidance's `TokenizerWrapper` reads.

    llguidance's own reader takes only a tokenizer.json, and treats every added token there as a special one.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        token_bytes = list(map(TokenBytes(tokenizer).of, range(vocab_size)))
        # llguidance gets an end token of its own, so that ours can be several, and differ from request to request.
        token_bytes.append(b"")
        self.eos_token_id = vocab_size
        self.tokens = [text or _SPECIAL_TOKEN_PREFIX + b"<[%d]>" % token for token, text in enumerate(token_bytes)]
        self._ids_by_bytes = {text: token for token, text in enumerate(self.tokens)}
        self._max_token_bytes = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Returns tokens that spell a text that a grammar forces: the tokenizer's own choice, if that is exact."""
        token_ids = self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        is_in_vocabulary = max(token_ids, default=0) < len(self.tokens)
        if is_in_vocabulary and b"".join(self.tokens[token] for token in token_ids) == text:
            return token_ids
        # The tokenizer put a space first, or normalized the text, or found a special token in it.
        return self._encode_by_longest_match(text)

    def _encode_by_longest_match(self, text: bytes) -> list[int]:
        """Returns the longest matching token at each place in turn, and stops early where no token matches."""
        token_ids = []
        start = 0
        while start < len(text):
            longest_stop = min(len(text), start + self._max_token_bytes)
            pieces = (text[start:stop] for stop in range(longest_stop, start, -1))
            piece = next(filter(self._ids_by_bytes.__contains__, pieces), None)
            if not piece:
                break
            token_ids.append(self._ids_by_bytes[piece])
            start += len(piece)
        return token_ids


@lru_cache(maxsize=2)
def llguidance_tokenizer(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """Returns llguidance's tokenizer for logits of this width. Making one takes some tenths of a second."""
    return LLTokenizer(TokenizerWrapper(_LlguidanceVocabulary(tokenizer, vocab_size)))


class GrammarMatcher:
    """One sequence's state in its grammar. An end token is allowed only where the text is complete."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer, end_ids: Collection[int]) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._vocab_size = tokenizer.eos_token  # llguidance's end token follows the model's last
        self._end_ids = sorted(token for token in end_ids if token < self._vocab_size)
        self.failed = False  # the grammar reached a dead end, so the text is incomplete

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _matcher=self._matcher.deep_copy())
        return other

    def allowed(self) -> Array:
        """Returns the tokens that may come next, as a bitmask: token t is bit t % 8 of byte t // 8."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        bitmask[self._vocab_size // 8] &= (1 << (self._vocab_size % 8)) - 1  # clears llguidance's own end token
        is_complete = self._matcher.is_accepting()
        for token in self._end_ids:
            bit = np.uint8(1 << (token % 8))
            if is_complete:
                bitmask[token // 8] |= bit
            else:
                bitmask[token // 8] &= ~bit
        num_bytes = -(-self._vocab_size // 8)
        return bitmask[:num_bytes]

    def accept_token(self, token: int) -> int:
        """Advances by a token. Returns the token, or an end token instead if the grammar is at a dead end.

        A dead end also sets `failed`, and is reported on stderr.
        """
        is_accepted = self._matcher.is_accepting() if token in self._end_ids else self._matcher.consume_token(token)
        if is_accepted:
            return token
        self.failed = True
        cause = _error_without_text(self._matcher.get_error())
        print(f"An answer was cut short, since its grammar could not go on: {cause}", file=sys.stderr, flush=True)
        return self._end_ids[0]


def _error_without_text(error: str) -> str:
    """Returns the start of an llguidance error. The rest may quote the answer, which must stay out of the log."""
    first_clause = re.split(r"[\n;{'\"]", error)[0]
    return ":".join(first_clause.split(":")[:2])
