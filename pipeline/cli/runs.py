"""`pipeline runs`."""

from collections.abc import Sequence
from datetime import datetime

from pipeline.cli.command_line import CommandLine
from pipeline.cli.terminal import Terminal
from pipeline.config.compose import compose
from pipeline.config.overrides import CONFIG_NAME_KEY, split_override
from pipeline.errors import Problem, Refused
from pipeline.report.columns import format_metric, format_overrides, format_setting
from pipeline.report.listing import DAMAGED, list_runs
from pipeline.report.rows import RunRow
from pipeline.store.files import absolute, to_json
from pipeline.text import pluralize, short_path


def runs_command(line: CommandLine) -> int:
    """Lists the runs in `output_dir` that match the filters, newest first."""
    line.expect_operands()
    filters, overrides = _split_filters(line.overrides)
    output_dir = absolute(compose(overrides, line.config_dirs).settings.output_dir)
    rows = list_runs(output_dir, filters)
    if line.flags.json:
        line.print_json(to_json([_json_fields(row) for row in rows]))
        return 0

    terminal = line.terminal
    if rows:
        _show_table(terminal, rows)
    for row in rows:
        if row.status == DAMAGED:
            terminal.print(row.error, "yellow")
    terminal.print(f"{pluralize(len(rows), 'matching run' if filters else 'run')} in {short_path(output_dir)}.", "bold")
    return 0


def _split_filters(words: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """Returns the filters on name and tags, and the overrides that locate `output_dir`.

    A filter typed as `~key` has the value None. Raises Refused for any other key.
    """
    filters: dict[str, str | None] = {}
    overrides = []
    for word in words:
        key, value = split_override(word)
        if key == "name" or key.startswith("tags."):
            filters[key] = value
        elif key in ("output_dir", "recipe", CONFIG_NAME_KEY):
            overrides.append(word)
        else:
            advice = "It takes name=, tags.KEY= and output_dir="
            raise Refused(Problem("is not a filter of `pipeline runs`", advice=advice, subject=key))
    return filters, overrides


def _show_table(terminal: Terminal, rows: Sequence[RunRow]) -> None:
    """Prints a row for each run, and leaves out the columns that are empty for all of them."""
    runs = [_table_cells(row) for row in rows]
    headings = [heading for heading in runs[0] if any(cells[heading] for cells in runs)]
    table_rows = [[cells[heading] for heading in headings] for cells in runs]
    terminal.table(headings, table_rows, indent=0, align_left=True)


def _table_cells(row: RunRow) -> dict[str, str]:
    """Returns a run's cells by heading."""
    return {
        "started": f"{datetime.fromisoformat(row.started).astimezone():%Y-%m-%d %H:%M}",
        "name": format_setting(row.run_name or ""),
        "status": row.status.replace("_", " "),
        "top-1": format_metric(row.metrics, "top1_agreement"),
        "tokens/s": format_metric(row.metrics, "output_tokens_per_s"),
        "commit": str(row.git or ""),
        "folder": short_path(row.path),
        "tags": format_overrides(row.tags),
        "point": format_overrides(row.swept),
    }


def _json_fields(row: RunRow) -> dict[str, object]:
    """Returns what --json prints of a run."""
    return {
        "run_dir": str(row.path),
        "sweep_dir": str(row.sweep) if row.sweep else None,
        "name": row.run_name,
        "tags": row.tags,
        "git": row.git,
        "started": row.started,
        "status": row.status,
        "error": row.error,
        "command": row.command,
        "swept": row.swept,
        "metrics": row.metrics,
    }
