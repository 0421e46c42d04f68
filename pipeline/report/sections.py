"""The sections that follow a comparison's table, described once for the terminal, summary.md and report.html."""

from collections.abc import Iterable

from pipeline.report import RunComparison
from pipeline.report.rows import RunRow
from pipeline.report.scores import fixed_and_broken_section
from pipeline.text import Line, Section, join_first, short_path, shorten

_BRIEF_VALUE_CHARS = 60
_MAX_RUNS_NAMED = 12


def comparison_sections(comparison: RunComparison, *, brief: bool = False) -> list[Section]:
    """Returns the sections that have something to say. `brief` suits a terminal: numbers for runs, and short values."""
    sections = [_exclusions_section(comparison, brief=brief)]
    if comparison.outputs:  # a report that withholds the answers withholds the rows' ids too
        sections.append(fixed_and_broken_section(comparison.rows))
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
    lines = [Line(_numbers(rows), basis) for basis, rows in comparison.rows_by_forecast_basis.items()]
    return Section("What the forecasts rest on", lines)


def _labels_section(comparison: RunComparison) -> Section:
    """Returns the section of names, tags and git commits. It says which runs have a value only if the runs differ."""
    lines = []
    for key, values in comparison.labels.items():
        runs_by_value: dict[str, list[str]] = {}
        for row, value in zip(comparison.rows, values, strict=True):
            runs_by_value.setdefault(value, []).append(row.name)

        if len(runs_by_value) == 1:
            lines.append(Line(key, values[0]))
        else:
            parts = [f"{value} ({join_first(runs, _MAX_RUNS_NAMED)})" for value, runs in runs_by_value.items() if value]
            lines.append(Line(key, " · ".join(parts)))
    return Section("Names and tags", lines)


def _differences_section(comparison: RunComparison, *, brief: bool) -> Section:
    """Returns each setting, input, version and piece of hardware that differs, with the runs that had each value."""
    separator = " · " if brief else "\n"
    lines = []
    for key, rows_by_value in comparison.other_differences.items():
        parts = []
        for value, rows in rows_by_value.items():
            shown_value = shorten(value, _BRIEF_VALUE_CHARS) if brief else value
            parts.append(f"{shown_value} ({_numbers(rows)})")
        lines.append(Line(key, separator.join(parts)))
    return Section("What else differs" if comparison.is_sweep else "What differs", lines)


def _numbers(rows: Iterable[RunRow]) -> str:
    """Returns the rows' numbers as one text, such as "#1 #3" for two rows."""
    return " ".join(row.name for row in rows)
