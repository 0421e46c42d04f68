"""Checks whether a record's engine can be built again from the model's files as they are today."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from pipeline.config import settings_of
from pipeline.config.schema import ModelSettings
from pipeline.errors import Refused
from pipeline.models.resolve import resolve_model
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings, Plan
from pipeline.store.cache import registered_records
from pipeline.store.digests import digest_of
from pipeline.store.files import MissingFile
from pipeline.store.runs import StoredRun


class ModelIdentity(NamedTuple):
    """What a new build would take from a model's files."""

    weights: str
    adapter: str | None
    spec: ModelSpec
    tokenizer: str  # the digest of its files
    end_token_ids: frozenset[int]


def _read_identity(encoded_settings: bytes, converted: bool) -> ModelIdentity | None:
    """Returns the identity of the model that the ModelSettings name, or None if its weights cannot be read.

    The settings come as JSON, which can be the key of a cache.
    """
    settings = msgspec.json.decode(encoded_settings, type=ModelSettings)
    try:
        model = resolve_model(settings, Findings(), converted=converted)
    except (Refused, OSError):
        return None
    if model.weights == UNAVAILABLE_WEIGHTS:
        return None
    tokenizer = digest_of(model.tokenizer_files)
    return ModelIdentity(model.weights, model.adapter, model.spec, tokenizer, frozenset(model.end_token_ids))


def why_not_rebuildable(
    plan: Plan, *, draft: bool = False, read_identity: Callable[[bytes, bool], ModelIdentity | None] = _read_identity
) -> str | None:
    """Returns why a new build would not give the Plan's engine, or with `draft` its draft, or None if it would."""
    built = plan.builds[-1] if draft else plan
    source = built.source
    engine = built.engine
    settings = settings_of(plan).model
    if draft and source != plan.source:
        settings = ModelSettings(source.name, source.revision, adapter=source.adapter)

    model = read_identity(msgspec.json.encode(settings), not engine.folder)
    if model is None:
        return f"the model cannot be read from {source.name}"

    is_same = {
        "weights": model.weights == engine.checkpoint.weights,
        "adapter": model.adapter == engine.checkpoint.adapter,
        "config": model.spec == engine.model,
        # A draft takes these two from the engine that it guesses for.
        "tokenizer": draft or not engine.tokenizer or model.tokenizer == engine.tokenizer,
        "end tokens": draft or set(engine.end_token_ids) <= model.end_token_ids,
    }
    changed = [name for name, same in is_same.items() if not same]
    if changed:
        return f"the {' and '.join(changed)} of {source.name} changed since it was built"
    return None


class NeededEngines:
    """Finds the cached engines that are the only copy of a record's model."""

    def __init__(self, records: Iterable[Path]) -> None:
        """Takes records to look at besides those registered in the cache, which lacks moved and older ones."""
        self._read_identity = cache(_read_identity)  # many engines share a model, whose tokenizer is slow to load
        self._records: dict[str, list[Path]] = defaultdict(list)  # the records that use each engine, by its key
        for record in records:
            with suppress(Refused):
                for built in StoredRun(record).read_plan().builds:
                    self._records[str(built.stages["build"].key)].append(record)

    def why_kept(self, engine: Path) -> str | None:
        """Returns why the engine must stay in the cache, or None if it may be removed.

        An engine may be removed if no record needs it, or if one that does could build it again.
        """
        reason = None
        for record in dict.fromkeys([*self._records[engine.name], *registered_records(engine)]):
            try:
                plan = StoredRun(record).read_plan()
            except MissingFile:
                continue
            except Refused:  # another user's, or a later release's
                reason = f"{record} may need it, and cannot be read"
                continue
            keys = [built.stages["build"].key for built in plan.builds]
            if engine.name not in keys:
                continue
            cause = why_not_rebuildable(plan, draft=engine.name != keys[0], read_identity=self._read_identity)
            if cause is None:
                return None
            reason = f"{record} needs it, and {cause}"
        return reason
