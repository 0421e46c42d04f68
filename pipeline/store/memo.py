"""Small values that are slow to compute, kept in the user's cache folder. Deleting them loses only time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from pipeline.store.files import write_atomically

T = TypeVar("T")


def user_cache_dir() -> Path:
    """Returns this package's folder under XDG_CACHE_HOME."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "llm-engine-pipeline"


def recall(topic: str, key: Any, value_type: type[T]) -> T | None:
    """Returns the value that `remember` stored for the key, or None if there is none that can be read."""
    try:
        return msgspec.msgpack.decode(_memo_file(topic, key).read_bytes(), type=value_type)
    except (OSError, msgspec.DecodeError):
        return None


def remember(topic: str, key: Any, value: Any) -> None:
    """Stores a value for later commands to `recall`. A failure to write is ignored."""
    path = _memo_file(topic, key)
    with suppress(OSError):  # a read-only home folder only makes the next command slower
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.msgpack.encode(value))


def _memo_file(topic: str, key: Any) -> Path:
    return user_cache_dir() / topic / xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(key))
