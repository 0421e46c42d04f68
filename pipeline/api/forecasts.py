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
    """Writes a comparison of the points' forecasts to a new folder, and returns it.

    Returns None, and writes nothing, unless there are several points and a forecast for a GPU.
    """
    plans = {point.number: point.plan for point in sweep.points if point.plan}
    has_gpu_forecast = any(plan.forecast and plan.device.is_gpu for plan in plans.values())
    if len(sweep.points) < 2 or not has_gpu_forecast:
        return None

    first_plan = next(iter(plans.values()))
    folder = create_record_folder(Path(first_plan.output_dir), "reports")
    rows = [_unmeasured_row(point, folder, config_dirs) for point in sweep.points]
    unmeasured = RunComparison(folder, without_secrets(command), rows, settings_of(first_plan).select)
    forecasts = ForecastComparison.of(unmeasured, plans)
    write_report_files(forecasts)
    return forecasts


def _unmeasured_row(point: PlannedPoint, folder: Path, config_dirs: Sequence[str]) -> RunRow:
    """Returns the row of a point that has not run, with the command that would measure it.

    Its status is "refused" until `ForecastComparison.of` finds a plan for it.
    """
    if point.plan and point.plan.sizing:
        words = point.plan.sizing.command
    else:
        words = ("pipeline", "evaluate", *point.overrides)
    command = (*words, *(f"--config-dir={config_dir}" for config_dir in config_dirs))
    return RunRow(
        folder,
        point.number,
        status="refused",
        error=" ".join(point.problems),
        command=command,
        swept=point.values,
        sweep=folder,
    )
