"""The report of a sweep that was only planned."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.api.sweep_plan import PlannedPoint, SweepPlan
from pipeline.config import settings_of
from pipeline.config.overrides import without_secrets
from pipeline.report import RunComparison
from pipeline.report.files import write_report_files
from pipeline.report.forecasts import ForecastComparison
from pipeline.report.rows import RunRow
from pipeline.store.records import create_record_folder


def report_forecasts(
    sweep: SweepPlan, command: Sequence[str], config_dirs: Sequence[str] = ()
) -> ForecastComparison | None:
    """Written to a new folder. None unless there are several points, and GPUs to forecast for."""
    plans = {point.number: point.plan for point in sweep.points if point.plan}
    if len(sweep.points) < 2 or not any(plan.forecast and plan.device.is_gpu for plan in plans.values()):
        return None
    first = next(iter(plans.values()))
    folder = create_record_folder(Path(first.output_dir), "reports")

    def row(point: PlannedPoint) -> RunRow:
        sizing = point.plan and point.plan.sizing
        words = sizing.command if sizing else ("pipeline", "evaluate", *point.overrides)
        checks = (*words, *(f"--config-dir={each}" for each in config_dirs))
        return RunRow(folder, point.number, "refused", " ".join(point.problems), checks, point.values, sweep=folder)

    about = RunComparison(folder, without_secrets(command), list(map(row, sweep.points)), settings_of(first).select)
    write_report_files(forecasts := ForecastComparison.of(about, plans))
    return forecasts
