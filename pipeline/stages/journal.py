"""Keeps a run's record as it goes: each stage's outcome, the driver's log, and result.json however it ends."""

import errno
import logging
import os
import platform
import shlex
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.config.compose import to_yaml
from pipeline.config.overrides import without_secrets
from pipeline.errors import Failed, Refused
from pipeline.evaluation.answer_faults import find_answer_faults
from pipeline.evaluation.checks.baseline.answers import kept_answers
from pipeline.launch.slurm import allocation_id
from pipeline.redaction import redact_message
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult, Status, Verdict
from pipeline.stages.observer import Observer
from pipeline.store.files import is_disk_full
from pipeline.store.records import RunFolder
from pipeline.system.git import git_state
from pipeline.system.host import cpu_model_name, host_cores, host_memory_bytes, installed_versions
from pipeline.text import GIB, first_line

_log = logging.getLogger(__name__)


class Journal:
    def __init__(self, plan: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> None:
        self.plan, self.folder, self.observer = plan, folder, observer
        self.metrics: dict[str, float] = {}
        self.checks: list[Verdict] = []
        self.world_size: int | None = None
        self._notes = list(plan.notes)
        self.job_id = allocation_id()
        self._command, self._started = without_secrets(command), _now()
        self._git = git_state(ignored=_outputs(plan, folder))
        self.stages = {
            name: StageResult("skipped", 0.0, reason=stage.reason if stage.action == "skip" else "not reached")
            for name, stage in plan.stages.items()
        }
        folder.start(plan, to_yaml(plan.settings))
        self.log(shlex.join(self._command))
        for note in plan.notes:
            self.log(note)

    def log(self, text: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s: %s", self.folder.path.name, text := redact_message(text))
        with suppress(OSError), (self.folder.logs / "driver.log").open("a", errors="backslashreplace") as file:
            file.write(f"{_now()} {text}\n")

    def lost(self, failure: Failed) -> None:
        """A replica has gone, and the others have taken over its work."""
        self._notes.append(redact_message(f"{first_line(failure)} The other replicas went on."))
        self.log(str(failure), logging.WARNING)
        self.observer.lost(failure)

    @contextmanager
    def stage(self, name: Stage) -> Iterator[dict[str, Any]]:
        """Times a stage. What its body puts in the dictionary goes into its result."""
        planned, started = self.plan.stages[name], time.perf_counter()
        outcome: dict[str, Any] = {"status": "done", "key": planned.key, "path": planned.path, "reason": planned.reason}
        self.log(f"{name}: started", logging.DEBUG)
        self.observer.started(name)
        try:
            yield outcome
        except BaseException as error:
            reason = "" if isinstance(error, Exception) else "interrupted"
            outcome = {"status": "failed", "key": planned.key, "reason": reason}
            self.log(traceback.format_exc(), logging.DEBUG)
            if isinstance(error, Exception):
                raise self._explained(name, error) from error
            raise
        finally:
            result = self.stages[name] = StageResult(seconds=round(time.perf_counter() - started, 3), **outcome)
            self.log(f"{name}: {result.status} in {result.seconds} s")
            self.observer.finished(name, result)

    def _explained(self, stage: Stage, error: Exception) -> Failed:
        if stage in ("run", "evaluate") and is_disk_full(
            self.folder.path
        ):  # whatever a rank or the reference made of it
            error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder.path))
        match error:
            case Failed():
                return Failed(*error.args)
            case Refused():  # found in files that were fetched only now
                return Failed("\n".join(error.problems))
            case OSError(strerror=str(cause)):
                own = self.plan.cache_dir if stage in ("convert", "build") else self.folder.path
                where = error.filename or own
                return Failed(f"{stage} stopped at {where}: {cause}. Free some space or mend that, and run again.")
        return Failed(
            f"{stage} failed: {type(error).__name__}: {first_line(error)}\nLog: {self.folder.logs / 'driver.log'}"
        )

    def close(self, error: BaseException | None = None) -> RunResult:
        if not error and self.stages["run"].status == "done":
            counts, faults = find_answer_faults(
                self.plan, self.folder, evaluated=self.stages["evaluate"].status == "done"
            )
            self.metrics |= counts
            self.checks += faults
        status: Status = "ok" if all(check.passed for check in self.checks) else "below_threshold"
        if error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
        if isinstance(error, Refused) and self.plan.launch.job:  # by Slurm
            status = "refused"
        result = self.result(status, str(error) if isinstance(error, Exception) else None)
        self.folder.write_result(result)
        level = logging.INFO if result.status == "ok" else logging.WARNING
        self.log(f"{result.status}: {result.error}" if result.error else result.status, level)
        return result

    def result(self, status: Status, error: str | None = None) -> RunResult:
        plan = self.plan
        placed = [host for replica in plan.launch.replicas for host in replica.hosts] or plan.launch.hosts
        return RunResult(
            format_version=RECORD_VERSION,
            status=status,
            run_dir=str(self.folder.path),
            command=self._command,
            started=self._started,
            model={
                "source": plan.source.name,
                "revision": plan.source.revision,
                "adapter": plan.source.adapter,
                "weights": plan.engine.checkpoint.weights,
            },
            stages={name: self.stages[name] for name in STAGES},
            metrics=self.metrics,
            checks=tuple(self.checks),
            skipped_checks=plan.evaluation.skipped,
            notes=tuple(self._notes),
            versions=installed_versions(),
            hardware=_hardware(plan),
            world_size=self.world_size,
            launch_command=plan.launch.command if self.stages["run"].status != "skipped" else (),
            hosts=tuple(host.name for host in placed for _ in range(host.ranks)),
            job_id=self.job_id,
            error=error and redact_message(error),
            name=plan.settings["name"],
            tags=plan.settings["tags"] or {},
            git=self._git,
            answers=kept_answers(self.folder.generations()) if self.stages["evaluate"].status == "done" else (),
            forecast=plan.forecast,
        )


def _outputs(plan: Plan, folder: RunFolder) -> list[Path]:
    """What we write, which a project may have committed. `output_dir` itself may be the project's own folder."""
    output_dir, cache_dir = Path(plan.output_dir).resolve(), Path(plan.cache_dir).resolve()
    ours = [output_dir / name for name in ("runs", "sweeps", "reports", "exports", "latest")]
    return [path for path in (*ours, cache_dir, folder.path.resolve()) if not Path.cwd().is_relative_to(path)]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _hardware(plan: Plan) -> dict[str, Any]:
    return {
        "device": plan.device.name,
        "cpu": cpu_model_name(),
        "cores": host_cores(),
        "memory_gib": round(host_memory_bytes() / GIB, 1),
        "system": platform.platform(),
    }
