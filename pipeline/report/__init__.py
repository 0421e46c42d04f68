"""A comparison of runs: its table, its best run and its verdict. The terminal and the report files all show this."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.metrics import SPREAD_SUFFIX
from pipeline.report.choice import RunChoice, choose_best, select_metrics
from pipeline.report.columns import (
    format_figure,
    format_metric,
    format_overrides,
    format_setting,
    metric_heading,
    setting_heading,
    shown_metrics,
)
from pipeline.report.outputs import OutputComparison, compare_outputs
from pipeline.report.rows import UNFINISHED, RunRow, differing_values
from pipeline.report.scores import gaps_to_first
from pipeline.store.files import to_json
from pipeline.text import join_first, pluralize

_MAX_SETTING_COLUMNS = 4  # the most settings that get a column, unless the runs are one sweep
_MAX_RUNS_NAMED = 8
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
        return [row for row in self.rows if row.status in (UNFINISHED, "interrupted")]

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
        return compare_outputs(self.rows)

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
            cells.append(format_metric(row.metrics, name, spread=name.startswith("output_tokens_per_s")))
        if self.outputs:
            num_equal, num_shared = self.outputs.same.get(row.number, (0, 0))
            cells.append(f"{num_equal:,}/{num_shared:,}" if num_shared else "")
        return cells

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
        """Returns a headline that names the best run or says that none is, and then the sentences that back it.

        The list is empty if `choice` is None.
        """
        choice = self.choice
        if not choice:
            return []

        caveats = [*choice.score_caveats, *self._caveats()]
        if choice.incomparable:
            return ["No run is named best", *caveats, "Or choose by a figure that is not timed, in select.objective."]
        if not choice.best:
            return ["No run qualifies", f"None passed its checks{choice.bounds_clause}.", *caveats]
        return [f"Best: {self.label(choice.best)}", *self._explain_best(choice, choice.best), *caveats]

    def _explain_best(self, choice: RunChoice, best: RunRow) -> list[str]:
        """Returns sentences on why the run is best, and on how firm its lead is."""
        objective = choice.objective
        value = format_metric(best.metrics, objective, spread=True)
        num_qualifying = len(self.rows) - len(choice.excluded)
        sentences = [
            f"It has the {choice.extreme} {objective}, {value}, "
            f"of the {num_qualifying} of {len(self.rows)} runs that qualify{choice.bounds_clause}."
        ]
        if best.status == "unchecked":
            sentences.append("It is unchecked: one of its checks could not run.")

        if choice.ties:
            tied = ", ".join(f"{row.name} ({format_figure(row.metrics[objective])})" for row in choice.ties)
            if objective + SPREAD_SUFFIX in best.metrics:
                sentences.append(f"It is a tie with {tied}: the difference is within the measured noise.")
            elif any(row.metrics[objective] != best.metrics[objective] for row in choice.ties):
                sentences.append(f"It is a tie with {tied}: the difference is within chance.")
            else:
                sentences.append(f"It is a tie with {tied}: the figures are equal.")

        if not get_metric(objective).is_timed:
            return sentences
        if not choice.noise_measured:
            sentences.append("Speed was timed once, so a small lead may be noise. evaluate.repeats=3 measures that.")
        unfilled = self._runs_with_unfilled_batch()
        if unfilled:
            sentences.append(
                f"Too few requests were timed to fill the batch of {join_first(unfilled, _MAX_RUNS_NAMED)}, "
                "which may do better when full. evaluate.input_len=128 times each run with a full batch."
            )
        return sentences

    def _caveats(self) -> list[str]:
        """Returns sentences on the runs that are unfinished, or whose speed or KL does not compare with the others'."""
        caveats = []
        if self.pending:
            caveats.append(f"This may change: {len(self.pending)} of the runs are yet to finish.")
        side_by_side = [row.name for row in self.rows if row.side_by_side]
        if side_by_side:
            caveats.append(
                f"Speeds are not comparable: {join_first(side_by_side, _MAX_RUNS_NAMED)} ran side by side, on the same "
                "cores. To compare them, run one point at a time."
            )
        with_kl = [row for row in self.rows if "kl" in row.metrics]
        partial = [row.name for row in with_kl if row.has_partial_kl]
        if 0 < len(partial) < len(with_kl):
            caveats.append(
                f"The KL of {join_first(partial, _MAX_RUNS_NAMED)} is from the top logprobs alone, so it may be lower "
                "than the same error would give for the others."
            )
        return caveats

    def _runs_with_unfilled_batch(self) -> list[str]:
        """Returns the names of the runs that were timed on fewer requests than their batch holds.

        The list is empty unless the runs state different values of limits.max_batch_size.
        """
        batch_sizes = {}
        for row in self.rows:
            batch_size = row.settings.get("limits.max_batch_size", "")
            if batch_size.isdecimal():
                batch_sizes[row.number] = int(batch_size)
        if len(set(batch_sizes.values())) < 2:
            return []
        return [row.name for row in self.rows if row.metrics.get("requests", math.inf) < batch_sizes.get(row.number, 0)]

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
