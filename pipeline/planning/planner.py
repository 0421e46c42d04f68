"""The one function through which `plan` and a real run both decide."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.evaluation.checks.agreement import plan_evaluation, sequence_needed
from pipeline.launch.planning import plan_launch
from pipeline.models.resolve import UNAVAILABLE, Model, resolve_model
from pipeline.planning import memory, reuse, rules
from pipeline.planning.backends import rules_of
from pipeline.planning.disk import check_disk
from pipeline.planning.engine import engine_maker
from pipeline.planning.given_engine import GivenEngine, engine_settings, open_engine
from pipeline.planning.hardware import check_devices, resolve_hardware
from pipeline.requests.limits import Promises, resolve_limits
from pipeline.requests.workload import encode_workload, read_contents
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.backends import BACKENDS
from pipeline.spec.evaluation import Evaluation
from pipeline.spec.findings import Findings
from pipeline.spec.launch import Launch
from pipeline.spec.model import Layout
from pipeline.spec.plan import PLAN_VERSION, STAGES, Plan, Stage, StagePlan, Workload
from pipeline.spec.work import Chat, Prompt
from pipeline.store.cache import Entry
from pipeline.store.files import absolute


def make_plan(config: Config, until: Stage | None, *, with_prompts: bool = True) -> Plan:
    """Resolves and checks everything up to the stage `until`. None plans all four without executing any."""
    settings, findings = config.settings, Findings()
    origin, contents = "", list[str | Chat]()
    if with_prompts:
        with findings.gather():
            origin, contents = read_contents(config)
    try:
        given = open_engine(config, settings.engine, findings) if settings.engine else None
        as_published = settings.backend.name in BACKENDS and not BACKENDS[settings.backend.name].builds
        model = given.model if given else resolve_model(settings.model, findings, quantized=as_published)
        backend, device = resolve_hardware(config, given.spec if given else None, findings)
    except Refused as refusal:
        findings.add(*refusal.problems)
        raise findings.refusal() from None

    if given:
        promises = Promises.built(given.spec.limits, model.spec, foreign=not given.key)
    else:
        promises = Promises.stated(config, model.spec)
    workload, prompts = Workload(origin, len(contents), None, False), tuple[Prompt, ...]()
    if not given:
        rules_of(backend).check_layout(config, model.spec, findings)
    with findings.gather():
        promises.check()
    with findings.gather():
        promises.check_beams(settings.generation)
    with findings.gather():
        rules.check_generation(settings.generation, model.spec)
    if contents:
        with findings.gather():
            room = promises.room(settings.generation.max_new_tokens)
            workload, prompts = encode_workload(config, origin, contents, model, room, findings)
    rules.note_idle_settings(config, findings)

    layout = given.spec.parallel if given else settings.parallel
    if BACKENDS[backend].starts_ranks:
        launch = replace(plan_launch(config, backend, Layout(), device, findings), ranks_per_host=layout.world_size)
    else:
        launch = plan_launch(config, backend, layout, device, findings)
    device = replace(device, ranks=launch.ranks_per_host)
    engine_with = engine_maker(config, backend, model, device, findings) if not given else lambda _: given.spec
    longest = max((len(prompt.token_ids) for prompt in prompts), default=1)
    needed = max(longest + settings.generation.max_new_tokens, sequence_needed(config))
    if not given and (settings.parallel.tp > model.spec.num_heads or settings.parallel.pp > model.spec.num_layers):
        raise findings.refusal()
    engine = engine_with(
        resolve_limits(promises, settings.generation, needed, lambda limits: memory.fits(engine_with(limits), device))
    )
    if not memory.fits(engine, device):
        shortage = memory.explain_shortage(engine, device, needed)
        findings.add(shortage) if device.declared else findings.obstruct("run", shortage)

    output_dir, cache_dir = absolute(settings.output_dir), absolute(settings.cache_dir)
    check_devices(config, engine, device, launch, findings)
    rules_of(backend).check(config, engine, device, findings)
    with findings.gather():
        rules_of(backend).check_generation(settings.generation, engine)
    evaluation = plan_evaluation(config, model, engine, prompts, findings)
    stages = _plan_stages(engine, given, cache_dir, evaluation, until or STAGES[-1])
    with findings.gather():
        rules.check_writable("output_dir", output_dir)
    if any(stage.action == "build" for stage in stages.values()):
        with findings.gather():
            rules.check_writable("cache_dir", cache_dir)
        check_disk(model, engine, stages, cache_dir, findings)
    if launch.job:  # what this machine lacks for the later stages is for the job's node to say
        findings.obstacles = [obstacle for obstacle in findings.obstacles if obstacle.stage == "convert"]

    # A plan for another machine's GPU, or for a model that is out of reach, only lists what is in the way here.
    if until or not (model.weights == UNAVAILABLE or (device.declared and device.is_gpu)):
        reached = STAGES[: STAGES.index(until) + 1] if until else STAGES
        findings.add(*(obstacle.problem for obstacle in findings.obstacles if obstacle.stage in reached))
    findings.check()
    resolved = _resolved(config, model, engine, launch, evaluation)
    return Plan(
        format_version=PLAN_VERSION,
        source=model.source,
        engine=engine,
        stages=stages,
        ranks=memory.forecast(engine),
        device=device,
        launch=launch,
        workload=workload,
        generation=settings.generation,
        evaluation=evaluation,
        notes=tuple(findings.notes),
        obstacles=tuple(sorted(findings.obstacles, key=lambda obstacle: STAGES.index(obstacle.stage))),
        output_dir=str(output_dir),
        cache_dir=str(cache_dir),
        settings=resolved,
        commands=rules_of(backend).commands(engine, model.source, resolved),
        prompts=prompts,
        tokenizer_files=model.tokenizer_files,
    )


def _plan_stages(
    engine: EngineSpec, given: GivenEngine | None, cache_dir: Path, evaluation: Evaluation, until: Stage
) -> dict[Stage, StagePlan]:
    if given:
        convert = StagePlan("skip", "an engine was given")
        build = StagePlan("skip", "an engine was given", given.key, str(given.path))
    elif not BACKENDS[engine.backend].builds:
        convert = build = StagePlan("skip", f"it is not needed: {engine.backend} reads the published folder")
    else:
        source = Entry(cache_dir, "checkpoint", engine.checkpoint)
        convert, build = reuse.decide(source), reuse.decide(Entry(cache_dir, "engine", engine))
        if build.action == "reuse" and until != "convert" and not source.path.exists():
            convert = StagePlan("skip", "the engine is cached")
    evaluate = StagePlan("run") if evaluation.has_checks else StagePlan("skip", "no check is to be made")
    planned = dict(zip(STAGES, (convert, build, StagePlan("run"), evaluate), strict=True))
    return planned | {later: StagePlan("skip", "not asked for") for later in STAGES[STAGES.index(until) + 1 :]}


def _resolved(
    config: Config, model: Model, engine: EngineSpec, launch: Launch, evaluation: Evaluation
) -> dict[str, Any]:
    resolved = config.values | engine_settings(engine)
    resolved |= {
        "model.source": model.source.name,
        "model.revision": model.source.revision,
        "model.adapter": model.source.adapter,
        "launch.threads": "auto" if launch.share_cores else launch.threads,
    }
    if evaluation.baseline:
        resolved["evaluate.baseline"] = evaluation.baseline.path
    for key in ("output_dir", "cache_dir", "engine", "prompts.file", "evaluate.text"):
        if resolved[key] not in (None, "-"):
            resolved[key] = str(absolute(resolved[key]))
    return resolved
