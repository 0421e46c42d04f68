"""The one function through which `plan` and a real run both decide."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.backends import Backend, all_backends, auto_backends, backend, readers_of
from pipeline.config import Config, settings_of
from pipeline.config.schema import BackendSettings
from pipeline.errors import Fix, Problem, Refused, cite
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks import plan_checks, required_seq_len
from pipeline.evaluation.checks.baseline.baseline_run import find_baseline
from pipeline.evaluation.checks.speed import plan_scenario
from pipeline.forecast import Deployment, Forecaster
from pipeline.forecast.other_backends import fewer_gpus_notes
from pipeline.launch.planning import plan_launch
from pipeline.models.fields import Unconvertible
from pipeline.models.resolve import Model
from pipeline.planning import fit, kv_cache
from pipeline.planning import stages as reuse
from pipeline.planning.candidates import with_layout, with_more_gpus
from pipeline.planning.demand import Demand
from pipeline.planning.disk import Build, check_disk, check_writable
from pipeline.planning.engine import USUAL_BATCH, engine_maker, packing_notes
from pipeline.planning.generation import follow_generation_config, needs_whole_answers, with_room_for_schema
from pipeline.planning.given_engine import GivenEngine, open_engine
from pipeline.planning.hardware import check_devices, gpu_here, resolve_hardware
from pipeline.planning.model import resolve_once
from pipeline.planning.sizing import Search
from pipeline.planning.speculation import (
    Drafting,
    check_draft,
    check_exactness,
    of_the_draft,
    plan_drafting,
    reuses_prefixes,
)
from pipeline.redaction import MASK, keys_broken_by_masking
from pipeline.requests.limits import FixedLimits
from pipeline.requests.notes import setting_notes
from pipeline.requests.template_checks import check_chat_settings
from pipeline.requests.validator import Validator
from pipeline.requests.workload import encode_workload, read_given_prompts
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS, EngineSpec, Limits
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.launch import Launch
from pipeline.spec.model import Layout
from pipeline.spec.plan import (
    PLAN_VERSION,
    STAGES,
    DraftPlan,
    Findings,
    Obstacle,
    Plan,
    Speculation,
    Stage,
    StagePlan,
    Workload,
)
from pipeline.spec.work import GivenPrompts, Prompt
from pipeline.store.cache import CacheEntry
from pipeline.store.files import absolute

_FAR_REACHING = {"backend", "dtype"}  # a rule that suggests one of these cannot know the rules that would then apply


def make_plan(config: Config, until: Stage | None, *, with_prompts: bool = True, for_server: bool = False) -> Plan:
    """Resolves and checks everything up to the stage `until`. None plans all four without executing any."""
    try:
        plan = _decide(config, until, with_prompts=with_prompts, for_server=for_server)
    except Refused as refusal:
        raise Refused(*(_with_working_fixes(config, problem, refusal.details) for problem in refusal.details)) from None

    def replan(changes: Mapping[str, str]) -> Plan:
        return _decide(config.with_values(changes), None, with_prompts=False, here=False)

    return replace(plan, notes=(*plan.notes, *fewer_gpus_notes(plan, config.settings, replan)))


def _with_working_fixes(config: Config, problem: Problem, known: Sequence[Problem]) -> Problem:
    """Another backend or dtype is offered only if its own plan has no problem but the others that are known."""

    def obstacles(fix: Fix) -> list[Problem]:
        try:
            if _FAR_REACHING & fix.keys():
                _decide(
                    config.with_overrides([cite(*each) for each in fix.items()]), None, with_prompts=False, here=False
                )
        except Refused as refusal:
            others = {each.cause for each in known if each is not problem}
            return [each for each in refusal.details if each.cause not in others]
        return []

    if not problem.fixes:
        return problem
    tried = [(fix, obstacles(fix)) for fix in problem.fixes]
    if fixes := [fix for fix, left in tried if not left]:
        return problem._replace(fixes=fixes)
    for fix, left in tried:
        # Where only the hardware is too small or too old, that backend is still the way.
        if "backend" in fix and problem.limit is None and all(each.limit for each in left):
            there = " ".join(each.sentence() for each in left).removesuffix(".")
            instead = f"With {cite('backend', fix['backend'])} only the hardware falls short. {there}"
            return problem._replace(fixes=(), advice=". ".join(filter(None, [problem.advice, instead])))
    return problem._replace(fixes=(), advice=problem.advice or "Choose another model, or other hardware")


def _decide(
    config: Config, until: Stage | None, *, with_prompts: bool, here: bool = True, for_server: bool = False
) -> Plan:
    """Unless it is for `here`, what this machine lacks refuses nothing."""
    settings, findings = config.settings, Findings()
    findings.notes += config.notes
    findings.add(*(_holds_a_secret(config, key) for key in keys_broken_by_masking(config.values)))
    asked = GivenPrompts("", [])
    if with_prompts:
        with findings.gather():
            asked = read_given_prompts(config)
    try:
        given = open_engine(config, settings.engine, findings) if settings.engine else None
        model = given.model if given else _resolve_model(config, findings)
        chosen, device = resolve_hardware(config, given.spec if given else None, findings)
        if not (given or settings.parallel.is_auto):  # the search passes over what the backend refuses
            chosen.check_layout(config, model.spec, findings)
    except Refused as refusal:
        findings.add(*refusal.details)
        raise findings.refusal() from None

    config = follow_generation_config(config, model, findings, for_server=for_server)
    settings = config.settings
    fixed = (
        FixedLimits.from_engine(given.spec, foreign=not given.key) if given else FixedLimits.stated(config, model.spec)
    )
    validator = Validator(chosen, fixed, model.tokenizer, model.end_token_ids, sm=device.sm)
    workload, prompts = Workload(asked.origin, len(asked.prompts), None, False), tuple[Prompt, ...]()
    findings.add(*fixed.problems())
    with findings.gather():
        validator.generation(settings.generation)
    with findings.gather():
        validator.check_template_args(settings.prompts)
    with findings.gather():
        check_chat_settings(config, model.tokenizer)
    if asked.prompts:
        with findings.gather():
            baseline = find_baseline(settings)
            workload, prompts = encode_workload(config, asked, model, validator, findings, baseline)
    if not for_server:
        config = with_room_for_schema(config, fixed, prompts)
        settings = config.settings
    findings.notes += [*setting_notes(config, model), *_unread_settings(config, chosen)]
    if settings.track.name == "none":
        findings.notes += config.unused_setting_notes(
            "without track=mlflow", "track.uri", "track.experiment", "track.answers"
        )
    if "options" in chosen.reads and MASK in str(settings.backend.options):
        findings.add(_holds_a_secret(config, "backend.options"))

    longest = max((len(prompt.token_ids) for prompt in prompts), default=1)
    needed = max(longest + settings.generation.max_new_tokens, required_seq_len(settings))
    drafting = None
    with findings.gather():
        drafting = plan_drafting(config, chosen, model, given, device, findings)
    forecaster = Forecaster(config, is_wanted=here and until in (None, "evaluate"))
    usual = chosen.usual_gpu_batch if device.is_gpu else USUAL_BATCH
    demand, sizing = Demand(settings, fixed, prompts, workload.count, needed, forecaster, drafting, usual), None
    if settings.parallel.is_auto:
        with findings.gather():
            search = Search(config, chosen, model, device, demand, given.spec if given else None)
            sizing = search.choose(findings) if here else search.choose_quickly(findings)
        if not sizing:
            raise findings.refusal()
        config = with_layout(config, Layout(sizing.chosen.tp, sizing.chosen.pp), sizing.chosen.dp)
        settings = config.settings

    layout, replicas = given.spec.parallel if given else settings.parallel.layout, settings.parallel.replicas
    launch = plan_launch(config, chosen, layout, device, findings)
    device = replace(device, ranks=launch.ranks_per_host)
    engine_with = (lambda _: given.spec) if given else engine_maker(config, chosen, model, device, findings)
    if not given and (layout.tp > model.spec.num_heads or layout.pp > model.spec.num_layers):
        raise findings.refusal()

    def deployed(limits: Limits) -> Deployment:
        engine = engine_with(limits)
        return demand.deployment(engine, device, replicas, launch.threads, demand.needed(engine, device))

    deployment = deployed(demand.limits(deployed, lambda limits: demand.fullness(engine_with(limits), device)))
    engine = deployment.engine
    check_devices(config, engine, device, launch, findings)
    chosen.check(config, engine, device, findings)
    findings.notes += packing_notes(engine, chosen, model, device)
    budget = kv_cache.PoolBudget.of(engine, device, demand.needed(engine, device))
    pool = kv_cache.plan_kv_cache(config, engine, budget, launch, findings, runs=until in ("run", "evaluate"))
    check_exactness(config, engine, findings)
    prefix_reuse = reuses_prefixes(config, chosen, device, findings)

    planning = CheckPlanContext(config, model, engine, prompts, findings, device, gpu_here(device, launch))
    evaluation = plan_checks(planning)
    if sizing:  # a layout is no answer to a load that cannot be offered, on any machine and at any stage
        with findings.gather():
            plan_scenario(planning)
    output_dir, cache_dir = absolute(settings.output_dir), absolute(settings.cache_dir)
    stages = _plan_stages(engine, given, cache_dir, evaluation, until or STAGES[-1])
    draft, builds = None, [Build("engine", model, engine, stages)]
    if drafting:
        check_draft(config, drafting, engine, device, findings)
        draft = _plan_draft(drafting, engine, cache_dir, until or STAGES[-1])
        builds.append(Build("draft", drafting.model, draft.engine, draft.stages))
        short = fit.host_shortage(draft.engine, device, draft.stages["build"].host_memory)
        findings.add_obstacles("build", *map(of_the_draft, short))
    _check_memory(config, model, deployment, demand, stages["build"], findings)
    findings.add_obstacles("build", *fit.host_shortage(engine, device, stages["build"].host_memory))
    with findings.gather():
        check_writable("output_dir", output_dir)
    if any(stage.action == "build" for each in builds for stage in each.stages.values()):
        with findings.gather():
            check_writable("cache_dir", cache_dir)
    check_disk(builds, cache_dir, findings)

    # What this machine lacks for a job's later stages is for the job's node to say.
    obstacles = [(stage, problem) for stage, problem in findings.obstacles if stage == "convert" or not launch.job]
    # A plan for another machine's GPU, or for a model that is out of reach, only lists what is in the way here.
    if until or (here and model.weights != UNAVAILABLE_WEIGHTS and not (device.declared and device.is_gpu)):
        reached = STAGES[: STAGES.index(until) + 1] if until else STAGES
        findings.add(*(problem for stage, problem in obstacles if stage in reached))
    findings.check()
    forecast = demand.forecast(deployment._replace(kv_cache_tokens=pool))
    found = {"prompts.date": workload.date, **(drafting.resolved if drafting else {})}
    plan = Plan(
        format_version=PLAN_VERSION,
        source=model.source,
        engine=engine,
        stages=stages,
        ranks=kv_cache.with_pool(list((drafting or chosen).ranks(engine, device)), engine, pool),
        device=device,
        launch=launch,
        workload=workload,
        generation=settings.generation,
        evaluation=evaluation,
        notes=(*findings.notes, *forecaster.notes),
        obstacles=tuple(Obstacle(at, each.sentence()) for stage in STAGES for at, each in obstacles if at == stage),
        output_dir=str(output_dir),
        cache_dir=str(cache_dir),
        settings=_resolved(config, model, engine, launch, evaluation) | found,
        forecast=forecast,
        sizing=sizing,
        replicas=replicas,
        speculation=None if settings.speculate.name == "off" else Speculation(settings.speculate.max_guesses, draft),
        prefix_reuse=prefix_reuse,
        needs_whole_answers=needs_whole_answers(config),
        kv_cache_tokens=pool,
        sampler_version=chosen.sampler_version,
        prompts=prompts,
        tokenizer_files=model.tokenizer_files,
    )
    return (
        replace(plan, commands=chosen.toolchain.commands(engine, model.source, settings_of(plan)))
        if chosen.toolchain
        else plan
    )


def _check_memory(
    config: Config, model: Model, deployment: Deployment, demand: Demand, build: StagePlan, findings: Findings
) -> None:
    """Checks that the engine fits its device, with the smallest KV cache that it can have."""
    engine, device, drafting = deployment.engine, deployment.device, demand.drafting
    shortage = None
    if demand.fullness(engine, device) > 1:
        shortage = (drafting.shortage if drafting else fit.shortage)(engine, device, demand.seq_len)
        shortage = with_more_gpus(shortage, config, model, engine, device, demand)
    elif build.key and build.action != "build":
        shortage = fit.measured_memory_problem(engine, Path(str(build.path)), device, demand.seq_len)
    if not shortage:
        return
    if not device.declared:
        findings.add_obstacles("run", shortage)
        return
    if model.packing and backend(engine.backend).builds and device.is_gpu:  # others may hold the levels in less
        others = [*readers_of(model), *auto_backends(on_gpu=True)]
        fixes = [{"backend": each.name} for each in others if each.name != engine.backend]
        shortage = shortage._replace(fixes=[*shortage.fixes, *fixes])
    findings.add(shortage)


def _holds_a_secret(config: Config, key: str) -> Problem:
    advice = "Remove it, and export the secret in the environment, which the ranks inherit"
    return config.problem(key, "holds a secret, which would be stored in the record", advice=advice)


def _resolve_model(config: Config, findings: Findings) -> Model:
    name = config.settings.backend.name
    try:
        return resolve_once(config, config.settings.model, findings, converted=name == "auto" or backend(name).builds)
    except Unconvertible as refusal:
        readers = _readers(config)
        if not readers:
            raise
        also = f". backend={' or '.join(readers)} reads such a folder itself"
        fixes = [{"backend": reader} for reader in readers]
        raise Refused(
            *(each._replace(cause=each.cause.rstrip(".") + also, fixes=fixes) for each in refusal.details)
        ) from None


def _readers(config: Config) -> list[str]:
    try:
        model = resolve_once(config, config.settings.model, Findings(), converted=False)
        return [each.name for each in readers_of(model)]
    except Refused:
        return []


def _unread_settings(config: Config, chosen: Backend) -> Iterator[str]:
    """Notes on the keys of the `backend` section that only other backends read."""
    for name in BackendSettings.__struct_fields__:
        if name not in ("name", *chosen.reads) and config.changed(key := f"backend.{name}"):
            readers = " or ".join(other.name for other in all_backends() if name in other.reads)
            yield from config.unused_setting_notes(f"without backend={readers}", key)


def _plan_stages(
    engine: EngineSpec, given: GivenEngine | None, cache_dir: Path, evaluation: EvaluationPlan, until: Stage
) -> dict[Stage, StagePlan]:
    if given:
        convert = StagePlan("skip", "an engine was given")
        build = StagePlan("skip", "an engine was given", given.key, str(given.path))
    elif not backend(engine.backend).builds:
        convert = build = StagePlan("skip", f"it is not needed: {engine.backend} reads the published folder")
    else:
        source = CacheEntry(cache_dir, "checkpoint", engine.checkpoint)
        convert, build = reuse.decide(source), reuse.decide(CacheEntry(cache_dir, "engine", engine))
        if build.action == "reuse" and until != "convert" and not source.path.exists():
            convert = StagePlan("skip", "the engine is cached")
        elif build.action == "build":
            build = replace(build, host_memory=backend(engine.backend).build_memory(engine))
    evaluate = StagePlan("run") if evaluation.conditions else StagePlan("skip", "no check is to be made")
    planned = dict(zip(STAGES, (convert, build, StagePlan("run"), evaluate), strict=True))
    return planned | {later: StagePlan("skip", "not asked for") for later in STAGES[STAGES.index(until) + 1 :]}


def _plan_draft(drafting: Drafting, target: EngineSpec, cache_dir: Path, until: Stage) -> DraftPlan:
    engine = drafting.beside(target)
    stages = _plan_stages(engine, drafting.given, cache_dir, EvaluationPlan(), until)
    return DraftPlan(drafting.model.source, engine, {name: stages[name] for name in STAGES[:2]}, drafting.shares_cache)


def _resolved(
    config: Config, model: Model, engine: EngineSpec, launch: Launch, evaluation: EvaluationPlan
) -> dict[str, Any]:
    resolved = {**config.values, **backend(engine.backend).fixed_settings(engine)}
    resolved |= {
        "model.source": model.source.name,
        "model.revision": model.source.revision,
        "model.adapter": model.source.adapter,
        "launch.threads": "auto" if launch.share_cores else launch.threads,
    }
    if evaluation.baseline:
        resolved["evaluate.baseline"] = evaluation.baseline.path
    for key in ("output_dir", "cache_dir", "engine", "speculate.engine", "prompts.file", "evaluate.text"):
        if resolved[key] not in (None, "-"):
            resolved[key] = str(absolute(resolved[key]))
    return resolved
