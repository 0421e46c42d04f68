"""A verification's folder. It has the files of a run that `report` and `runs` read, and verification.json."""

import platform
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.compose import to_yaml
from pipeline.config.overrides import without_secrets
from pipeline.spec.plan import STAGES, Plan
from pipeline.spec.record import RECORD_VERSION, RunResult, StageResult
from pipeline.store.files import absolute, to_json, write_atomically
from pipeline.store.records import RunFolder, create_record_folder, plan_json
from pipeline.verify.findings import Verification

VERIFICATION = "verification.json"


def write_record(
    found: Verification,
    plan: Plan,
    config: Config,
    metrics: dict[str, float],
    command: Sequence[str],
    started: datetime,
) -> tuple[Path, RunResult]:
    """outputs/latest stays with the run, which is what the next `verify` will be given."""
    folder, settings = create_record_folder(absolute(config.settings.output_dir), "runs"), config.settings
    seconds = round((datetime.now(started.tzinfo) - started).total_seconds(), 3)
    stages = dict.fromkeys(STAGES, StageResult("skipped", 0.0, reason="an endpoint was given"))
    untimed = found.skipped.get("speed")  # it was asked for, so it cannot be left at that
    result = RunResult(
        format_version=RECORD_VERSION,
        status="below_threshold" if found.causes else "failed" if untimed else "ok",
        run_dir=str(folder),
        command=without_secrets(command),
        started=started.isoformat(timespec="seconds"),
        model={"source": found.model},
        stages=stages | {"evaluate": StageResult("done", seconds)},
        metrics=metrics,
        checks=(),
        skipped_checks=found.skipped,
        notes=plan.notes,
        versions={"python": platform.python_version(), "server": found.server or "unknown"},
        hardware={"endpoint": found.url},
        error=f"Likely cause: {', '.join(found.causes)}" if found.causes else untimed,
        name=settings.name or f"endpoint {found.model}",
        tags=(settings.tags or {}) | {"verifies": found.run},
    )
    plan = replace(plan, engine=replace(plan.engine, versions={}))  # or a report would take them for the endpoint's
    files = {"config.yaml": to_yaml(config.values).encode(), "plan.json": plan_json(plan), VERIFICATION: to_json(found)}
    for name, data in files.items():
        write_atomically(folder / name, data)
    RunFolder(folder).write_result(result)
    return folder, result
