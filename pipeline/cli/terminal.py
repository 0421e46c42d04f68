"""Writes to a terminal or a file. Users' text is never read as markup, nor sent as control codes."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pipeline.text import Section, escape_control_chars

_MARGIN = 2
_LABEL_WIDTH = 10
_MIN_WRAP_WIDTH = 20


class _PipeSafeConsole(Console):
    """A console that survives a closed pipe, as under `| head`. Rich's own would exit, and lose the run."""

    def on_broken_pipe(self) -> None:
        """Discards all further output."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    """Prints lines, labelled fields and tables to standard output or standard error."""

    def __init__(self, *, stderr: bool = False) -> None:
        stream = sys.stderr if stderr else sys.stdout
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
        self.console = _PipeSafeConsole(stderr=stderr, markup=False, highlight=False, emoji=False)

    def print(self, text: str = "", style: str = "") -> None:
        """Prints text without wrapping it. With no text, prints a blank line."""
        self.console.print(Text(escape_control_chars(text), style), soft_wrap=True)

    def heading(self, text: str) -> None:
        """Prints a line in bold."""
        self.print(text, "bold")

    def field(self, label: str, text: str, style: str = "", *, wrap: bool = True) -> None:
        """Prints a label and its text. On a screen the text wraps; in a file each line stays whole, for grep."""
        indent = _MARGIN + max(_LABEL_WIDTH, len(label) + 1)
        body = Text(escape_control_chars(text), style)
        if wrap and self.console.is_terminal:
            rows = body.wrap(self.console, max(_MIN_WRAP_WIDTH, self.console.width - indent))
        else:
            rows = body.split()

        prefix = " " * _MARGIN + label
        for row in rows or [Text()]:
            row.rstrip()
            self.console.print(Text.assemble((prefix.ljust(indent), "dim"), row), soft_wrap=True)
            prefix = ""

    def section(self, section: Section) -> None:
        """Prints a section's title, then each of its lines as a field."""
        if section.details:
            self.heading(f"{section.title} ({', '.join(section.details)})")
        else:
            self.heading(section.title)
        for line in section.lines:
            self.field(line.label, line.text, line.style, wrap=line.wrap)

    def table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        indent: int = _MARGIN + _LABEL_WIDTH,
        *,
        align_left: bool = False,
    ) -> None:
        """Prints a table whose columns are as wide as their widest cells. By default it lines up with fields' text."""
        cells = [[escape_control_chars(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for index, row in enumerate(cells):
            padded = [_pad(cell, width, align_left) for cell, width in zip(row, widths, strict=True)]
            line = "  ".join(padded)
            if align_left:
                line = line.rstrip()
            self.print(" " * indent + line, "dim" if index == 0 else "")


def _pad(cell: str, width: int, align_left: bool) -> str:
    """Returns the cell padded to `width` columns of the screen, in which some characters take two."""
    gap = " " * (width - cell_len(cell))
    return cell + gap if align_left else gap + cell


def print_error(message: str) -> None:
    """Prints a message to standard error, with its first line in red."""
    terminal = Terminal(stderr=True)
    first, _, rest = message.partition("\n")
    terminal.print(first, "bold red")
    if rest:
        terminal.print(rest)


class _TerminalLogHandler(logging.Handler):
    """Prints log records to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        Terminal(stderr=True).print(record.getMessage(), style)


@contextmanager
def printing_logs(package: str) -> Iterator[None]:
    """Prints a package's log records from INFO up to standard error, during the block.

    This is for packages that have no observer to report to.
    """
    logger = logging.getLogger(package)
    handler = _TerminalLogHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
