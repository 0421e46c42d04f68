"""Divides a deployment's ranks over nodes as vLLM can, and gives each node its flags.

A deployment is all tp × pp × dp ranks, behind the one API server on node 0.
"""

from typing import NamedTuple

from pipeline.backends.vllm.arguments import Flags
from pipeline.models.sizes import has_experts
from pipeline.spec.model import Layout
from pipeline.spec.plan import Plan


class Master(NamedTuple):
    """Where the other nodes reach node 0. The default ports are vLLM's own."""

    address: str
    port: int = 29501  # torch.distributed's store
    rpc_port: int = 29550  # the handshake of the replicas on other nodes


def node_sizes(layout: Layout, replicas: int, *, is_moe: bool) -> list[int]:
    """Returns every number of ranks that each node can have, the best first.

    All nodes have the same number, which is some whole replicas or an equal part of one. Sizes that keep each
    tensor-parallel group on one node come first, and then those that need the fewest nodes.
    """
    world_size = layout.world_size
    sizes = [count * world_size for count in range(1, replicas + 1) if replicas % count == 0]
    # A dense model's replicas each make a process group, and vLLM gives all those that span nodes the same port.
    if is_moe or replicas == 1:
        sizes += [size for size in range(1, world_size) if world_size % size == 0]
    return sorted(sizes, key=lambda size: (size % layout.tp > 0, -size))


def ranks_per_node(plan: Plan, gpus_per_host: int) -> int | None:
    """Returns the ranks on each node if a host has this many GPUs, or None if vLLM cannot start the plan there."""
    sizes = node_sizes(plan.engine.parallel, plan.replicas, is_moe=has_experts(plan.engine.model))
    return next((size for size in sizes if size <= gpus_per_host), None)


def count_nodes(plan: Plan, gpus_per_host: int) -> int | None:
    """Returns the nodes that the plan takes if a host has this many GPUs, or None if vLLM cannot start it there."""
    size = ranks_per_node(plan, gpus_per_host)
    return plan.total_ranks // size if size else None


def node_flags(plan: Plan, num_nodes: int, node_rank: int | str, master: Master) -> Flags:
    """Returns the flags that one node adds to `engine_flags`. A single node adds none.

    Every node but 0 is headless. For those, `node_rank` may be text that a shell or Kubernetes expands.
    """
    if num_nodes == 1:
        return {}
    flags: Flags = {
        "nnodes": num_nodes,
        "node-rank": node_rank,
        "master-addr": master.address,
        "master-port": master.port,
    }
    # vLLM infers each node's replicas from its rank. With --data-parallel-start-rank, it would expect a load balancer.
    if plan.replicas > 1:
        flags["data-parallel-rpc-port"] = master.rpc_port
    if node_rank != 0:
        flags["headless"] = True
    return flags
