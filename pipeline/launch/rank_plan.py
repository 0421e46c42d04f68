"""Reduces a plan to what a rank needs to load its engine. Runs whose reduced plans are equal can use the same rank."""

import msgspec
from msgspec.structs import replace

from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.plan import Plan, Stage, StagePlan, Workload
from pipeline.spec.work import Generation

_WORKLOAD_SECTIONS = ("prompts", "generation", "evaluate", "select", "serve", "track", "name", "tags")


def without_workload(plan: Plan) -> Plan:
    """Returns the plan without what differs between runs of one engine. Work reaches a rank as requests.

    The prompts, generation settings, checks, notes, forecast and tokenizer files are dropped. Of the stages, only the
    engine's key and path stay.
    """
    speculation = plan.speculation
    if speculation and speculation.draft:
        draft = replace(speculation.draft, stages=_only_engine_location(speculation.draft.stages))
        speculation = replace(speculation, draft=draft)

    settings = {key: value for key, value in plan.settings.items() if key.partition(".")[0] not in _WORKLOAD_SECTIONS}
    return replace(
        plan,
        stages=_only_engine_location(plan.stages),
        speculation=speculation,
        settings=settings,
        workload=Workload(origin="", count=0, longest=None, chat=False),
        generation=Generation(),
        expects_grammars=plan.expects_grammars or bool(plan.generation.json_schema),
        evaluation=EvaluationPlan(),
        notes=(),
        obstacles=(),
        forecast=None,
        sizing=None,
        prompts=(),
        tokenizer_files={},
    )


def _only_engine_location(stages: dict[Stage, StagePlan]) -> dict[Stage, StagePlan]:
    """Returns only the build stage's key and path, which are the same whether the engine is built or reused."""
    build = stages["build"]
    return {"build": StagePlan("reuse", key=build.key, path=build.path)}


def encode_for_preload(plan: Plan) -> bytes | None:
    """Returns the reduced plan as JSON if its rank may be preloaded, or else None.

    Only a single rank of a built engine, on this machine's CPU, may be preloaded: a wrong preload must not take a GPU's
    memory, or leave MPI's files.
    """
    launch = plan.launch
    is_local = not (launch.hosts or launch.job or launch.share_cores)
    if plan.total_ranks > 1 or not is_local or plan.device.is_gpu or not plan.stages["build"].path:
        return None
    return msgspec.json.encode(without_workload(plan))
