"""The artifact cache. An artifact is a folder that is named by the digest of its inputs and has a manifest.

A build takes a lock, writes to a temporary folder and renames that. Every use checks the files against the manifest.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Sequence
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
KEY_GLOB = "[0-9a-f]" * 16

T = TypeVar("T")
# A function that fills a folder, and may return the memory that its builder measured.
WriteFiles = Callable[[Path], Sequence[MeasuredMemory] | None]


class DamagedArtifact(Exception):
    """An artifact does not match its manifest, or has no manifest that this release can read."""


def write_manifest(
    folder: Path,
    kind: str,
    inputs: Any,
    source: Source,
    measured: Sequence[MeasuredMemory] = (),
    base: Path | None = None,
) -> None:
    """Writes a manifest with the artifact's inputs, and the size and digest of each of its files.

    A file that is a hard link into the artifact `base` is not read: its digest is copied from that manifest.
    """
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST]
    digests = _digests_of_hard_links(paths, base) if base else {}
    unread_paths = [path for path in paths if path not in digests]
    digests.update(zip(unread_paths, file_digests(unread_paths), strict=True))

    manifest = Manifest(
        format_version=MANIFEST_VERSION,
        kind=kind,
        key=digest_of(inputs),
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        source=source,
        inputs=key_fields(inputs),
        files={str(path.relative_to(folder)): FileStamp(path.stat().st_size, digests[path]) for path in paths},
        measured=tuple(measured),
    )
    (folder / MANIFEST).write_bytes(to_json(manifest))


def _digests_of_hard_links(paths: Sequence[Path], base: Path) -> dict[Path, str]:
    """Returns the recorded digest of each path that is a hard link to a file of the artifact `base`."""
    links = [path for path in paths if path.stat().st_nlink > 1]
    if not links:
        return {}

    digests = {}
    for name, stamp in read_manifest(base).files.items():
        for link in links:
            if link.samefile(base / name):
                digests[link] = stamp.digest
    return digests


def read_manifest(folder: Path) -> Manifest:
    """Returns an artifact's manifest. Raises DamagedArtifact if that is missing, unreadable, too new or edited."""
    try:
        fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
        version = fields.get("format_version")
        if isinstance(version, int) and version > MANIFEST_VERSION:
            raise DamagedArtifact(f"its format version is {version}, and this release reads up to {MANIFEST_VERSION}")
        manifest = msgspec.convert(fields, Manifest)
    except FileNotFoundError:
        raise DamagedArtifact(f"it has no {MANIFEST}") from None
    except (OSError, msgspec.DecodeError) as error:
        raise DamagedArtifact(f"{MANIFEST} cannot be read: {error}") from None

    if digest_of(manifest.inputs) != manifest.key:
        raise DamagedArtifact(f"{MANIFEST} has been edited")
    return manifest


def decode_inputs(manifest: Manifest, spec_type: type[T]) -> T:
    """Returns the manifest's inputs as a typed spec. Raises DamagedArtifact if they do not fit the type."""
    try:
        return msgspec.convert(manifest.inputs, spec_type)
    except msgspec.ValidationError as error:
        raise DamagedArtifact(f"its {MANIFEST} has inputs that this release cannot read: {error}") from None


