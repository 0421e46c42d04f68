"""Writes summary.csv, summary.md and report.html. Each escapes users' text, so that none is read as markup."""

import csv
import io
import re
import shlex
from collections.abc import Iterable, Iterator

from pipeline.report import RunComparison
from pipeline.report.facts import comparison_facts
from pipeline.report.local_paths import commands_to_forward, without_local_paths
from pipeline.report.outputs import OutputVariant
from pipeline.report.page import render_page
from pipeline.report.rows import differing_values
from pipeline.report.sections import comparison_sections
from pipeline.report.setup import HOURS_PER_MONTH
from pipeline.store.files import write_atomically
from pipeline.text import escape_control_chars

HTML_REPORT = "report.html"
REPORT_FILES = ("summary.csv", "summary.md", HTML_REPORT)

_FORMULA_START = re.compile(r"\s*[=+\-@]|\t")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
# An underscore within a word means nothing to Markdown, and most settings have one.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.")
_MIN_FENCE_LENGTH = 3


def write_report_files(comparison: RunComparison) -> None:
    """Writes the three report files into the comparison's folder."""
    forwarded = without_local_paths(comparison)  # the CSV keeps its paths, since programs open the runs by them
    texts = (_render_csv(comparison), _render_markdown(forwarded), render_page(forwarded))
    for name, text in zip(REPORT_FILES, texts, strict=True):
        write_atomically(comparison.path / name, text.encode())


def _render_csv(comparison: RunComparison) -> str:
    """Returns summary.csv, which has a line for each run and a column for every metric."""
    rows = comparison.rows
    text_columns = _csv_text_columns(comparison)
    metric_names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    metric_prefix = "forecast." if comparison.rows_by_forecast_basis else ""
    metric_headers = [metric_prefix + name for name in metric_names]
    reasons = {row.number: reason for row, reason in comparison.exclusion_reasons}

    file = io.StringIO()
    writer = csv.writer(file)
    header = ["number", *text_columns, "status", "standing", *metric_headers, "reason", "folder", "command"]
    writer.writerow(map(_escape_csv, header))
    for index, row in enumerate(rows):
        leading = [values[index] for values in text_columns.values()]
        leading += [row.status, comparison.standing(row)]
        figures = [row.metrics.get(name, "") for name in metric_names]
        trailing = [reasons.get(row.number, ""), str(row.path), shlex.join(row.command)]
        writer.writerow([row.number, *map(_escape_csv, leading), *figures, *map(_escape_csv, trailing)])

    text = file.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # without the byte order mark, Excel guesses a code page


def _csv_text_columns(comparison: RunComparison) -> dict[str, list[str]]:
    """Returns the columns that tell the runs apart: settings, labels and environment."""
    rows = comparison.rows
    columns = comparison.varied_settings | comparison.labels
    columns |= differing_values([row.environment for row in rows])
    columns |= comparison.extra_columns
    columns |= _csv_cost_columns(comparison)
    if any(row.side_by_side for row in rows):
        columns["speeds"] = ["not comparable" if row.side_by_side else "" for row in rows]
    return columns


def _csv_cost_columns(comparison: RunComparison) -> dict[str, list[str]]:
    """Returns the cost of each run's devices for an hour and for a month, or {} if no run has a price."""
    if not comparison.has_costs:
        return {}
    costs = [row.cost_per_hour for row in comparison.rows]
    hours_by_column = {"cost_per_hour": 1, "cost_per_month": HOURS_PER_MONTH}
    return {name: [f"{cost * hours:.12g}" if cost else "" for cost in costs] for name, hours in hours_by_column.items()}


def _escape_csv(text: str) -> str:
    """Returns a cell's text with control characters escaped, after an apostrophe if it would run as a formula."""
    if _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        return f"'{escape_control_chars(text)}"
    return escape_control_chars(text)


def _render_markdown(comparison: RunComparison) -> str:
    return "\n\n".join(_markdown_blocks(comparison)) + "\n"


def _markdown_blocks(comparison: RunComparison) -> Iterator[str]:
    """Yields the headings, paragraphs and tables of summary.md in order."""
    yield f"# {_escape_markdown(comparison.headline)}"
    yield comparison.title
    facts = comparison_facts(comparison)
    if facts:
        yield "\n".join(f"- {fact.label}: {_escape_markdown(fact.text)}" for fact in facts)
    yield _code_block([shlex.join(comparison.command)])
    if comparison.verdict:
        headline, *sentences = comparison.verdict
        yield f"**{_escape_markdown(headline.rstrip())}**"
        yield _escape_markdown(" ".join(sentences))
    if comparison.commands:
        yield _code_block(commands_to_forward(comparison))

    header = [f"{name} {unit}".rstrip() for name, unit in comparison.headings]
    cells = [map(_escape_markdown, comparison.cells(row)) for row in comparison.rows]
    yield _markdown_table(header, cells, alignment="--:")

    for section in comparison_sections(comparison):
        yield f"## {section.title}"
        cells = [map(_escape_markdown, [line.label, line.text]) for line in section.lines]
        yield _markdown_table(["", ""], cells)

    if not comparison.outputs:
        return
    for sample in comparison.outputs.samples:
        yield f"## Prompt {sample.number:,}"
        yield _code_block([sample.prompt])
        captions = ["expected" for _ in sample.expected] + [variant.caption for variant in sample.variants]
        texts = [*map(_escape_markdown, sample.expected), *map(_markdown_output, sample.variants)]
        yield _markdown_table(captions, [texts])


def _markdown_output(variant: OutputVariant) -> str:
    """Returns an output as Markdown, with its first differing token underlined."""
    marked = f"<ins>{_escape_markdown(variant.marked)}</ins>" if variant.marked else ""
    return _escape_markdown(variant.before) + marked + _escape_markdown(variant.after)


def _escape_markdown(text: str) -> str:
    """Returns the text as Markdown that shows it literally, on one line, with <br> for each newline."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_control_chars(text)).replace("\n", "<br>")


def _code_block(lines: Iterable[str]) -> str:
    """Returns the lines in a fenced block, whose fence is longer than any run of backticks in them."""
    text = escape_control_chars("\n".join(lines))
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_MIN_FENCE_LENGTH, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"


def _markdown_table(header: list[str], escaped_rows: Iterable[Iterable[str]], alignment: str = "---") -> str:
    """Returns a Markdown table. The header is plain text, and the cells of the rows are already Markdown."""
    lines = [map(_escape_markdown, header), [alignment] * len(header), *escaped_rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
