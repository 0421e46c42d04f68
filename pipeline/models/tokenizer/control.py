"""Encodes a control token that a chat message spells, such as <|im_end|>, as plain text and not as that token.

Each such spelling is replaced by a placeholder before the template is rendered. Whatever control tokens the rendered
text then has are the template's own, and the placeholders are encoded as the plain text that they stand for.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

import tokenizers
from msgspec.structs import replace

from pipeline.spec.work import Chat, Message, TemplateArgs

_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|｜].+[|｜]>")  # noqa: RUF001
# The markers of reasoning and of tool calls, which a model writes within its own turn.
_WITHIN_A_TURN = re.compile(r"think|thought|tool.?(call|sep)|\[args\]|arg_(key|value)|call_id|python_tag", re.I)
# Placeholders are digits, which survive a template's `tojson`, `upper` and `trim`.
_PLACEHOLDER_PREFIX = str(10**29 + secrets.randbelow(10**29))
_PLACEHOLDER = re.compile(_PLACEHOLDER_PREFIX + r"(\d{7})")


def is_control(token: str, special: bool, template: str = "") -> bool:
    """Returns whether an added token structures a chat. Many that do, like Qwen3's <think>, are not marked special.

    `template` is the chat template's source. A token in brackets counts if that source mentions the token.
    """
    if special or _BARRED.fullmatch(token):
        return True
    return bool(_BRACKETED.fullmatch(token)) and token in template


class ControlTokens:
    """A tokenizer's control tokens, and a placeholder for each."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted(filter(None, tokens))
        self.pattern = re.compile(_trie_pattern(self.tokens) or "(?!)")  # (?!) never matches
        self._placeholders = {token: f"{_PLACEHOLDER_PREFIX}{index:07}" for index, token in enumerate(self.tokens)}
        self._within_a_turn = frozenset(filter(_WITHIN_A_TURN.search, self.tokens))

    def escape_chat(self, chat: Chat) -> Chat:
        """Returns the chat with a placeholder for each control token that its messages spell.

        The content of an assistant's message keeps its markers of reasoning and of tool calls.
        """
        return tuple(map(self._escape_message, chat))

    def escape_args(self, args: TemplateArgs) -> TemplateArgs:
        """Returns the arguments with tools and documents escaped. The others may name a token on purpose."""
        texts = {name: value for name, value in args.items() if name.endswith(("tools", "documents"))}
        return {**args, **self._escape(texts)}

    def escaped_in(self, text: str) -> set[str]:
        """Returns the control tokens for which the text has placeholders."""
        return {self.tokens[int(index)] for index in _PLACEHOLDER.findall(text)}

    def unescape(self, text: str) -> str:
        """Returns the text with each placeholder replaced by the token that it stands for."""
        return _PLACEHOLDER.sub(lambda match: self.tokens[int(match[1])], text)

    def _escape_message(self, message: Message) -> Message:
        """Returns the message with its fields escaped, except for an assistant's markers of reasoning and tools."""
        # An earlier answer keeps its <think> and <tool_call>: the model wrote those tokens, and templates parse them.
        kept_in_content = self._within_a_turn if message.role == "assistant" else ()
        escaped = {}
        for name in message.__struct_fields__:
            value = getattr(message, name)
            if value:
                escaped[name] = self._escape(value, kept_in_content if name == "content" else ())
        return replace(message, **escaped)

    def _escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Returns a JSON value with every string in it escaped. If the value is a string, the `kept` tokens stay."""
        if isinstance(value, str):
            return self.pattern.sub(lambda match: match[0] if match[0] in kept else self._placeholders[match[0]], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        if isinstance(value, tuple):
            return tuple(map(self._escape, value))
        return value


class EscapedEncoder:
    """Encodes a rendered chat that has placeholders.

    It is a second tokenizer on the same vocabulary, which knows each control token only by a secret alias. So the
    whole chat is encoded in one call, and spaces and word boundaries come out as they do in any other chat.
    """

    def __init__(self, backend: tokenizers.Tokenizer, controls: ControlTokens) -> None:
        self._backend = backend
        self._controls = controls
        self._aliased = tokenizers.Tokenizer(backend.model)  # shared, not copied
        self._aliased.normalizer = backend.normalizer
        self._aliased.pre_tokenizer = backend.pre_tokenizer
        self._aliased.encode_special_tokens = backend.encode_special_tokens

        secret = secrets.token_hex(16)
        self._aliases = {token: f"<{secret}:{index}>" for index, token in enumerate(controls.tokens)}
        added = {token_id: self._under_alias(token) for token_id, token in backend.get_added_tokens_decoder().items()}
        self._aliased.add_tokens(list(added.values()))
        self._real_ids = {self._aliased.token_to_id(token.content): token_id for token_id, token in added.items()}

    def encode(self, escaped: str) -> list[int]:
        """Returns the ids of a rendered chat, with each placeholder encoded as the plain text that it stands for."""
        aliased = self._controls.pattern.sub(lambda match: self._aliases[match[0]], escaped)
        text = self._controls.unescape(aliased)

        # Some vocabularies can also reach a control token by merging its characters.
        model = self._backend.model
        quoted_tokens = {model.token_to_id(token): token for token in self._controls.escaped_in(escaped)}
        ids: list[int] = []
        for token_id in self._aliased.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token_id in quoted_tokens:
                ids += [piece.id for char in quoted_tokens[token_id] for piece in model.tokenize(char)]
            else:
                ids.append(self._real_ids.get(token_id, token_id))
        return ids

    def _under_alias(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        """Returns a control token renamed to its alias, and any other added token unchanged."""
        if token.content not in self._aliases:
            return token
        alias = self._aliases[token.content]
        return tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def _trie_pattern(words: list[str]) -> str:
    """Returns a pattern that matches the longest of these sorted words. It is a trie, as there may be thousands."""
    branches = []
    for first, group in groupby(filter(None, words), lambda word: word[0]):
        branches.append(re.escape(first) + _trie_pattern([word[1:] for word in group]))
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
