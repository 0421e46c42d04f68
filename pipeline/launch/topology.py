"""Says which worker processes start a plan's ranks: one for each rank, or one on each host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.errors import Fix, Problem, Refused
from pipeline.launch.placement import RanksByHost, check_room, describe_degrees, even_ranks_per_host, place_replicas
from pipeline.spec.launch import Host
from pipeline.spec.model import Layout
from pipeline.text import join_first, pluralize


@dataclass(frozen=True)
class Topology:
    """The ranks to start. Each replica is an MPI job, and each rank is a worker."""

    layout: Layout
    num_replicas: int

    @property
    def num_ranks(self) -> int:
        return self.layout.world_size * self.num_replicas

    @property
    def num_jobs(self) -> int:
        return self.num_replicas

    def workers_per_job(self, ranks_per_host: int) -> int:
        """Returns the processes of one MPI job, if the fullest host has this many ranks."""
        return self.layout.world_size

    def worker_hosts(self, hosts: Sequence[Host]) -> Sequence[Host]:
        """Returns a job's hosts as its launcher sees them, with the number of workers in place of the ranks."""
        return hosts

    def even_ranks_per_host(self, num_hosts: int) -> int:
        """Returns the most ranks that a host takes if they are spread over these hosts and nothing limits a host."""
        return even_ranks_per_host(self.layout, self.num_replicas, num_hosts)

    def place(self, capacity: RanksByHost, hosts_description: str, advice: str) -> list[RanksByHost]:
        """Returns each job's ranks on each host. Raises Refused, with the description and advice, if none fits."""
        return place_replicas(self.layout, self.num_replicas, capacity, hosts_description, advice)


@dataclass(frozen=True)
class NodeTopology(Topology):
    """The ranks of an engine that starts all its replicas itself. One MPI job has a worker on each host."""

    host_sizes: Callable[[int], Sequence[int]]  # for a number of replicas, the ranks that each host can have

    @property
    def num_jobs(self) -> int:
        return 1

    def workers_per_job(self, ranks_per_host: int) -> int:
        return self.num_ranks // ranks_per_host

    def worker_hosts(self, hosts: Sequence[Host]) -> Sequence[Host]:
        return [replace(host, ranks=1) for host in hosts]

    def even_ranks_per_host(self, num_hosts: int) -> int:
        fewest = math.ceil(self.num_ranks / num_hosts)
        return min(size for size in self.host_sizes(self.num_replicas) if size >= fewest)

    def place(self, capacity: RanksByHost, hosts_description: str, advice: str) -> list[RanksByHost]:
        """Returns the one job's ranks, as many on each host. Raises Refused if no such placement fits."""
        check_room(self.layout, self.num_replicas, capacity, hosts_description, advice)
        placement = self._place_evenly(self.num_replicas, capacity)
        if placement:
            return [placement]

        splits = []
        for size in sorted(self.host_sizes(self.num_replicas)):
            splits.append(f"{pluralize(self.num_ranks // size, 'host')} with {pluralize(size, 'rank')}")
        cause = f"must be split over hosts in one of the engine's ways ({join_first(splits)})"
        cause += f", and {hosts_description} has room for none of them"
        subject = describe_degrees(self.layout, self.num_replicas)
        fixes = self._fewer_replicas_fixes(capacity)
        raise Refused(Problem(cause, fixes, advice, value=self.num_ranks, subject=subject))

    def _place_evenly(self, num_replicas: int, capacity: RanksByHost) -> RanksByHost | None:
        """Returns the best placement of this many replicas on the first hosts that have room, or None."""
        for size in self.host_sizes(num_replicas):
            num_hosts = self.layout.world_size * num_replicas // size
            hosts = [host for host, host_capacity in capacity.items() if host_capacity >= size]
            if len(hosts) >= num_hosts:
                return dict.fromkeys(hosts[:num_hosts], size)
        return None

    def _fewer_replicas_fixes(self, capacity: RanksByHost) -> list[Fix]:
        """Returns the fix with the most replicas that can be placed, or no fix if not even one can."""
        for num_replicas in range(self.num_replicas - 1, 0, -1):
            if not self._place_evenly(num_replicas, capacity):
                continue
            if self.layout.ep > 1:  # a stated number of ranks would no longer be tp × dp
                return [{"parallel.dp": num_replicas, "parallel.ep": True}]
            return [{"parallel.dp": num_replicas}]
        return []
