"""Stored runs as the rows of a table: their status, settings, environment and metrics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.config.keys import DEFAULTS
from pipeline.config.overrides import without_secrets
from pipeline.config.schema import TAGS_PREFIX
from pipeline.errors import Refused
from pipeline.evaluation.checks.speed import THROUGHPUT_PER_DEVICE
from pipeline.evaluation.checks.tasks import read_score_counts, read_score_directions
from pipeline.evaluation.metrics import SPREAD_SUFFIX
from pipeline.redaction import redact_settings
from pipeline.report.setup import RunSetup, count_plan_devices, setup_of
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.plan import Plan
from pipeline.spec.record import FINISHED_STATUSES, Completion, GitState, RunResult
from pipeline.store.digests import digest_of
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import is_sweep, point_folder, read_sweep

UNFINISHED = "unfinished"  # the status of a run with no result.json: not begun, still running, or killed
SAMPLER_KEY = "sampler version"  # a key of `RunRow.environment`, which only a run that sampled has
UNCOMPARED_SECTIONS = ("output_dir", "cache_dir", "select", "track", "name", "tags")  # they change no result
_encode_json = json.JSONEncoder(ensure_ascii=False).encode  # json.dumps would make an encoder for each value


@dataclass(frozen=True)
class RunRow:
    """One run in a comparison or a listing. What the run has not recorded yet is empty."""

    path: Path
    number: int = 1
    status: str = UNFINISHED
    error: str = ""
    failed_checks: tuple[str, ...] = ()  # the metric of each
    command: tuple[str, ...] = ()
    swept: dict[str, str] = field(default_factory=dict)  # its values of the keys that its sweep varies
    settings: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # versions, hardware, and digests of the inputs
    metrics: dict[str, float] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)  # the better direction of each task's score
    task_counts: dict[str, int] = field(default_factory=dict)  # the number of examples behind each task's score
    engine: Path | None = None  # the folder of its built engine
    quantized: bool = False  # whether its weights or its KV cache are quantized
    has_partial_kl: bool = False  # its KL is over the top logprobs alone, and so is a lower bound
    sweep: Path | None = None  # the sweep of which it is a point
    side_by_side: bool = False  # it shared its cores with another point, so its speeds are not comparable
    run_name: str | None = None  # the `name` setting
    tags: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None
    started: str = ""  # the start time, in ISO 8601
    setup: RunSetup | None = None  # None until the run is planned

    @property
    def name(self) -> str:
        """Returns how a report refers to the row, such as "#3"."""
        return f"#{self.number}"

    @property
    def labels(self) -> dict[str, str]:
        """Returns the run's name and tags, under the keys that set them."""
        labels = {"name": self.run_name} if self.run_name else {}
        return labels | {TAGS_PREFIX + key: value for key, value in self.tags.items()}

    @property
    def finished(self) -> bool:
        """Returns whether the run did all its work, whatever its checks found."""
        return self.status in FINISHED_STATUSES

    @property
    def is_pending(self) -> bool:
        """Returns whether the run has not ended, or was interrupted."""
        return self.status in (UNFINISHED, "interrupted")

    @property
    def failed_no_check(self) -> bool:
        """Returns whether the run finished and passed every check that could run."""
        return self.status in ("ok", "unchecked")

    @property
    def cost_per_hour(self) -> float | None:
        """Returns what all of the run's devices cost an hour, or None if they have no price."""
        return self.setup.cost_per_hour if self.setup else None

    @cached_property
    def right_or_wrong_scores(self) -> frozenset[str]:
        """Returns the scores that are 0 or 1 for every answer, and so can be told as a count of right answers."""
        names: set[str] = set()
        graded: set[str] = set()
        for answer in self.generations():
            scores = answer.scores or {}
            names.update(scores)
            graded.update(name for name, score in scores.items() if score not in (0, 1))
        return frozenset(names - graded)

    def generations(self) -> Iterator[Completion]:
        """Yields the run's answers in the order of its prompts. Raises Refused if their file is damaged."""
        return StoredRun(self.path).generations()


def read_rows(folders: Sequence[Path]) -> list[RunRow]:
    """Returns a row for each run and for each point of a sweep, numbered from 1. A run given twice has one row.

    Raises Refused if a folder is neither a run nor a sweep, or cannot be read.
    """
    rows_by_path = {}
    try:
        for folder in folders:
            for row in _read_folder(folder):
                rows_by_path[row.path] = row
    except PermissionError as error:
        raise Refused(f"{error.filename} cannot be read: {error.strerror}. Ask its owner for a copy.") from None
    return [replace(row, number=number) for number, row in enumerate(rows_by_path.values(), 1)]


def _read_folder(folder: Path) -> list[RunRow]:
    """Returns the row of a run, or the rows of a sweep's points."""
    if is_sweep(folder):
        return _label_refused_points(_read_points(folder))
    if StoredRun(folder).exists():
        return [read_row(folder)]
    cause = "is neither a run nor a sweep" if folder.exists() else "does not exist"
    raise Refused(f"{folder} {cause}. Give folders from outputs/runs or outputs/sweeps.")


def _read_points(sweep: Path) -> list[RunRow]:
    """Returns a row for each point of a sweep, with its swept values and the command that runs it alone."""
    rows = []
    for number, point in enumerate(read_sweep(sweep).points, 1):
        row = read_row(point_folder(sweep, number, point.folder))
        rows.append(replace(row, swept=point.values, command=without_secrets(point.command), sweep=sweep))
    return rows


