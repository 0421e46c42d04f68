"""Watches one replica's ranks from a thread. If a rank fails, dies or stalls, ends them all and names the cause."""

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

from pipeline.backends import launched_layout
from pipeline.errors import Failed
from pipeline.launch import hosts, messages, processes
from pipeline.launch.link import Link, Rendezvous
from pipeline.launch.messages import RankError, RankHello, RankJoined, RankStatus, StartupActivity, StepUpdates
from pipeline.launch.outbox import Outbox
from pipeline.launch.rank_table import RankTable
from pipeline.spec.plan import Plan
from pipeline.store.records import RunFolder
from pipeline.system.listeners import confine_to_loopback
from pipeline.text import MIB

_POLL_INTERVAL_S = 0.1
_GRACE_PERIOD_S = 5.0  # the time that a rank has to answer, or to exit when told to
_STARTUP_ALLOWANCE_S = 20.0  # a start gets this beyond the stall timeout and the time to read the weights
_GPU_STARTUP_ALLOWANCE_S = 900.0  # a GPU gets this too, to compile kernels and capture CUDA graphs
_SLOW_DISK_BYTES_PER_S = 20 * MIB


def startup_timeout_s(plan: Plan) -> float:
    """Returns how long the ranks have to get ready."""
    weight_bytes = sum(rank.memory.weights for rank in plan.ranks) * plan.replicas
    timeout_s = plan.launch.stall_timeout_s + _STARTUP_ALLOWANCE_S + weight_bytes / _SLOW_DISK_BYTES_PER_S
    if plan.device.is_gpu:
        timeout_s += _GPU_STARTUP_ALLOWANCE_S
    return timeout_s


