"""How a run tells of its progress, directly or from a Slurm job to the command that submitted it."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from pipeline.errors import Failed
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import StageResult

_PROGRESS_EVERY_S = 1.0


class Observer:
    """Hears nothing. The terminal's observer overrides these."""

    def planned(self, plan: Plan) -> None: ...

    def queued(self, news: str) -> None:
        """What becomes of a run that is handed to Slurm, outside its stages."""

    def started(self, stage: Stage) -> None: ...

    def doing(self, activity: str) -> None: ...

    def progress(self, done: int, total: int) -> None: ...

    def finished(self, stage: Stage, result: StageResult) -> None: ...

    def lost(self, failure: Failed) -> None:
        """A replica of a loaded engine has gone, and the others go on. It is called from another thread."""

    def stopped(self, folder: Path) -> None:
        """The run failed or was interrupted, and can be continued from this folder."""


class Sender(Observer):
    """Tells the job's own observer too."""

    def __init__(self, file: Path, observer: Observer) -> None:
        self._file, self._observer, self._last = file, observer, 0.0

    def started(self, stage: Stage) -> None:
        self._send("started", stage)

    def doing(self, activity: str) -> None:
        self._send("doing", activity)

    def progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._last > _PROGRESS_EVERY_S:
            self._send("progress", done, total)

    def finished(self, stage: Stage, result: StageResult) -> None:
        self._send("finished", stage, result)

    def _send(self, event: str, *details: object) -> None:
        self._last = time.monotonic()
        getattr(self._observer, event)(*details)
        with suppress(OSError), self._file.open("ab") as file:
            file.write(msgspec.json.encode([event, *details]) + b"\n")


class Receiver:
    def __init__(self, file: Path, observer: Observer) -> None:
        self._file, self._observer, self._offset = file, observer, 0
        self.stage: Stage | None = None  # the one in hand
        self.results: dict[Stage, StageResult] = {}
        file.write_bytes(b"")

    def catch_up(self) -> None:
        with self._file.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            with suppress(msgspec.DecodeError):
                self._pass_on(line)

    def _pass_on(self, line: bytes) -> None:
        match msgspec.json.decode(line):
            case ["started", stage]:
                self.stage = stage
                self._observer.started(stage)
            case ["doing", activity] if self.stage:
                self._observer.doing(activity)
            case ["progress", done, total] if self.stage:
                self._observer.progress(done, total)
            case ["finished", stage, result]:
                self.stage, self.results[stage] = None, msgspec.convert(result, StageResult)
                self._observer.finished(stage, self.results[stage])
