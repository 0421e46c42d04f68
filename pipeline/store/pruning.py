"""What a cache holds, and removing what has not been used for longest."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.spec.artifacts import Manifest
from pipeline.spec.base import Frozen
from pipeline.store.cache import ANY_KEY, KINDS, MANIFEST, Damaged, clear_leftovers, read_manifest
from pipeline.store.files import folder_size
from pipeline.store.locks import claimed, last_leased

# Files beside the artifacts: the logs of builds that failed, and TensorRT's kernel timings.
_FILES = {"log": f"*{ANY_KEY}*.log", "timing": ANY_KEY}


class Stored(Frozen, frozen=True):
    kind: str
    path: Path
    size: int
    last_used: float
    in_use: bool
    manifest: Manifest | None  # None if it has none that can be read


def stored(cache_dir: Path) -> list[Stored]:
    """The least recently used first."""
    found = []
    for kind, pattern in (dict.fromkeys(KINDS, ANY_KEY) | _FILES).items():
        for path in (cache_dir / f"{kind}s").glob(pattern):
            if path.is_dir() == (kind in KINDS) and not path.is_symlink():
                with suppress(FileNotFoundError):  # pruned meanwhile
                    found.append(_describe(kind, path))
    return sorted(found, key=lambda artifact: artifact.last_used)


def prune(cache_dir: Path, *, unused_since: float, max_size: float, dry_run: bool) -> Iterator[tuple[Stored, bool]]:
    """Each artifact that is due to go, and whether it went. One that is in use stays."""
    if not dry_run:
        clear_leftovers(cache_dir)
    artifacts = stored(cache_dir)
    total = sum(artifact.size for artifact in artifacts)
    for artifact in artifacts:
        if total <= max_size and artifact.last_used >= unused_since:
            return
        with claimed(_leased_as(artifact.kind, path := artifact.path)) as free, suppress(FileNotFoundError):
            if free and not dry_run:
                # The manifest first, so that half of an artifact is never reused.
                (path / MANIFEST if artifact.kind in KINDS else path).unlink(missing_ok=True)
                shutil.rmtree(path)
        total -= artifact.size * free
        yield artifact, free


def _leased_as(kind: str, path: Path) -> Path:
    """A build's log is in use for as long as its engine is."""
    return path.parents[1] / "engines" / re.findall(ANY_KEY, path.name)[-1] if kind == "log" else path


def _describe(kind: str, path: Path) -> Stored:
    manifest, in_use = None, False
    with suppress(Damaged):
        manifest = read_manifest(path)
    with suppress(OSError), claimed(_leased_as(kind, path)) as free:  # a read-only cache may have no lease to look at
        in_use = not free
    return Stored(kind, path, folder_size(path), max(last_leased(path), path.stat().st_mtime), in_use, manifest)
