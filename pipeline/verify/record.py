"""Writes a verification's folder: verification.json, and the files of a run that `report` and `runs` read."""

import platform
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.compose import to_yaml
from pipeline.config.overrides import without_secrets
from pipeline.spec.plan import STAGES, Plan
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult, Status
from pipeline.store.files import absolute, to_json, write_atomically
from pipeline.store.records import RunFolder, create_record_folder, plan_json
from pipeline.verify.findings import Verification
from pipeline.verify.speed import SPEED_CHECK

_VERIFICATION_FILE = "verification.json"


def write_verification_record(
    verification: Verification,
    plan: Plan,
    config: Config,
    metrics: dict[str, float],
    command: Sequence[str],
    started: datetime,
) -> tuple[Path, RunResult]:
    """Writes the record into a new folder, and returns that folder and the result.

    outputs/latest keeps pointing at the run, which is what the next `verify` will be given.
    """
    settings = config.settings
    folder = RunFolder(create_record_folder(absolute(settings.output_dir), "runs"))
    elapsed_s = round((datetime.now(started.tzinfo) - started).total_seconds(), 3)
    stages = dict.fromkeys(STAGES, StageResult("skipped", 0.0, reason="an endpoint was given"))
    stages["evaluate"] = StageResult("done", elapsed_s)
    status, error = _status_and_error(verification)

    result = RunResult(
        format_version=RECORD_VERSION,
        status=status,
        run_dir=str(folder.path),
        command=without_secrets(command),
        started=started.isoformat(timespec="seconds"),
        model={"source": verification.model},
        stages=stages,
        metrics=metrics,
        checks=(),
        skipped_checks=verification.skipped,
        notes=plan.notes,
        versions={"python": platform.python_version(), "server": verification.server or "unknown"},
        hardware={"endpoint": verification.url},
        error=error,
        name=settings.name or f"endpoint {verification.model}",
        tags=(settings.tags or {}) | {"verifies": verification.run},
    )
    plan = replace(plan, engine=replace(plan.engine, versions={}))  # or a report would take them for the endpoint's

    write_atomically(folder.config_file, to_yaml(config.values).encode())
    write_atomically(folder.plan_file, plan_json(plan))
    write_atomically(folder.path / _VERIFICATION_FILE, to_json(verification))
    folder.write_result(result)
    return folder.path, result


def _status_and_error(verification: Verification) -> tuple[Status, str | None]:
    """Returns the `status` and the `error` of result.json."""
    if verification.causes:
        return "below_threshold", f"Likely cause: {', '.join(verification.causes)}"
    timing_error = verification.skipped.get(SPEED_CHECK)
    if timing_error:  # unlike other skipped checks this is a failure, because the timing was asked for
        return "failed", timing_error
    return "ok", None
