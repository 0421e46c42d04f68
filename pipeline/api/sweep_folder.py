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
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult
from pipeline.store.files import absolute
from pipeline.store.records import RunFolder, create_record_folder, mark_latest
from pipeline.store.sweeps import SWEEP_VERSION, SweepPoint, SweepRecord, point_folder, write_sweep

# What makes a sweep of a command, and so is left out of the command that runs one point alone.
_OF_THE_SWEEP = ("select.", "hydra.mode", "hydra.sweep", "hydra/sweeper", "hydra.launcher", "hydra/launcher")


class SweepFolder:
    def __init__(self, words: Sequence[str], until: Stage, command: Sequence[str]) -> None:
        self._words, self._until, self._command = words, until, without_secrets(command)
        self._points: dict[int, SweepPoint] = {}
        self._names: dict[Path, int] = {}
        self._first: Config | None = None
        self.path = Path()
        self.jobs: dict[Path, HydraJob] = {}

    @property
    def job(self) -> HydraJob:
        assert self._first, "planning refuses a sweep with no point to run"
        return self._first.job

    def open(self, config: Config) -> None:
        if not self._first:
            self.path = create_record_folder(absolute(config.settings.output_dir), "sweeps", config.job.folder)
            self._first = config

    def keep(self, point: PlannedPoint, config: Config, plan: Plan) -> None:
        """The folder appears with the first point that can run."""
        self.open(config)
        folder = self._place(point, config.job.subdir)
        self.jobs[folder] = HydraJob(env=config.job.env, choices=config.job.choices)
        save_request(folder, config, plan, self._until, self._command_of(point))

    def add(self, points: Sequence[PlannedPoint]) -> None:
        """Makes these points, now planned, part of the record."""
        assert self._first
        for point in points:
            if point.problems:
                usual = re.fullmatch(r"\d{3,}", self.job.subdir or "001")
                folder = self._place(point, None if usual else f"refused-{point.number}")
                write_early_result(folder, self._command_of(point), Refused(*point.problems))
        select = {key: value for key, value in self._first.values.items() if key.startswith("select.")}
        recorded = tuple(point for _, point in sorted(self._points.items()))
        write_sweep(self.path, SweepRecord(SWEEP_VERSION, self._command, select, recorded))
        mark_latest(absolute(self._first.settings.output_dir), self.path)

    def discard(self) -> None:
        """It was new or empty, so all that it holds is ours."""
        if self._first:
            shutil.rmtree(self.path, ignore_errors=True)
            for link in (absolute(self._first.settings.output_dir) / "sweeps").glob("*"):
                if link.is_symlink() and link.readlink() == self.path:
                    link.unlink()

    def _place(self, point: PlannedPoint, subdir: str | None) -> Path:
        folder = Path(os.path.normpath(point_folder(self.path, point.number, subdir)))
        if self.path not in folder.parents or self._names.setdefault(folder, point.number) != point.number:
            raise Refused(
                f"hydra.sweep.subdir gives point {point.number} the folder {folder}, but each point needs one of its "
                "own inside the sweep's. Put ${hydra.job.num} in it."
            )
        name = None if folder == point_folder(self.path, point.number) else str(folder.relative_to(self.path))
        self._points[point.number] = SweepPoint(point.values, self._command_of(point), name)
        return folder

    def _command_of(self, point: PlannedPoint) -> tuple[str, ...]:
        alone = [word for word in point.overrides if not word.lstrip("+~").startswith(_OF_THE_SWEEP)]
        return without_secrets([*self._words, *alone, *["hydra.mode=RUN"] * self.job.is_multirun])


def write_early_result(folder: Path, command: Sequence[str], error: Exception) -> None:
    """The result of a point that ended before its first stage."""
    folder.mkdir(exist_ok=True)
    result = RunResult(
        format_version=RECORD_VERSION,
        status="refused" if isinstance(error, Refused) else "failed",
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
        error=redact_message("\n".join(error.problems) if isinstance(error, Refused) else str(error)),
    )
    RunFolder(folder).write_result(result)
