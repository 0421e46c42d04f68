"""Tracks what the driver knows of each rank, and decides which rank to blame when a replica fails."""

import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.backends import launched_layout
from pipeline.errors import Failed
from pipeline.launch import processes, startup_error
from pipeline.launch.link import Link
from pipeline.launch.messages import OUT_OF_MEMORY_ADVICE, RankHello, RankJoined, RankStatus
from pipeline.spec.plan import Plan
from pipeline.text import join_first


@dataclass
class ConnectedRank:
    """A rank that has called the driver, with the latest of each message that it has sent."""

    hello: RankHello
    process: psutil.Process | None = None  # None unless the rank is on this machine
    joined: RankJoined | None = None
    is_ready: bool = False
    status: RankStatus | None = None

    @property
    def number(self) -> int:
        return self.hello.rank


class RankTable(dict[Link, ConnectedRank]):
    """One replica's connected ranks, by their control links. Its `*_failure` methods return the error for the user."""

    def __init__(self, plan: Plan, log_dir: Path, replica: int, wait_for_launcher: Callable[[], None]) -> None:
        self._plan = plan
        self._log_dir = log_dir
        self._wait_for_launcher = wait_for_launcher
        self._message_prefix = f"Replica {replica}: " if plan.num_jobs > 1 else ""
        self._num_ranks = launched_layout(plan).world_size
        self._oom_kills_at_start = processes.oom_kill_count()
        # epoll lists closed links in the order in which they closed, even if they have unread messages.
        self._closed_links = select.epoll()

    def register(self, control_link: Link, hello: RankHello) -> None:
        """Adds a rank that has just sent its first message."""
        rank = ConnectedRank(hello)
        self[control_link] = rank
        self._closed_links.register(control_link, select.EPOLLRDHUP)
        if hello.machine == processes.current_machine():
            with suppress(psutil.Error):
                rank.process = psutil.Process(hello.pid)

    def close(self) -> None:
        """Stops watching for closed links. The links themselves stay open."""
        self._closed_links.close()

    def error_failure(self, rank: ConnectedRank, error: str) -> Failed:
        """Returns the failure for a rank that reported an error. If a rank died before that, its death is the cause."""
        dead_rank = self._first_dead_rank()
        if dead_rank:
            return self._death_failure(dead_rank)
        return self._failure(f"Rank {rank.number} failed: {error}", [rank.number])

    def disconnect_failure(self, rank: ConnectedRank) -> Failed:
        """Returns the failure for a rank whose control link has closed. It blames the rank whose link closed first."""
        return self._death_failure(self._first_dead_rank() or rank)

    def launcher_failure(self, event: str) -> Failed:
        """Returns the failure for a launcher that has ended, as `event` describes."""
        if self._missing_ranks():
            return self._startup_failure(event)
        return self._failure(f"The ranks were lost: {event}.", range(self._num_ranks), quote_launcher_log=True)

    def stall_failure(self) -> Failed:
        """Returns the failure for a stall. It blames the ranks that are not waiting for another, or else all."""
        event = f"no progress for launch.stall_timeout_s={self._plan.launch.stall_timeout_s:g}"
        if self._missing_ranks():
            return self._startup_failure(event)
        not_waiting = sorted(rank.number for rank in self.values() if not (rank.status and rank.status.is_waiting))
        blamed = not_waiting or list(range(self._num_ranks))
        return self._failure(
            f"Rank {join_first(blamed)} stalled: {event}. Raise it if one step can take that long.", blamed
        )

    def _startup_failure(self, event: str, *also_blamed: int) -> Failed:
        """Returns the failure that blames the ranks that have not connected."""
        blamed = sorted([*self._missing_ranks(), *also_blamed])
        return self._failure(f"Rank {join_first(blamed)} did not start: {event}.", blamed, quote_launcher_log=True)

    def _death_failure(self, rank: ConnectedRank) -> Failed:
        """Returns the failure for a rank that died without reporting an error.

        If some ranks never connected, this waits for the launcher and returns a failure to start.
        """
        if self._missing_ranks():  # a missing rank may have died first, and taken this rank with it
            self._wait_for_launcher()  # the launcher ends the other ranks, and only then logs the first one's error
            return self._startup_failure("one of them died", rank.number)

        died = f"Rank {rank.number} (pid {rank.hello.pid}) died"
        if not rank.process:
            cause = (
                f"{died} without an error of its own: it was killed, crashed, ran out of memory or lost its network."
            )
        elif processes.oom_kill_count() > self._oom_kills_at_start:
            cause = f"{died}, and the kernel's OOM killer has just ended a process. {OUT_OF_MEMORY_ADVICE}"
        else:
            cause = f"{died} without an error of its own: it was killed or crashed."
        return self._failure(cause, [rank.number])

    def _first_dead_rank(self) -> ConnectedRank | None:
        """Returns the rank whose control link closed first, or None if all are open."""
        events = self._closed_links.poll(0)
        if not events:
            return None
        descriptor, _ = events[0]
        ranks_by_descriptor = {link.fileno(): rank for link, rank in self.items()}
        return ranks_by_descriptor[descriptor]

    def _missing_ranks(self) -> list[int]:
        """Returns the numbers of the ranks that have not connected."""
        connected = {rank.number for rank in self.values()}
        return [number for number in range(self._num_ranks) if number not in connected]

    def _failure(self, cause: str, blamed: Sequence[int], *, quote_launcher_log: bool = False) -> Failed:
        """Returns a Failed with the cause, the blamed ranks' hosts, and the log to read."""
        lines = [self._message_prefix + cause]
        if quote_launcher_log:
            log = self._log_dir / "launcher.log"
            with suppress(OSError):
                lines += startup_error.read_error_lines(log)
        else:
            log = self._log_dir / f"rank{blamed[0]}.log"
        lines.append(f"Host: {join_first(self._hosts_of(blamed))}")
        lines.append(f"Log: {log}")
        return Failed("\n".join(lines))

    def _hosts_of(self, rank_numbers: Sequence[int]) -> list[str]:
        """Returns these ranks' host names without repeats: as each rank reported it, or else as it was planned."""
        launch = self._plan.launch
        if launch.address and launch.worker_per_host:
            planned = [host.name for host in launch.hosts]
        elif launch.address:
            planned = [host.name for host in launch.hosts for _ in range(host.ranks)]
        else:
            planned = [processes.current_machine().hostname] * self._num_ranks

        hosts = dict(enumerate(planned))
        for rank in self.values():
            hosts[rank.number] = rank.hello.machine.hostname
        names = [hosts.get(number, "unknown") for number in rank_numbers]
        return list(dict.fromkeys(names))
