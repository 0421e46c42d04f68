"""What the driver knows of each rank, and which of them to blame when the job fails."""

import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.backends import launched
from pipeline.errors import Failed
from pipeline.launch import processes, startup_error
from pipeline.launch.link import Link
from pipeline.launch.messages import LESS_MEMORY, Hello, Joined, Status
from pipeline.spec.plan import Plan
from pipeline.text import join_first


@dataclass
class Rank:
    hello: Hello
    process: psutil.Process | None = None  # where it is on this machine
    joined: Joined | None = None
    ready: bool = False
    status: Status | None = None

    @property
    def number(self) -> int:
        return self.hello.rank


class RankTable(dict[Link, Rank]):
    """The ranks that have called in, by their control links."""

    def __init__(self, plan: Plan, logs: Path, replica: int, await_launcher: Callable[[], None]) -> None:
        self._await_launcher = await_launcher
        self._whose = f"Replica {replica}: " if plan.replicas > 1 else ""
        self._plan, self._logs, self._size = plan, logs, launched(plan.engine).world_size
        self._oom_kills = processes.oom_kills()
        self._hang_ups = select.epoll()  # lists them in the order that they happened, whatever is still unread

    def enrol(self, control: Link, hello: Hello) -> None:
        rank = self[control] = Rank(hello)
        self._hang_ups.register(control, select.EPOLLRDHUP)
        if hello.machine == processes.machine():
            with suppress(psutil.Error):
                rank.process = psutil.Process(hello.pid)

    def close(self) -> None:
        self._hang_ups.close()

    def crashed(self, rank: Rank, error: str) -> Failed:
        if dead := self._first_dead():  # which is then the cause of the error
            return self._died(dead)
        return self._failed(f"Rank {rank.number} failed: {error}", [rank.number])

    def lost(self, rank: Rank) -> Failed:
        return self._died(self._first_dead() or rank)

    def never_started(self, event: str, *also: int) -> Failed:
        absent = sorted([*self._absent(), *also])
        return self._failed(f"Rank {join_first(absent)} did not start: {event}.", absent, by_launcher=True)

    def launcher_ended(self, event: str) -> Failed:
        if self._absent():
            return self.never_started(event)
        return self._failed(f"The ranks were lost: {event}.", range(self._size), by_launcher=True)

    def stalled(self) -> Failed:
        """The ranks to blame are those that are not waiting for another."""
        timeout = f"no progress for launch.stall_timeout_s={self._plan.launch.stall_timeout_s:g}"
        if self._absent():
            return self.never_started(timeout)
        busy = sorted(rank.number for rank in self.values() if not (rank.status and rank.status.waiting))
        stuck = busy or list(range(self._size))
        return self._failed(
            f"Rank {join_first(stuck)} stalled: {timeout}. Raise it if one step can take that long.", stuck
        )

    def _first_dead(self) -> Rank | None:
        by_descriptor = {control.fileno(): rank for control, rank in self.items()}
        return next((by_descriptor[descriptor] for descriptor, _ in self._hang_ups.poll(0)), None)

    def _died(self, rank: Rank) -> Failed:
        if self._absent():  # one of those may have gone first, and taken this one with it
            self._await_launcher()  # which ends the others first, and only then logs what that one said
            return self.never_started("one of them died", rank.number)
        how = " without an error of its own: it was killed, crashed, ran out of memory or lost its network."
        if rank.process:
            how = " without an error of its own: it was killed or crashed."
            if processes.oom_kills() > self._oom_kills:
                how = f", and the kernel has just killed a process for want of memory. {LESS_MEMORY}"
        return self._failed(f"Rank {rank.number} (pid {rank.hello.pid}) died{how}", [rank.number])

    def _absent(self) -> list[int]:
        return sorted(set(range(self._size)) - {rank.number for rank in self.values()})

    def _failed(self, cause: str, blamed: Sequence[int], *, by_launcher: bool = False) -> Failed:
        launch = self._plan.launch
        planned = [host.name for host in launch.hosts for _ in range(host.ranks)]
        if not launch.address:
            planned = [processes.machine()[0]] * self._size
        hosts = dict(enumerate(planned)) | {rank.number: rank.hello.machine[0] for rank in self.values()}
        names = list(dict.fromkeys(hosts.get(number, "unknown") for number in blamed))
        log, tail = self._logs / ("launcher.log" if by_launcher else f"rank{blamed[0]}.log"), []
        if by_launcher:
            with suppress(OSError):
                tail = startup_error.quoted(log)
        return Failed("\n".join([self._whose + cause, *tail, f"Host: {join_first(names)}", f"Log: {log}"]))
