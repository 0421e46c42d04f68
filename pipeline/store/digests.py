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

_MIN_MEMO_BYTES = 8 * MIB  # a smaller file is quicker to read again than to look up
# A file changed twice within one tick of the file system's clock would look unchanged, so a digest is remembered only
# once its file is this old.
_SETTLED_NS = 2 * 10**9

# A field that has a default enters a digest only when it is set, so adding one invalidates no cache and no baseline.
# Stored keys include these fields, listed by class name, even at their defaults. Never add to this table.
_ALWAYS_KEYED = {
    "ModelSpec": "variant norm activation mlp positions rope qkv_bias dense_bias mlp_bias qk_norm tied_head windows "
    "attention_scales",
    "Rope": "interleaved scaling",
    "RopeScaling": "original_positions slow_turns fast_turns attention_factor truncate",
    "Layout": "tp pp",
    "EngineSpec": "target versions options max_scored_len",
    "Generation": "max_new_tokens num_beams length_penalty temperature top_k top_p repetition_penalty seed stop "
    "ignore_eos",
    "ReferenceQuery": "rounded",
}
# These fields say what is known of an artifact, and do not decide its bytes.
_NEVER_KEYED = {"EngineSpec": "lossless_dtype"}


@cache
def _omitted_defaults(struct_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Returns, for each keyed field, the value at which it is left out of a digest. No value equals NODEFAULT."""
    always_keyed = _ALWAYS_KEYED.get(struct_type.__name__, "").split()
    never_keyed = _NEVER_KEYED.get(struct_type.__name__, "").split()
    defaults: dict[str, Any] = {}
    for field in msgspec.structs.fields(struct_type):
        if field.name in never_keyed:
            continue
        if field.name in always_keyed:
            defaults[field.name] = msgspec.NODEFAULT
        elif field.default_factory is not msgspec.NODEFAULT:
            defaults[field.name] = field.default_factory()
        else:
            defaults[field.name] = field.default
    return defaults


def key_fields(value: Any) -> Any:
    """Returns the value as its digest sees it: each struct becomes a dict, less the fields at their defaults.

    The fields in `_ALWAYS_KEYED` are kept even at their defaults, and those in `_NEVER_KEYED` are always left out.
    """
    if isinstance(value, msgspec.Struct):
        fields = {}
        for name, default in _omitted_defaults(type(value)).items():
            field_value = getattr(value, name)
            if field_value != default:
                fields[name] = key_fields(field_value)
        return fields
    if isinstance(value, dict):
        return {name: key_fields(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        is_all_ints = set(map(type, value)) == {int}  # token ids are many, and need no conversion
        if not is_all_ints:
            return [key_fields(item) for item in value]
    return value


def digest_of(value: Any) -> str:
    """Returns a digest of a value in 16 hex digits. The digest of an artifact's spec is its cache key."""
    return hashlib.sha256(msgspec.json.encode(key_fields(value), order="sorted")).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Returns a digest of a file's content. A large file's is remembered on disk until the file is touched."""
    stat = path.stat()
    identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    is_large = stat.st_size >= _MIN_MEMO_BYTES
    if is_large:
        remembered = memo.recall("digests", identity, str)
        if remembered:
            return remembered

    is_settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(MIB):
            hasher.update(block)
    digest = f"xxh3:{hasher.hexdigest()}"

    if is_large and is_settled:
        memo.remember("digests", identity, digest)
    return digest


def file_digests(paths: Iterable[Path]) -> list[str]:
    """Returns each file's digest. Several files are read at once."""
    return list(ordered_map(file_digest, paths, lambda _: MIB))