def verify_artifact(folder: Path) -> Manifest:
    """Returns an artifact's manifest. Raises DamagedArtifact unless every file has its recorded size and digest."""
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
    """The place in the cache for the artifact that is made from `inputs`, whether or not it has been built."""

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
        """Returns why the folder cannot be used, which may be that it is missing, or None if it is intact."""
        try:
            manifest = verify_artifact(self.path)
        except DamagedArtifact as error:
            return str(error)
        if manifest.key != self.key:
            return "it holds another artifact"
        return None

    def build_if_missing(
        self, write_files: WriteFiles, source: Source, on_wait: Callable[[str], None], base: Path | None = None
    ) -> bool:
        """Builds the artifact with `write_files`, unless an intact copy is cached. Returns whether it was built.

        `on_wait` gets a message if another process is building the same artifact. `base` is an artifact whose files
        `write_files` may hard-link.
        """

        def report_waiting(holder: str) -> None:
            on_wait(f"waiting for {holder}, which is making {self.kind} {self.key}")

        name = f"{self.kind}-{self.key}"
        with hold_lock(self.cache_dir / "locks" / name, report_waiting):
            if self.find_damage() is None:
                return False

            temp_dir = self.cache_dir / "tmp" / name
            shutil.rmtree(temp_dir, ignore_errors=True)
            try:
                self._build(temp_dir, write_files, source, base)
            except Exception as error:
                if is_disk_full(self.cache_dir):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.cache_dir)) from error
                raise
            finally:
                shutil.rmtree(temp_dir, ignore_errors=True)
            return True

    def _build(self, temp_dir: Path, write_files: WriteFiles, source: Source, base: Path | None) -> None:
        """Builds the artifact under `temp_dir`, and renames it into place over any damaged copy."""
        # A new name each time: a tool that a killed run started may still be writing to the last one.
        build_dir = temp_dir / secrets.token_hex(4)
        build_dir.mkdir(parents=True)
        measured = write_files(build_dir)
        if self.kind == "reference":  # logits give away the answers
            for file in build_dir.iterdir():
                file.chmod(PRIVATE_FILE)
        write_manifest(build_dir, self.kind, self.inputs, source, measured or (), base)

        with suppress(FileNotFoundError):
            self.path.rename(temp_dir / "damaged")
        self.path.parent.mkdir(exist_ok=True)
        build_dir.rename(self.path)


def unfinished_builds(cache_dir: Path) -> list[Path]:
    """Returns the temporary folders of builds that are running or were killed."""
    return [path for kind in ARTIFACT_KINDS for path in (cache_dir / "tmp").glob(f"{kind}-{KEY_GLOB}")]


def remove_unfinished_builds(cache_dir: Path) -> None:
    """Removes the temporary folders of killed builds. A running build holds its lock, and is left alone."""

    def give_up(holder: str) -> None:
        raise BlockingIOError(holder)

    for temp_dir in unfinished_builds(cache_dir):
        with suppress(OSError), hold_lock(cache_dir / "locks" / temp_dir.name, give_up):
            shutil.rmtree(temp_dir)


def artifact_paths(plan: Plan) -> list[Path]:
    """Returns the folders, in any cache, of the checkpoints and engines that the plan reads or will build.

    An engine that was given by path is left out unless it lies in a cache.
    """
    cache_dir = Path(plan.cache_dir)
    paths: list[Path] = []
    for build_plan, engine_setting in zip(plan.builds, ("engine", "speculate.engine"), strict=False):
        given_engine = plan.settings.get(engine_setting)
        if not given_engine:
            paths.append(CacheEntry(cache_dir, "checkpoint", build_plan.engine.checkpoint).path)
            paths.append(CacheEntry(cache_dir, "engine", build_plan.engine.artifact).path)
            continue

        path = Path(given_engine).resolve()
        is_in_a_cache = lease_file(path).parent.is_dir()
        if is_in_a_cache:
            paths.append(path)
    return list(dict.fromkeys(paths))


def register_record(plan: Plan, record: Path) -> None:
    """Notes in the cache that a run's record needs the plan's engines.

    Several output folders may share a cache, so `cache prune` could not find the record otherwise.
    """
    record_path = os.fsencode(record.absolute())
    for artifact in artifact_paths(plan):
        if artifact.parent.name != "engines":
            continue
        with suppress(OSError):  # a read-only cache is not pruned
            file = lease_file(artifact).with_suffix(f".{digest_of(record_path)}.record")
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, record_path, shared=True)


def registered_records(engine: Path) -> list[Path]:
    """Returns the records that were registered as needing the engine. Some may have been deleted since."""
    return [Path(os.fsdecode(file.read_bytes())) for file in registration_files(engine)]


def registration_files(engine: Path) -> list[Path]:
    """Returns the files that `register_record` wrote for the engine."""
    lease = lease_file(engine)
    return list(lease.parent.glob(f"{lease.stem}.{KEY_GLOB}.record"))
