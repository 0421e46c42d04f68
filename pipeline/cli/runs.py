"""`pipeline runs`."""

import sys
from datetime import datetime

from pipeline.cli.commands import Call
from pipeline.cli.terminal import Terminal
from pipeline.config.compose import compose
from pipeline.config.overrides import ROOT_NAME, split
from pipeline.errors import Refused
from pipeline.report.columns import format_metric, format_overrides, format_setting
from pipeline.report.listing import DAMAGED, list_runs
from pipeline.report.rows import RunRow
from pipeline.store.files import absolute, to_json
from pipeline.text import pluralize, short_path

_SHOWN_METRICS = {"top-1": "top1_agreement", "tokens/s": "output_tokens_per_s"}


def runs(call: Call) -> int:
    call.expect()
    wanted, places = {}, []
    for override in call.overrides:
        key, typed = split(override)
        if key == "name" or key.startswith("tags."):
            wanted[key] = typed
        elif key in ("output_dir", "recipe", ROOT_NAME):
            places.append(override)
        else:
            raise Refused(f"`pipeline runs` does not filter on {key}. It takes name=, tags.KEY= and output_dir=.")
    output_dir = absolute(compose(places, call.flags.config_dirs).settings.output_dir)
    rows = list_runs(output_dir, wanted)
    if call.flags.json:
        sys.stdout.buffer.write(to_json(list(map(_facts, rows))))
        return 0
    terminal = Terminal()
    if rows:
        cells = list(map(_cells, rows))
        filled = [heading for heading in cells[0] if any(each[heading] for each in cells)]
        terminal.table(filled, ([each[heading] for heading in filled] for each in cells), indent=0, left=True)
    for row in rows:
        if row.status == DAMAGED:
            terminal.lines(row.error, "yellow")
    terminal.lines(f"{pluralize(len(rows), 'matching run' if wanted else 'run')} in {short_path(output_dir)}.", "bold")
    return 0


def _cells(row: RunRow) -> dict[str, str]:
    return {
        "started": f"{datetime.fromisoformat(row.started).astimezone():%Y-%m-%d %H:%M}",
        "name": format_setting(row.run_name or ""),
        "status": row.status.replace("_", " "),
        **{heading: format_metric(row.metrics, metric) for heading, metric in _SHOWN_METRICS.items()},
        "commit": str(row.git or ""),
        "folder": short_path(row.path),
        "tags": format_overrides(row.tags),
        "point": format_overrides(row.swept),
    }


def _facts(row: RunRow) -> dict[str, object]:
    fields = ("tags", "git", "started", "status", "error", "command", "swept", "metrics")
    about = {"run_dir": str(row.path), "sweep_dir": row.sweep and str(row.sweep), "name": row.run_name}
    return about | {name: getattr(row, name) for name in fields}