class Supervisor:
    """Starts one replica's ranks and reads their messages in a thread, which calls `on_updates` and `on_failure`."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        replica: int,
        on_updates: Callable[[StepUpdates], None],
        on_failure: Callable[[Failed], None],
    ) -> None:
        """Starts the ranks and the watching thread. Raises Failed if the driver cannot listen for the ranks."""
        plan = plan.of_replica(replica)
        self.failure: Failed | None = None
        # The monotonic time by which the ranks must next show progress. Once they are ready, the owner renews it.
        self.deadline: float | None = None
        self._plan = plan
        self._num_ranks = launched_layout(plan).world_size
        self._on_updates = on_updates
        self._on_failure = on_failure
        self._links: list[Link] = []  # each rank's control link, and rank 0's request link
        self._outbox: Outbox | None = None  # sends on the request link, once rank 0 has opened it
        self._unreported_activities: list[str] = []
        self.kv_cache_tokens: int | None = None  # as an engine that sizes its own cache has reported it
        self._state_changed = threading.Condition()
        self._should_stop_watching = False
        self._asked_ranks_to_stop = False

        try:
            self._rendezvous = Rendezvous(hosts.resolve_driver_address(plan.launch))
        except OSError as error:
            raise Failed(f"The driver cannot listen for its ranks: {error.strerror}. Check launch.address.") from None

        with ExitStack() as resources:
            resources.callback(self._rendezvous.close)
            self._ranks_by_link = RankTable(plan, folder.rank_logs(plan, replica), replica, self._wait_for_launcher)
            resources.enter_context(closing(self._ranks_by_link))
            self._selector = resources.enter_context(selectors.EpollSelector())
            self._wakeup_fd = os.eventfd(0)  # a write wakes the watching thread
            resources.callback(os.close, self._wakeup_fd)
            self._selector.register(self._rendezvous.socket, selectors.EVENT_READ)
            self._selector.register(self._wakeup_fd, selectors.EVENT_READ)
            self._launcher = processes.start_launcher(plan, folder, replica, self._rendezvous)
            self._resources = resources.pop_all()

        self.deadline = time.monotonic() + startup_timeout_s(plan)
        self._thread = threading.Thread(target=self._watch, name="pipeline-supervisor", daemon=True)
        self._thread.start()

    # Called by the owner's threads

    def wait_until_ready(self, on_activity: Callable[[str], None]) -> int:
        """Waits until every rank has loaded the engine, and returns the world size that the ranks saw.

        Calls `on_activity` with each slow part of rank 0's start, and clears `deadline` at the end. If the backend
        starts its own ranks, the world size is the plan's. Raises Failed if a rank fails first.
        """
        while not self._is_ready() or self._unreported_activities:
            self._wait_for(lambda: self._is_ready() or bool(self._unreported_activities))
            if self._unreported_activities:
                on_activity(self._unreported_activities.pop(0))
        if self.failure:
            raise self.failure

        self.deadline = None
        if self._num_ranks != self._plan.world_size:  # the backend spawned its own ranks, and has loaded each
            return self._plan.world_size
        return next(rank.joined.world_size for rank in self._ranks_by_link.values() if rank.joined)

    def send(self, message: Any) -> None:
        """Queues a message for rank 0, without blocking. Drops the message if the request link is not open yet."""
        if self._outbox:
            self._outbox.put(message)

    def peak_memory_bytes(self) -> list[int]:
        """Asks each rank for the most memory that it has held, and returns the answers in rank order.

        Raises Failed if a rank fails or stalls. Clears `deadline` at the end.
        """
        ranks = sorted(self._ranks_by_link.values(), key=lambda rank: rank.number)
        self.deadline = time.monotonic() + self._plan.launch.stall_timeout_s
        self._request_status(messages.GET_STATUS)
        self._wait_for(lambda: all(rank.status for rank in ranks))
        self.deadline = None
        return [rank.status.peak_memory_bytes for rank in ranks if rank.status]

    def stop(self) -> None:
        """Stops watching the ranks, and asks them to exit. Without this call, `close` kills them at once."""
        self._stop_watching()
        if not self.failure:
            self._asked_ranks_to_stop = True
            self.send(messages.STOP)

    def close(self) -> None:
        """Waits briefly for ranks that were asked to stop, kills any that are left, and closes every connection."""
        with self._resources:
            try:
                self._stop_watching()
                if self._asked_ranks_to_stop:
                    self._wait_for_ranks_to_exit()
            finally:
                self._kill_ranks()
                if self._outbox:
                    self._outbox.close()
                for link in self._links:
                    link.close()

    def _is_ready(self) -> bool:
        """Returns whether every rank has loaded the engine, and rank 0 has opened its request link."""
        with self._state_changed:
            num_ready = sum(rank.is_ready for rank in self._ranks_by_link.values())
            return self._outbox is not None and num_ready == self._num_ranks

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Blocks until the ranks' messages make a condition true. Raises Failed if a rank fails."""
        with self._state_changed:
            self._state_changed.wait_for(lambda: self.failure or condition())
        if self.failure:
            raise self.failure

    def _stop_watching(self) -> None:
        """Tells the watching thread to end, and waits until it has."""
        self._should_stop_watching = True
        os.eventfd_write(self._wakeup_fd, 1)
        self._thread.join()

    def _wait_for_ranks_to_exit(self) -> None:
        """Waits for the launcher and for every rank to exit, for at most the grace period.

        Under an external launcher, `_launcher` is only rank 0. `close` would kill any other rank that still runs,
        which would fail the user's job.
        """
        deadline = time.monotonic() + _GRACE_PERIOD_S
        with suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_GRACE_PERIOD_S)
        for control_link in self._ranks_by_link:  # a link closes with its rank's process, on any host
            with suppress(EOFError, OSError):
                while control_link.poll(max(0, deadline - time.monotonic())):
                    control_link.recv()

    # The watching thread

    def _watch(self) -> None:
        """Reads the ranks' messages until told to stop. On a failure, kills the ranks and calls `on_failure`."""
        try:
            while not self._should_stop_watching:
                got_message = self._poll_sockets()
                if not got_message:
                    self._check_launcher_is_alive()
                if self._is_past_deadline():
                    self._check_for_stall()
        except Exception as error:
            self._kill_ranks()
            failure = error if isinstance(error, Failed) else Failed(f"Lost the ranks: {error!r}")
            with self._state_changed:
                self.failure = failure
                self._state_changed.notify_all()
            self._on_failure(failure)

    def _poll_sockets(self) -> bool:
        """Handles the connections and messages of one poll interval. Returns whether any rank's link was read."""
        got_message = False
        for key, _ in self._selector.select(_POLL_INTERVAL_S):
            source = key.fileobj
            if isinstance(source, Link):
                self._read_message(source)
                got_message = True
            elif source is self._rendezvous.socket:
                self._selector.register(self._rendezvous.accept(), selectors.EVENT_READ)
            elif isinstance(source, socket.socket):
                self._authenticate(source)
        self._stop_listening_once_all_connected()
        return got_message

    def _stop_listening_once_all_connected(self) -> None:
        """Closes the rendezvous when every control link and the request link have connected."""
        is_listening = self._rendezvous.socket.fileno() >= 0
        if is_listening and len(self._links) > self._num_ranks:
            for sock in (self._rendezvous.socket, *self._rendezvous.unauthenticated):
                self._selector.unregister(sock)
            self._rendezvous.close()

    def _authenticate(self, connection: socket.socket) -> None:
        """Continues a new connection's handshake. A rank's connection becomes a link, and any other is closed."""
        self._selector.unregister(connection)
        try:
            link = self._rendezvous.authenticate(connection)
        except OSError:
            connection.close()
            return
        if not link:  # the handshake is incomplete
            self._selector.register(connection, selectors.EVENT_READ)
            return
        self._add_link(link, connection)

    def _add_link(self, link: Link, connection: socket.socket) -> None:
        """Starts reading a link, with a receive timeout. The first link also confines our launcher to loopback."""
        is_own_local_launcher = self._plan.settings["launch.name"] == "local" and not self._plan.launch.inherited
        if is_own_local_launcher and not self._links:
            confine_to_loopback(self._launcher.pid)  # Open MPI's launcher listens before it starts any rank
        # A rank that stops in the middle of a message must not block this thread for ever.
        receive_timeout = struct.pack("ll", math.ceil(self._plan.launch.stall_timeout_s), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, receive_timeout)
        self._links.append(link)
        self._selector.register(link, selectors.EVENT_READ)

    def _read_message(self, link: Link) -> None:
        """Reads and handles one message. Raises Failed if a control link has closed."""
        try:
            message = link.recv()
        except (EOFError, OSError):
            if link in self._ranks_by_link:
                raise self._ranks_by_link.disconnect_failure(self._ranks_by_link[link]) from None
            # This is the request link. Rank 0's control link, or the stall timeout, will show the cause.
            self._selector.unregister(link)
            return
        with self._state_changed:
            self._handle_message(link, message)
            self._state_changed.notify_all()

    def _handle_message(self, link: Link, message: Any) -> None:
        """Records what a rank has sent, or passes it on. Raises Failed if the message is a rank's error."""
        match message:
            case StepUpdates():
                self._on_updates(message)
            case RankHello():
                self._ranks_by_link.register(link, message)
            case RankJoined():
                self._ranks_by_link[link].joined = message
            case StartupActivity():
                self._unreported_activities.append(message.description)
            case messages.KvCacheReport():
                self.kv_cache_tokens = message.num_tokens
            case RankStatus():
                self._ranks_by_link[link].status = message
            case RankError():
                raise self._ranks_by_link.error_failure(self._ranks_by_link[link], message.message)
            case messages.READY:
                self._ranks_by_link[link].is_ready = True
            case messages.REQUEST_LINK:
                self._outbox = Outbox(link)

    def _check_launcher_is_alive(self) -> None:
        """Raises Failed if the launcher has exited."""
        status = self._launcher.poll()
        if status is None:
            return
        if status < 0:
            event = f"the launcher was killed by signal {-status}"
        elif status > 0:
            event = f"the launcher exited with status {status}"
        else:
            event = "the launcher exited"
        raise self._ranks_by_link.launcher_failure(event)

    def _is_past_deadline(self) -> bool:
        deadline = self.deadline  # read once, since other threads set it
        return deadline is not None and time.monotonic() > deadline

    def _check_for_stall(self) -> None:
        """Raises Failed, naming the stalled ranks, unless one more poll shows progress.

        That poll is needed because the driver itself may have been paused, as by Ctrl-Z. Before the failure, each rank
        is asked to log its stacks.
        """
        self._poll_sockets()
        if not self._is_past_deadline():
            return

        self._request_status(messages.DUMP_STACKS)
        answer_deadline = time.monotonic() + _GRACE_PERIOD_S
        while time.monotonic() < answer_deadline and not all(rank.status for rank in self._ranks_by_link.values()):
            self._poll_sockets()
        raise self._ranks_by_link.stall_failure()

    def _wait_for_launcher(self) -> None:
        """Gives the launcher time to exit and finish its log. An external launcher writes no log of ours."""
        if not self._plan.launch.inherited:
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_GRACE_PERIOD_S)

    # Called by any thread

    def _request_status(self, message: str) -> None:
        """Clears each rank's status, and asks each rank that has joined for a new one. A failed send is ignored."""
        for control_link, rank in list(self._ranks_by_link.items()):
            rank.status = None
            if rank.joined:  # a rank that has not joined exits at any message on its control link
                with suppress(OSError):
                    control_link.send(message)

    def _kill_ranks(self) -> None:
        """Ends the ranks on every host and the launcher, and deletes the local ranks' shared memory files."""
        self._rendezvous.close()
        local_processes = []
        leftover_files: set[str] = set()
        for rank in list(self._ranks_by_link.values()):
            if not rank.process:
                continue
            local_processes.append(rank.process)
            if rank.joined:
                leftover_files.update(rank.joined.shared_memory_files)
            if rank.process.is_running():
                leftover_files.update(processes.shared_memory_files(rank.process.pid))

        for link in self._links:
            link.shutdown()  # a rank on another host exits when its control link closes
        processes.kill_launcher(self._launcher, local_processes)
        for path in leftover_files:
            Path(path).unlink(missing_ok=True)
