"""Which host each rank goes to, and which GPUs each replica takes there."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pipeline.errors import Refused
from pipeline.spec.launch import Host, Launch, Replica
from pipeline.spec.model import Layout
from pipeline.text import pluralize

Places = dict[str, int]  # so many consecutive ranks on each host


def even_share(layout: Layout, replicas: int, hosts: int) -> int:
    """The ranks on each host, where nothing limits them and all the hosts are to be used."""
    if replicas >= hosts:
        return -(-replicas // hosts) * layout.world_size
    hosts //= replicas
    return -(-layout.pp // hosts) * layout.tp if layout.pp >= hosts else -(-layout.world_size // hosts)


def place(layout: Layout, replicas: int, room: Places, holder: str, fix: str) -> list[Places]:
    """For each replica. All are laid out alike, since an engine may be built for its share of a host."""
    size, total = layout.world_size, sum(room.values())
    ways = f"parallel.tp={layout.tp} × pp={layout.pp}" + f" × dp={replicas}" * (replicas > 1)
    if total < size * replicas:
        raise Refused(f"{ways} needs {pluralize(size * replicas, 'rank')}, and {holder} has room for {total}. {fix}")
    if replicas == 1:
        return [_in_turn(layout, room)]
    whole = [{name: size} for name, ranks in room.items() for _ in range(min(replicas, ranks // size))]
    if len(whole) >= replicas:
        return whole[:replicas]
    for most in range(min(size - 1, max(room.values())), 0, -1):
        if spread := _apart(layout, replicas, {name: min(ranks, most) for name, ranks in room.items()}):
            return spread
    raise Refused(
        f"{ways} needs each replica of {size} ranks on one host, or each spread alike over hosts of its own, "
        f"and {holder} holds {len(whole)} whole. {fix}"
    )


def _in_turn(layout: Layout, room: Places) -> Places:
    """A tp group exchanges data twice a layer, so it stays whole if it can."""
    whole = {name: ranks - ranks % layout.tp for name, ranks in room.items()}
    placed, left = {}, layout.world_size
    for name, ranks in (whole if sum(whole.values()) >= left else room).items():
        if taken := min(ranks, left):
            placed[name], left = taken, left - taken
    return placed


def _apart(layout: Layout, replicas: int, room: Places) -> list[Places]:
    """Replicas that share no host and have one shape, or none if the room does not give that."""
    placed = []
    for _ in range(replicas):
        if sum(room.values()) < layout.world_size:
            return []
        placed.append(_in_turn(layout, room))
        room = {name: ranks for name, ranks in room.items() if name not in placed[-1]}
    return placed if len({tuple(each.values()) for each in placed}) == 1 else []


def in_all(placed: Iterable[Places]) -> Places:
    return dict(sum(map(Counter, placed), Counter[str]()))


def with_replicas(launch: Launch, replicas: Sequence[Replica]) -> Launch:
    """The launch of them all. A replica that names no host is on this machine."""
    hosts: dict[str, Host] = {}
    for host in (host for replica in replicas for host in replica.hosts):
        hosts[host.name] = replace(host, ranks=host.ranks + (hosts[host.name].ranks if host.name in hosts else 0))
    return replace(
        launch,
        command=replicas[0].command,
        hosts=tuple(hosts.values()),
        ranks_per_host=max((host.ranks for host in hosts.values()), default=launch.ranks_per_host),
        address=next((replica.address for replica in replicas if replica.address), None),
        replicas=tuple(replicas) if len(replicas) > 1 else (),
    )


def share_hosts(launch: Launch, world_size: int, *, on_gpu: bool) -> Launch:
    """Replicas on one host take its GPUs in turn, and each is told how many share its cores."""
    homes = [replica.hosts[0].name if replica.hosts else "" for replica in launch.replicas]
    gpus = (launch.devices or tuple(range(launch.ranks_per_host))) if on_gpu else ()
    shared = []
    for number, (replica, home) in enumerate(zip(launch.replicas, homes, strict=True)):
        first = homes[:number].count(home) * world_size
        shared.append(replace(replica, devices=gpus[first : first + world_size], sharing=homes.count(home)))
    return replace(launch, replicas=tuple(shared))
