"""Watches one replica's ranks from a thread. If one fails, dies or stalls, it ends them all and names the cause."""

import math
import os
import selectors
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from pipeline.backends import launched
from pipeline.errors import Failed
from pipeline.launch import hosts, messages, processes
from pipeline.launch.link import Link, Rendezvous
from pipeline.launch.messages import Crash, Hello, Joined, Progress, Starting, Status
from pipeline.launch.outbox import Outbox
from pipeline.launch.rank_table import RankTable
from pipeline.spec.plan import Plan
from pipeline.store.records import RunFolder
from pipeline.system.listeners import confine_to_loopback
from pipeline.text import MIB

_TICK_S = 0.1
_GRACE_S = 5.0  # for a rank to answer, or to exit when told to
_START_S = 20.0  # allowed for starting up, on top of the stall timeout and the time to read the weights
_GPU_START_S = 900.0  # more for a GPU, whose kernels may have to be compiled and whose graphs recorded
_SLOW_DISK = 20 * MIB  # a second


def start_timeout(plan: Plan) -> float:
    """Returns the seconds that the ranks have to get ready."""
    reading = sum(rank.memory.weights for rank in plan.ranks) * plan.replicas / _SLOW_DISK
    compiling = _GPU_START_S if plan.device.is_gpu else 0.0
    return plan.launch.stall_timeout_s + _START_S + reading + compiling


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        replica: int,
        on_progress: Callable[[Progress], None],
        on_failure: Callable[[Failed], None],
    ) -> None:
        plan = plan.of_replica(replica)
        self.failure: Failed | None = None
        self.deadline: float | None = None  # by when the ranks must next show progress
        self._plan, self._size = plan, launched(plan.engine).world_size
        self._on_progress, self._on_failure = on_progress, on_failure
        self._links: list[Link] = []
        self._outbox: Outbox | None = None
        self._activities: list[str] = []  # of rank 0's start, which the user has yet to be told of
        self._changed = threading.Condition()
        self._closing = self._stopping = False

        try:
            self._rendezvous = Rendezvous(hosts.route(plan.launch))
        except OSError as error:
            raise Failed(f"The driver cannot listen for its ranks: {error.strerror}. Check launch.address.") from None
        with ExitStack() as held:
            held.callback(self._rendezvous.close)
            table = RankTable(plan, folder.rank_logs(plan, replica), replica, self._await_launcher)
            self._ranks = held.enter_context(closing(table))
            self._selector = held.enter_context(selectors.EpollSelector())
            self._bell = os.eventfd(0)  # wakes the watching thread
            held.callback(os.close, self._bell)
            for source in (self._rendezvous.socket, self._bell):
                self._selector.register(source, selectors.EVENT_READ)
            self._launcher = processes.start(plan, folder, replica, self._rendezvous)
            self._held = held.pop_all()
        self.deadline = time.monotonic() + start_timeout(plan)
        self._thread = threading.Thread(target=self._watch, name="pipeline-supervisor", daemon=True)
        self._thread.start()

    def wait_until_ready(self, doing: Callable[[str], None]) -> int:
        """Tells `doing` what rank 0 is busy with meanwhile. Returns the world size as the ranks saw it."""
        while not self._is_ready() or self._activities:
            self._wait_for(lambda: self._is_ready() or bool(self._activities))
            if self._activities:
                doing(self._activities.pop(0))
        if self.failure:
            raise self.failure
        self.deadline = None
        if self._size != self._plan.world_size:  # the backend started them, and has loaded each
            return self._plan.world_size
        return next(rank.joined.world_size for rank in self._ranks.values() if rank.joined)

    def send(self, message: Any) -> None:
        """Queues a message for rank 0, and never waits."""
        if self._outbox:
            self._outbox.put(message)

    def peak_memory(self) -> list[int]:
        """Each rank's, in bytes and in rank order."""
        ranks = sorted(self._ranks.values(), key=lambda rank: rank.number)
        self.deadline = time.monotonic() + self._plan.launch.stall_timeout_s
        self._ask(messages.REPORT)
        self._wait_for(lambda: all(rank.status for rank in ranks))
        self.deadline = None
        return [rank.status.peak_memory for rank in ranks if rank.status]

    def stop(self) -> None:
        """Asks the ranks to exit. Without this, `close` kills them at once."""
        self._stop_watching()
        if not self.failure:
            self._stopping = True
            self.send(messages.STOP)

    def close(self) -> None:
        with self._held:
            try:
                self._stop_watching()
                if self._stopping:
                    self._await_exits()
            finally:
                self._kill()
                if self._outbox:
                    self._outbox.close()
                for link in self._links:
                    link.close()

    def _is_ready(self) -> bool:
        with self._changed:
            return self._outbox is not None and sum(rank.ready for rank in self._ranks.values()) == self._size

    def _await_exits(self) -> None:
        """Under the user's own launcher, `_launcher` is only rank 0, and to kill another would fail their job."""
        until = time.monotonic() + _GRACE_S
        with suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_GRACE_S)
        for control in self._ranks:  # it closes with its process, on any host
            with suppress(EOFError, OSError):
                while control.poll(max(0, until - time.monotonic())):
                    control.recv()

    def _stop_watching(self) -> None:
        self._closing = True
        os.eventfd_write(self._bell, 1)
        self._thread.join()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or condition())
        if self.failure:
            raise self.failure

    def _watch(self) -> None:
        try:
            while not self._closing:
                if not self._listen(_TICK_S) and (code := self._launcher.poll()) is not None:
                    raise self._launcher_gone(code)
                if (deadline := self.deadline) is not None and time.monotonic() > deadline:
                    self._check_stalled()
        except Exception as error:
            self._kill()
            failure = error if isinstance(error, Failed) else Failed(f"Lost the ranks: {error!r}")
            with self._changed:
                self.failure = failure
                self._changed.notify_all()
            self._on_failure(failure)

    def _listen(self, timeout: float) -> bool:
        """Returns whether a rank spoke."""
        heard = False
        for key, _ in self._selector.select(timeout):
            if isinstance(link := key.fileobj, Link):
                self._read(link)
                heard = True
            elif link is self._rendezvous.socket:
                self._selector.register(self._rendezvous.accept(), selectors.EVENT_READ)
            elif isinstance(link, socket.socket):
                self._admit(link)
        if len(self._links) > self._size and self._rendezvous.socket.fileno() >= 0:
            # Every control link is in, and the channel.
            for unwanted in (self._rendezvous.socket, *self._rendezvous.strangers):
                self._selector.unregister(unwanted)
            self._rendezvous.close()
        return heard

    def _admit(self, stranger: socket.socket) -> None:
        self._selector.unregister(stranger)
        try:
            link = self._rendezvous.admit(stranger)
        except OSError:
            stranger.close()
            return
        if link:
            if not self._links and self._plan.settings["launch.name"] == "local" and not self._plan.launch.inherited:
                confine_to_loopback(self._launcher.pid)  # Open MPI's listens before it starts a rank
            patience = struct.pack("ll", math.ceil(self._plan.launch.stall_timeout_s), 0)  # with half a message
            stranger.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
            self._links.append(link)
        self._selector.register(link or stranger, selectors.EVENT_READ)

    def _read(self, link: Link) -> None:
        try:
            message = link.recv()
        except (EOFError, OSError):
            if rank := self._ranks.get(link):
                raise self._ranks.lost(rank) from None
            self._selector.unregister(link)  # the channel; rank 0's control link, or the stall, will tell the rest
            return
        with self._changed:
            self._receive(link, message)
            self._changed.notify_all()

    def _receive(self, link: Link, message: Any) -> None:
        match message:
            case Progress():
                self._on_progress(message)
            case Hello():
                self._ranks.enrol(link, message)
            case Joined():
                self._ranks[link].joined = message
            case Starting():
                self._activities.append(message.activity)
            case Status():
                self._ranks[link].status = message
            case Crash():
                raise self._ranks.crashed(self._ranks[link], message.error)
            case messages.READY:
                self._ranks[link].ready = True
            case messages.CHANNEL:
                self._outbox = Outbox(link)

    def _ask(self, question: str) -> None:
        for control, rank in list(self._ranks.items()):
            rank.status = None
            if rank.joined:  # until then, anything on its control link ends it
                with suppress(OSError):
                    control.send(question)

    def _check_stalled(self) -> None:
        """The ranks get a last moment, since it may be the driver that was held up, as by Ctrl-Z."""
        self._listen(_TICK_S)
        if self.deadline is None or time.monotonic() < self.deadline:
            return
        self._ask(messages.EXPLAIN)
        until = time.monotonic() + _GRACE_S
        while time.monotonic() < until and not all(rank.status for rank in self._ranks.values()):
            self._listen(_TICK_S)
        raise self._ranks.stalled()

    def _await_launcher(self) -> None:
        if not self._plan.launch.inherited:  # the user's own writes no log of ours
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_GRACE_S)

    def _launcher_gone(self, code: int) -> Failed:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}" if code else "exited"
        return self._ranks.launcher_ended(f"the launcher {how}")

    def _kill(self) -> None:
        self._rendezvous.close()
        local = {rank.process: rank.joined for rank in self._ranks.values() if rank.process}
        files = {file for joined in local.values() if joined for file in joined.shared_memory}
        files.update(*(processes.shared_memory(process.pid) for process in local if process.is_running()))
        for link in self._links:  # which ends the ranks on other hosts
            link.hang_up()
        processes.end(self._launcher, local)
        for file in files:
            Path(file).unlink(missing_ok=True)
