"""The stages step: decides what each stage builds, reuses or skips, and checks the memory and disk that this takes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends import auto_backends, backends_that_load, get_backend
from pipeline.config.keys import flatten
from pipeline.errors import Problem
from pipeline.models.resolve import Model
from pipeline.planning import fit
from pipeline.planning.candidates import suggest_more_gpus
from pipeline.planning.deployment import ResolvedEngine
from pipeline.planning.disk import PlannedBuild, check_disk, check_writable
from pipeline.planning.draft import as_draft_problem, check_draft
from pipeline.planning.given_engine import GivenEngine
from pipeline.planning.model import ResolvedModel
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.plan import STAGES, DraftPlan, Findings, Stage, StagePlan
from pipeline.store.cache import MANIFEST, CacheEntry, DamagedArtifact, read_manifest
from pipeline.store.digests import key_fields
from pipeline.store.files import absolute
from pipeline.text import join_first

# The inputs of an artifact that a user knows by the name of a setting.
_SETTING_NAMES = {
    "weights": "model.weights",
    "adapter": "model.adapter",
    "dtype": "dtype.compute",
    "quantization": "dtype.weights",
    "quantization.weights": "dtype.weights",
    "quantization.group_size": "dtype.group_size",
    "quantization.method": "dtype.method",
    "kv_cache": "dtype.kv_cache",
    "tokenizer": "model.tokenizer",
    "folder.side_files": "its config files",
}
_DIGEST_INPUTS = ("model.weights", "model.adapter", "model.tokenizer", "its config files")
_DERIVED_PREFIX = "options.profiles."  # these inputs change only with the limits
_MAX_MANIFESTS_KEPT = 10_000  # as many as a sweep has points
_MAX_CHANGES_IN_ONE_MODEL = 3  # an artifact that differs in more of the model's inputs is another model's


@dataclass(frozen=True)
class ResolvedStages:
    """The result of the stages step."""

    stages: dict[Stage, StagePlan]
    draft: DraftPlan | None
    output_dir: Path
    cache_dir: Path


def plan_stages(
    model: ResolvedModel, engine: ResolvedEngine, evaluation: EvaluationPlan, findings: Findings, *, last_stage: Stage
) -> ResolvedStages:
    """Returns what each stage does, for the engine and for its draft. The stages after `last_stage` are skipped.

    Adds the problems and obstacles of the draft, the memory, the folders and the disk to `findings`.
    """
    settings = engine.config.settings
    output_dir = absolute(settings.output_dir)
    cache_dir = absolute(settings.cache_dir)
    given = model.given or model.given_folder
    stages = _stage_plans(engine.spec, given, cache_dir, last_stage, has_checks=bool(evaluation.conditions))
    builds = [PlannedBuild("engine", model.model, engine.spec, stages)]

    draft_plan = None
    if engine.draft:
        draft = engine.draft
        check_draft(engine.config, draft, engine.spec, engine.device, findings)
        draft_spec = draft.engine_for(engine.spec)
        all_stages = _stage_plans(draft_spec, draft.given, cache_dir, last_stage, has_checks=False)
        draft_stages = {stage: all_stages[stage] for stage in STAGES[:2]}  # only convert and build
        draft_plan = DraftPlan(draft.model.source, draft_spec, draft_stages, draft.shares_cache)
        builds.append(PlannedBuild("draft", draft.model, draft_spec, draft_stages))
        problem = fit.build_memory_problem(draft_spec, engine.device, draft_stages["build"].host_memory)
        if problem:
            findings.add_obstacles("build", as_draft_problem(problem))

    _check_device_memory(model.model, engine, stages["build"], findings)
    problem = fit.build_memory_problem(engine.spec, engine.device, stages["build"].host_memory)
    if problem:
        findings.add_obstacles("build", problem)

    with findings.gather():
        check_writable("output_dir", output_dir)
    if any(stage.action == "build" for build in builds for stage in build.stages.values()):
        with findings.gather():
            check_writable("cache_dir", cache_dir)
    check_disk(builds, cache_dir, findings)
    return ResolvedStages(stages, draft_plan, output_dir, cache_dir)


def _check_device_memory(model: Model, engine: ResolvedEngine, build: StagePlan, findings: Findings) -> None:
    """Adds a problem if the engine exceeds a device that the user described, or an obstacle for one that is here.

    Where the model's sizes are a guess, it adds only a note.
    """
    problem = _device_memory_problem(model, engine, build)
    if not problem:
        return
    if model.spec.has_guessed_sizes:
        findings.notes.append(f"If the guessed sizes are right, it will not fit. {problem.sentence()}")
        return
    if not engine.device.declared:
        findings.add_obstacles("run", problem)
        return

    if model.packing and engine.device.is_gpu and get_backend(engine.spec.backend).builder:
        # Another backend may hold the published quantization in less memory.
        others = [*backends_that_load(model), *auto_backends(on_gpu=True)]
        backend_fixes = [{"backend": other.name} for other in others if other.name != engine.spec.backend]
        problem = problem._replace(fixes=[*problem.fixes, *backend_fixes])
    findings.add(problem)


def _device_memory_problem(model: Model, engine: ResolvedEngine, build: StagePlan) -> Problem | None:
    """Returns the problem if the engine with its smallest KV cache does not fit, as estimated or as built, or None."""
    demand = engine.demand
    min_seq_len = demand.workload.min_seq_len
    if not demand.fits(engine.spec, engine.device):
        draft_bytes = demand.draft_bytes(engine.spec, engine.device)
        problem = fit.memory_problem(engine.spec, engine.device, min_seq_len, draft_bytes)
        return suggest_more_gpus(problem, engine.config, model, engine.spec, engine.device, demand)
    if build.key and build.action != "build":
        return fit.measured_memory_problem(engine.spec, Path(str(build.path)), engine.device, min_seq_len)
    return None


def _stage_plans(
    engine: EngineSpec, given: GivenEngine | None, cache_dir: Path, last_stage: Stage, *, has_checks: bool
) -> dict[Stage, StagePlan]:
    """Returns what each of the four stages does for one engine."""
    convert, build = _convert_and_build(engine, given, cache_dir, last_stage)
    evaluate = StagePlan("run") if has_checks else StagePlan("skip", "no check is to be made")
    stages: dict[Stage, StagePlan] = {"convert": convert, "build": build, "run": StagePlan("run"), "evaluate": evaluate}
    for later in STAGES[STAGES.index(last_stage) + 1 :]:
        stages[later] = StagePlan("skip", "not asked for")
    return stages


def _convert_and_build(
    engine: EngineSpec, given: GivenEngine | None, cache_dir: Path, last_stage: Stage
) -> tuple[StagePlan, StagePlan]:
    """Returns the plans of the convert stage and the build stage."""
    if given:
        reason = "an engine was given"
        return StagePlan("skip", reason), StagePlan("skip", reason, given.key, str(given.path))

    if engine.folder:
        skipped = StagePlan("skip", "not needed, since the build reads the published folder")
        return skipped, _reuse_or_build(CacheEntry(cache_dir, "engine", engine.artifact))

    builder = get_backend(engine.backend).builder
    if not builder:
        skipped = StagePlan("skip", f"not needed, since {engine.backend} reads the published folder")
        return skipped, skipped

    checkpoint = CacheEntry(cache_dir, "checkpoint", engine.checkpoint)
    convert = _reuse_or_build(checkpoint)
    build = _reuse_or_build(CacheEntry(cache_dir, "engine", engine.artifact))
    if build.action == "build":
        build = replace(build, host_memory=builder.host_memory_bytes(engine))
    elif last_stage != "convert" and not checkpoint.path.exists():
        convert = StagePlan("skip", "the engine is cached")
    return convert, build


def _reuse_or_build(entry: CacheEntry) -> StagePlan:
    """Returns a plan that reuses the cached artifact if it is whole, and otherwise builds it and says why."""
    damage = entry.find_damage()
    if damage is None:
        return StagePlan("reuse", "", entry.key, str(entry.path))
    reason = f"the cached {entry.kind} is damaged: {damage}" if entry.path.exists() else _why_not_cached(entry)
    return StagePlan("build", reason, entry.key, str(entry.path))


def _why_not_cached(entry: CacheEntry) -> str:
    """Returns why the cache lacks this artifact: the inputs that differ from the most similar one of its model.

    Of equally similar artifacts the newest is taken. If the cache has none of this model, the text says that.
    """
    new = _inputs_by_setting(msgspec.json.decode(msgspec.json.encode(key_fields(entry.inputs))))

    same_model = []
    for old in _cached_inputs(entry.path.parent):
        changed_keys = _changed_keys(old, new)
        model_changes = [key for key in changed_keys if key.startswith("model.")]
        if len(model_changes) <= _MAX_CHANGES_IN_ONE_MODEL:
            same_model.append((old, changed_keys))
    if not same_model:
        return f"the cache has no {entry.kind} of this model"

    closest, changed_keys = min(same_model, key=lambda candidate: len(candidate[1]))
    changes = []
    for key in changed_keys:
        if key in _DIGEST_INPUTS:
            changes.append(key)
        else:
            changes.append(f"{key} ({closest.get(key) or 'none'} → {new.get(key) or 'none'})")
    return f"{join_first(changes, 3) or 'its format'} changed"


def _cached_inputs(kind_dir: Path) -> list[dict[str, Any]]:
    """Returns the inputs, by setting, of each artifact in the folder whose manifest can be read, the newest first."""
    artifacts = []
    for manifest_file in kind_dir.glob(f"*/{MANIFEST}"):
        with suppress(DamagedArtifact, OSError):
            artifacts.append(_read_inputs(manifest_file, manifest_file.stat().st_ctime_ns))
    artifacts.sort(key=lambda artifact: artifact[0], reverse=True)
    return [inputs for _, inputs in artifacts]


@lru_cache(maxsize=_MAX_MANIFESTS_KEPT)
def _read_inputs(manifest_file: Path, _changed_ns: int) -> tuple[str, dict[str, Any]]:
    """Returns when an artifact was made, and its inputs by setting.

    Each point of a sweep is compared with every artifact, so a manifest is read again only if it has changed.
    """
    manifest = read_manifest(manifest_file.parent)
    return manifest.created, _inputs_by_setting(manifest.inputs)


def _inputs_by_setting(inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns an artifact's inputs by dotted key, under the names of their settings where they have any."""
    flat = {key.removeprefix("checkpoint."): value for key, value in flatten(inputs).items()}
    return {_SETTING_NAMES.get(key, key): value for key, value in flat.items() if not key.startswith(_DERIVED_PREFIX)}


def _changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Returns the keys whose values differ, including those that `new` omits since they are back at their defaults.

    A key is left out if `new` has a plain value in place of its whole section.
    """
    omitted = [key for key in old if key not in new and key.rpartition(".")[0] not in new]
    return [key for key in (*new, *omitted) if old.get(key) != new.get(key)]
