"""Lists what a cache holds, and removes the least recently used artifacts."""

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

IN_USE = "in use"

# Single files that are kept beside the artifacts: the logs of builds that failed, and TensorRT's kernel timings.
_FILE_KINDS = ("log", "timing")
_KEY_PATTERN = "[0-9a-f]{16}"
_LOG_PATTERN = rf"({_KEY_PATTERN}-rank\d+|trtllm-build-{_KEY_PATTERN})\.log"


class CachedArtifact(Frozen, frozen=True):
    """A checkpoint, engine, reference output, build log or timing cache, as it was found in the cache."""

    kind: str
    path: Path
    file_sizes: dict[Inode, int]
    last_used: float  # Unix time
    in_use: bool
    manifest: Manifest | None  # None if it is missing or unreadable

    @property
    def size(self) -> int:
        """Returns the bytes of the artifact's files, including those that it shares with another artifact."""
        return sum(self.file_sizes.values())


def disk_usage(artifacts: Iterable[CachedArtifact]) -> int:
    """Returns the bytes that the artifacts take together. An engine may hard-link its checkpoint's weights."""
    sizes: dict[Inode, int] = {}
    for artifact in artifacts:
        sizes |= artifact.file_sizes
    return sum(sizes.values())


def list_artifacts(cache_dir: Path) -> list[CachedArtifact]:
    """Returns what this package wrote in the cache, least recently used first."""
    artifacts = []
    for kind in (*ARTIFACT_KINDS, *_FILE_KINDS):
        for path in (cache_dir / f"{kind}s").glob(f"*{KEY_GLOB}*"):
            if _is_ours(kind, path):
                with suppress(FileNotFoundError):  # another process pruned it meanwhile
                    artifacts.append(_read_artifact(kind, path))
    return sorted(artifacts, key=lambda artifact: artifact.last_used)


def prune(
    cache_dir: Path, *, unused_since: float, max_size: float, dry_run: bool, why_kept: Callable[[Path], str | None]
) -> Iterator[tuple[CachedArtifact, str | None]]:
    """Removes artifacts, oldest first, until the rest fit in `max_size` bytes and were used after `unused_since`.

    The work is done as the caller iterates. Yields each artifact that was due for removal, with the reason why it was
    kept, or None. `why_kept` returns a reason to keep an engine, or None. The leftovers of killed builds are removed
    too. With `dry_run`, nothing is removed.
    """
    if not dry_run:
        remove_unfinished_builds(cache_dir)
    artifacts = list_artifacts(cache_dir)
    total_bytes = disk_usage(artifacts)
    link_counts = Counter(inode for artifact in artifacts for inode in artifact.file_sizes)

    for artifact in artifacts:
        if total_bytes <= max_size and artifact.last_used >= unused_since:
            return

        with try_claim(_leased_path(artifact.kind, artifact.path)) as is_free:
            reason = None
            if not is_free:
                reason = IN_USE
            elif artifact.kind == "engine":
                reason = why_kept(artifact.path)
            if not reason and not dry_run:
                _remove(artifact)

        if not reason:
            link_counts.subtract(artifact.file_sizes.keys())
            total_bytes -= sum(size for inode, size in artifact.file_sizes.items() if link_counts[inode] == 0)
        yield artifact, reason


def _is_ours(kind: str, path: Path) -> bool:
    """Returns whether this package wrote the path.

    The folder may also hold the user's files, so a matching name is not proof. A manifest or a lease is.
    """
    name_pattern = _LOG_PATTERN if kind == "log" else _KEY_PATTERN
    if not re.fullmatch(name_pattern, path.name):
        return False

    should_be_folder = kind in ARTIFACT_KINDS
    if path.is_symlink() or path.is_dir() != should_be_folder:
        return False

    with suppress(DamagedArtifact):
        if read_manifest(path).key == path.name:
            return True
    return last_lease_time(_leased_path(kind, path)) > 0


def _read_artifact(kind: str, path: Path) -> CachedArtifact:
    """Returns the sizes, the manifest and the state of use of what is at `path`."""
    manifest = None
    with suppress(DamagedArtifact):
        manifest = read_manifest(path)

    in_use = False
    # A read-only cache may have no lease file to look at.
    with suppress(OSError), try_claim(_leased_path(kind, path)) as is_free:
        in_use = not is_free

    last_used = max(last_lease_time(path), path.stat().st_mtime)
    return CachedArtifact(kind, path, sizes_by_inode(path), last_used, in_use, manifest)


def _leased_path(kind: str, path: Path) -> Path:
    """Returns the path whose lease protects `path`. A build's log is in use for as long as its engine is."""
    if kind != "log":
        return path
    engine_key: str = re.findall(_KEY_PATTERN, path.name)[-1]
    return path.parents[1] / "engines" / engine_key


def _remove(artifact: CachedArtifact) -> None:
    """Deletes the artifact, and the files that `register_record` wrote for it."""
    if artifact.kind in _FILE_KINDS:
        artifact.path.unlink(missing_ok=True)
        return

    # The manifest goes first, so that half of an artifact is never reused.
    (artifact.path / MANIFEST).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(artifact.path)
    for file in registration_files(artifact.path):
        file.unlink(missing_ok=True)
