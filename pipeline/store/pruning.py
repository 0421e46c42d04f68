"""What a cache holds, and removing what has not been used for longest."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pipeline.spec.artifacts import Manifest
from pipeline.spec.base import Frozen
from pipeline.store.cache import (
    ARTIFACT_KINDS,
    KEY_GLOB,
    MANIFEST,
    DamagedArtifact,
    read_manifest,
    registration_files,
    remove_unfinished_builds,
)
from pipeline.store.files import Inode, sizes_by_inode
from pipeline.store.locks import last_lease_time, try_claim

# Files beside the artifacts: the logs of builds that failed, and TensorRT's kernel timings.
_FILES = ("log", "timing")
_KEY = "[0-9a-f]{16}"
_LOG = rf"({_KEY}-rank\d+|trtllm-build-{_KEY})\.log"
IN_USE = "in use"


class CachedArtifact(Frozen, frozen=True):
    kind: str
    path: Path
    file_sizes: dict[Inode, int]
    last_used: float
    in_use: bool
    manifest: Manifest | None  # None if it has none that can be read

    @property
    def size(self) -> int:
        return sum(self.file_sizes.values())


def disk_usage(artifacts: Iterable[CachedArtifact]) -> int:
    """Returns the bytes that the artifacts take together. An engine may hard-link its checkpoint's weights."""
    sizes: dict[Inode, int] = {}
    for artifact in artifacts:
        sizes |= artifact.file_sizes
    return sum(sizes.values())


def list_artifacts(cache_dir: Path) -> list[CachedArtifact]:
    """Returns what we wrote in the cache, the least recently used first."""
    found = []
    for kind in (*ARTIFACT_KINDS, *_FILES):
        for path in (cache_dir / f"{kind}s").glob(f"*{KEY_GLOB}*"):
            if _is_ours(kind, path):
                with suppress(FileNotFoundError):  # pruned meanwhile
                    found.append(_describe(kind, path))
    return sorted(found, key=lambda artifact: artifact.last_used)


def _is_ours(kind: str, path: Path) -> bool:
    """The folder may hold the user's files too, so a name is no proof. Our manifest is, and so is our lease."""
    if not re.fullmatch(_LOG if kind == "log" else _KEY, path.name):
        return False
    if path.is_symlink() or path.is_dir() != (kind in ARTIFACT_KINDS):
        return False
    with suppress(DamagedArtifact):
        if read_manifest(path).key == path.name:
            return True
    return last_lease_time(_leased_as(kind, path)) > 0


def prune(
    cache_dir: Path, *, unused_since: float, max_size: float, dry_run: bool, why_kept: Callable[[Path], str | None]
) -> Iterator[tuple[CachedArtifact, str | None]]:
    """Yields each artifact that is due to go, with the reason if it stays. `why_kept` is asked about each engine."""
    if not dry_run:
        remove_unfinished_builds(cache_dir)
    artifacts = list_artifacts(cache_dir)
    total = disk_usage(artifacts)
    links = Counter(inode for artifact in artifacts for inode in artifact.file_sizes)
    for artifact in artifacts:
        if total <= max_size and artifact.last_used >= unused_since:
            return
        with try_claim(_leased_as(artifact.kind, artifact.path)) as free:
            reason = None if free else IN_USE
            if free and artifact.kind == "engine":
                reason = why_kept(artifact.path)
            if not reason and not dry_run:
                _remove(artifact)
        if not reason:
            links.subtract(artifact.file_sizes.keys())
            total -= sum(size for inode, size in artifact.file_sizes.items() if links[inode] == 0)
        yield artifact, reason


def _remove(artifact: CachedArtifact) -> None:
    if artifact.kind in _FILES:
        artifact.path.unlink(missing_ok=True)
        return
    # The manifest first, so that half of an artifact is never reused.
    (artifact.path / MANIFEST).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(artifact.path)
    for note in registration_files(artifact.path):
        note.unlink(missing_ok=True)


def _leased_as(kind: str, path: Path) -> Path:
    """A build's log is in use for as long as its engine is."""
    return path.parents[1] / "engines" / re.findall(KEY_GLOB, path.name)[-1] if kind == "log" else path


def _describe(kind: str, path: Path) -> CachedArtifact:
    manifest, in_use = None, False
    with suppress(DamagedArtifact):
        manifest = read_manifest(path)
    with suppress(OSError), try_claim(_leased_as(kind, path)) as free:  # a read-only cache may have no lease to look at
        in_use = not free
    last_used = max(last_lease_time(path), path.stat().st_mtime)
    return CachedArtifact(kind, path, sizes_by_inode(path), last_used, in_use, manifest)
