"""A model's files, whether they are on this machine or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import Refused
from pipeline.models.tensors import Shape, read_safetensors, safetensors_code
from pipeline.text import decode_text

_LFS_POINTER = b"version https://git-lfs"


class Unavailable(Refused):
    """The hub cannot give a model's files: the model is gated or missing, or the hub is unreachable."""


@dataclass(frozen=True)
class Folder:
    """The files of a model, a tokenizer or an adapter, in Hugging Face's format."""

    name: str  # an absolute path, or a hub id
    path: Path
    files: frozenset[str]
    commit: str | None = None  # the hub's commit, or None for a local folder

    def is_local(self, file: str) -> bool:
        """Returns whether the file can be read without downloading it."""
        return self.commit is None or (self.path / file).is_file()

    def fetch(self, file: str) -> Path:
        """Returns the file's path on this machine. Raises Refused if it is unreadable or only a Git LFS pointer."""
        path = self.path / file
        try:
            with path.open("rb") as opened:
                start = opened.read(len(_LFS_POINTER))
        except OSError as error:
            if path.is_symlink() and not path.exists():
                raise Refused(f"{path} is a broken symbolic link. Copy it again.") from None
            raise Refused(f"{path} cannot be read: {error.strerror}. Copy it again.") from None
        if start == _LFS_POINTER:
            raise Refused(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path

    def tensor_types(self, file: str) -> dict[str, tuple[str, Shape]]:
        """Returns each tensor's type, as safetensors names it, and its shape. Raises Refused if the file is damaged."""
        tensors = read_safetensors(self.fetch(file))
        return {name: (safetensors_code(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}

    def text(self, file: str) -> str:
        """Returns the file's text with LF line ends, or "" if there is no such file. Raises Refused if unreadable."""
        if file not in self.files:
            return ""
        try:
            return decode_text(self.fetch(file).read_bytes()).replace("\r\n", "\n")
        except ValueError as error:
            raise Refused(f"{self.path / file} cannot be read: {error}. Download it again.") from None

    def json(self, file: str) -> dict[str, Any]:
        """Returns the file's JSON object, or {} if there is no such file. Raises Refused if it holds anything else."""
        if file not in self.files:
            return {}
        try:
            loaded = json.loads(self.text(file))
        except ValueError as error:
            raise Refused(f"{self.path / file} is not valid JSON: {error}. Download it again.") from None
        if not isinstance(loaded, dict):
            raise Refused(f"{self.path / file} does not hold a JSON object. Download it again.")
        return loaded


def local_folder(path: Path) -> Folder:
    """Returns the Folder at a path on this machine. Raises Refused if it cannot be listed."""
    try:
        return Folder(str(path), path, frozenset(entry.name for entry in path.iterdir()))
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
