"""What a cache holds, and removing what has not been used for longest."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.spec.artifacts import Manifest
from pipeline.spec.base import Frozen
from pipeline.store.cache import MANIFEST, Damaged, read_manifest
from pipeline.store.locks import claimed, last_leased

_KINDS = ("checkpoint", "engine")
_KEY = re.compile(r"[0-9a-f]{16}")


class Stored(Frozen, frozen=True):
    kind: str
    path: Path
    size: int
    last_used: float
    in_use: bool
    manifest: Manifest | None  # None if it cannot be read


def stored(cache_dir: Path) -> list[Stored]:
    """The least recently used first. Only what is laid out as an artifact counts, whatever else the folder holds."""
    found = []
    for kind in _KINDS:
        for path in (cache_dir / f"{kind}s").glob("*"):
            if _KEY.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                with suppress(FileNotFoundError):  # pruned meanwhile
                    found.append(_describe(kind, path))
    return sorted(found, key=lambda artifact: artifact.last_used)


def prune(cache_dir: Path, *, unused_since: float, max_size: float, dry_run: bool) -> Iterator[tuple[Stored, bool]]:
    """Each artifact that is due to go, and whether it went. One that is in use stays."""
    artifacts = stored(cache_dir)
    total = sum(artifact.size for artifact in artifacts)
    for artifact in artifacts:
        if total <= max_size and artifact.last_used >= unused_since:
            return
        with claimed(artifact.path) as free:
            if free and not dry_run:
                (artifact.path / MANIFEST).unlink(missing_ok=True)  # first, so that half of one is never reused
                with suppress(FileNotFoundError):
                    shutil.rmtree(artifact.path)
        total -= artifact.size * free
        yield artifact, free


def _describe(kind: str, path: Path) -> Stored:
    manifest, in_use = None, False
    with suppress(Damaged):
        manifest = read_manifest(path)
    with suppress(OSError), claimed(path) as free:  # a read-only cache may have no lease to look at
        in_use = not free
    size = sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
    return Stored(kind, path, size, max(last_leased(path), path.stat().st_mtime), in_use, manifest)
