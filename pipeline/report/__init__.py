"""A comparison of runs: its table, its best run and its verdict. The terminal and the report files all show this."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks.scores.names import is_score
from pipeline.report.choice import RunChoice, choose_best, select_metrics
from pipeline.report.columns import (
    format_metric,
    format_overrides,
    format_setting,
    metric_heading,
    setting_heading,
    shown_metrics,
)
from pipeline.report.headline import measured_headline
from pipeline.report.names import is_task_score, run_names
from pipeline.report.outputs import OutputComparison, compare_outputs
from pipeline.report.quality import format_score, quality_metric
from pipeline.report.rows import RunRow, differing_values
from pipeline.report.scores import gaps_to_first
from pipeline.report.setup import HOURS_PER_MONTH, format_cost
from pipeline.report.verdict import explain_choice
from pipeline.store.files import to_json
from pipeline.text import pluralize

_MAX_SETTING_COLUMNS = 4  # the most settings that get a column, unless the runs are one sweep
_GIT_COMMIT = "git commit"


@dataclass(frozen=True, repr=False)
class RunComparison:
    """Runs side by side, and the best of them by the `select` settings."""

    path: Path  # the folder that holds the report files
    command: Sequence[str]
    rows: list[RunRow]
    select: SelectSettings
    noun: ClassVar[str] = "run"  # what a row is called
    is_measured: ClassVar[bool] = True  # False if the figures are forecasts

    def __repr__(self) -> str:
        return f"RunComparison({len(self.rows)} runs, {str(self.path)!r})"

    @property
    def title(self) -> str:
        return f"{pluralize(len(self.rows), self.noun)} compared"

    @cached_property
    def is_sweep(self) -> bool:
        """Returns whether all the rows are points of one sweep."""
        return len({row.sweep for row in self.rows}) == 1 and all(row.swept for row in self.rows)

    @property
    def pending(self) -> list[RunRow]:
        """Returns the rows of the runs that have not ended, or were interrupted."""
        return [row for row in self.rows if row.is_pending]

    @cached_property
    def choice(self) -> RunChoice | None:
        """Returns the ranking of the runs, or None if `select` asks for none and no speed was measured."""
        return choose_best(self.rows, self.select, is_measured=self.is_measured)

    @property
    def best(self) -> RunRow | None:
        """Returns the best run, or None if there is no ranking, no run qualifies, or their speeds do not compare."""
        return self.choice.best if self.choice else None

    @property
    def none_qualifies(self) -> bool:
        """Returns whether a best run was sought, and every run was excluded."""
        return self.choice is not None and self.best is None and not self.choice.incomparable

    @cached_property
    def outputs(self) -> OutputComparison | None:
        """Returns how the runs' answers differ, or None if no run has answers."""
        return compare_outputs(self.rows, self.quality_metric, self.best)

    @cached_property
    def quality_metric(self) -> str | None:
        """Returns the metric that best says how good the runs' answers are, or None if none was measured."""
        return quality_metric(self.rows, select_metrics(self.select))

    @cached_property
    def names(self) -> dict[int, str]:
        """Returns each row's name by its number. A name says what sets the row apart, such as "int8"."""
        return run_names(self.rows, is_sweep=self.is_sweep)

    @cached_property
    def headline(self) -> str:
        """Returns the decision in one plain sentence, with which the terminal's verdict and each report open."""
        return measured_headline(self.rows, self.choice, self.names, select_metrics(self.select))

    @cached_property
    def has_costs(self) -> bool:
        """Returns whether any row's devices have a price."""
        return any(row.cost_per_hour for row in self.rows)

    @property
    def loads(self) -> list[str]:
        """Returns the load that each forecast is for, in words. It is empty for measured runs."""
        return []

    @property
    def rows_by_forecast_basis(self) -> dict[str, list[RunRow]]:
        """Returns the rows, grouped by what their forecast rests on. It is empty for measured runs."""
        return {}

    @property
    def extra_columns(self) -> dict[str, list[str]]:
        """Returns further columns for summary.csv, each with a value for every row."""
        return {}

    @cached_property
    def varied_settings(self) -> dict[str, list[str]]:
        """Returns each setting that differs between the rows, with a list of every row's value.

        For one sweep, these are only its swept keys, with the values as they were typed.
        """
        if self.is_sweep:
            return differing_values([row.swept for row in self.rows])
        return differing_values([row.settings for row in self.rows])

    @cached_property
    def other_differences(self) -> dict[str, dict[str, list[RunRow]]]:
        """Returns {key: {value: rows}} for every setting, input, version and piece of hardware that differs.

        The keys that a sweep varies are left out, since the table shows them.
        """
        differences = differing_values([row.settings for row in self.rows])
        if self.is_sweep:
            differences = {key: values for key, values in differences.items() if not self._was_swept(key)}
        differences |= differing_values([row.environment for row in self.rows])

        rows_by_value_by_key: dict[str, dict[str, list[RunRow]]] = defaultdict(dict)
        for key, values in differences.items():
            for row, value in zip(self.rows, values, strict=True):
                if value:
                    rows_by_value_by_key[key].setdefault(value, []).append(row)
        return dict(rows_by_value_by_key)

    def _was_swept(self, key: str) -> bool:
        """Returns whether the sweep varied this setting, or the whole group that holds it."""
        return key in self.varied_settings or key.partition(".")[0] in self.varied_settings

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """Returns `name`, each `tags.KEY` and "git commit", with a list of every row's value, or "" where it has none.

        A key that no row has is left out.
        """
        labels_by_row = []
        for row in self.rows:
            labels = dict(row.labels)
            if row.git:
                labels[_GIT_COMMIT] = str(row.git)
            labels_by_row.append(labels)

        keys = {key for labels in labels_by_row for key in labels}
        commit_last = sorted(keys, key=lambda key: (key == _GIT_COMMIT, key))
        return {key: [labels.get(key, "") for labels in labels_by_row] for key in commit_last}

    @cached_property
    def setting_columns(self) -> list[str]:
        """Returns the settings that have a column in the table."""
        keys = list(self.varied_settings)
        return keys if self.is_sweep else keys[:_MAX_SETTING_COLUMNS]

    @cached_property
    def metric_columns(self) -> list[str]:
        """Returns the metrics that have a column in the table."""
        return shown_metrics([row.metrics for row in self.rows], select_metrics(self.select))

    @property
    def headings(self) -> list[tuple[str, str]]:
        """Returns the two lines of each column's heading."""
        headings = [("#", ""), *map(setting_heading, self.setting_columns), ("status", "")]
        headings += map(metric_heading, self.metric_columns)
        headings += self._cost_headings()
        if self.outputs:
            headings.append(("same", f"as {self.outputs.reference.name}"))
        return headings

    def cells(self, row: RunRow) -> list[str]:
        """Returns a row's text for each column of the table."""
        cells = [str(row.number)]
        for key in self.setting_columns:
            cells.append(format_setting(self.varied_settings[key][row.number - 1]))
        cells.append(self.standing(row))
        for name in self.metric_columns:
            if name in row.metrics and (is_score(name) or is_task_score(name)):
                cells.append(format_score(row, name))
            else:
                cells.append(format_metric(row.metrics, name, spread=name.startswith("output_tokens_per_s")))
        cells += self._cost_cells(row)
        if self.outputs:
            num_equal, num_shared = self.outputs.same.get(row.number, (0, 0))
            cells.append(f"{num_equal:,}/{num_shared:,}" if num_shared else "")
        return cells

    def _cost_headings(self) -> list[tuple[str, str]]:
        return [("cost", "an hour"), ("cost", "a month")] if self.has_costs else []

    def _cost_cells(self, row: RunRow) -> list[str]:
        """Returns what the row's devices cost an hour and a month, or [] if no row has a price."""
        if not self.has_costs:
            return []
        if not row.cost_per_hour:
            return ["no price" if row.setup else "", ""]
        return [format_cost(row.cost_per_hour), format_cost(row.cost_per_hour * HOURS_PER_MONTH)]

    def standing(self, row: RunRow) -> str:
        """Returns "best", "tie" or "excluded" if the ranking says so of the row, and otherwise its status."""
        if not row.failed_no_check or not self.choice:
            return row.status.replace("_", " ")
        if row.number in self.choice.excluded:
            return "excluded"
        if row is self.choice.best:
            return "best"
        if row in self.choice.ties:
            return "tie"
        return row.status

    def label(self, row: RunRow) -> str:
        """Returns a row's number with its swept values, or else with its name or its folder's name."""
        if self.is_sweep:
            return f"{row.name} {format_overrides(row.swept)}"
        return f"{row.name} {row.run_name or row.path.name}"

    @property
    def exclusion_reasons(self) -> list[tuple[RunRow, str]]:
        """Returns each run that failed or does not qualify, with its error or the reason."""
        excluded = self.choice.excluded if self.choice else {}
        reasons = []
        for row in self.rows:
            reason = row.error or excluded.get(row.number)
            if reason:
                reasons.append((row, reason))
        return reasons

    @property
    def verdict(self) -> list[str]:
        """Returns a line that names the best run or says that none is, and then the sentences that back it.

        The list is empty if `choice` is None.
        """
        return explain_choice(self.rows, self.choice, self.label) if self.choice else []

    @property
    def commands(self) -> list[str]:
        """Returns two commands that repeat the best run, by its settings and from its record, or [] if none is best."""
        if not self.best:
            return []
        path = self.best.path
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        return [shlex.join(self.best.command), shlex.join(["pipeline", "replay", str(path)])]

    def to_json(self) -> bytes:
        """Returns what `--json` prints: the best run, its ties, and each run's status and metrics."""
        ties = self.choice.ties if self.choice else []
        return to_json(
            {
                "path": str(self.path),
                "best": self.best.number if self.best else None,
                "ties": [row.number for row in ties],
                "score_changes": [gap.as_json() for gap in gaps_to_first(self.rows)],
                "runs": [_row_json(row) for row in self.rows],
            }
        )


def _row_json(row: RunRow) -> dict[str, Any]:
    """Returns a row's entry under `runs` in the JSON of a comparison."""
    return {
        "run_dir": str(row.path),
        "name": row.run_name,
        "number": row.number,
        "status": row.status,
        "error": row.error,
        "command": row.command,
        "swept": row.swept,
        "metrics": row.metrics,
        "tags": row.tags,
        "git": row.git,
        "side_by_side": row.side_by_side,
    }
