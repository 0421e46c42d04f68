"""Makes the Plan that `plan` shows and a run follows, in five steps: model, hardware, workload, engine and stages.

Each step adds its problems to one `Findings`, so that a refusal can list all of them at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from pipeline.backends import fixed_settings, get_backend
from pipeline.config import Config, settings_of
from pipeline.errors import Fix, Problem, Refused, cite, join_sentences
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks import plan_checks
from pipeline.evaluation.checks.speed import plan_scenario
from pipeline.forecast.other_backends import fewer_gpus_notes
from pipeline.models.summary import summarize_sizes
from pipeline.planning.deployment import ResolvedEngine, plan_engine
from pipeline.planning.generation import needs_whole_answers
from pipeline.planning.hardware import ResolvedHardware, first_local_gpu, plan_hardware
from pipeline.planning.model import ResolvedModel, plan_model, with_folder_settings
from pipeline.planning.server_length import ServerPurpose
from pipeline.planning.stages import ResolvedStages, plan_stages
from pipeline.planning.workload import ResolvedWorkload, plan_workload, secret_problem
from pipeline.redaction import keys_broken_by_masking
from pipeline.requests.workload import read_given_prompts
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.plan import PLAN_VERSION, STAGES, Findings, Obstacle, Plan, Speculation, Stage
from pipeline.spec.work import GivenPrompts
from pipeline.store.files import absolute

# A rule that suggests one of these cannot know which other rules would then apply, so its fix is planned first.
_KEYS_TO_VERIFY = {"backend", "dtype"}
_PATH_KEYS = ("output_dir", "cache_dir", "engine", "speculate.engine", "prompts.file", "evaluate.text")


@dataclass(frozen=True)
class _Purpose:
    """What a plan is made for."""

    until: Stage | None  # the last stage that the command executes. None plans all four, and executes none
    with_prompts: bool
    server: ServerPurpose | None = None
    is_trial: bool = False  # a trial only tries other settings, so what this machine lacks refuses nothing


_TRIAL = _Purpose(until=None, with_prompts=False, is_trial=True)


def make_plan(
    config: Config, until: Stage | None, *, with_prompts: bool = True, server: ServerPurpose | None = None
) -> Plan:
    """Returns the Plan, with everything resolved and checked up to the stage `until`.

    With `until=None`, all four stages are planned for a command that executes none. Raises Refused with every problem
    that was found.
    """
    try:
        plan = _decide(config, _Purpose(until, with_prompts, server))
    except Refused as refusal:
        problems = [_keep_working_fixes(config, problem, refusal.details) for problem in refusal.details]
        raise Refused(*problems) from None

    def replan(changes: Mapping[str, str]) -> Plan:
        return _decide(config.with_values(changes), _TRIAL)

    return replace(plan, notes=(*plan.notes, *fewer_gpus_notes(plan, config.settings, replan)))


def _decide(config: Config, purpose: _Purpose) -> Plan:
    """Returns the Plan that the five steps give. Raises Refused with every problem that they found."""
    findings = Findings()
    findings.notes += config.notes
    findings.add(*(secret_problem(config, key) for key in keys_broken_by_masking(config.values)))

    given_prompts = GivenPrompts("", [])
    if purpose.with_prompts:
        with findings.gather():
            given_prompts = read_given_prompts(config)

    with findings.stop_if_refused():
        model = plan_model(config, findings)
        config = with_folder_settings(config, model)
        hardware = plan_hardware(config, model, findings)
    workload = plan_workload(config, model, hardware, given_prompts, findings, for_server=bool(purpose.server))
    engine = plan_engine(
        model, hardware, workload, findings, until=purpose.until, is_trial=purpose.is_trial, server=purpose.server
    )
    evaluation = _plan_evaluation(model, workload, engine, findings)
    stages = plan_stages(model, engine, evaluation, findings, last_stage=purpose.until or STAGES[-1])

    if engine.launch.job:  # only the job's node can say what the later stages lack
        findings.obstacles = [(stage, problem) for stage, problem in findings.obstacles if stage == "convert"]
    required = _stages_that_must_work_here(purpose, model, hardware)
    findings.add(*(problem for stage, problem in findings.obstacles if stage in required))
    if purpose.is_trial:
        findings.add(*findings.doubts)
    findings.check()
    return _assemble(model, hardware, workload, engine, evaluation, stages, findings)


def _plan_evaluation(
    model: ResolvedModel, workload: ResolvedWorkload, engine: ResolvedEngine, findings: Findings
) -> EvaluationPlan:
    """Returns the checks that the evaluate stage makes."""
    gpu = first_local_gpu(engine.device, engine.launch)
    context = CheckPlanContext(
        engine.config, model.model, engine.spec, workload.prompts, findings, engine.device, gpu, workload.summary.date
    )
    evaluation = plan_checks(context)
    if engine.sizing:  # a layout that was chosen for an impossible load is wrong on any machine and at any stage
        with findings.gather():
            plan_scenario(context)
    return evaluation


def _stages_that_must_work_here(purpose: _Purpose, model: ResolvedModel, hardware: ResolvedHardware) -> Sequence[Stage]:
    """Returns the stages whose obstacles refuse the plan. Obstacles to other stages are only listed in the Plan."""
    if purpose.until:
        return STAGES[: STAGES.index(purpose.until) + 1]
    is_for_another_machine = hardware.device.declared and hardware.device.is_gpu
    if purpose.is_trial or is_for_another_machine or model.model.weights == UNAVAILABLE_WEIGHTS:
        return ()
    return STAGES


def _assemble(
    model: ResolvedModel,
    hardware: ResolvedHardware,
    workload: ResolvedWorkload,
    engine: ResolvedEngine,
    evaluation: EvaluationPlan,
    stages: ResolvedStages,
    findings: Findings,
) -> Plan:
    """Returns the Plan that holds the steps' results, with a forecast of its speed."""
    settings = engine.config.settings
    forecast = engine.forecast()  # first, since it adds to the forecaster's notes
    obstacles = sorted(findings.obstacles, key=lambda obstacle: STAGES.index(obstacle[0]))
    speculation = None
    if settings.speculate.name != "off":
        speculation = Speculation(settings.speculate.max_guesses, stages.draft)

    plan = Plan(
        format_version=PLAN_VERSION,
        source=model.model.source,
        engine=engine.spec,
        stages=stages.stages,
        ranks=engine.ranks(),
        device=engine.device,
        launch=engine.launch,
        workload=workload.summary,
        generation=settings.generation,
        evaluation=evaluation,
        notes=(*findings.notes, *engine.demand.forecaster.notes),
        obstacles=tuple(Obstacle(stage, problem.sentence()) for stage, problem in obstacles),
        output_dir=str(stages.output_dir),
        cache_dir=str(stages.cache_dir),
        settings=_resolved_settings(model, workload, engine, evaluation),
        forecast=forecast,
        sizing=engine.sizing,
        replicas=engine.deployment.replicas,
        speculation=speculation,
        prefix_reuse=engine.prefix_reuse,
        needs_whole_answers=needs_whole_answers(engine.config),
        reasons_before_schema=workload.reasons_before_schema,
        kv_cache_tokens=engine.kv_cache_tokens,
        sampler_version=hardware.backend.runner.sampler_version,
        sizes=summarize_sizes(engine.spec),
        prompts=workload.prompts,
        tokenizer_files=model.model.tokenizer_files,
    )
    plan = replace(plan, kv_capacity_tokens=hardware.backend.runner.kv_capacity_tokens(plan))
    server = hardware.backend.exporter.server
    if server:
        return replace(plan, commands={server.name: server.command(plan)})
    standalone = hardware.backend.exporter.standalone
    if not standalone:
        return plan
    return replace(plan, commands=standalone.commands(plan.engine, plan.source, settings_of(plan)))


