"""Reads the files that a script names: those that the script writes, and those on this machine."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.importing import wrappers
from pipeline.importing.shell import unknown
from pipeline.text import decode_text_file, format_bytes

MAX_SCRIPT_BYTES = 256 * 1024
WORKING_FOLDER = unknown.marker("$PWD", "is not set in the script")


@dataclass(frozen=True)
class SourceText:
    """The text of a file or a here-document."""

    text: str
    line: int = 1  # the line of the script on which the text starts


@dataclass(frozen=True)
class ScriptFiles:
    """The files that one command of a script can see."""

    written: Mapping[str, SourceText]  # what the script has written so far, by base name
    roots: Sequence[Path]  # the folders in which the script may have been started
    folder: str = "."  # the working folder after any `cd`, relative to a root

    def read(self, path: str, launchers: Sequence[str] = ()) -> SourceText | None:
        """Returns the file that a program behind `launchers` opens as `path`, or None if it cannot be read here.

        A file that the script wrote under the same base name wins over one on disk.
        """
        host_path = wrappers.host_path(path, launchers)
        written = self.written.get(posixpath.basename(host_path or path))
        if written:
            return written
        if host_path is None:
            return None

        host_path = posixpath.join(self.folder, host_path.replace(WORKING_FOLDER, "."))
        if unknown.is_in(host_path):
            return None
        for root in self.roots:
            try:
                file = root / Path(host_path).expanduser()
                if file.is_file():
                    with file.open("rb") as opened:
                        return SourceText(decode_script(opened.read(MAX_SCRIPT_BYTES + 1)))
            except (OSError, RuntimeError, ValueError):
                return None
        return None


def decode_script(data: bytes) -> str:
    """Returns a script's text with LF line ends.

    Raises ValueError if the script is too large or is not text. The caller puts the file's name before the message.
    """
    if len(data) > MAX_SCRIPT_BYTES:
        raise ValueError(f"is larger than {format_bytes(MAX_SCRIPT_BYTES)}. Give only the commands to import")
    return decode_text_file(data).replace("\r", "\n")


def parse_env_file(text: str) -> dict[str, str]:
    """Returns the variables in a `.env` file. Unlike in a shell, a value may hold spaces. One with `$` is unknown."""
    variables = {}
    for name, rest_of_line in re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(.*)$", text):
        quoted = re.match(r"""(["'])(.*?)\1""", rest_of_line)
        value = quoted[2] if quoted else rest_of_line.partition(" #")[0].strip()
        if "$" in value:  # Compose expands it, and `docker run` does not
            value = unknown.marker(f"${name}", "is set from another variable")
        variables[name] = value
    return variables
