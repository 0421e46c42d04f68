"""The driver's client of a running engine: it routes each request to a replica, and hands back the updates."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Self, overload

from pipeline.errors import Failed
from pipeline.launch.messages import CancelRequest, StepUpdates, SubmitRequest
from pipeline.launch.prefix_routing import prefix_hashes
from pipeline.launch.replica import PendingRequest, ReplicaState, RunningReplica
from pipeline.launch.supervisor import Supervisor
from pipeline.spec.plan import Plan
from pipeline.spec.work import (
    FinalOutput,
    GenerateOutput,
    GenerateRequest,
    PartialOutput,
    Request,
    RequestUpdate,
    ScoreOutput,
    ScoreRequest,
    UpdateCallback,
    cache_owner_of,
)
from pipeline.store.records import RunFolder


def _ignore_activity(description: str) -> None:
    pass


class Ranks:
    """A context manager that starts every replica's ranks and leaves none behind. Any thread may submit requests."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        on_replica_lost: Callable[[Failed], None] | None = None,
        on_activity: Callable[[str], None] = _ignore_activity,
    ) -> None:
        """Stores the plan and the callbacks, and starts nothing until the `with` block is entered.

        With `on_replica_lost`, the engine goes on while any replica lives. Without, one failure fails every request.
        `on_activity` is called with a description of each slow part of the start.
        """
        self._plan = plan
        self._folder = folder
        self._on_replica_lost = on_replica_lost
        self._on_activity = on_activity
        self._replicas: list[RunningReplica] = []
        self._request_ids = count()
        self._lock = threading.Lock()
        self._is_ready = False
        self._is_closed = False
        self.crash: Failed | None = None  # why the ranks ended, if they were not told to

    def __enter__(self) -> Self:
        """Starts all the replicas side by side, and waits until they are ready. Raises Failed if one fails."""
        with ExitStack() as supervisors:
            for index in range(self._plan.num_jobs):
                replica = RunningReplica(index, self._plan.launch.stall_timeout_s)
                on_updates = partial(self._deliver_updates, replica)
                on_failure = partial(self._handle_replica_failure, replica)
                replica.supervisor = Supervisor(self._plan, self._folder, index, on_updates, on_failure)
                supervisors.callback(replica.supervisor.close)
                self._replicas.append(replica)

            for replica in self._replicas:
                on_activity = self._on_activity if replica.index == 0 else _ignore_activity  # all do the same
                self.world_size = replica.supervisor.wait_until_ready(on_activity)
            with self._lock:
                self._is_ready = True
            if self.crash:
                raise self.crash
            self._supervisors = supervisors.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Asks the ranks to exit, or kills them after an exception. Requests that are still pending fail."""
        self._is_closed = True
        with self._supervisors:
            if error_type is None:
                for replica in self._replicas:  # all are told before any is waited for
                    replica.supervisor.stop()
        self._fail_pending_requests(self._replicas)

    @property
    def failure(self) -> Failed | None:
        """Returns why the engine takes no more requests, or None while it does."""
        if self.crash:
            return self.crash
        if self._is_closed:
            return Failed("The engine has been stopped. Use it inside its `with` block.")
        return None

    @property
    def replicas(self) -> list[ReplicaState]:
        """Returns a snapshot of each replica, including those that have failed."""
        with self._lock:
            return [replica.state for replica in self._replicas]

    def count_live_replicas(self) -> int:
        """Returns the replicas that take requests. Those that an engine starts itself all fail together."""
        return len(self._live_replicas()) * self._plan.replicas // self._plan.num_jobs

    def kv_cache_usage(self) -> float:
        """Returns the share of the live replicas' KV caches that running requests hold, as far as they report it."""
        shares = [replica.kv_cache_usage or 0.0 for replica in self._live_replicas()]
        return sum(shares) / len(shares) if shares else 0.0

    @property
    def kv_cache_tokens(self) -> int | None:
        """Returns the tokens that a replica's KV cache holds, if the engine sized that itself and has said."""
        return self._replicas[0].supervisor.kv_cache_tokens

    def peak_memory_bytes(self) -> list[int]:
        """Asks each rank of each live replica for its peak memory, and returns the bytes. Raises Failed if one dies."""
        return [peak for replica in self._live_replicas() for peak in replica.supervisor.peak_memory_bytes()]

    def submit(self, request: Request, on_update: UpdateCallback) -> int:
        """Sends a request to a replica, and returns its id. Raises Failed if the engine has crashed or stopped.

        Another thread calls `on_update` with any partial outputs, and then with the final output or a Failed.
        """
        with self._lock:
            failure = self.failure
            if failure:
                raise failure
            request_id = next(self._request_ids)
            replica = self._assign_to_replica(request_id, PendingRequest(request, on_update))
        replica.supervisor.send(SubmitRequest(request_id, request))
        return request_id

    def cancel(self, request_id: int) -> None:
        """Drops a request, whose client then gets no more updates. Does nothing if the request has finished."""
        with self._lock:
            replica = next((replica for replica in self._replicas if request_id in replica.pending), None)
            if not replica:
                return
            del replica.pending[request_id]
            if not replica.pending:
                replica.reset_stall_deadline()
        replica.supervisor.send(CancelRequest(request_id))

    @overload
    def answers(self, requests: Iterable[GenerateRequest]) -> Iterator[tuple[int, GenerateOutput]]: ...
    @overload
    def answers(self, requests: Iterable[ScoreRequest]) -> Iterator[tuple[int, ScoreOutput]]: ...
    def answers(self, requests: Iterable[Request]) -> Iterator[tuple[int, FinalOutput]]:
        """Runs the requests, and yields each one's index and final output as it finishes. Raises Failed if one fails.

        Only enough requests to keep the batches full are submitted at a time. Those that are still pending when the
        iteration ends are cancelled.
        """
        updates: SimpleQueue[tuple[int, RequestUpdate | Failed]] = SimpleQueue()

        def enqueue(index: int, update: RequestUpdate | Failed) -> None:
            updates.put((index, update))

        # With several replicas each queues less, since what waits for a slow one cannot go to one that becomes free.
        num_batches = max(4, 2 * self._plan.replicas)
        max_pending = num_batches * self._plan.engine.limits.max_batch_size
        unsubmitted = enumerate(requests)
        pending_ids: dict[int, int] = {}  # the id of each pending request, by its index
        try:
            while True:
                for index, request in islice(unsubmitted, max_pending - len(pending_ids)):
                    pending_ids[index] = self.submit(request, partial(enqueue, index))
                if not pending_ids:
                    return

                index, update = updates.get()
                if isinstance(update, Failed):
                    raise update
                if not isinstance(update, PartialOutput):
                    del pending_ids[index]
                    yield index, update
        finally:
            for request_id in pending_ids.values():
                self.cancel(request_id)

    def _live_replicas(self) -> list[RunningReplica]:
        return [replica for replica in self._replicas if not replica.failure]

    def _assign_to_replica(self, request_id: int, pending: PendingRequest) -> RunningReplica:
        """Adds a request to the replica with the fewest pending, and returns that replica. The lock must be held.

        A tie goes to the replica that has seen the longest prefix of the prompt, and then to the least used.
        """
        replicas = self._live_replicas()
        hashes = []
        if len(replicas) > 1:
            hashes = prefix_hashes(pending.request.token_ids, cache_owner_of(pending.request))

        def cost(replica: RunningReplica) -> tuple[int, int, int]:
            return len(replica.pending), -replica.recent_prefixes.num_matching_blocks(hashes), replica.num_assigned

        chosen = min(replicas, key=cost)
        chosen.recent_prefixes.add(hashes)
        chosen.add_request(request_id, pending)
        return chosen

    def _deliver_updates(self, replica: RunningReplica, message: StepUpdates) -> None:
        """Passes a step's updates to their requests' callbacks, which run outside the lock.

        Requests that have finished or failed are no longer pending, and the stall timeout restarts.
        """
        deliveries: list[tuple[UpdateCallback, RequestUpdate | Failed]] = []
        failed_ids = []
        with self._lock:
            for request_id, update in message.updates:
                pending = replica.pending.get(request_id)
                if not pending:  # it was cancelled
                    continue
                new_update = pending.deduplicate(update)
                if new_update is None:
                    continue
                deliveries.append((pending.on_update, new_update))
                if not isinstance(new_update, PartialOutput):
                    del replica.pending[request_id]
                if isinstance(new_update, Failed):
                    failed_ids.append(request_id)
            replica.num_waiting_in_batch = message.num_waiting_in_batch
            replica.kv_cache_usage = message.kv_cache_usage
            replica.reset_stall_deadline()

        for request_id in failed_ids:  # a replacement replica whose tokens diverged is still generating
            replica.supervisor.send(CancelRequest(request_id))
        for on_update, new_update in deliveries:
            on_update(new_update)

    def _handle_replica_failure(self, replica: RunningReplica, failure: Failed) -> None:
        """Moves a failed replica's requests to the others, or fails every request if the engine cannot go on.

        In the first case `on_replica_lost` is called, and a request that was already moved once fails.
        """
        on_replica_lost = self._on_replica_lost
        reassigned = []
        with self._lock:
            replica.failure = failure
            can_go_on = on_replica_lost and self._is_ready and self._live_replicas() and not self.failure
            if can_go_on:
                reassigned = self._reassign_requests(replica)
            elif not self.crash:
                self.crash = failure

        if on_replica_lost and can_go_on:
            for new_replica, message in reassigned:
                new_replica.supervisor.send(message)
            self._fail_pending_requests([replica])
            on_replica_lost(failure)
        else:
            self._fail_pending_requests(self._replicas)

    def _reassign_requests(self, failed_replica: RunningReplica) -> list[tuple[RunningReplica, SubmitRequest]]:
        """Assigns a failed replica's requests to live ones, and returns the messages to send. The lock must be held.

        A request is reassigned only once, in case the request itself is what kills replicas.
        """
        reassigned = []
        for request_id, pending in list(failed_replica.pending.items()):
            if pending.was_reassigned:
                continue
            del failed_replica.pending[request_id]
            pending.was_reassigned = True
            new_replica = self._assign_to_replica(request_id, pending)
            reassigned.append((new_replica, SubmitRequest(request_id, pending.request)))
        return reassigned

    def _fail_pending_requests(self, replicas: Iterable[RunningReplica]) -> None:
        """Removes these replicas' pending requests, and calls each request's callback with a Failed."""
        for replica in replicas:
            with self._lock:
                unanswered = replica.pending
                replica.pending = {}
                if unanswered:
                    replica.reset_stall_deadline()
            for pending in unanswered.values():
                pending.on_update(self.failure or replica.failure or Failed("The ranks are gone."))
