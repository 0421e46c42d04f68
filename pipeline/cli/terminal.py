"""Writing to a terminal or a file. Users' text is never read as markup, nor sent as control codes."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pipeline.text import Section, escape_control_chars

_LABEL_WIDTH = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, such as `head`, is no reason to lose the run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        stream = sys.stderr if stderr else sys.stdout
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
        self.console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)

    def lines(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(escape_control_chars(text), style), soft_wrap=True)

    def heading(self, text: str) -> None:
        self.lines(text, "bold")

    def field(self, label: str, text: str, style: str = "", *, wrap: bool = True) -> None:
        """A labelled value. On a screen it wraps under itself; in a file, each line stays whole for grep."""
        indent = 2 + max(_LABEL_WIDTH, len(label) + 1)
        body = Text(escape_control_chars(text), style)
        wrapping = wrap and self.console.is_terminal
        rows = body.wrap(self.console, max(20, self.console.width - indent)) if wrapping else body.split()
        for number, row in enumerate(rows or [Text()]):
            row.rstrip()
            self.console.print(
                Text.assemble((f"  {'' if number else label}".ljust(indent), "dim"), row), soft_wrap=True
            )

    def section(self, section: Section) -> None:
        self.heading(f"{section.title} ({', '.join(section.details)})" if section.details else section.title)
        for line in section.lines:
            self.field(line.label, line.text, line.style, wrap=line.wrap)

    def table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        indent: int = 2 + _LABEL_WIDTH,
        *,
        left: bool = False,
    ) -> None:
        cells = [[escape_control_chars(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells):
            gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            line = "  ".join(cell + gap if left else gap + cell for cell, gap in zip(row, gaps, strict=True))
            self.lines(" " * indent + (line.rstrip() if left else line), "" if number else "dim")


def print_error(message: str) -> None:
    terminal = Terminal(stderr=True)
    first, _, rest = message.partition("\n")
    terminal.lines(first, "bold red")
    if rest:
        terminal.lines(rest)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        Terminal(stderr=True).lines(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")


@contextmanager
def log_shown(package: str) -> Iterator[None]:
    """Prints what a package logs. It suits those that have no observer to tell."""
    logger, printer = logging.getLogger(package), _Printer()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
