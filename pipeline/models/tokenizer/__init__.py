"""Tokenizers. Each is made from a few files in memory, which are what travels with an engine."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pipeline.errors import Refused
from pipeline.spec.work import Chat, TemplateArgs

if TYPE_CHECKING:  # importing Jinja takes time that only a tokenizer with templates should spend
    from pipeline.models.tokenizer.templates import ChatTemplate

CONFIG = "tokenizer_config.json"
FOLDER = "tokenizer"  # within an engine's folder
NO_ARGS: TemplateArgs = MappingProxyType({})


class Tokenizer(ABC):
    has_chat: bool = False
    templates: Mapping[str, "ChatTemplate"] = MappingProxyType({})  # by name; none where the chat format is built in
    now: datetime | None = None  # what the template takes for the present, in place of the clock
    end_token_ids: tuple[int, ...] = ()  # those that the model's config files leave out

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.config: dict[str, Any] = json.loads(files[CONFIG])

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds the tokens that the model expects around a text, such as BOS."""

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        """The text that `encode_chat` encodes, or for a built-in format most of it."""
        return "\n".join(message.content for message in chat)

    def template_reads(self, name: str, args: TemplateArgs) -> bool:
        """Whether the chat template that `args` selects has a variable of this name."""
        return False

    @abstractmethod
    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        """The conversation and the opening of the assistant's turn. A control token within a message stays text."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str: ...

    @abstractmethod
    def token(self, token_id: int) -> str: ...

    @abstractmethod
    def special_ids(self) -> dict[str, int]: ...

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """Those that `decode` skips."""
        return frozenset(self.special_ids().values())


def continues_final_message(args: TemplateArgs) -> bool:
    """Whether the prompt ends right after the last message's text, for the model to go on with it."""
    if args.get("continue_final_message") and args.get("add_generation_prompt"):
        raise Refused("continue_final_message and add_generation_prompt cannot both be true. Drop one.")
    return bool(args.get("continue_final_message"))


def adds_generation_prompt(args: TemplateArgs) -> bool:
    """Whether the prompt ends with the opening of the assistant's turn."""
    return not continues_final_message(args) and bool(args.get("add_generation_prompt", True))


def from_files(files: Mapping[str, bytes]) -> Tokenizer:
    if "tekken" in json.loads(files[CONFIG]):
        from pipeline.models.tokenizer.tekken import Tekken

        return Tekken(files)
    if "tokenizer.json" in files:
        from pipeline.models.tokenizer.standard import StandardTokenizer

        return StandardTokenizer(files)
    from pipeline.models.tokenizer.dialects import DIALECTS

    return DIALECTS[json.loads(files[CONFIG])["dialect"]](files)


def engine_files(engine_dir: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted((engine_dir / FOLDER).glob("*"))}


def write_files(files: Mapping[str, bytes], engine_dir: Path) -> None:
    for name, data in files.items():
        (engine_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        (engine_dir / FOLDER / name).write_bytes(data)
