"""Stored runs as the rows of a table: their status, settings, environment and metrics."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.config.keys import DEFAULTS
from pipeline.config.overrides import without_secrets
from pipeline.config.schema import TAGS_PREFIX
from pipeline.errors import Refused
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.checks.tasks import read_score_directions
from pipeline.evaluation.metrics import SPREAD
from pipeline.redaction import redact_settings
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.record import FINISHED_STATUSES, Completion, GitState, RunResult
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep, point_folder, read_sweep

UNFINISHED = "unfinished"  # the status of a run with no result.json: not begun, still running, or killed
SAMPLER_KEY = "sampler version"  # in the environment of a run that sampled
_UNCOMPARED_SECTIONS = ("output_dir", "cache_dir", "select", "track", "name", "tags")  # they change no result


@dataclass(frozen=True)
class RunRow:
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
        return ({"name": self.run_name} if self.run_name else {}) | {
            TAGS_PREFIX + key: v for key, v in self.tags.items()
        }

    @property
    def finished(self) -> bool:
        return self.status in FINISHED_STATUSES

    @property
    def failed_no_check(self) -> bool:
        return self.status in ("ok", "unchecked")

    def generations(self) -> Iterator[Completion]:
        """Yields the run's answers in the order of its prompts. Raises Refused if their file is damaged."""
        return StoredRun(self.path).generations()


def read_rows(folders: Sequence[Path]) -> list[RunRow]:
    """A row for each run, and for each point of a sweep, numbered from 1."""
    try:
        rows = {row.path: row for folder in folders for row in _labelled(list(_rows_in(folder)))}
    except PermissionError as error:
        raise Refused(f"{error.filename} cannot be read: {error.strerror}. Ask its owner for a copy.") from None
    return [replace(row, number=number) for number, row in enumerate(rows.values(), 1)]


def _labelled(points: list[RunRow]) -> list[RunRow]:
    """A point that was refused has no settings of its own, so it takes the name and tags that the others share."""
    if not (planned := [row for row in points if row.settings]):
        return points
    name = planned[0].run_name if len({row.run_name for row in planned}) == 1 else None
    tags = {key: value for key, value in planned[0].tags.items() if all(row.tags.get(key) == value for row in planned)}
    return [row if row.settings else replace(row, run_name=row.swept.get("name", name), tags=tags) for row in points]


def _rows_in(folder: Path) -> Iterator[RunRow]:
    if is_sweep(folder):
        for number, point in enumerate(read_sweep(folder).points, 1):
            row = read_row(point_folder(folder, number, point.folder))
            yield replace(row, swept=point.values, command=without_secrets(point.command), sweep=folder)
    elif StoredRun(folder).exists():
        yield read_row(folder)
    elif not folder.exists():
        raise Refused(f"{folder} does not exist. Give folders from outputs/runs or outputs/sweeps.")
    else:
        raise Refused(f"{folder} is neither a run nor a sweep. Give folders from outputs/runs or outputs/sweeps.")


def read_row(folder: Path) -> RunRow:
    """Returns the row of one run, with as much as the run has recorded so far. Raises Refused if that is damaged."""
    run = StoredRun(folder)
    row = RunRow(folder, side_by_side=run.ran_side_by_side())
    if run.request_file.is_file():
        row = _with_request(row, run)

    plan = run.read_plan() if run.plan_file.is_file() else None
    if not run.result_file.is_file():
        return row

    result = run.read_result(with_answers=False)
    row = _with_outcome(row, result)
    if not result.versions or not plan:  # the run ended before its first stage
        return row

    metrics = _with_throughput_per_device(result.metrics, plan)
    build = result.stages.get("build")
    return replace(
        row,
        metrics=metrics,
        higher_is_better=read_score_directions(folder, metrics),
        environment=_environment(run, plan, result),
        quantized=_is_quantized(plan.engine),
        engine=Path(build.path) if build and build.path else None,
    )


def _with_request(row: RunRow, run: StoredRun) -> RunRow:
    """Returns the row with the command, settings, name and tags that the run was given."""
    settings = redact_settings(run.read_settings(DEFAULTS))
    compared = {key: value for key, value in settings.items() if key.partition(".")[0] not in _UNCOMPARED_SECTIONS}
    return replace(
        row,
        command=without_secrets(run.read_request().command),
        settings=_as_text(compared),
        run_name=settings["name"],
        tags=settings["tags"] or {},
    )


def _with_outcome(row: RunRow, result: RunResult) -> RunRow:
    """Returns the row with how and when the run ended, and under which name, tags and commit."""
    labels = redact_settings({"name": result.name, "tags": result.tags})  # a stored record may hold secrets
    return replace(
        row,
        status=result.status,
        error=result.error or "",
        command=without_secrets(result.command),
        run_name=labels["name"] or row.run_name,
        tags=labels["tags"] or row.tags,
        started=result.started,
        git=result.git,
    )


def _with_throughput_per_device(metrics: Mapping[str, float], plan: Plan) -> dict[str, float]:
    """Returns the metrics with the output throughput, and its spread, divided among the run's devices."""
    # A rank has a GPU to itself, but the ranks on a host share its CPU.
    ranks_per_device = 1 if plan.device.sm else plan.launch.ranks_per_host
    num_devices = math.ceil(plan.total_ranks / ranks_per_device)

    extended = dict(metrics)
    for suffix in ("", SPREAD):
        total = metrics.get(f"output_tokens_per_s{suffix}")
        if total is not None:
            extended[THROUGHPUT_PER_DEVICE + suffix] = total / num_devices
    return extended


def _environment(run: StoredRun, plan: Plan, result: RunResult) -> dict[str, str]:
    """Returns all but the settings that can change a result: digests of the inputs, versions and hardware."""
    engine = plan.engine
    perplexity = plan.evaluation.perplexity
    tasks = plan.evaluation.tasks
    inputs: dict[str, object] = {
        "weights": engine.checkpoint.weights,
        "adapter": engine.checkpoint.adapter,
        "model config": digest_of(engine.model),
        "tokenizer": engine.tokenizer,
        "end tokens": engine.end_token_ids,
        "prompts": file_digest(run.prompts_file) if run.prompts_file.is_file() else None,
        "perplexity text": perplexity.digest if perplexity else None,
        "task files": tasks.digest if tasks else None,
    }
    if plan.generation.temperature:
        inputs[SAMPLER_KEY] = plan.sampler_version
    if tasks:
        inputs |= tasks.sources

    for name, version in engine.versions.items():
        if name not in result.versions:
            inputs[f"engine {name}"] = version
    return _as_text(inputs | result.versions | result.hardware)


def _is_quantized(engine: EngineSpec) -> bool:
    """Returns whether the engine's weights or KV cache are quantized, by us or by the model's publisher."""
    published_quantized = engine.checkpoint.packing or engine.options.get("quant_algo")
    return bool(engine.quantization or published_quantized) or engine.kv_cache != "auto"


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in values.items()}


def differing_values(records: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Each record's value for the keys on which they do not all agree. An empty record has no say."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {
        key: [record.get(key, "") for record in records]
        for key in keys
        if len({record.get(key, "null") for record in records if record}) > 1
    }
