"""The report of a sweep that was only planned."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.api.sweep_plan import Point, SweepPlan
from pipeline.config import settings_of
from pipeline.config.overrides import recordable
from pipeline.report import Comparison
from pipeline.report.files import write_files
from pipeline.report.forecasts import Forecasts
from pipeline.report.rows import Row
from pipeline.store.records import new_folder


def report_forecasts(sweep: SweepPlan, command: Sequence[str], config_dirs: Sequence[str] = ()) -> Forecasts | None:
    """Written to a new folder. None unless there are several points, and GPUs to forecast for."""
    plans = {point.number: point.plan for point in sweep.points if point.plan}
    if len(sweep.points) < 2 or not any(plan.forecast and plan.device.is_gpu for plan in plans.values()):
        return None
    first = next(iter(plans.values()))
    folder = new_folder(Path(first.output_dir), "reports")

    def row(point: Point) -> Row:
        sizing = point.plan and point.plan.sizing
        words = sizing.command if sizing else ("pipeline", "evaluate", *point.overrides)
        checks = (*words, *(f"--config-dir={each}" for each in config_dirs))
        return Row(folder, point.number, "refused", " ".join(point.problems), checks, point.values, sweep=folder)

    about = Comparison(folder, recordable(command), list(map(row, sweep.points)), settings_of(first).select)
    write_files(forecasts := Forecasts.of(about, plans))
    return forecasts
