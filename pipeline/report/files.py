"""summary.csv, summary.md and report.html. In each, users' text stays text."""

import csv
import io
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import jinja2

from pipeline.report import RunComparison, plots
from pipeline.report.rows import differing_values
from pipeline.report.sections import comparison_sections
from pipeline.store.files import write_atomically
from pipeline.text import escape_control_chars

HTML_REPORT = "report.html"
REPORT_FILES = ("summary.csv", "summary.md", HTML_REPORT)
_FORMULA = re.compile(r"\s*[=+\-@]|\t")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
# An underscore within a word means nothing to Markdown, and most settings have one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.")


def write_report_files(comparison: RunComparison) -> None:
    for name, render in zip(REPORT_FILES, (_csv, _markdown, _html), strict=True):
        write_atomically(comparison.path / name, render(comparison).encode())


def _csv(comparison: RunComparison) -> str:
    rows = comparison.rows
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    varied = (
        comparison.varied | comparison.labels | differing_values([row.environment for row in rows]) | comparison.derived
    )
    if any(row.side_by_side for row in rows):
        varied["speeds"] = ["not comparable" if row.side_by_side else "" for row in rows]
    names = [f"forecast.{name}" if comparison.bases else name for name in metrics]
    excluded = comparison.choice.excluded if comparison.choice else {}
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, ["number", *varied, "status", "standing", *names, "reason", "folder", "command"]))
    for index, row in enumerate(rows):
        about = [*(values[index] for values in varied.values()), row.status, comparison.standing(row)]
        source = [row.error or excluded.get(row.number, ""), str(row.path), shlex.join(row.command)]
        figures = [row.metrics.get(name, "") for name in metrics]
        writer.writerow([row.number, *map(_inert, about), *figures, *map(_inert, source)])
    text = file.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # without the mark, Excel guesses a code page


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return (
        f"'{escape_control_chars(text)}"
        if _FORMULA.match(text) and not _NUMBER.fullmatch(text)
        else escape_control_chars(text)
    )


def _markdown(comparison: RunComparison) -> str:
    return "\n\n".join(_markdown_blocks(comparison)) + "\n"


def _markdown_blocks(comparison: RunComparison) -> Iterator[str]:
    yield f"# {comparison.title}" if comparison.bases else "# Comparison"
    yield _fenced([shlex.join(comparison.command)])
    if verdict := comparison.verdict:
        yield f"**{_escaped(verdict[0].rstrip())}**"
        yield _escaped(" ".join(verdict[1:]))
    if comparison.commands:
        yield _fenced(comparison.commands)
    header = [" ".join(filter(None, heading)) for heading in comparison.headings]
    yield _table(header, (map(_escaped, comparison.cells(row)) for row in comparison.rows), "--:")
    for section in comparison_sections(comparison):
        yield f"## {section.title}"
        yield _table(["", ""], ([_escaped(line.label), _escaped(line.text)] for line in section.lines))
    for sample in comparison.outputs.samples if comparison.outputs else ():
        yield f"## Prompt {sample.number:,}"
        yield _fenced([sample.prompt])
        outputs = [
            _escaped(each.before) + f"<ins>{_escaped(each.marked)}</ins>" * bool(each.marked) + _escaped(each.after)
            for each in sample.variants
        ]
        yield _table([variant.caption for variant in sample.variants], [outputs])


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", escape_control_chars(text)).replace("\n", "<br>")


def _fenced(lines: Iterable[str]) -> str:
    text = escape_control_chars("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _table(header: list[str], rows: Iterable[Iterable[str]], rule: str = "---") -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (map(_escaped, header), [rule] * len(header), *rows))


def _html(comparison: RunComparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_chars(value) if isinstance(value, str) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html")
    return page.render(
        it=comparison,
        command=shlex.join(comparison.command),
        plots=plots.make_plots(comparison),
        box=plots,
        sections=comparison_sections(comparison),
    )
