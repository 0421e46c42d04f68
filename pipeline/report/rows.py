"""Runs as their records tell of them. Only the fields in use are read, so older records stay readable."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config.keys import DEFAULTS
from pipeline.config.overrides import recordable
from pipeline.config.schema import TAGS
from pipeline.errors import Refused
from pipeline.evaluation.checks.speed import PER_DEVICE
from pipeline.evaluation.checks.tasks import recorded_directions
from pipeline.evaluation.metrics import SPREAD
from pipeline.redaction import masked_settings
from pipeline.spec.base import Frozen
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import PLAN_VERSION, Stage
from pipeline.spec.record import FINISHED_STATUSES, RECORD_VERSION, Completion, GitState, is_unchecked
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import read_versioned
from pipeline.store.records import (
    FINISHED,
    PROMPTS,
    REQUEST,
    SIDE_BY_SIDE,
    RunFolder,
    is_sweep,
    point_folder,
    read_request,
    read_sweep,
)

UNFINISHED = "unfinished"  # the status of a run with no result.json: not begun, still running, or killed
SAMPLER = "sampler version"  # in the environment of a run that sampled
_BESIDE_THE_WORK = ("output_dir", "cache_dir", "select", "track", "name", "tags")  # no run differs by these


class _Stage(Frozen, frozen=True):
    action: str = ""
    status: str = ""
    reason: str = ""
    path: str | None = None


class _Result(Frozen, frozen=True):
    status: str
    command: tuple[str, ...]
    stages: dict[Stage, _Stage]
    metrics: dict[str, float | None]
    versions: dict[str, str]
    hardware: dict[str, Any]
    skipped_checks: dict[str, str] = msgspec.field(default_factory=dict)
    error: str | None = None
    started: datetime | None = None
    name: str | None = None
    tags: dict[str, str] | None = None
    git: GitState | None = None


class _Checkpoint(Frozen, frozen=True):
    weights: str
    adapter: str | None
    model: ModelSpec
    packing: dict[str, Any] | None = None


class _Engine(Frozen, frozen=True):
    checkpoint: _Checkpoint
    versions: dict[str, str]
    tokenizer: str | None
    end_token_ids: tuple[int, ...] = ()
    quantization: dict[str, Any] | None = None
    kv_cache: str = "auto"
    options: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def is_quantized(self) -> bool:
        published = self.checkpoint.packing or self.options.get("quant_algo")
        return bool(self.quantization or published) or self.kv_cache != "auto"


class _Workload(Frozen, frozen=True):
    count: int


class _Plan(Frozen, frozen=True):
    world_size: int
    stages: dict[str, _Stage]
    workload: _Workload
    engine: _Engine
    device: dict[str, Any]
    launch: dict[str, Any]
    evaluation: dict[str, Any]
    replicas: int = 1
    generation: dict[str, Any] = msgspec.field(default_factory=dict)
    sampler_version: int = 1

    @property
    def devices(self) -> int:
        """A rank has a GPU to itself, but the ranks on a host share its CPU."""
        sharing: int = 1 if self.device.get("sm") else self.launch.get("ranks_per_host", self.world_size)
        return -(-self.world_size * self.replicas // sharing)


@dataclass(frozen=True)
class Row:
    path: Path
    number: int = 1
    status: str = UNFINISHED
    error: str = ""
    command: tuple[str, ...] = ()
    swept: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # versions, hardware, and digests of the inputs
    metrics: dict[str, float] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)  # for the metrics of its tasks
    engine: Path | None = None
    quantized: bool = False  # its weights or its KV cache
    sweep: Path | None = None  # that it is a point of
    side_by_side: bool = False  # it shared its cores with another point, so its speeds are not comparable
    prompt_count: int | None = None  # once it was planned to answer them
    run_name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None
    started: str = ""

    @property
    def name(self) -> str:
        return f"#{self.number}"

    @property
    def labels(self) -> dict[str, str]:
        """Its name and tags, by the keys that set them."""
        return ({"name": self.run_name} if self.run_name else {}) | {TAGS + key: v for key, v in self.tags.items()}

    @property
    def finished(self) -> bool:
        return self.status in FINISHED_STATUSES

    @property
    def failed_no_check(self) -> bool:
        return self.status in ("ok", "unchecked")

    def generations(self) -> Iterator[Completion]:
        """The file is written whole and in order, so a gap in it is damage."""

        def damaged(how: object) -> Refused:
            return Refused(f"{self.path / FINISHED} is damaged: {how}. Restore it, or remove it.")

        found = 0
        try:
            for found, answer in enumerate(RunFolder(self.path).generations(), 1):
                if answer.index != found - 1:
                    raise damaged(f"line {found:,} answers prompt {answer.index + 1:,}")
                yield answer
        except (msgspec.DecodeError, UnicodeError) as error:
            raise damaged(error) from None
        if self.prompt_count not in (None, found) and (self.path / FINISHED).exists():
            raise damaged(f"it holds {found:,} of {self.prompt_count:,} answers")


def is_run(folder: Path) -> bool:
    return (folder / "result.json").is_file() or (folder / REQUEST).is_file()


def read_rows(folders: Sequence[Path]) -> list[Row]:
    """A row for each run, and for each point of a sweep, numbered from 1."""
    try:
        rows = {row.path: row for folder in folders for row in _labelled(list(_rows_in(folder)))}
    except PermissionError as error:
        raise Refused(f"{error.filename} cannot be read: {error.strerror}. Ask its owner for a copy.") from None
    return [replace(row, number=number) for number, row in enumerate(rows.values(), 1)]


def _labelled(points: list[Row]) -> list[Row]:
    """A point that was refused has no settings of its own, so it takes the name and tags that the others share."""
    if not (planned := [row for row in points if row.settings]):
        return points
    name = planned[0].run_name if len({row.run_name for row in planned}) == 1 else None
    tags = {key: value for key, value in planned[0].tags.items() if all(row.tags.get(key) == value for row in planned)}
    return [row if row.settings else replace(row, run_name=row.swept.get("name", name), tags=tags) for row in points]


def _rows_in(folder: Path) -> Iterator[Row]:
    if is_sweep(folder):
        for number, point in enumerate(read_sweep(folder).points, 1):
            row = read_row(point_folder(folder, number, point.folder))
            yield replace(row, swept=point.values, command=recordable(point.command), sweep=folder)
    elif is_run(folder):
        yield read_row(folder)
    elif not folder.exists():
        raise Refused(f"{folder} does not exist. Give folders from outputs/runs or outputs/sweeps.")
    else:
        raise Refused(f"{folder} is neither a run nor a sweep. Give folders from outputs/runs or outputs/sweeps.")


def read_row(folder: Path) -> Row:
    row = Row(folder, side_by_side=(folder / SIDE_BY_SIDE).exists())
    if (folder / REQUEST).is_file():
        request = read_request(folder)
        values = masked_settings(DEFAULTS | request.settings)
        settings = _as_text({key: v for key, v in values.items() if key.partition(".")[0] not in _BESIDE_THE_WORK})
        row = replace(
            row,
            command=recordable(request.command),
            settings=settings,
            run_name=values["name"],
            tags=values["tags"] or {},
        )
    plan = read_versioned(folder / "plan.json", _Plan, PLAN_VERSION) if (folder / "plan.json").is_file() else None
    if plan and plan.stages.get("run", _Stage()).action == "run":
        row = replace(row, prompt_count=plan.workload.count)
    if not (folder / "result.json").is_file():
        return row
    result = read_versioned(folder / "result.json", _Result, RECORD_VERSION)
    row = replace(row, status=result.status, error=result.error or "", command=recordable(result.command))
    if result.status == "ok" and is_unchecked(result.stages, result.skipped_checks):
        row = replace(row, status="unchecked")
    labels = masked_settings({"name": result.name, "tags": result.tags})  # a stored record may hold secrets
    row = replace(row, run_name=labels["name"] or row.run_name, tags=labels["tags"] or row.tags)
    row = replace(row, started=result.started.isoformat() if result.started else "", git=result.git)
    if not (result.versions and plan):  # it ended before its first stage
        return row

    metrics = {name: math.nan if value is None else value for name, value in result.metrics.items()}
    for suffix in ("", SPREAD):
        if (total := metrics.get(f"output_tokens_per_s{suffix}")) is not None:
            metrics[PER_DEVICE + suffix] = total / plan.devices
    checkpoint = plan.engine.checkpoint
    inputs = {
        "weights": checkpoint.weights,
        "adapter": checkpoint.adapter,
        "model config": digest_of(checkpoint.model),
        "tokenizer": plan.engine.tokenizer,
        "end tokens": plan.engine.end_token_ids,
        "prompts": file_digest(folder / PROMPTS) if (folder / PROMPTS).is_file() else None,
        "perplexity text": (plan.evaluation.get("perplexity") or {}).get("digest"),
        "task files": (plan.evaluation.get("tasks") or {}).get("digest"),
    }
    if plan.generation.get("temperature"):
        inputs[SAMPLER] = plan.sampler_version
    inputs |= (plan.evaluation.get("tasks") or {}).get("sources", {})
    tools = {f"engine {name}": v for name, v in plan.engine.versions.items() if name not in result.versions}
    environment = _as_text(inputs | tools | result.versions | result.hardware)
    engine = result.stages.get("build", _Stage()).path
    row = replace(row, metrics=metrics, higher_is_better=recorded_directions(folder, metrics))
    return replace(
        row, environment=environment, quantized=plan.engine.is_quantized, engine=Path(engine) if engine else None
    )


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in values.items()}


def differences(records: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Each record's value for the keys on which they do not all agree. An empty record has no say."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {
        key: [record.get(key, "") for record in records]
        for key in keys
        if len({record.get(key, "null") for record in records if record}) > 1
    }
