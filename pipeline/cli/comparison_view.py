"""A comparison of runs, laid out for reading."""

import math

from rich.cells import cell_len

from pipeline.cli.terminal import Terminal
from pipeline.report import Comparison
from pipeline.report.files import HTML
from pipeline.report.outputs import Sample
from pipeline.text import short_path, shortened

_AROUND_MARK = 40  # characters
_SHOWN_VALUE = 60


def show_comparison(terminal: Terminal, comparison: Comparison) -> None:
    terminal.heading("Comparison")
    _show_table(terminal, comparison)
    for row, reason in comparison.reasons:
        terminal.field(row.name, reason, "red" if row.error else "dim")
    if not comparison.is_sweep:
        terminal.lines()
        terminal.heading("Runs")
        for row in comparison.rows:
            terminal.field(row.name, short_path(row.path), wrap=False)
    if comparison.differing:
        terminal.lines()
        terminal.heading("What else differs" if comparison.is_sweep else "What differs")
        for key, values in comparison.differing.items():
            shown = (
                f"{shortened(value, _SHOWN_VALUE)} ({' '.join(row.name for row in rows)})"
                for value, rows in values.items()
            )
            terminal.field(key, " · ".join(shown))
    if comparison.outputs and len((sample := comparison.outputs.samples[0]).variants) > 1:
        terminal.lines()
        terminal.heading(f"Outputs for prompt {sample.number:,}")
        show_sample(terminal, sample)
    if verdict := comparison.verdict:
        terminal.lines()
        terminal.lines(verdict[0], "bold green" if comparison.best else "bold red")
        for line in [*verdict[1:], *comparison.commands]:
            terminal.lines(f"  {line}")
    terminal.lines()
    terminal.lines(f"Report: {short_path(comparison.path / HTML)}", "bold")


def _show_table(terminal: Terminal, comparison: Comparison) -> None:
    """On a screen that is too narrow it goes on in further blocks, each with the rows' numbers."""
    numbers, *columns = zip(
        *zip(*comparison.headings, strict=True), *map(comparison.cells, comparison.rows), strict=True
    )
    room = terminal.console.width if terminal.console.is_terminal else math.inf
    blocks = [[numbers]]
    for column in columns:
        if len(blocks[-1]) > 1 and sum(2 + max(map(cell_len, each)) for each in (*blocks[-1], column)) > room:
            blocks.append([numbers])
        blocks[-1].append(column)
    for block in blocks:
        header, *rows = zip(*block, strict=True)
        terminal.table(header, filter(any, rows), indent=2)
        if block is not blocks[-1]:
            terminal.lines()


def show_sample(terminal: Terminal, sample: Sample) -> None:
    """Each output near its first differing token, which is in double brackets."""
    first, *others = sample.variants
    reach = max(len(variant.before) for variant in others) + _AROUND_MARK
    lines = [(first, first.before[:reach] + "…" * (len(first.before) > reach))]
    for each in others:
        before = "…" * (len(each.before) > _AROUND_MARK) + each.before[-_AROUND_MARK:]
        after = each.after[:_AROUND_MARK] + "…" * (len(each.after) > _AROUND_MARK)
        lines.append((each, f"{before}⟦{each.marked}⟧{after}"))
    for variant, text in lines:
        terminal.lines(f"  {variant.caption}", "dim")
        terminal.field("", text.replace("\n", "↵"))
