"""Every artifact's manifest.json: what it was made from, and what its files should hold."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pipeline.spec.artifacts import MANIFEST_VERSION, FileStamp, Manifest, Source
from pipeline.store.digests import digest_of, file_digest, keyed
from pipeline.store.files import to_json

MANIFEST = "manifest.json"
T = TypeVar("T")


class Damaged(Exception):
    """An artifact that is not what its manifest says."""


def seal(folder: Path, kind: str, inputs: Any, source: Source) -> None:
    files = {
        str(path.relative_to(folder)): FileStamp(path.stat().st_size, file_digest(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / MANIFEST
    }
    created = datetime.now(UTC).isoformat(timespec="milliseconds")
    manifest = Manifest(MANIFEST_VERSION, kind, digest_of(inputs), created, source, keyed(inputs), files)
    (folder / MANIFEST).write_bytes(to_json(manifest))


def read_manifest(folder: Path) -> Manifest:
    try:
        raw = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
        if isinstance(version := raw.get("format_version"), int) and version > MANIFEST_VERSION:
            raise Damaged(f"its format version is {version}, and this release reads up to {MANIFEST_VERSION}")
        manifest = msgspec.convert(raw, Manifest)
    except FileNotFoundError:
        raise Damaged(f"it has no {MANIFEST}") from None
    except (OSError, msgspec.DecodeError) as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error}") from None
    if digest_of(manifest.inputs) != manifest.key:
        raise Damaged(f"{MANIFEST} has been edited")
    return manifest


def inputs_of(manifest: Manifest, spec_type: type[T]) -> T:
    try:
        return msgspec.convert(manifest.inputs, spec_type)
    except msgspec.ValidationError as error:
        raise Damaged(f"its {MANIFEST} is not one that this release knows: {error}") from None


def verify(folder: Path) -> Manifest:
    """The manifest, once every file has been found to match it."""
    manifest = read_manifest(folder)
    if not manifest.files:
        raise Damaged(f"{MANIFEST} lists no files")
    for name, stamp in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise Damaged(f"{name} is missing")
        if path.stat().st_size != stamp.size or file_digest(path) != stamp.digest:
            raise Damaged(f"{name} has changed since it was written")
    return manifest
