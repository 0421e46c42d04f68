"""Artifacts stored by what they were made from: lock, build aside, rename. Each has a manifest, which is checked."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pipeline.spec.artifacts import MANIFEST_VERSION, FileStamp, Manifest, MeasuredMemory, Source
from pipeline.spec.plan import Plan
from pipeline.store.digests import digest_of, file_digests, key_fields
from pipeline.store.files import PRIVATE_FILE, is_disk_full, to_json, write_atomically
from pipeline.store.locks import hold_lock, lease_file

MANIFEST = "manifest.json"
ARTIFACT_KINDS = ("checkpoint", "engine", "reference")
KEY_GLOB = "[0-9a-f]" * 16  # for a glob
T = TypeVar("T")


class DamagedArtifact(Exception):
    """An artifact that is not what its manifest says."""


def write_manifest(
    folder: Path,
    kind: str,
    inputs: Any,
    source: Source,
    measured: Sequence[MeasuredMemory] = (),
    base: Path | None = None,
) -> None:
    """Writes the manifest. A hard link to a file of the artifact `base` gets its digest from that one's manifest."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST]
    digests = _linked_digests(paths, base) if base else {}
    unread = [path for path in paths if path not in digests]
    digests.update(zip(unread, file_digests(unread), strict=True))
    files = {str(path.relative_to(folder)): FileStamp(path.stat().st_size, digests[path]) for path in paths}
    created = datetime.now(UTC).isoformat(timespec="milliseconds")
    manifest = Manifest(
        MANIFEST_VERSION, kind, digest_of(inputs), created, source, key_fields(inputs), files, tuple(measured)
    )
    (folder / MANIFEST).write_bytes(to_json(manifest))


def _linked_digests(paths: Sequence[Path], base: Path) -> dict[Path, str]:
    linked = [path for path in paths if path.stat().st_nlink > 1]
    stamps = read_manifest(base).files if linked else {}
    return {path: stamp.digest for path in linked for name, stamp in stamps.items() if path.samefile(base / name)}


def read_manifest(folder: Path) -> Manifest:
    try:
        raw = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
        if isinstance(version := raw.get("format_version"), int) and version > MANIFEST_VERSION:
            raise DamagedArtifact(f"its format version is {version}, and this release reads up to {MANIFEST_VERSION}")
        manifest = msgspec.convert(raw, Manifest)
    except FileNotFoundError:
        raise DamagedArtifact(f"it has no {MANIFEST}") from None
    except (OSError, msgspec.DecodeError) as error:
        raise DamagedArtifact(f"{MANIFEST} cannot be read: {error}") from None
    if digest_of(manifest.inputs) != manifest.key:
        raise DamagedArtifact(f"{MANIFEST} has been edited")
    return manifest


def decode_inputs(manifest: Manifest, spec_type: type[T]) -> T:
    try:
        return msgspec.convert(manifest.inputs, spec_type)
    except msgspec.ValidationError as error:
        raise DamagedArtifact(f"its {MANIFEST} is not one that this release knows: {error}") from None


def verify_artifact(folder: Path) -> Manifest:
    """The manifest, once every file has been found to match it."""
    manifest = read_manifest(folder)
    if not manifest.files:
        raise DamagedArtifact(f"{MANIFEST} lists no files")
    for name, stamp in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise DamagedArtifact(f"{name} is missing")
        if not os.access(path, os.R_OK):
            raise DamagedArtifact(f"{name} belongs to another user")
        if path.stat().st_size != stamp.size:
            raise DamagedArtifact(f"{name} has changed since it was written")
    digests = file_digests(folder / name for name in manifest.files)
    for (name, stamp), digest in zip(manifest.files.items(), digests, strict=True):
        if digest != stamp.digest:
            raise DamagedArtifact(f"{name} has changed since it was written")
    return manifest


