"""Writing a file so that a reader sees all of it or none, and reading one that another release wrote."""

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

TEMP_FILE_GLOB = f".*.{'[0-9a-f]' * 8}.aside"  # matches the files that a killed writer leaves
RUNTIME_CACHE_SUFFIX = (
    ".runtime-cache"  # ends the name of a file that a run leaves beside an engine, and is no part of it
)
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
Inode = tuple[int, int]  # the device and the number, which every hard link to a file shares


@contextmanager
def open_atomically(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk.

    Only its owner can read it, since records and reports hold prompts. A `shared` one follows the umask.
    """
    aside = path.with_name(f".{path.name}.{secrets.token_hex(4)}.aside")
    try:
        aside.touch(0o666 if shared else PRIVATE_FILE)
        with aside.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            aside.unlink()


def write_atomically(path: Path, data: bytes, *, shared: bool = False) -> None:
    with open_atomically(path, shared=shared) as file:
        file.write(data)


def sizes_by_inode(path: Path) -> dict[Inode, int]:
    """Returns the size of a file, or of each file under a folder. What vanishes meanwhile is left out."""
    sizes = {}
    with suppress(OSError):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            stat = file.stat()
            sizes[stat.st_dev, stat.st_ino] = stat.st_size
    return sizes


def folder_size(folder: Path) -> int:
    """Returns the bytes of the files under a folder."""
    return sum(sizes_by_inode(folder).values())


def is_disk_full(folder: Path) -> bool:
    """Libraries report a full disk in many ways, and few of them say so."""
    return folder.exists() and shutil.disk_usage(folder).free < MIB // 4


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def absolute(path: str) -> Path:
    """The path from the root, with `~` expanded and symbolic links left alone."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


T = TypeVar("T")


class MissingFile(Refused):
    """A stored file does not exist."""


class NewerFormat(Refused):
    """A stored file has a format that only a later release can read."""


class _VersionStamp(msgspec.Struct):  # not a Frozen: importing spec would load numpy, and delay a rank's start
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
