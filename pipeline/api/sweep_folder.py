"""A sweep's folder while its points are planned: a request for each that can run, and a result for each that cannot."""

import os
import re
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from pipeline.api.recorded import save_request
from pipeline.api.sweep_plan import PlannedPoint
from pipeline.config import Config, HydraJob
from pipeline.config.overrides import without_secrets
from pipeline.errors import Refused
from pipeline.redaction import redact_message
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult, Status
from pipeline.store.files import absolute
from pipeline.store.records import RunFolder, create_record_folder, mark_latest
from pipeline.store.sweeps import SWEEP_VERSION, SweepPoint, SweepRecord, point_folder, write_sweep

# The overrides that make a command a sweep. They are left out of the command that runs one point alone.
_SWEEP_ONLY_PREFIXES = ("select.", "hydra.mode", "hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")


class SweepFolder:
    """Writes a sweep's folder as its points are planned. The folder is created with the first point that can run."""

    def __init__(self, command_prefix: Sequence[str], until: Stage, command: Sequence[str]) -> None:
        """Takes the whole sweep's command, and the words that come before the overrides in a point's command."""
        self.path = Path()  # a placeholder until `create` is called
        self.jobs: dict[Path, HydraJob] = {}  # the job of each point that can run, by the point's folder
        self._command_prefix = command_prefix
        self._until = until
        self._command = without_secrets(command)
        self._points: dict[int, SweepPoint] = {}
        self._number_by_folder: dict[Path, int] = {}
        self._first_config: Config | None = None

    @property
    def job(self) -> HydraJob:
        """Returns Hydra's settings for the whole sweep, which are the first point's."""
        assert self._first_config, "planning refuses a sweep with no point to run"
        return self._first_config.job

    def create(self, config: Config) -> None:
        """Creates the folder where this config says, unless an earlier call has created it."""
        if not self._first_config:
            self.path = create_record_folder(absolute(config.settings.output_dir), "sweeps", config.job.folder)
            self._first_config = config

    def save_point(self, point: PlannedPoint, config: Config, plan: Plan) -> None:
        """Writes the request of a point that can run, in a folder of its own."""
        self.create(config)
        folder = self._assign_folder(point, config.job.subdir)
        self.jobs[folder] = HydraJob(env=config.job.env, choices=config.job.choices)
        save_request(folder, config, plan, self._until, self._point_command(point))

    def write_record(self, new_points: Sequence[PlannedPoint]) -> None:
        """Writes a result for each new point that was refused, then the list of all points. Links `latest` here."""
        config = self._first_config
        assert config
        # A refused point has no config to resolve hydra.sweep.subdir with, so it is named by its number.
        has_numbered_folders = re.fullmatch(r"\d{3,}", self.job.subdir or "001")
        for point in new_points:
            if point.problems:
                subdir = None if has_numbered_folders else f"refused-{point.number}"
                folder = self._assign_folder(point, subdir)
                write_early_result(folder, self._point_command(point), Refused(*point.problems))

        select = {key: value for key, value in config.values.items() if key.startswith("select.")}
        points = tuple(self._points[number] for number in sorted(self._points))
        write_sweep(self.path, SweepRecord(SWEEP_VERSION, self._command, select, points))
        mark_latest(absolute(config.settings.output_dir), self.path)

    def discard(self) -> None:
        """Deletes the folder and any link to it. The folder was new or empty, so nothing of the user's is lost."""
        if not self._first_config:
            return
        shutil.rmtree(self.path, ignore_errors=True)
        for link in (absolute(self._first_config.settings.output_dir) / "sweeps").glob("*"):
            if link.is_symlink() and link.readlink() == self.path:
                link.unlink()

    def _assign_folder(self, point: PlannedPoint, subdir: str | None) -> Path:
        """Adds the point to the sweep's list, and returns its folder, which is not created yet.

        Raises Refused if that folder is another point's, or is outside the sweep's.
        """
        folder = Path(os.path.normpath(point_folder(self.path, point.number, subdir)))
        owner = self._number_by_folder.setdefault(folder, point.number)
        if self.path not in folder.parents or owner != point.number:
            raise Refused(
                f"hydra.sweep.subdir gives point {point.number} the folder {folder}, but each point needs one of its "
                "own inside the sweep's. Put ${hydra.job.num} in it."
            )

        custom_name = None
        if folder != point_folder(self.path, point.number):
            custom_name = str(folder.relative_to(self.path))
        self._points[point.number] = SweepPoint(point.values, self._point_command(point), custom_name)
        return folder

    def _point_command(self, point: PlannedPoint) -> tuple[str, ...]:
        """Returns the command that runs this point alone."""
        overrides = [word for word in point.overrides if not word.lstrip("+~").startswith(_SWEEP_ONLY_PREFIXES)]
        if self.job.is_multirun:
            overrides.append("hydra.mode=RUN")
        return without_secrets([*self._command_prefix, *overrides])


def write_early_result(folder: Path, command: Sequence[str], error: Exception) -> None:
    """Writes result.json for a point that was refused, or that failed, before its first stage."""
    status: Status = "failed"
    message = str(error)
    if isinstance(error, Refused):
        status = "refused"
        message = "\n".join(error.problems)

    folder.mkdir(exist_ok=True)
    result = RunResult(
        format_version=RECORD_VERSION,
        status=status,
        run_dir=str(folder),
        command=tuple(command),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        model={},
        stages=dict.fromkeys(STAGES, StageResult("skipped", 0.0, reason="not reached")),
        metrics={},
        checks=(),
        skipped_checks={},
        notes=(),
        versions={},
        hardware={},
        error=redact_message(message),
    )
    RunFolder(folder).write_result(result)