@dataclass(frozen=True)
class CacheEntry:
    """The place in the cache of the artifact that `inputs` describe."""

    cache_dir: Path
    kind: str
    inputs: Any

    @property
    def key(self) -> str:
        return digest_of(self.inputs)

    @property
    def path(self) -> Path:
        return self.cache_dir / f"{self.kind}s" / self.key

    def find_damage(self) -> str | None:
        """Why the folder cannot be used, or None if it is whole."""
        try:
            return None if verify_artifact(self.path).key == self.key else "it holds another artifact"
        except DamagedArtifact as error:
            return str(error)

    def sibling_manifests(self) -> Iterator[Manifest]:
        for folder in self.path.parent.glob("*"):
            with suppress(DamagedArtifact):
                yield read_manifest(folder)

    def build_if_missing(
        self,
        make: Callable[[Path], Sequence[MeasuredMemory] | None],
        source: Source,
        on_wait: Callable[[str], None],
        base: Path | None = None,
    ) -> bool:
        """Have `make` fill a folder unless the artifact is there already. Returns whether it was made.

        `base` is an artifact whose files `make` may link to.
        """

        def waiting(holder: str) -> None:
            on_wait(f"waiting for {holder}, which is making {self.kind} {self.key}")

        name = f"{self.kind}-{self.key}"
        with hold_lock(self.cache_dir / "locks" / name, waiting):
            if self.find_damage() is None:
                return False
            workshop = self.cache_dir / "tmp" / name
            shutil.rmtree(workshop, ignore_errors=True)
            # A new name each time: a tool that a killed run started may still be writing to the last one.
            aside = workshop / secrets.token_hex(4)
            try:
                aside.mkdir(parents=True)
                measured = make(aside)
                if self.kind == "reference":  # logits give away the answers
                    for file in aside.iterdir():
                        file.chmod(PRIVATE_FILE)
                write_manifest(aside, self.kind, self.inputs, source, measured or (), base)
                with suppress(FileNotFoundError):
                    self.path.rename(workshop / "damaged")
                self.path.parent.mkdir(exist_ok=True)
                aside.rename(self.path)
            except Exception as error:
                if is_disk_full(self.cache_dir):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.cache_dir)) from error
                raise
            finally:
                shutil.rmtree(workshop, ignore_errors=True)
            return True


def unfinished_builds(cache_dir: Path) -> list[Path]:
    """Unfinished artifacts, whether or not their makers are alive."""
    return [path for kind in ARTIFACT_KINDS for path in (cache_dir / "tmp").glob(f"{kind}-{KEY_GLOB}")]


def remove_unfinished_builds(cache_dir: Path) -> None:
    """Removes what killed processes left unfinished. A live maker holds its lock."""

    def in_use(holder: str) -> None:
        raise BlockingIOError(holder)

    for workshop in unfinished_builds(cache_dir):
        with suppress(OSError), hold_lock(cache_dir / "locks" / workshop.name, in_use):
            shutil.rmtree(workshop)


def artifact_paths(plan: Plan) -> list[Path]:
    """The folders of a cache that the Plan reads or will make."""
    found: list[Path] = []
    for each, given in zip(plan.builds, ("engine", "speculate.engine"), strict=False):
        if folder := plan.settings.get(given):
            found += [path] if lease_file(path := Path(folder).resolve()).parent.is_dir() else []
        else:
            kinds = {"checkpoint": each.engine.checkpoint, "engine": each.engine}
            found += [CacheEntry(Path(plan.cache_dir), kind, spec).path for kind, spec in kinds.items()]
    return list(dict.fromkeys(found))


def register_record(plan: Plan, record: Path) -> None:
    """Tells `cache prune` where a record of the Plan's engines is, since several output folders may share a cache."""
    place = os.fsencode(record.absolute())
    for artifact in artifact_paths(plan):
        if artifact.parent.name == "engines":
            with suppress(OSError):  # a read-only cache is not pruned
                note = lease_file(artifact).with_suffix(f".{digest_of(place)}.record")
                note.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(note, place, shared=True)


def registered_records(engine: Path) -> list[Path]:
    """Returns the records that `register_record` was told of. Some may have been deleted since."""
    return [Path(os.fsdecode(note.read_bytes())) for note in registration_files(engine)]


def registration_files(engine: Path) -> list[Path]:
    lease = lease_file(engine)
    return list(lease.parent.glob(f"{lease.stem}.{KEY_GLOB}.record"))
