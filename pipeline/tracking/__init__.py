"""Copies finished records to an experiment tracker. The record comes first, and nothing here can fail or lose it."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.config import settings_of
from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.schema import TrackSettings
from pipeline.errors import Failed, Refused
from pipeline.redaction import redact_message
from pipeline.report import RunComparison
from pipeline.spec.plan import Plan
from pipeline.store.locks import hold_lock
from pipeline.store.records import REQUEST, RunFolder, read_request
from pipeline.store.sweeps import is_sweep
from pipeline.text import first_line, short_path
from pipeline.tracking.delivery import deliver
from pipeline.tracking.entries import TrackerEntry, run_entries, sweep_entries

_log = logging.getLogger(__name__)


@contextmanager
def tracking_run(plan: Plan, folder: Path) -> Iterator[None]:
    """Logs a run once it has finished or failed. Whoever interrupts one is not kept waiting."""
    try:
        yield
    except Failed:
        track_run(folder, settings_of(plan).track)
        raise
    track_run(folder, settings_of(plan).track)


def track_run(folder: Path, settings: TrackSettings) -> None:
    """A sweep's point is left for its sweep to log."""
    if settings.name != "none" and RunFolder(folder).result_file.exists() and not _is_point(folder):
        _track(folder, settings, lambda scratch: run_entries(folder, scratch, with_answers=settings.answers))


def track_sweep(sweep: RunComparison, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> None:
    """As its points' records ask, or the overrides that it is resumed with."""
    point = next((row.path for row in sweep.rows if (row.path / REQUEST).exists()), None)
    interrupted = sweep.pending and isinstance(sys.exception(), KeyboardInterrupt)
    if point and not interrupted:
        recorded = {key: value for key, value in read_request(point).settings.items() if key.startswith("track.")}
        if (settings := compose(overrides, config_dirs, BaseSettings(recorded)).settings.track).name != "none":
            _track(sweep.path, settings, lambda scratch: sweep_entries(sweep, scratch, with_answers=settings.answers))


def _is_point(folder: Path) -> bool:
    return folder.parent.name != "runs" and any(map(is_sweep, folder.parents))


def _track(folder: Path, settings: TrackSettings, entries: Callable[[Path], list[TrackerEntry]]) -> None:
    try:
        # A Slurm job and the command that follows it both get here.
        with hold_lock(folder / ".tracking.lock", lambda _: None), TemporaryDirectory() as scratch:
            if not (ended := entries(Path(scratch))):
                return
            link = deliver(ended, settings, Path(scratch))
    except Exception as error:
        cause = redact_message(error.problems[0] if isinstance(error, Refused) else first_line(error))
        again = shlex.join(["pipeline", "resume", short_path(folder), *_as_overrides(settings)])
        _log.warning("Not logged to MLflow: %s. The record is whole, and `%s` logs it.", cause.rstrip("."), again)
    else:
        _log.info("MLflow: %s", link)


def _as_overrides(settings: TrackSettings) -> list[str]:
    """They may have been given to `resume`, and so be in no record."""
    stated = {"track": settings.name, "track.uri": settings.uri, "track.experiment": settings.experiment}
    if settings.answers:
        stated["track.answers"] = "true"
    return [f"{key}={value}" for key, value in stated.items() if value]
