"""Whether an artifact can be reused, and if not, which input changed."""

from typing import Any

import msgspec

from pipeline.config.keys import flatten
from pipeline.spec.plan import StagePlan
from pipeline.store.cache import CacheEntry
from pipeline.store.digests import key_fields
from pipeline.text import join_first

# The inputs of an artifact, where a user knows them by another name.
_NAMES = {
    "weights": "model.weights",
    "adapter": "model.adapter",
    "dtype": "dtype.compute",
    "quantization": "dtype.weights",
    "quantization.weights": "dtype.weights",
    "quantization.group_size": "dtype.group_size",
    "quantization.method": "dtype.method",
    "kv_cache": "dtype.kv_cache",
    "tokenizer": "model.tokenizer",
}
_DIGESTS = ("model.weights", "model.adapter", "model.tokenizer")
_DERIVED = "options.profiles."  # they change only with the limits


def decide(entry: CacheEntry) -> StagePlan:
    if (damage := entry.find_damage()) is None:
        return StagePlan("reuse", "", entry.key, str(entry.path))
    reason = f"the cached {entry.kind} is damaged: {damage}" if entry.path.exists() else _what_changed(entry)
    return StagePlan("build", reason, entry.key, str(entry.path))


def _named(inputs: dict[str, Any]) -> dict[str, Any]:
    flat = {key.removeprefix("checkpoint."): value for key, value in flatten(inputs).items()}
    return {_NAMES.get(key, key): value for key, value in flat.items() if not key.startswith(_DERIVED)}


def _what_changed(entry: CacheEntry) -> str:
    """Measured against the most similar artifact in the cache, and of those the newest."""
    new = _named(msgspec.json.decode(msgspec.json.encode(key_fields(entry.inputs))))

    def differences(old: dict[str, Any]) -> list[str]:
        unset = [key for key in old if key not in new and key.rpartition(".")[0] not in new]  # back at their defaults
        return [key for key in (*new, *unset) if old.get(key) != new.get(key)]

    cached = [_named(m.inputs) for m in sorted(entry.sibling_manifests(), key=lambda m: m.created, reverse=True)]
    same_model = [old for old in cached if sum(key.startswith("model.") for key in differences(old)) <= 3]
    if not same_model:
        return f"the cache has no {entry.kind} of this model"
    old = min(same_model, key=lambda old: len(differences(old)))
    changes = [
        key if key in _DIGESTS else f"{key} ({old.get(key) or 'none'} → {new.get(key) or 'none'})"
        for key in differences(old)
    ]
    return f"{join_first(changes, 3) or 'its format'} changed"
