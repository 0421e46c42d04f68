"""Small facts that are slow to work out, kept in the user's cache folder. Deleting them loses only time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from pipeline.store.files import write_atomically

T = TypeVar("T")


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "llm-engine-pipeline"


def _path(topic: str, question: Any) -> Path:
    return user_cache_dir() / topic / xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(question))


def recall(topic: str, question: Any, answer_type: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(_path(topic, question).read_bytes(), type=answer_type)
    except (OSError, msgspec.DecodeError):
        return None


def remember(topic: str, question: Any, answer: Any) -> None:
    path = _path(topic, question)
    with suppress(OSError):  # a read-only home folder only makes the next command slower
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.msgpack.encode(answer))