def _resolved_settings(
    model: ResolvedModel, workload: ResolvedWorkload, engine: ResolvedEngine, evaluation: EvaluationPlan
) -> dict[str, Any]:
    """Returns the settings by dotted key, as a record keeps them: with what was resolved, and with absolute paths."""
    source = model.model.source
    resolved = {**engine.config.values, **fixed_settings(engine.spec)}
    resolved |= get_backend(engine.spec.backend).recorded_settings(engine.config.settings)
    resolved |= {
        "model.source": source.name,
        "model.revision": source.revision,
        "model.adapter": source.adapter,
        "launch.threads": "auto" if engine.launch.share_cores else engine.launch.threads,
        "prompts.date": workload.summary.date,
    }
    if evaluation.baseline:
        resolved["evaluate.baseline"] = evaluation.baseline.path
    if evaluation.scores:
        resolved["evaluate.scorers"] = evaluation.scores.scorers
    if engine.draft:
        resolved |= engine.draft.resolved_settings
    for key in _PATH_KEYS:
        if resolved[key] not in (None, "-"):
            resolved[key] = str(absolute(resolved[key]))
    return resolved


def _keep_working_fixes(config: Config, problem: Problem, all_problems: Sequence[Problem]) -> Problem:
    """Returns the problem without the fixes that would bring a new problem of their own.

    If no fix is left, the problem gets advice in their place.
    """
    if not problem.fixes:
        return problem

    other_causes = {other.cause for other in all_problems if other is not problem}
    outcomes = [(fix, _new_problems_with(config, fix, other_causes)) for fix in problem.fixes]
    working = [fix for fix, new_problems in outcomes if not new_problems]
    if working:
        return problem._replace(fixes=working)

    for fix, new_problems in outcomes:
        # Where only the hardware is too small or too old, that backend is still the one to use.
        only_hardware_falls_short = problem.limit is None and all(new.limit for new in new_problems)
        if "backend" in fix and only_hardware_falls_short:
            lead_in = f"With {cite('backend', fix['backend'])} only the hardware falls short"
            advice = join_sentences(problem.advice, lead_in, *(new.sentence() for new in new_problems))
            return problem._replace(fixes=(), advice=advice)
    return problem._replace(fixes=(), advice=problem.advice or "Choose another model, or other hardware")


def _new_problems_with(config: Config, fix: Fix, known_causes: set[str]) -> list[Problem]:
    """Returns the problems of a trial plan with this fix, except those whose causes are in `known_causes`.

    Only a fix that changes the backend or the dtype is tried. Any other gives an empty list.
    """
    if not _KEYS_TO_VERIFY & fix.keys():
        return []
    overrides = [cite(key, value) for key, value in fix.items()]
    try:
        _decide(config.with_overrides(overrides), _TRIAL)
    except Refused as refusal:
        return [problem for problem in refusal.details if problem.cause not in known_causes]
    return []
