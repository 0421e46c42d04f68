"""Decides over how many nodes the export of a backend's own server is spread."""

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.errors import Refused
from pipeline.serve.target import ServeTarget
from pipeline.spec.hardware import USUAL_GPUS_PER_HOST
from pipeline.spec.plan import Plan

_NODES_KEY = "launch.nodes"


def with_node_size(plan: Plan, target: ServeTarget) -> Plan:
    """Returns the plan with the ranks of each node as `launch.ranks_per_host`.

    Raises Refused if the backend cannot divide the ranks over `launch.nodes`.
    """
    config = target.config
    runner = get_backend(plan.engine.backend).runner
    sizes = runner.host_sizes(plan.engine.model, plan.engine.parallel, plan.replicas)
    num_nodes = config.settings.launch.nodes
    if num_nodes == "auto":
        capacity = _node_capacity(plan, target)
        size = next((size for size in sizes if size <= capacity), min(sizes))
    else:
        size_by_count = {plan.total_ranks // size: size for size in sizes}
        if num_nodes not in size_by_count:
            fixes = [{_NODES_KEY: count} for count in size_by_count]
            raise Refused(config.problem(_NODES_KEY, f"cannot share these {plan.total_ranks} ranks evenly", *fixes))
        size = size_by_count[num_nodes]

    # The planner notes that a local launch does not read the setting.
    notes = tuple(note for note in plan.notes if not note.startswith(config.cite(_NODES_KEY)))
    return replace(plan, launch=replace(plan.launch, ranks_per_host=size), notes=notes)


def _node_capacity(plan: Plan, target: ServeTarget) -> int:
    """Returns the most ranks for a node: as many as on one of the run's hosts, or as planned, or the usual GPUs."""
    planned = plan.launch.ranks_per_host
    if target.config.stated("hardware.count") or target.config.settings.launch.name != "local":
        return planned
    run_plan = target.run.read_plan() if target.run else None
    if run_plan and run_plan.launch.ranks_per_host < run_plan.total_ranks:
        return run_plan.launch.ranks_per_host
    if plan.device.is_gpu:
        return max(USUAL_GPUS_PER_HOST, run_plan.total_ranks if run_plan else 0)
    return planned
