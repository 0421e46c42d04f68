"""The part of a Plan that a rank loads its engine by. Two runs with the same part need the same rank."""

import msgspec
from msgspec.structs import replace

from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.plan import Plan, Stage, StagePlan, Workload
from pipeline.spec.work import Generation

_WORK = ("prompts", "generation", "evaluate", "select", "serve", "track", "name", "tags")


def without_work(plan: Plan) -> Plan:
    """Work reaches a rank only in requests."""
    if (speculation := plan.speculation) and (draft := speculation.draft):
        speculation = replace(speculation, draft=replace(draft, stages=_built(draft.stages)))
    return replace(
        plan,
        stages=_built(plan.stages),
        speculation=speculation,
        settings={key: value for key, value in plan.settings.items() if key.partition(".")[0] not in _WORK},
        workload=Workload("", 0, None, False),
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


def _built(stages: dict[Stage, StagePlan]) -> dict[Stage, StagePlan]:
    return {"build": StagePlan("reuse", key=stages["build"].key, path=stages["build"].path)}


def for_head_start(plan: Plan) -> bytes | None:
    """Only for one rank on this machine's CPU. A wrong guess must not take a GPU's memory, or leave MPI's files."""
    launch = plan.launch
    alone = plan.total_ranks == 1 and not (launch.hosts or launch.job or launch.share_cores or plan.device.is_gpu)
    return msgspec.json.encode(without_work(plan)) if alone and plan.stages["build"].path else None
