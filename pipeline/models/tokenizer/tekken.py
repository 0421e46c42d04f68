"""Mistral's tekken.json: converted to a tokenizer.json, with the chat format that mistral-common has in code."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby

import msgspec

from pipeline.errors import Refused
from pipeline.models.tokenizer import NO_ARGS, continues_final_message
from pipeline.models.tokenizer.ranks import from_ranks
from pipeline.models.tokenizer.standard import StandardTokenizer
from pipeline.spec.base import Frozen
from pipeline.spec.work import Chat, TemplateArgs

# Those of the files that list none.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_CHAT_VERSIONS = ("v3", "v7", "v11", "v13")
_NEEDS_TEMPLATE = "Put the model's chat_template.jinja beside tekken.json"


class _Config(Frozen, frozen=True):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Piece(Frozen, frozen=True):
    token_bytes: bytes


class _Special(Frozen, frozen=True):
    token_str: str


class _File(Frozen, frozen=True):
    config: _Config
    vocab: list[_Piece]  # in the order of their ranks
    special_tokens: list[_Special] | None = None


def convert(text: str) -> tuple[str, dict[str, str]]:
    """The tokenizer.json, and the entries of its config."""
    file = msgspec.json.decode(text, type=_File)
    config = file.config
    special = [each.token_str for each in file.special_tokens or ()] or _FIRST_SPECIAL_TOKENS.split()
    special += [f"<SPECIAL_{rank}>" for rank in range(len(special), config.default_num_special_tokens)]
    kept = file.vocab[: config.default_vocab_size - len(special)]
    ids = {piece.token_bytes: token_id for token_id, piece in enumerate(kept, len(special))}
    made = from_ranks(ids, {token: token_id for token_id, token in enumerate(special)}, config.pattern, ["<s>"])
    return made, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tekken": config.version}


class Tekken(StandardTokenizer):
    """Text that spells a special token stays text, unless a Jinja template has printed it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._backend.encode_special_tokens = self.has_chat = True
        self._special = self.special_ids()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._special))})")

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        return super().chat_text(chat, args) if self.templates else "".join(self._parts(chat, args))

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        if self.templates:
            parts = list(map(self._controls.unescape, self._splitter.split(self._escaped_text(chat, args))))
        else:
            parts = list(self._parts(chat, args))
            if continues_final_message(args):
                parts.pop()  # the token that closes the last message
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += [self._special[part]] if index % 2 else self.encode(part, add_special_tokens=False)
        return ids

    def _parts(self, chat: Chat, args: TemplateArgs) -> Iterator[str]:
        """Text and special tokens, by turns."""
        if (version := self.config["tekken"]) not in _CHAT_VERSIONS:
            raise Refused(f"The chat format of tekken.json {version} is not built in. {_NEEDS_TEMPLATE}.")
        if args.get("tools") or any(message.tool_calls for message in chat):
            raise Refused(f"The built-in chat format of tekken.json has no tools. {_NEEDS_TEMPLATE}.")
        turns = _turns(chat)
        if version == "v3":  # it has no place for a system message but before the user's last
            system = [text for role, text in turns if role == "system" and text]
            turns = [turn for turn in turns if turn[0] != "system"]
        if [role for role, _ in turns[:1]] in ([], ["assistant"]):
            turns.insert(0, ("user", ""))
        if version == "v3":
            last = max(index for index, (role, _) in enumerate(turns) if role == "user")
            turns[last] = "user", "\n\n".join([*system, turns[last][1]])
        yield from ("", "<s>")
        for role, text in turns:
            match role:
                case "system":
                    yield from ("", "[SYSTEM_PROMPT]", text, "[/SYSTEM_PROMPT]")
                case "user":
                    yield from ("", "[INST]", text, "[/INST]")
                case "assistant":
                    yield from (text.rstrip(" "), "</s>")
                case _:
                    raise Refused(f"The built-in chat format has no {role[:40]} role. {_NEEDS_TEMPLATE}.")


def _turns(chat: Chat) -> list[tuple[str, str]]:
    """Messages that follow one another from one side are one turn, except the system's."""
    turns = []
    for role, run in groupby(chat, lambda message: "system" if message.is_system else message.role):
        texts = [message.content for message in run]
        turns += [(role, text) for text in (texts if role == "system" else ["\n\n".join(filter(None, texts))])]
    return turns