def _label_refused_points(points: list[RunRow]) -> list[RunRow]:
    """Returns the points, with the name and tags that the planned ones share given to those that were refused.

    A refused point has no recorded settings, so it has no labels of its own.
    """
    planned = [row for row in points if row.settings]
    if not planned:
        return points

    names = {row.run_name for row in planned}
    shared_name = names.pop() if len(names) == 1 else None
    shared_tags = {}
    for key, value in planned[0].tags.items():
        if all(row.tags.get(key) == value for row in planned):
            shared_tags[key] = value

    labelled = []
    for row in points:
        if row.settings:
            labelled.append(row)
        else:
            labelled.append(replace(row, run_name=row.swept.get("name", shared_name), tags=shared_tags))
    return labelled


def read_row(folder: Path) -> RunRow:
    """Returns the row of one run, with as much as the run has recorded so far. Raises Refused if that is damaged."""
    run = StoredRun(folder)
    row = RunRow(folder, side_by_side=run.ran_side_by_side())
    if run.request_file.is_file():
        row = _with_request(row, run)

    plan = run.read_plan() if run.plan_file.is_file() else None
    if plan:
        row = replace(row, setup=setup_of(plan))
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
        setup=setup_of(plan, result.hardware),
        higher_is_better=read_score_directions(folder, metrics),
        task_counts=read_score_counts(folder, metrics),
        environment=_environment(run, plan, result),
        quantized=_is_quantized(plan.engine),
        has_partial_kl=bool(plan.evaluation.parity and plan.evaluation.parity.top_logprobs),
        engine=Path(build.path) if build and build.path else None,
    )


def _with_request(row: RunRow, run: StoredRun) -> RunRow:
    """Returns the row with the command, settings, name and tags that the run was given."""
    settings = redact_settings(run.read_settings(DEFAULTS))
    compared = {key: value for key, value in settings.items() if key.partition(".")[0] not in UNCOMPARED_SECTIONS}
    return replace(
        row,
        command=without_secrets(run.read_request().command),
        settings=_as_text(compared),
        run_name=settings["name"],
        tags=settings["tags"] or {},
    )


def _with_outcome(row: RunRow, result: RunResult) -> RunRow:
    """Returns the row with the result's status, error, command, start time, name, tags and commit."""
    labels = redact_settings({"name": result.name, "tags": result.tags})  # a stored record may hold secrets
    return replace(
        row,
        status=result.status,
        error=result.error or "",
        failed_checks=tuple(check.metric for check in result.checks if not check.passed),
        command=without_secrets(result.command),
        run_name=labels["name"] or row.run_name,
        tags=labels["tags"] or row.tags,
        started=result.started,
        git=result.git,
    )


def _with_throughput_per_device(metrics: Mapping[str, float], plan: Plan) -> dict[str, float]:
    """Returns a copy of the metrics that also has the output throughput per device, and the spread of that."""
    num_devices = count_plan_devices(plan)
    extended = dict(metrics)
    for suffix in ("", SPREAD_SUFFIX):
        total = metrics.get(f"output_tokens_per_s{suffix}")
        if total is not None:
            extended[THROUGHPUT_PER_DEVICE + suffix] = total / num_devices
    return extended


def _environment(run: StoredRun, plan: Plan, result: RunResult) -> dict[str, str]:
    """Returns what can change a result other than the settings: digests of the inputs, versions and hardware."""
    engine = plan.engine
    perplexity = plan.evaluation.perplexity
    tasks = plan.evaluation.tasks
    inputs: dict[str, object] = {
        "weights": engine.checkpoint.weights,
        "adapter": engine.checkpoint.adapter,
        "model config": digest_of(engine.model),
        "tokenizer": engine.tokenizer,
        "end tokens": engine.end_token_ids,
        "prompts": run.read_prompts_digest(),
        "perplexity text": perplexity.digest if perplexity else None,
        "task files": tasks.digest if tasks else None,
    }
    if plan.generation.temperature:
        inputs[SAMPLER_KEY] = plan.sampler_version
    if plan.reasons_before_schema:
        inputs["reasoning before the JSON"] = "allowed"
    if tasks:
        inputs |= tasks.sources
    if plan.evaluation.scores:
        inputs["labelled rows"] = plan.evaluation.conditions["scores"]["labelled rows"]
        inputs |= plan.evaluation.scores.sources

    for name, version in engine.versions.items():
        if name not in result.versions:
            inputs[f"engine {name}"] = version
    return _as_text(inputs | result.versions | result.hardware)


def _is_quantized(engine: EngineSpec) -> bool:
    """Returns whether the engine's weights or KV cache are quantized, by us or by the model's publisher."""
    published_quantized = engine.checkpoint.packing or engine.options.get("quant_algo")
    return bool(engine.quantization or published_quantized) or engine.kv_cache != "auto"


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns the values with each one that is not a string written as JSON."""
    return {key: value if isinstance(value, str) else _encode_json(value) for key, value in values.items()}


def differing_values(mappings: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Returns each key on which the mappings disagree, with a list of every mapping's value, or "" where it has none.

    Empty mappings are not compared. In the others, a missing key counts as "null".
    """
    all_keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    differing = {}
    for key in all_keys:
        distinct_values = {mapping.get(key, "null") for mapping in mappings if mapping}
        if len(distinct_values) > 1:
            differing[key] = [mapping.get(key, "") for mapping in mappings]
    return differing
