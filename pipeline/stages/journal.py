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
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pipeline.config.compose import to_yaml
from pipeline.config.overrides import without_secrets
from pipeline.errors import Failed, Refused
from pipeline.evaluation.answer_faults import find_answer_faults
from pipeline.launch.slurm import allocation_id
from pipeline.redaction import redact_message
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult, Status, Verdict, is_unchecked
from pipeline.stages.observer import Observer
from pipeline.store.files import is_disk_full
from pipeline.store.records import RunFolder
from pipeline.store.runs import kept_answers
from pipeline.system.git import git_state
from pipeline.system.host import cpu_model_name, host_cores, host_memory_bytes, installed_versions
from pipeline.text import GIB, first_line

_log = logging.getLogger(__name__)


@dataclass
class StageOutcome:
    """How a stage ended, if it raises nothing. The stage changes `status` if it had no work to do."""

    status: Literal["done", "cached", "skipped"] = "done"


class Journal:
    """Collects what a run does, and writes its record. Creating one starts the record afresh."""

    def __init__(self, plan: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> None:
        self.plan = plan
        self.folder = folder
        self.observer = observer
        self.metrics: dict[str, float] = {}
        self.checks: list[Verdict] = []
        self.world_size: int | None = None  # the world size that the ranks report, once they have started
        self.job_id = allocation_id()
        self.stages = {
            name: StageResult("skipped", 0.0, reason=stage.reason if stage.action == "skip" else "not reached")
            for name, stage in plan.stages.items()
        }
        self._notes = list(plan.notes)
        self._command = without_secrets(command)
        self._started = _timestamp()
        self._git = git_state(ignored=_own_output_paths(plan, folder))
        self._log_file = folder.logs / "driver.log"

        folder.start(plan, to_yaml(plan.settings))
        self.log(shlex.join(self._command))
        for note in plan.notes:
            self.log(note)

    def log(self, text: str, level: int = logging.INFO) -> None:
        """Writes a line, without secrets, to Python's logging and to driver.log."""
        text = redact_message(text)
        _log.log(level, "%s: %s", self.folder.path.name, text)
        with suppress(OSError), self._log_file.open("a", errors="backslashreplace") as file:
            file.write(f"{_timestamp()} {text}\n")

    def record_lost_replica(self, failure: Failed) -> None:
        """Notes that a replica has failed and the others have taken over its work, and tells the observer."""
        self._notes.append(redact_message(f"{first_line(failure)} The other replicas went on."))
        self.log(str(failure), logging.WARNING)
        self.observer.lost(failure)

    @contextmanager
    def stage(self, name: Stage) -> Iterator[StageOutcome]:
        """Times the block, and records it as this stage. Any exception but an interruption is raised as Failed."""
        planned = self.plan.stages[name]
        started = time.perf_counter()
        self.log(f"{name}: started", logging.DEBUG)
        self.observer.started(name)

        outcome = StageOutcome()
        try:
            yield outcome
        except BaseException as error:
            self.log(traceback.format_exc(), logging.DEBUG)
            reason = "" if isinstance(error, Exception) else "interrupted"
            self._finish_stage(name, StageResult("failed", _seconds_since(started), key=planned.key, reason=reason))
            if isinstance(error, Exception):
                raise self._as_failure(name, error) from error
            raise
        seconds = _seconds_since(started)
        result = StageResult(outcome.status, seconds, key=planned.key, path=planned.path, reason=planned.reason)
        self._finish_stage(name, result)

    def close(self, error: BaseException | None = None) -> RunResult:
        """Writes result.json, and returns the result. `error` is what ended the run, if anything did.

        If the run generated and had no error, faulty answers are first added to its metrics and checks.
        """
        if not error and self._is_done("run"):
            counts, faults = find_answer_faults(self.plan, self.folder, evaluated=self._is_done("evaluate"))
            self.metrics |= counts
            self.checks += faults

        message = str(error) if isinstance(error, Exception) else None
        result = self.result(self._status(error), message)
        self.folder.write_result(result)
        level = logging.INFO if result.status == "ok" else logging.WARNING
        self.log(f"{result.status}: {result.error}" if result.error else result.status, level)
        return result

    def result(self, status: Status, error: str | None = None) -> RunResult:
        """Returns the run's result so far, without writing it."""
        plan = self.plan
        hosts = [host for replica in plan.launch.replicas for host in replica.hosts] or plan.launch.hosts
        was_launched = self.stages["run"].status != "skipped"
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
            hardware=_describe_hardware(plan),
            world_size=self.world_size,
            launch_command=plan.launch.command if was_launched else (),
            hosts=tuple(host.name for host in hosts for _ in range(host.ranks)),
            job_id=self.job_id,
            error=error and redact_message(error),
            name=plan.settings["name"],
            tags=plan.settings["tags"] or {},
            git=self._git,
            answers=kept_answers(self.folder.generations()) if self._is_done("evaluate") else (),
            forecast=plan.forecast,
        )

    def _is_done(self, stage: Stage) -> bool:
        return self.stages[stage].status == "done"

    def _finish_stage(self, name: Stage, result: StageResult) -> None:
        """Keeps a stage's result, logs it and tells the observer."""
        self.stages[name] = result
        self.log(f"{name}: {result.status} in {result.seconds} s")
        self.observer.finished(name, result)

    def _status(self, error: BaseException | None) -> Status:
        """Returns the status of a run that `error` ended or, without an error, the status that its checks give it."""
        if not error:
            if not all(check.passed for check in self.checks):
                return "below_threshold"
            return "unchecked" if is_unchecked(self.stages, self.plan.evaluation.skipped) else "ok"
        if isinstance(error, Refused) and self.plan.launch.job:  # Slurm did not take the job
            return "refused"
        return "failed" if isinstance(error, Exception) else "interrupted"

    def _as_failure(self, stage: Stage, error: Exception) -> Failed:
        """Returns the error that the user sees for an exception in a stage."""
        writes_to_cache = stage in ("convert", "build")
        # A full disk is the cause, whichever error a rank or the reference made of it.
        if not writes_to_cache and is_disk_full(self.folder.path):
            error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder.path))

        match error:
            case Failed():
                return Failed(*error.args)
            case Refused():  # found in files that were fetched only now
                return Failed("\n".join(error.problems))
            case OSError(strerror=str(cause)):
                stage_folder = self.plan.cache_dir if writes_to_cache else self.folder.path
                path = error.filename or stage_folder
                return Failed(f"{stage} stopped at {path}: {cause}. Free some space or fix that, and run again.")
        return Failed(f"{stage} failed: {type(error).__name__}: {first_line(error)}\nLog: {self._log_file}")


def _own_output_paths(plan: Plan, folder: RunFolder) -> list[Path]:
    """Returns the paths that we write, so that they do not count as changes in a project that has committed them.

    `output_dir` itself is not one, since it may be the project's own folder. Nor is any path that holds the working
    folder.
    """
    output_dir = Path(plan.output_dir).resolve()
    paths = [output_dir / name for name in ("runs", "sweeps", "reports", "exports", "latest")]
    paths += [Path(plan.cache_dir).resolve(), folder.path.resolve()]
    return [path for path in paths if not Path.cwd().is_relative_to(path)]


def _timestamp() -> str:
    """Returns the time in UTC, in ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _seconds_since(started: float) -> float:
    return round(time.perf_counter() - started, 3)


def _describe_hardware(plan: Plan) -> dict[str, Any]:
    """Returns the `hardware` field of result.json."""
    return {
        "device": plan.device.name,
        "cpu": cpu_model_name(),
        "cores": host_cores(),
        "memory_gib": round(host_memory_bytes() / GIB, 1),
        "system": platform.platform(),
    }
