"""Digests of values and files. They detect change and damage; they are not signatures."""

import hashlib
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from pipeline.store import memo
from pipeline.system.threads import ordered_map
from pipeline.text import MIB

_WORTH_REMEMBERING = 8 * MIB
# A file changed twice within one tick of the file system's clock would look unchanged.
_SETTLED_NS = 2 * 10**9


# A field that has a default enters a digest only when it is set, so adding one orphans no cache and no baseline.
# These were in the first release's digests whatever their value. Never add to them.
_ALWAYS_KEYED = {
    "ModelSpec": "variant norm activation mlp positions rope qkv_bias dense_bias mlp_bias qk_norm tied_head windows "
    "attention_scales",
    "Rope": "interleaved scaling",
    "RopeScaling": "original_positions slow_turns fast_turns attention_factor truncate",
    "Layout": "tp pp",
    "EngineSpec": "target versions options max_scored_len",
    "Generation": "max_new_tokens num_beams length_penalty temperature top_k top_p repetition_penalty seed stop "
    "ignore_eos",
    "Question": "rounded",
    "ReferenceQuery": "rounded",
}


@cache
def _unkeyed_values(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """For each field, the value at which it is left out. NODEFAULT equals none."""
    always, values = _ALWAYS_KEYED.get(kind.__name__, "").split(), {}
    for field in msgspec.structs.fields(kind):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        values[field.name] = msgspec.NODEFAULT if field.name in always else default
    return values


def key_fields(value: Any) -> Any:
    """The part of a value that its digest is made of."""
    if isinstance(value, msgspec.Struct):
        unkeyed = _unkeyed_values(type(value))
        return {
            name: key_fields(held) for name, default in unkeyed.items() if (held := getattr(value, name)) != default
        }
    if isinstance(value, dict):
        return {name: key_fields(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and set(map(type, value)) != {int}:  # token ids are many, and plain
        return [key_fields(item) for item in value]
    return value


def digest_of(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(key_fields(value), order="sorted")).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A digest of the content, read again only when the file has been touched."""
    stat = path.stat()
    identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    large = stat.st_size >= _WORTH_REMEMBERING
    if large and (known := memo.recall("digests", identity, str)):
        return known
    settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(MIB):
            state.update(block)
    digest = f"xxh3:{state.hexdigest()}"
    if large and settled:
        memo.remember("digests", identity, digest)
    return digest


def file_digests(paths: Iterable[Path]) -> list[str]:
    """Returns each file's digest. Several files are read at once."""
    return list(ordered_map(file_digest, paths, lambda _: MIB))
