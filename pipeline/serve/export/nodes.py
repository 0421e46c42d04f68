"""Decides over how many nodes the export of a backend's own server is spread."""

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.errors import Refused
from pipeline.planning.candidates import USUAL_GPUS_PER_HOST
from pipeline.serve.target import ServeTarget
from pipeline.spec.plan import Plan
from pipeline.text import pluralize

_COUNT_KEY = "hardware.count"


def with_node_size(plan: Plan, target: ServeTarget) -> Plan:
    """Returns the plan with the ranks of each node as `launch.ranks_per_host`.

    Raises Refused if the backend cannot divide the ranks over such nodes.
    """
    capacity = _node_capacity(plan, target)
    runner = get_backend(plan.engine.backend).runner
    size = runner.ranks_per_host(plan.engine.model, plan.engine.parallel, plan.replicas, capacity)
    if size is None:
        sizes = runner.host_sizes(plan.engine.model, plan.engine.parallel, plan.replicas)
        cause = f"gives nodes of {pluralize(capacity, 'GPU')}, over which this layout cannot be divided"
        raise Refused(target.config.problem(_COUNT_KEY, cause, {_COUNT_KEY: min(sizes)}))
    return replace(plan, launch=replace(plan.launch, ranks_per_host=size))


def _node_capacity(plan: Plan, target: ServeTarget) -> int:
    """Returns the most ranks for a node: `hardware.count`, or as many as in a run that spanned hosts, or as planned."""
    count = target.config.settings.hardware.count
    if count != "auto":
        return count

    run_plan = target.run.read_plan() if target.run else None
    if run_plan and run_plan.launch.ranks_per_host < run_plan.total_ranks:
        return run_plan.launch.ranks_per_host
    if plan.device.is_gpu:
        return min(plan.launch.ranks_per_host, max(USUAL_GPUS_PER_HOST, run_plan.total_ranks if run_plan else 0))
    return plan.launch.ranks_per_host
