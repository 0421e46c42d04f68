"""Runs compared: a table, a choice, plots and outputs, the same in the terminal and in each file."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pipeline.config.schema import SelectSettings
from pipeline.evaluation.checks import get_metric
from pipeline.evaluation.metrics import SPREAD
from pipeline.report.choice import RunChoice, choose_best, select_metrics
from pipeline.report.columns import (
    format_figure,
    format_metric,
    format_overrides,
    format_setting,
    metric_heading,
    shown_metrics,
)
from pipeline.report.outputs import OutputComparison, compare_outputs
from pipeline.report.rows import UNFINISHED, RunRow, differing_values
from pipeline.store.files import to_json
from pipeline.text import join_first, pluralize

_MOST_SETTING_COLUMNS = 4


@dataclass(frozen=True, repr=False)
class RunComparison:
    path: Path  # the folder that holds its files
    command: Sequence[str]
    rows: list[RunRow]
    select: SelectSettings
    noun: ClassVar[str] = "run"
    real_runs: ClassVar[bool] = True  # its figures were measured

    def __repr__(self) -> str:
        return f"Comparison({len(self.rows)} runs, {str(self.path)!r})"

    @property
    def title(self) -> str:
        return f"{pluralize(len(self.rows), self.noun)} compared"

    @property
    def bases(self) -> dict[str, list[RunRow]]:
        """What the figures rest on, where they are not measurements."""
        return {}

    @property
    def derived(self) -> dict[str, list[str]]:
        """More columns for summary.csv."""
        return {}

    @cached_property
    def choice(self) -> RunChoice | None:
        return choose_best(self.rows, self.select, real_runs=self.real_runs)

    @property
    def best(self) -> RunRow | None:
        return self.choice.best if self.choice else None

    @property
    def none_qualifies(self) -> bool:
        return self.choice is not None and self.best is None and not self.choice.incomparable

    @property
    def pending(self) -> list[RunRow]:
        return [row for row in self.rows if row.status in (UNFINISHED, "interrupted")]

    @cached_property
    def outputs(self) -> OutputComparison | None:
        return compare_outputs(self.rows)

    @cached_property
    def is_sweep(self) -> bool:
        return len({row.sweep for row in self.rows}) == 1 and all(row.swept for row in self.rows)

    @cached_property
    def varied(self) -> dict[str, list[str]]:
        """A sweep's keys as they were typed. For other runs, the resolved settings that differ."""
        return differing_values([row.swept if self.is_sweep else row.settings for row in self.rows])

    @cached_property
    def setting_columns(self) -> list[str]:
        return list(self.varied)[: None if self.is_sweep else _MOST_SETTING_COLUMNS]

    @cached_property
    def metric_columns(self) -> list[str]:
        return shown_metrics([row.metrics for row in self.rows], select_metrics(self.select))

    @cached_property
    def differing(self) -> dict[str, dict[str, list[RunRow]]]:
        """Settings, inputs, versions and hardware that are not the same throughout: the runs with each value."""
        settings = differing_values([row.settings for row in self.rows])
        found = {key: values for key, values in settings.items() if not (self.is_sweep and self._was_swept(key))}
        grouped: dict[str, dict[str, list[RunRow]]] = {}
        for key, values in (found | differing_values([row.environment for row in self.rows])).items():
            for row, value in zip(self.rows, values, strict=True):
                if value:
                    grouped.setdefault(key, {}).setdefault(value, []).append(row)
        return grouped

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """Each run's name, tags and commit, where any run has one."""
        records = [row.labels | ({"git commit": str(row.git)} if row.git else {}) for row in self.rows]
        keys = sorted({key for record in records for key in record}, key=lambda key: (key == "git commit", key))
        return {key: [record.get(key, "") for record in records] for key in keys}

    @property
    def labelled(self) -> dict[str, str]:
        """The same, with the runs named only where they do not all agree."""
        told = {}
        for key, values in self.labels.items():
            runs: dict[str, list[str]] = {}
            for row, value in zip(self.rows, values, strict=True):
                runs.setdefault(value, []).append(row.name)
            parts = (f"{value} ({join_first(names, 12)})" for value, names in runs.items() if value)
            told[key] = values[0] if len(runs) == 1 else " · ".join(parts)
        return told

    def _was_swept(self, key: str) -> bool:
        return key in self.varied or key.partition(".")[0] in self.varied

    @property
    def headings(self) -> list[tuple[str, str]]:
        """For each column of `cells`, a heading and a line under it."""
        settings = [(section, name) for key in self.setting_columns for section, _, name in [key.partition(".")]]
        same = [("same", f"as {self.outputs.reference.name}")] if self.outputs else []
        return [("#", ""), *settings, ("status", ""), *map(metric_heading, self.metric_columns), *same]

    def cells(self, row: RunRow) -> list[str]:
        settings = [format_setting(self.varied[key][row.number - 1]) for key in self.setting_columns]
        metrics = [
            format_metric(row.metrics, name, spread=name.startswith("output_tokens_per_s"))
            for name in self.metric_columns
        ]
        equal, shared = self.outputs.same.get(row.number, (0, 0)) if self.outputs else (0, 0)
        same = [f"{equal:,}/{shared:,}" if shared else ""] if self.outputs else []
        return [str(row.number), *settings, self.standing(row), *metrics, *same]

    def standing(self, row: RunRow) -> str:
        if not row.failed_no_check or not self.choice:
            return row.status.replace("_", " ")
        if row.number in self.choice.excluded:
            return "excluded"
        if row is self.choice.best:
            return "best"
        return "tie" if row in self.choice.ties else row.status

    def label(self, row: RunRow) -> str:
        return f"{row.name} {format_overrides(row.swept) if self.is_sweep else row.run_name or row.path.name}"

    @property
    def exclusion_reasons(self) -> list[tuple[RunRow, str]]:
        """Why each run that went wrong did, and why each other that does not qualify does not."""
        excluded = self.choice.excluded if self.choice else {}
        return [(row, reason) for row in self.rows if (reason := row.error or excluded.get(row.number))]

    @property
    def verdict(self) -> list[str]:
        """A headline, and the sentences that back it."""
        if not (choice := self.choice):
            return []
        objective, within = choice.objective, f" with {', '.join(map(str, choice.bounds))}" * bool(choice.bounds)
        so_far = [f"This may change: {len(self.pending)} of the runs are yet to finish."] * bool(self.pending)
        if crowded := [row.name for row in self.rows if row.side_by_side]:
            so_far.append(
                f"Speeds are not comparable: {join_first(crowded, 8)} ran side by side, on the same cores. "
                "To compare them, run one point at a time."
            )
        if choice.incomparable:
            return ["No run is named best", *so_far, "Or choose by a figure that is not timed, in select.objective."]
        if not (best := choice.best):
            return ["No run qualifies", f"None passed its checks{within}.", *so_far]
        value = format_metric(best.metrics, objective, spread=True)
        lines = [
            f"Best: {self.label(best)}",
            f"It has the {'highest' if choice.highest else 'lowest'} {objective}, {value}, "
            f"of the {len(self.rows) - len(choice.excluded)} of {len(self.rows)} runs that qualify{within}.",
        ]
        if best.status == "unchecked":
            lines.append("It is unchecked: one of its checks could not run.")
        if choice.ties:
            tied = ", ".join(f"{row.name} ({format_figure(row.metrics[objective])})" for row in choice.ties)
            how = (
                "the difference is within the measured noise" if objective + SPREAD in best.metrics else "no different"
            )
            lines.append(f"It is a tie with {tied}: {how}.")
        if get_metric(objective).timed and not choice.noise_measured:
            lines.append("Speed was timed once, so a small lead may be noise. evaluate.repeats=3 measures that.")
        if get_metric(objective).timed and (unfilled := self._unfilled()):
            lines.append(
                f"Too few requests were timed to fill the batch of {join_first(unfilled, 8)}, which may do better when full. "
                "evaluate.input_len=128 times each run with a full batch."
            )
        return lines + so_far

    def _unfilled(self) -> list[str]:
        """Where batch sizes are compared, the runs that were timed on fewer requests than theirs holds."""
        batches = {row.number: row.settings.get("limits.max_batch_size", "") for row in self.rows}
        sizes = {number: int(batch) for number, batch in batches.items() if batch.isdecimal()}
        if len(set(sizes.values())) < 2:
            return []
        return [row.name for row in self.rows if row.metrics.get("requests", math.inf) < sizes.get(row.number, 0)]

    @property
    def commands(self) -> list[str]:
        """How to run the best again: by its settings, and from its record."""
        if not self.best:
            return []
        return [shlex.join(self.best.command), shlex.join(["pipeline", "replay", _from_here(self.best.path)])]

    def to_json(self) -> bytes:
        fields = ("number", "status", "error", "command", "swept", "metrics", "tags", "git", "side_by_side")
        runs = [
            {"run_dir": str(row.path), "name": row.run_name} | {name: getattr(row, name) for name in fields}
            for row in self.rows
        ]
        ties = [row.number for row in self.choice.ties] if self.choice else []
        return to_json({"path": str(self.path), "best": self.best and self.best.number, "ties": ties, "runs": runs})


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
