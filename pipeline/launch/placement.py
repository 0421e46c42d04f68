"""Decides which host each rank runs on, and which GPUs each replica takes there."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.spec.launch import Host, Launch, ReplicaLaunch
from pipeline.spec.model import Layout
from pipeline.text import pluralize

RanksByHost = dict[str, int]  # a number of consecutive ranks for each host, in rank order


def even_ranks_per_host(layout: Layout, num_replicas: int, num_hosts: int) -> int:
    """Returns the most ranks that a host takes if they are spread over all the hosts and nothing limits a host."""
    if num_replicas >= num_hosts:
        return math.ceil(num_replicas / num_hosts) * layout.world_size
    hosts_per_replica = num_hosts // num_replicas
    if layout.pp >= hosts_per_replica:
        return math.ceil(layout.pp / hosts_per_replica) * layout.tp
    return math.ceil(layout.world_size / hosts_per_replica)


def describe_degrees(layout: Layout, num_replicas: int) -> str:
    """Returns the settings that make the number of ranks, such as "parallel.tp=2 × pp=1 × dp=4"."""
    degrees = f"parallel.tp={layout.tp} × pp={layout.pp}"
    if num_replicas > 1:
        degrees += f" × dp={num_replicas}"
    return degrees


def check_room(layout: Layout, num_replicas: int, capacity: RanksByHost, hosts_description: str, advice: str) -> None:
    """Raises Refused, with the description and advice, if the hosts together hold too few ranks."""
    num_ranks = layout.world_size * num_replicas
    total_capacity = sum(capacity.values())
    if total_capacity < num_ranks:
        cause = f"needs {pluralize(num_ranks, 'rank')}, and {hosts_description} has room for {total_capacity}"
        subject = describe_degrees(layout, num_replicas)
        raise Refused(Problem(cause, advice=advice, value=num_ranks, limit=total_capacity, subject=subject))


def place_replicas(
    layout: Layout, num_replicas: int, capacity: RanksByHost, hosts_description: str, advice: str
) -> list[RanksByHost]:
    """Returns each replica's ranks on each host. Raises Refused, with the description and advice, if they do not fit.

    Every replica is split over hosts in the same way, since an engine may be built for its share of a host.
    """
    world_size = layout.world_size
    check_room(layout, num_replicas, capacity, hosts_description, advice)
    if num_replicas == 1:
        return [_fill_hosts_in_order(layout, capacity)]

    single_host_placements = []
    for host, host_capacity in capacity.items():
        for _ in range(min(num_replicas, host_capacity // world_size)):
            single_host_placements.append({host: world_size})
    num_fitting = len(single_host_placements)
    if num_fitting >= num_replicas:
        return single_host_placements[:num_replicas]

    largest_share = min(world_size - 1, max(capacity.values()))
    for max_ranks_per_host in range(largest_share, 0, -1):
        capped = {host: min(host_capacity, max_ranks_per_host) for host, host_capacity in capacity.items()}
        placements = _place_on_separate_hosts(layout, num_replicas, capped)
        if placements:
            return placements

    cause = (
        f"needs each replica of {world_size} ranks on one host, or each split alike over hosts of its own, "
        f"and {hosts_description} holds {pluralize(num_fitting, 'whole replica')}"
    )
    subject = describe_degrees(layout, num_replicas)
    raise Refused(
        Problem(cause, advice=advice, key="parallel.dp", value=num_replicas, limit=num_fitting, subject=subject)
    )


def _fill_hosts_in_order(layout: Layout, capacity: RanksByHost) -> RanksByHost:
    """Returns one replica's placement, which fills each host before the next.

    A tensor-parallel group exchanges data twice in every layer, so it stays on one host if the capacity allows.
    """
    whole_groups = {host: ranks - ranks % layout.tp for host, ranks in capacity.items()}
    if sum(whole_groups.values()) >= layout.world_size:
        capacity = whole_groups

    placement = {}
    num_unplaced = layout.world_size
    for host, host_capacity in capacity.items():
        num_ranks = min(host_capacity, num_unplaced)
        if num_ranks:
            placement[host] = num_ranks
            num_unplaced -= num_ranks
    return placement


def _place_on_separate_hosts(layout: Layout, num_replicas: int, capacity: RanksByHost) -> list[RanksByHost] | None:
    """Returns placements that share no host and are all split alike, or None if the capacity does not allow that."""
    placements = []
    for _ in range(num_replicas):
        if sum(capacity.values()) < layout.world_size:
            return None
        placement = _fill_hosts_in_order(layout, capacity)
        placements.append(placement)
        capacity = {host: ranks for host, ranks in capacity.items() if host not in placement}

    splits = {tuple(placement.values()) for placement in placements}
    return placements if len(splits) == 1 else None


def total_ranks_by_host(placements: Iterable[RanksByHost]) -> RanksByHost:
    """Returns the number of ranks on each host, summed over the replicas."""
    totals: RanksByHost = {}
    for placement in placements:
        for host, num_ranks in placement.items():
            totals[host] = totals.get(host, 0) + num_ranks
    return totals


def with_replicas(launch: Launch, replicas: Sequence[ReplicaLaunch]) -> Launch:
    """Returns the launch with these replicas' commands and hosts. A replica that has no hosts is on this machine.

    The launch's own `command` becomes the first replica's, and its `replicas` stays empty if there is only one.
    """
    hosts: dict[str, Host] = {}
    for replica in replicas:
        for host in replica.hosts:
            num_earlier_ranks = hosts[host.name].ranks if host.name in hosts else 0
            hosts[host.name] = replace(host, ranks=num_earlier_ranks + host.ranks)

    addresses = [replica.address for replica in replicas if replica.address]
    return replace(
        launch,
        command=replicas[0].command,
        hosts=tuple(hosts.values()),
        ranks_per_host=max((host.ranks for host in hosts.values()), default=launch.ranks_per_host),
        address=addresses[0] if addresses else None,
        replicas=tuple(replicas) if len(replicas) > 1 else (),
    )


def assign_replica_devices(launch: Launch, world_size: int, *, on_gpu: bool) -> Launch:
    """Returns the launch in which each of `launch.replicas` has its own GPUs, and the count of replicas on its host."""
    gpus: tuple[int, ...] = ()
    if on_gpu:
        gpus = launch.devices or tuple(range(launch.ranks_per_host))

    first_hosts = [replica.hosts[0].name if replica.hosts else "" for replica in launch.replicas]
    replicas = []
    for index, replica in enumerate(launch.replicas):
        host = first_hosts[index]
        first_gpu = first_hosts[:index].count(host) * world_size
        devices = gpus[first_gpu : first_gpu + world_size]
        replicas.append(replace(replica, devices=devices, sharing=first_hosts.count(host)))
    return replace(launch, replicas=tuple(replicas))
