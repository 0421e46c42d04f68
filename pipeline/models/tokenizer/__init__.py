"""Tokenizers. Each is made from a few files in memory, which are what travels with an engine."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.spec.work import Chat

CONFIG = "tokenizer_config.json"
FOLDER = "tokenizer"  # within an engine's folder


class Tokenizer(ABC):
    has_chat: bool = False
    prints_date: bool = False  # in its chat template
    now: datetime | None = None  # what the template takes for the present, in place of the clock
    end_token_ids: tuple[int, ...] = ()  # those that the model's config files leave out

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.config: dict[str, Any] = json.loads(files[CONFIG])

    @abstractmethod
    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """`framed` adds the tokens that the model expects around a text, such as BOS."""

    @abstractmethod
    def encode_chat(self, chat: Chat) -> list[int]:
        """The conversation, followed by the opening of the assistant's turn."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str:
        """The text, without special tokens."""

    @abstractmethod
    def token(self, token_id: int) -> str: ...

    @abstractmethod
    def special_ids(self) -> dict[str, int]: ...


def from_files(files: Mapping[str, bytes]) -> Tokenizer:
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
