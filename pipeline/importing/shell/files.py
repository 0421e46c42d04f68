"""The files that a script names: those that it writes itself, and those that are on this machine."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.importing import wrappers
from pipeline.importing.shell import unknown
from pipeline.text import decode_text_file, format_bytes

MAX_SCRIPT_BYTES = 256 * 1024
WORKING_FOLDER = unknown.value("$PWD", "is not set in the script")


@dataclass(frozen=True)
class Document:
    text: str
    line: int = 1  # of the script, where the text starts


@dataclass(frozen=True)
class Files:
    written: Mapping[str, Document]  # by base name
    roots: Sequence[Path]  # the folders that the script may have been started in
    folder: str = "."  # where `cd` has taken it since

    def read(self, path: str, launchers: Sequence[str] = ()) -> Document | None:
        """The file that a program behind `launchers` opens as `path`, or None if it cannot be read from here."""
        local = wrappers.host_path(path, launchers)
        if written := self.written.get(posixpath.basename(local or path)):
            return written
        if local is None:
            return None
        local = posixpath.join(self.folder, local.replace(WORKING_FOLDER, "."))
        if unknown.within(local):
            return None
        for root in self.roots:
            try:
                file = root / Path(local).expanduser()
                if file.is_file():
                    with file.open("rb") as opened:
                        return Document(decode_script(opened.read(MAX_SCRIPT_BYTES + 1)))
            except (OSError, RuntimeError, ValueError):
                return None
        return None


def decode_script(data: bytes) -> str:
    """The text of a file. A ValueError is the rest of a sentence that names the file."""
    if len(data) > MAX_SCRIPT_BYTES:
        raise ValueError(f"is larger than {format_bytes(MAX_SCRIPT_BYTES)}. Give only the commands to import")
    return decode_text_file(data).replace("\r", "\n")


def env_file_values(text: str) -> dict[str, str]:
    """The variables in a `.env` file, which is not shell: a value runs to the end of its line."""
    values = {}
    for name, value in re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(.*)$", text):
        quoted = re.match(r"""(["'])(.*?)\1""", value)
        values[name] = quoted[2] if quoted else value.partition(" #")[0].strip()
        if "$" in values[name]:  # Compose expands it, and `docker run` does not
            values[name] = unknown.value(f"${name}", "is set from another variable")
    return values
