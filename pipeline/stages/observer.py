"""Reports a run's progress: directly, or from a Slurm job to the command that submitted it."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from pipeline.errors import Failed
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import StageResult

_MIN_PROGRESS_INTERVAL_S = 1.0


class Observer:
    """Is told of a run's progress. Each method does nothing, so a subclass overrides those that it needs."""

    def planned(self, plan: Plan) -> None:
        """Called with the plan, before any work."""

    def queued(self, news: str) -> None:
        """Called with news of a Slurm job that is outside its stages, such as that it is pending."""

    def started(self, stage: Stage) -> None:
        """Called when a stage begins."""

    def doing(self, activity: str) -> None:
        """Called when the stage begins another activity, such as "fetching the weights"."""

    def progress(self, done: int, total: int) -> None:
        """Called as the current activity advances."""

    def finished(self, stage: Stage, result: StageResult) -> None:
        """Called when a stage ends, even if it failed."""

    def lost(self, failure: Failed) -> None:
        """Called from another thread when a replica of a loaded engine has failed, and the others go on."""

    def stopped(self, folder: Path) -> None:
        """Called when the run has failed or been interrupted. It can be resumed from this folder."""


class ProgressWriter(Observer):
    """In a Slurm job, appends the stages' events to a file as JSON lines, and passes them to the job's observer."""

    def __init__(self, file: Path, observer: Observer) -> None:
        self._file = file
        self._observer = observer
        self._last_event_time = 0.0

    def started(self, stage: Stage) -> None:
        self._send("started", stage)

    def doing(self, activity: str) -> None:
        self._send("doing", activity)

    def progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._last_event_time > _MIN_PROGRESS_INTERVAL_S:
            self._send("progress", done, total)

    def finished(self, stage: Stage, result: StageResult) -> None:
        self._send("finished", stage, result)

    def _send(self, event: str, *arguments: object) -> None:
        """Calls the observer's method named `event`, and appends the call to the file."""
        self._last_event_time = time.monotonic()
        getattr(self._observer, event)(*arguments)
        with suppress(OSError), self._file.open("ab") as file:
            file.write(msgspec.json.encode([event, *arguments]) + b"\n")


class ProgressReader:
    """In the command that submitted a job, replays the file that the job's ProgressWriter appends to.

    Creating one empties the file.
    """

    def __init__(self, file: Path, observer: Observer) -> None:
        self.current_stage: Stage | None = None
        self.results: dict[Stage, StageResult] = {}
        self._file = file
        self._observer = observer
        self._offset = 0
        file.write_bytes(b"")  # an earlier attempt's events are dropped

    def read_new_events(self) -> None:
        """Passes the observer each whole line that has been added since the last call."""
        with self._file.open("rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().split(b"\n")[:-1]
        for line in whole_lines:
            self._offset += len(line) + 1
            with suppress(msgspec.DecodeError):
                self._replay(line)

    def _replay(self, line: bytes) -> None:
        """Calls the observer's method that one line stands for, and updates `current_stage` and `results`."""
        match msgspec.json.decode(line):
            case ["started", stage]:
                self.current_stage = stage
                self._observer.started(stage)
            case ["doing", activity] if self.current_stage:
                self._observer.doing(activity)
            case ["progress", done, total] if self.current_stage:
                self._observer.progress(done, total)
            case ["finished", stage, result]:
                self.results[stage] = msgspec.convert(result, StageResult)
                self.current_stage = None
                self._observer.finished(stage, self.results[stage])
