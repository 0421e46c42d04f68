"""Renders report.html, a single page with no scripts and no external files."""

import shlex
from pathlib import Path
from typing import NamedTuple

import jinja2

from pipeline.report import RunComparison, plots
from pipeline.report.facts import comparison_facts
from pipeline.report.local_paths import commands_to_forward
from pipeline.report.quality import quality_interval
from pipeline.report.sections import comparison_sections
from pipeline.text import escape_control_chars, join_first

# These overestimate the table's type and padding in page.html, so that a table that is shown always fits.
_CHAR_WIDTH = 8.4
_CELL_PADDING = 14
_PAGE_MARGINS = 48
_MAX_TABLE_WIDTH = 1240

_MAX_RUNS_NAMED = 12
# What the table's terms mean, by a word that is in their heading.
_GLOSSARY = {
    "~": "~ marks a forecast, with its range below.",
    "TTFT": "TTFT: the time to the first token.",
    "TPOT": "TPOT: the time for each later token.",
    "p50": "p50: the median. p90: the time that 9 in 10 requests beat.",
    "top-1": "top-1: the share of tokens on which a run agrees with the original model.",
    "KL": "KL: how far its probabilities are from the original's, where 0 is the same.",
    "cost": "Costs are in the currency of the prices that were given.",
}


class _Cell(NamedTuple):
    """A cell of the table of runs."""

    heading: str  # shown in the cell itself, where each run is a card
    text: str
    detail: str  # a range, which goes on a second line


def render_page(comparison: RunComparison) -> str:
    """Returns the page's HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # A macro's output is a subclass of str, and would be escaped as HTML again if it became a plain one.
        finalize=lambda value: escape_control_chars(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    table = _table_cells(comparison)
    width = _table_width(comparison, table)
    return environment.get_template("page.html").render(
        comparison=comparison,
        command=shlex.join(comparison.command),
        commands=commands_to_forward(comparison),
        facts=comparison_facts(comparison),
        table=list(zip(comparison.rows, table, strict=True)),
        # Where the table would not fit, each run is a card.
        cards_media=f"(max-width: {width + _PAGE_MARGINS}px)" if width <= _MAX_TABLE_WIDTH else "all",
        glossary=_glossary(comparison),
        name_runs=lambda rows: join_first([comparison.names[row.number] for row in rows], _MAX_RUNS_NAMED),
        sections=comparison_sections(comparison),
        plots=plots.make_plots(comparison),
        box=plots,  # for its constants, which give the plot area
    )


def _glossary(comparison: RunComparison) -> list[str]:
    """Returns a sentence on each term that the table uses."""
    headings = " ".join(name for name, _ in comparison.headings)
    sentences = [sentence for term, sentence in _GLOSSARY.items() if term in headings]
    if any(quality_interval(row, name) for row in comparison.rows for name in comparison.metric_columns):
        sentences.insert(0, "Below a score is its 95% confidence interval.")
    return sentences


def _table_cells(comparison: RunComparison) -> list[list[_Cell]]:
    """Returns the cells of each row."""
    headings = [" ".join(heading).rstrip() for heading in comparison.headings]
    first_figure = len(comparison.setting_columns) + 2  # after the number, the settings and the status
    table = []
    for row in comparison.rows:
        cells = []
        for index, (heading, text) in enumerate(zip(headings, comparison.cells(row), strict=True)):
            detail = ""
            if index >= first_figure:
                text, _, detail = text.removesuffix(")").partition(" (")
            cells.append(_Cell(heading, text, detail))
        table.append(cells)
    return table


def _table_width(comparison: RunComparison, table: list[list[_Cell]]) -> int:
    """Returns about how many pixels the table needs. Headings and ranges may wrap between their words."""
    width = 0.0
    for index, heading in enumerate(comparison.headings):
        texts = " ".join(heading).split()
        for cells in table:
            texts += [cells[index].text, *cells[index].detail.split()]
        width += _CELL_PADDING + _CHAR_WIDTH * max(map(len, texts), default=0)
    return round(width)
