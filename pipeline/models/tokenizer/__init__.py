"""Tokenizers. Each is made from a few files in memory, which are stored with an engine."""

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
FOLDER = "tokenizer"  # the subfolder of an engine that holds its tokenizer
NO_ARGS: TemplateArgs = MappingProxyType({})


class Tokenizer(ABC):
    """Converts between text or chats and token ids. `from_files` returns the right kind."""

    has_chat: bool = False
    templates: Mapping[str, "ChatTemplate"] = MappingProxyType({})  # the Jinja templates by name, if there are any
    now: datetime | None = None  # the time that templates see, in place of the clock's
    end_token_ids: tuple[int, ...] = ()  # end tokens that the model's config files leave out

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.config: dict[str, Any] = json.loads(files[CONFIG])

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns a text's ids. `add_special_tokens` adds those that the model expects around a text, such as BOS."""

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        """Returns the text that `encode_chat` encodes. For a built-in chat format, it may be only the contents."""
        return "\n".join(message.content for message in chat)

    def template_reads(self, name: str, args: TemplateArgs) -> bool:
        """Returns whether the chat template that `args` selects has a variable of this name."""
        return False

    @abstractmethod
    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        """Returns the ids of a chat, followed by the opening of the assistant's turn unless `args` say otherwise.

        A control token that a message spells is encoded as plain text. Raises Refused if the format rejects the chat.
        """

    @abstractmethod
    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str:
        """Returns the text of these tokens."""

    @abstractmethod
    def token(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it, such as `Ġthe` or `<0x0A>`.

        An id beyond the vocabulary gives "None" from a tokenizer.json, and "" from a SentencePiece model.
        """

    @abstractmethod
    def special_ids(self) -> dict[str, int]:
        """Returns the id of each special token, by the token's text."""

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """Returns the ids that `decode` leaves out under `skip_special`."""
        return frozenset(self.special_ids().values())


def continues_final_message(args: TemplateArgs) -> bool:
    """Returns whether the prompt ends right after the last message's text, for the model to continue that message.

    Raises Refused if `args` also ask for a generation prompt.
    """
    if args.get("continue_final_message") and args.get("add_generation_prompt"):
        raise Refused("continue_final_message and add_generation_prompt cannot both be true. Drop one.")
    return bool(args.get("continue_final_message"))


def adds_generation_prompt(args: TemplateArgs) -> bool:
    """Returns whether the prompt ends with the opening of the assistant's turn."""
    return not continues_final_message(args) and bool(args.get("add_generation_prompt", True))


def from_files(files: Mapping[str, bytes]) -> Tokenizer:
    """Returns the tokenizer for files that `collect_tokenizer_files` made. Imports only the library that is needed."""
    config = json.loads(files[CONFIG])
    if "tekken" in config:
        from pipeline.models.tokenizer.tekken import TekkenTokenizer

        return TekkenTokenizer(files)
    if "tokenizer.json" in files:
        from pipeline.models.tokenizer.standard import StandardTokenizer

        return StandardTokenizer(files)
    from pipeline.models.tokenizer.dialects import DIALECTS

    return DIALECTS[config["dialect"]](files)


def engine_files(engine_dir: Path) -> dict[str, bytes]:
    """Returns the contents, by file name, of the tokenizer that is stored with an engine, or {} if there is none."""
    return {path.name: path.read_bytes() for path in sorted((engine_dir / FOLDER).glob("*"))}


def write_files(files: Mapping[str, bytes], engine_dir: Path) -> None:
    """Stores a tokenizer's files with an engine."""
    for name, data in files.items():
        (engine_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        (engine_dir / FOLDER / name).write_bytes(data)
