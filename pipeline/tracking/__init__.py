"""Copies finished records to an experiment tracker. The record comes first, and nothing here can fail or lose it."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep
from pipeline.text import first_line, short_path
from pipeline.tracking.delivery import deliver
from pipeline.tracking.entries import TrackerEntry, run_entries, sweep_entries

_log = logging.getLogger(__name__)


@contextmanager
def tracking_run(plan: Plan, folder: Path) -> Iterator[None]:
    """Calls `track_run` once the block has finished or raised Failed. An interruption skips that, to end at once."""
    try:
        yield
    except Failed:
        track_run(folder, settings_of(plan).track)
        raise
    track_run(folder, settings_of(plan).track)


def track_run(folder: Path, settings: TrackSettings) -> None:
    """Sends a run that has a result to the tracker, if tracking is on. A sweep's point is left for `track_sweep`."""
    if settings.name != "none" and StoredRun(folder).result_file.exists() and not _is_sweep_point(folder):
        _send_or_warn(folder, settings, partial(run_entries, folder, with_answers=settings.answers))


def track_sweep(sweep: RunComparison, overrides: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> None:
    """Sends a sweep and its points to the tracker, if their records or `overrides` turn tracking on.

    Nothing is sent if no point has begun, or while a KeyboardInterrupt is ending an unfinished sweep.
    """
    points = (StoredRun(row.path) for row in sweep.rows)
    first_point = next((point for point in points if point.request_file.exists()), None)
    is_interrupted = sweep.pending and isinstance(sys.exception(), KeyboardInterrupt)
    if not first_point or is_interrupted:
        return

    recorded = {key: value for key, value in first_point.read_request().settings.items() if key.startswith("track.")}
    settings = compose(overrides, config_dirs, BaseSettings(recorded)).settings.track
    if settings.name != "none":
        _send_or_warn(
            sweep.path, settings, lambda scratch: sweep_entries(sweep, scratch, with_answers=settings.answers)
        )


def _is_sweep_point(folder: Path) -> bool:
    """Returns whether a run's folder lies inside a sweep's folder."""
    return folder.parent.name != "runs" and any(map(is_sweep, folder.parents))


def _send_or_warn(folder: Path, settings: TrackSettings, make_entries: Callable[[Path], list[TrackerEntry]]) -> None:
    """Sends the entries that `make_entries` prepares in a scratch folder. Any error becomes a warning in the log."""
    try:
        # A Slurm job and the command that follows it both get here.
        with hold_lock(folder / ".tracking.lock", lambda _: None), TemporaryDirectory() as scratch:
            entries = make_entries(Path(scratch))
            if not entries:
                return
            link = deliver(entries, settings, Path(scratch))
    except Exception as error:
        cause = redact_message(error.problems[0] if isinstance(error, Refused) else first_line(error))
        retry = shlex.join(["pipeline", "resume", short_path(folder), *_as_overrides(settings)])
        _log.warning("Not logged to MLflow: %s. The record is complete, and `%s` logs it.", cause.rstrip("."), retry)
    else:
        _log.info("MLflow: %s", link)


def _as_overrides(settings: TrackSettings) -> list[str]:
    """Returns the settings as overrides. They may have been given to `resume`, and so be in no record."""
    values = {"track": settings.name, "track.uri": settings.uri, "track.experiment": settings.experiment}
    if settings.answers:
        values["track.answers"] = "true"
    return [f"{key}={value}" for key, value in values.items() if value]
