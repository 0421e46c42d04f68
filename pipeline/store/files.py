"""Atomic writes, sizes on disk, and the reading of JSON files that carry a format version."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from pipeline.errors import Refused
from pipeline.text import MIB

TEMP_FILE_GLOB = f".*.{'[0-9a-f]' * 8}.aside"  # matches the temporary files that a killed writer leaves
# The suffix of a file that a run leaves in an engine's folder, and that is not part of the engine.
RUNTIME_CACHE_SUFFIX = ".runtime-cache"
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
_FULL_DISK_FREE_BYTES = MIB // 4  # a disk with less free space counts as full

Inode = tuple[int, int]  # the device and the inode number, which every hard link to a file shares
T = TypeVar("T")


@contextmanager
def open_atomically(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Yields a temporary file to write to, which replaces `path` if the block ends without an error.

    The data is synced to the disk first. Only the owner can read the file, since records and reports hold prompts. A
    `shared` file follows the umask.
    """
    temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.aside")
    try:
        temp_path.touch(0o666 if shared else PRIVATE_FILE)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def write_atomically(path: Path, data: bytes, *, shared: bool = False) -> None:
    """Writes a file so that a reader sees all of it or none. It is private unless `shared`."""
    with open_atomically(path, shared=shared) as file:
        file.write(data)


def sizes_by_inode(path: Path) -> dict[Inode, int]:
    """Returns the size of a file, or of each file under a folder, by inode.

    If a file vanishes or cannot be read meanwhile, the result may be incomplete.
    """
    sizes = {}
    with suppress(OSError):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            stat = file.stat()
            sizes[stat.st_dev, stat.st_ino] = stat.st_size
    return sizes


def folder_size(folder: Path) -> int:
    """Returns the bytes of the files under a folder. Hard links to one file count once."""
    return sum(sizes_by_inode(folder).values())


def is_disk_full(folder: Path) -> bool:
    """Returns whether the folder's disk is full. Libraries fail in many ways on a full disk, and few name the cause."""
    return folder.exists() and shutil.disk_usage(folder).free < _FULL_DISK_FREE_BYTES


def to_json(value: Any) -> bytes:
    """Returns the value as indented JSON with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def absolute(path: str) -> Path:
    """Returns the absolute path, with `~` expanded and symbolic links left alone."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


class MissingFile(Refused):
    """A stored file does not exist."""


class NewerFormat(Refused):
    """A stored file has a format that only a later release can read."""


class _VersionStamp(msgspec.Struct):
    """The one field that is read before the rest of a stored file."""

    format_version: int


@contextmanager
def refusing_unreadable(path: Path, advice: str = "Restore the file as it was written") -> Iterator[None]:
    """Turns a failure to read or decode the file into Refused, or into MissingFile if the file does not exist."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingFile(f"{path} cannot be read: {error.strerror}. {advice}.") from None
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. {advice}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused(f"{path} cannot be read: {error}. {advice}.") from None


def read_versioned(path: Path, content_type: type[T], newest_version: int) -> T:
    """Returns the content of a JSON file that has a `format_version`.

    Raises Refused if the file cannot be read, and the subclass MissingFile or NewerFormat if that is the cause.
    """
    with refusing_unreadable(path):
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_VersionStamp).format_version
        if version > newest_version:
            raise NewerFormat(
                f"{path} has format version {version}, and this release reads up to {newest_version}. "
                "Upgrade to a later release."
            )
        return msgspec.json.decode(data, type=content_type)
