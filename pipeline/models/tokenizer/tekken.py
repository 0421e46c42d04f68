"""Mistral's tekken.json: converted to a tokenizer.json, with the chat format that mistral-common has in code."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import msgspec

from pipeline.errors import Refused
from pipeline.models.tokenizer import NO_ARGS, continues_final_message
from pipeline.models.tokenizer.ranks import tokenizer_json_from_ranks
from pipeline.models.tokenizer.standard import StandardTokenizer
from pipeline.spec.base import Frozen
from pipeline.spec.work import Chat, TemplateArgs

# The special tokens of the early files, which list none.
_DEFAULT_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13")
_NEEDS_TEMPLATE = "Put the model's chat_template.jinja beside tekken.json"


class _TekkenConfig(Frozen, frozen=True):
    """The `config` object of tekken.json."""

    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _TekkenToken(Frozen, frozen=True):
    """An entry of tekken.json's `vocab`."""

    token_bytes: bytes


class _TekkenSpecialToken(Frozen, frozen=True):
    """An entry of tekken.json's `special_tokens`."""

    token_str: str


class _TekkenFile(Frozen, frozen=True):
    """The parts of tekken.json that are read."""

    config: _TekkenConfig
    vocab: list[_TekkenToken]  # the tokens in the order of their ranks
    special_tokens: list[_TekkenSpecialToken] | None = None


class _TekkenTurn(NamedTuple):
    """One turn of the built-in chat format."""

    role: str
    text: str


def convert(text: str) -> tuple[str, dict[str, str]]:
    """Returns a tekken.json as the text of a tokenizer.json, and the entries of that tokenizer's config."""
    file = msgspec.json.decode(text, type=_TekkenFile)
    config = file.config

    special = [token.token_str for token in file.special_tokens or ()] or _DEFAULT_SPECIAL_TOKENS.split()
    special += [f"<SPECIAL_{rank}>" for rank in range(len(special), config.default_num_special_tokens)]
    special_ids = {token: token_id for token_id, token in enumerate(special)}

    vocab = file.vocab[: config.default_vocab_size - len(special)]
    ranks = {token.token_bytes: token_id for token_id, token in enumerate(vocab, len(special))}
    tokenizer_json = tokenizer_json_from_ranks(ranks, special_ids, config.pattern, ["<s>"])
    return tokenizer_json, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tekken": config.version}


class TekkenTokenizer(StandardTokenizer):
    """Mistral's tokenizer. Text that spells a special token stays text, unless a Jinja template has printed it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.has_chat = True
        self._backend.encode_special_tokens = True
        self._special_ids = self.special_ids()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._special_ids))})")

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        if self.templates:
            return super().chat_text(chat, args)
        return "".join(self._built_in_segments(chat, args))

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        if self.templates:
            escaped_segments = self._splitter.split(self._escaped_text(chat, args))
            segments = [self._controls.unescape(segment) for segment in escaped_segments]
        else:
            segments = self._built_in_segments(chat, args)
            if continues_final_message(args):
                segments.pop()  # the token that closes the last message

        ids: list[int] = []
        for index, segment in enumerate(segments):
            if index % 2:
                ids.append(self._special_ids[segment])
            else:
                ids += self.encode(segment, add_special_tokens=False)
        return ids

    def _built_in_segments(self, chat: Chat, args: TemplateArgs) -> list[str]:
        """Returns the chat in mistral-common's format, as a list that alternates between text and special tokens.

        Raises Refused for tools, an unknown role, or a version whose format is not built in.
        """
        version = self.config["tekken"]
        if version not in _CHAT_VERSIONS:
            raise Refused(f"The chat format of tekken.json {version} is not built in. {_NEEDS_TEMPLATE}.")
        if args.get("tools") or any(message.tool_calls for message in chat):
            raise Refused(f"The built-in chat format of tekken.json has no tools. {_NEEDS_TEMPLATE}.")

        turns = _merge_into_turns(chat)
        turns = _with_system_in_last_user_turn(turns) if version == "v3" else _with_opening_turn(turns)
        segments = ["", "<s>"]
        for role, text in turns:
            match role:
                case "system":
                    segments += ["", "[SYSTEM_PROMPT]", text, "[/SYSTEM_PROMPT]"]
                case "user":
                    segments += ["", "[INST]", text, "[/INST]"]
                case "assistant":
                    segments += [text.rstrip(" "), "</s>"]
                case _:
                    raise Refused(f"The built-in chat format has no {role[:40]} role. {_NEEDS_TEMPLATE}.")
        return segments


def _merge_into_turns(chat: Chat) -> list[_TekkenTurn]:
    """Returns the chat's turns. Consecutive messages of one role are one turn, unless they are system messages."""
    turns = []
    for role, messages in groupby(chat, lambda message: "system" if message.is_system else message.role):
        texts = [message.content for message in messages]
        if role == "system":
            turns += [_TekkenTurn(role, text) for text in texts]
        else:
            turns.append(_TekkenTurn(role, "\n\n".join(filter(None, texts))))
    return turns


def _with_opening_turn(turns: list[_TekkenTurn]) -> list[_TekkenTurn]:
    """Returns the turns, after an empty user turn if there are none or the assistant's is first."""
    if not turns or turns[0].role == "assistant":
        return [_TekkenTurn("user", ""), *turns]
    return turns


def _with_system_in_last_user_turn(turns: list[_TekkenTurn]) -> list[_TekkenTurn]:
    """Returns the turns as version 3 has them, where system messages are only a prefix of the last user turn."""
    system_texts = [turn.text for turn in turns if turn.role == "system" and turn.text]
    turns = _with_opening_turn([turn for turn in turns if turn.role != "system"])
    last = max(index for index, turn in enumerate(turns) if turn.role == "user")
    turns[last] = _TekkenTurn("user", "\n\n".join([*system_texts, turns[last].text]))
    return turns
