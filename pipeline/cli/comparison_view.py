"""Prints a comparison of runs: its table, what differs between the runs, and which is best."""

import math
from collections.abc import Sequence

from rich.cells import cell_len

from pipeline.cli.terminal import Terminal
from pipeline.report import RunComparison
from pipeline.report.files import HTML_REPORT
from pipeline.report.outputs import PromptOutputs
from pipeline.report.sections import comparison_sections
from pipeline.text import short_path

_CONTEXT_CHARS = 40  # the characters shown on each side of the first token that differs
_COLUMN_GAP = 2

_Column = Sequence[str]


def show_comparison(terminal: Terminal, comparison: RunComparison) -> None:
    """Prints the whole comparison, and the path of its report."""
    terminal.heading("Comparison")
    _show_table(terminal, comparison)
    for section in comparison_sections(comparison, brief=True):
        terminal.print()
        terminal.section(section)
    if comparison.outputs and len(comparison.outputs.samples[0].variants) > 1:
        sample = comparison.outputs.samples[0]
        terminal.print()
        terminal.heading(f"Outputs for prompt {sample.number:,}")
        show_sample(terminal, sample)
    terminal.print()
    show_verdict(terminal, comparison)
    show_report_path(terminal, comparison)


def show_verdict(terminal: Terminal, comparison: RunComparison) -> None:
    """Prints the decision, then which run is best, why, and the commands that repeat it. A blank line follows."""
    style_without_best = "bold red" if comparison.choice else "bold"
    terminal.print(comparison.headline, "bold green" if comparison.best else style_without_best)
    for text in [*comparison.verdict, *comparison.commands]:
        terminal.print(f"  {text}")
    terminal.print()


def show_report_path(terminal: Terminal, comparison: RunComparison) -> None:
    terminal.print(f"Report: {short_path(comparison.path / HTML_REPORT)}", "bold")


def _show_table(terminal: Terminal, comparison: RunComparison) -> None:
    """Prints the table of runs. On a screen that is too narrow, it continues in further blocks."""
    heading_rows = list(zip(*comparison.headings, strict=True))
    run_rows = [comparison.cells(row) for row in comparison.rows]
    columns = list(zip(*heading_rows, *run_rows, strict=True))
    max_width = terminal.console.width if terminal.console.is_terminal else math.inf

    for index, block in enumerate(_split_columns(columns, max_width)):
        if index > 0:
            terminal.print()
        header, *rows = zip(*block, strict=True)
        terminal.table(header, [row for row in rows if any(row)], indent=2)


def _split_columns(columns: Sequence[_Column], max_width: float) -> list[list[_Column]]:
    """Returns the columns in blocks that fit `max_width`. Each block starts with the runs' numbers."""
    numbers, *others = columns
    blocks = [[numbers]]
    for column in others:
        width = sum(_COLUMN_GAP + max(map(cell_len, cells)) for cells in (*blocks[-1], column))
        if width > max_width and len(blocks[-1]) > 1:
            blocks.append([numbers])
        blocks[-1].append(column)
    return blocks


def show_sample(terminal: Terminal, sample: PromptOutputs) -> None:
    """Prints each distinct output for one prompt, around its first differing token, which is in double brackets."""
    reference, *others = sample.variants
    reference_chars = max(len(variant.before) for variant in others) + _CONTEXT_CHARS
    excerpts = [_head(reference.before, reference_chars)]
    for variant in others:
        before = _tail(variant.before, _CONTEXT_CHARS)
        after = _head(variant.after, _CONTEXT_CHARS)
        excerpts.append(f"{before}⟦{variant.marked}⟧{after}")

    for variant, excerpt in zip(sample.variants, excerpts, strict=True):
        terminal.print(f"  {variant.caption}", "dim")
        terminal.field("", excerpt.replace("\n", "↵"))


def _head(text: str, max_chars: int) -> str:
    """Returns the start of the text, with an ellipsis if there is more."""
    return text if len(text) <= max_chars else f"{text[:max_chars]}…"


def _tail(text: str, max_chars: int) -> str:
    """Returns the end of the text, with an ellipsis if there is more."""
    return text if len(text) <= max_chars else f"…{text[-max_chars:]}"
