"""The sections that follow a comparison's table, described once for the terminal, summary.md and report.html."""

from collections.abc import Iterable

from pipeline.report import RunComparison
from pipeline.report.rows import RunRow
from pipeline.text import Line, Section, short_path, shorten

_BRIEF_VALUE_CHARS = 60


def comparison_sections(comparison: RunComparison, *, brief: bool = False) -> list[Section]:
    """Returns the sections that have something to say. `brief` suits a terminal: numbers for runs, and short values."""
    sections = [_exclusions_section(comparison, brief=brief)]
    if brief and not comparison.is_sweep:
        sections.append(_folders_section(comparison))
    sections += [
        _forecast_bases_section(comparison),
        _labels_section(comparison),
        _differences_section(comparison, brief=brief),
    ]
    return [section for section in sections if section.lines]


def _exclusions_section(comparison: RunComparison, *, brief: bool) -> Section:
    """Returns why each run failed or does not qualify."""
    lines = []
    for row, reason in comparison.exclusion_reasons:
        label = row.name if brief else comparison.label(row)
        lines.append(Line(label, reason, "red" if row.error else "dim"))
    return Section(f"{comparison.noun.title()}s that do not qualify", lines)


def _folders_section(comparison: RunComparison) -> Section:
    """Returns the folder that each run's number stands for."""
    return Section("Runs", [Line(row.name, short_path(row.path), wrap=False) for row in comparison.rows])


def _forecast_bases_section(comparison: RunComparison) -> Section:
    """Returns what the forecasts rest on. It is empty where the figures were measured."""
    lines = [Line(_numbers(rows), basis) for basis, rows in comparison.bases.items()]
    return Section("What the forecasts rest on", lines)


def _labels_section(comparison: RunComparison) -> Section:
    """Returns the runs' names, tags and git commits."""
    return Section("Names and tags", [Line(key, value) for key, value in comparison.labelled.items()])


def _differences_section(comparison: RunComparison, *, brief: bool) -> Section:
    """Returns each setting, input, version and piece of hardware that differs, with the runs that had each value."""
    separator = " · " if brief else "\n"
    lines = []
    for key, rows_by_value in comparison.differing.items():
        parts = []
        for value, rows in rows_by_value.items():
            shown_value = shorten(value, _BRIEF_VALUE_CHARS) if brief else value
            parts.append(f"{shown_value} ({_numbers(rows)})")
        lines.append(Line(key, separator.join(parts)))
    return Section("What else differs" if comparison.is_sweep else "What differs", lines)


def _numbers(rows: Iterable[RunRow]) -> str:
    return " ".join(row.name for row in rows)
