"""Lets a run's workers, one on each host, agree on the addresses and ports by which vLLM's nodes meet."""

import os
import socket
from typing import NamedTuple

from pipeline.backends.vllm.arguments import Flags
from pipeline.backends.vllm.nodes import Master, node_flags
from pipeline.errors import Failed
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.system.network import address_towards, free_ports, interface_with

_LOOPBACK = "127.0.0.1"


class NodeOptions(NamedTuple):
    """What one node's `vllm serve` is given beyond the Plan's flags and environment."""

    flags: Flags
    env: dict[str, str]


def uses_network(plan: Plan) -> bool:
    """Returns whether vLLM's nodes are on several machines."""
    return bool(plan.launch.address) and plan.launch.ranks_per_host < plan.total_ranks


def meet_other_nodes(plan: Plan, world: World) -> NodeOptions:
    """Returns this node's options. Every worker must call this. Raises Failed if a host has no route to the others."""
    if world.size == 1:
        return NodeOptions({}, {})

    address = _LOOPBACK
    env = {}
    if uses_network(plan):
        address = _own_address(plan, world)
        env = _network_env(address)

    master = None
    if world.rank == 0:  # vLLM's default ports would clash with another run's on this host
        master = Master(address, *free_ports(address, 2))
    master = world.broadcast(master)
    return NodeOptions(node_flags(plan, world.size, world.rank, master), env)


def _own_address(plan: Plan, world: World) -> str:
    """Returns this host's address on the network that leads to the others. Raises Failed if there is none."""
    hostnames = world.gather_everywhere(socket.gethostname())  # the plan's names may be known only to ssh
    address, _ = address_towards([*plan.launch.peers, *hostnames])
    if not address:
        raise Failed(
            "it has no route to the other hosts by their names, so vLLM has no address to listen on. "
            "Set launch.address to the driver's address on their network."
        )
    return address


def _network_env(address: str) -> dict[str, str]:
    """Returns the variables that have vLLM and gloo listen on this address.

    NCCL chooses for itself, since it prefers a fast network to the one that the hosts' names lead to.
    """
    env = {"VLLM_HOST_IP": address}
    interface = interface_with(address)
    if interface and "GLOO_SOCKET_IFNAME" not in os.environ:
        env["GLOO_SOCKET_IFNAME"] = interface
    return env
