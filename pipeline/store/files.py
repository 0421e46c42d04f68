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

ASIDE = f".*.{'[0-9a-f]' * 8}.aside"  # matches the files that a killed writer leaves
RUNTIME_CACHE = ".runtime-cache"  # ends the name of a file that a run leaves beside an engine, and is no part of it
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
Inode = tuple[int, int]  # the device and the number, which every hard link to a file shares


@contextmanager
def replacing(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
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
    with replacing(path, shared=shared) as file:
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


def is_full(folder: Path) -> bool:
    """Libraries report a full disk in many ways, and few of them say so."""
    return folder.exists() and shutil.disk_usage(folder).free < MIB // 4


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def absolute(path: str) -> Path:
    """The path from the root, with `~` expanded and symbolic links left alone."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


T = TypeVar("T")


class _Stamp(msgspec.Struct):  # no spec is imported here: it would bring numpy, before a rank has its head start
    format_version: int


def read_versioned(path: Path, content: type[T], newest: int) -> T:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Stamp).format_version) > newest:
            raise Refused(f"{path} has format version {version}, and this release reads up to {newest}. Upgrade it.")
        return msgspec.json.decode(data, type=content)
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Refused(f"{path} cannot be read: {cause}. Restore the file as it was written.") from None
