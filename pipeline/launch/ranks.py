"""A running engine as the driver sees it: requests go in, and answers come out of whichever replica took them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Self, overload

from pipeline.errors import Failed
from pipeline.launch.messages import Cancel, Progress, Submit
from pipeline.launch.prefixes import beginnings
from pipeline.launch.replica import Held, Replica, ReplicaState
from pipeline.launch.supervisor import Supervisor
from pipeline.spec.plan import Plan
from pipeline.spec.work import (
    LOCAL_OWNER,
    Answer,
    Generated,
    GenerateRequest,
    Partial,
    Request,
    Scored,
    ScoreRequest,
    Sink,
    Update,
)
from pipeline.store.records import RunFolder


class Ranks:
    """A context manager that starts every replica's ranks and leaves none behind. Any thread may submit work."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        on_loss: Callable[[Failed], None] | None = None,
        doing: Callable[[str], None] = lambda _: None,
    ) -> None:
        """With `on_loss`, it outlives all replicas but the last. Without, the first failure is that of them all.

        `doing` hears of the slow parts of the start.
        """
        self._plan, self._folder, self._on_loss, self._doing = plan, folder, on_loss, doing
        self._replicas: list[Replica] = []
        self._tickets = count()
        self._lock = threading.Lock()
        self._ready = self._closed = False
        self.crash: Failed | None = None  # why the ranks ended, if they were not told to

    def __enter__(self) -> Self:
        with ExitStack() as running:
            for number in range(self._plan.replicas):
                replica = Replica(number, self._plan.launch.stall_timeout_s)
                heard, lost = partial(self._deliver, replica), partial(self._lose, replica)
                replica.supervisor = Supervisor(self._plan, self._folder, number, heard, lost)
                running.callback(replica.supervisor.close)
                self._replicas.append(replica)
            for replica in self._replicas:  # they start side by side, so the first speaks for all
                doing = self._doing if replica.number == 0 else lambda _: None
                self.world_size = replica.supervisor.wait_until_ready(doing)
            with self._lock:
                self._ready = True
            if self.crash:
                raise self.crash
            self._running = running.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        with self._running:
            for replica in self._replicas if error_type is None else ():  # all are told before any is waited for
                replica.supervisor.stop()
        self._fail(self._replicas)

    @property
    def failure(self) -> Failed | None:
        stopped = Failed("The engine has been stopped. Use it inside its `with` block.") if self._closed else None
        return self.crash or stopped

    @property
    def replicas(self) -> list[ReplicaState]:
        with self._lock:
            return [replica.state for replica in self._replicas]

    def peak_memory(self) -> list[int]:
        return [peak for replica in self._alive() for peak in replica.supervisor.peak_memory()]

    def submit(self, request: Request, sink: Sink) -> int:
        """`sink` is called from another thread, with any Partial updates and then the answer, or why none will come."""
        with self._lock:
            if failure := self.failure:
                raise failure
            ticket = next(self._tickets)
            replica = self._assign(ticket, Held(request, sink))
        replica.supervisor.send(Submit(ticket, request))
        return ticket

    def cancel(self, ticket: int) -> None:
        with self._lock:
            holder = next((replica for replica in self._replicas if replica.held.pop(ticket, None)), None)
            if holder and not holder.held:
                holder.restart_clock()
        if holder:
            holder.supervisor.send(Cancel(ticket))

    @overload
    def answers(self, requests: Iterable[GenerateRequest]) -> Iterator[tuple[int, Generated]]: ...
    @overload
    def answers(self, requests: Iterable[ScoreRequest]) -> Iterator[tuple[int, Scored]]: ...
    def answers(self, requests: Iterable[Request]) -> Iterator[tuple[int, Answer]]:
        """Each request's index and answer, as they finish. Only enough to fill the batches are sent ahead."""
        finished: SimpleQueue[tuple[int, Update | Failed]] = SimpleQueue()
        numbered, tickets = enumerate(requests), dict[int, int]()
        # Replicas queue less, since what waits for a slow one cannot go to one that has become free.
        window = max(4, 2 * self._plan.replicas) * self._plan.engine.limits.max_batch_size
        try:
            while True:
                for index, request in islice(numbered, window - len(tickets)):
                    tickets[index] = self.submit(request, partial(lambda i, a: finished.put((i, a)), index))
                if not tickets:
                    return
                index, answer = finished.get()
                if isinstance(answer, Failed):
                    raise answer
                if not isinstance(answer, Partial):
                    del tickets[index]
                    yield index, answer
        finally:
            for ticket in tickets.values():
                self.cancel(ticket)

    def _alive(self) -> list[Replica]:
        return [replica for replica in self._replicas if not replica.failure]

    def _assign(self, ticket: int, held: Held) -> Replica:
        """To the least busy replica; of several, to the one that has seen most of the prompt, or else in turn."""
        alive = self._alive()
        owner = held.request.cache_owner if isinstance(held.request, GenerateRequest) else LOCAL_OWNER
        hashes = beginnings(held.request.token_ids, owner) if len(alive) > 1 else []
        chosen = min(alive, key=lambda replica: (len(replica.held), -replica.seen.blocks_of(hashes), replica.given))
        chosen.seen.add(hashes)
        chosen.take(ticket, held)
        return chosen

    def _deliver(self, replica: Replica, progress: Progress) -> None:
        due, astray = list[tuple[Sink, Update | Failed]](), []
        with self._lock:
            for ticket, update in progress.answers:
                if (held := replica.held.get(ticket)) and (news := held.news(update)):
                    due.append((held.sink, news))
                    if not isinstance(news, Partial):
                        del replica.held[ticket]
                    if isinstance(news, Failed):
                        astray.append(ticket)
            replica.waiting_in_batch = progress.waiting_in_batch
            replica.restart_clock()
        for ticket in astray:
            replica.supervisor.send(Cancel(ticket))
        for sink, news in due:
            sink(news)

    def _lose(self, replica: Replica, failure: Failed) -> None:
        """A request is moved only once, in case it is what ends a replica."""
        moved = []
        with self._lock:
            replica.failure = failure
            on_loss = self._on_loss if self._ready and self._alive() and not self.failure else None
            if not on_loss:
                self.crash = self.crash or failure
            for ticket in [ticket for ticket, held in replica.held.items() if on_loss and not held.moved]:
                (held := replica.held.pop(ticket)).start_over()
                moved.append((self._assign(ticket, held), Submit(ticket, held.request)))
        for heir, message in moved:
            heir.supervisor.send(message)
        self._fail([replica] if on_loss else self._replicas)
        if on_loss:
            on_loss(failure)

    def _fail(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            with self._lock:
                orphans, replica.held = replica.held, {}
                if orphans:
                    replica.restart_clock()
            for held in orphans.values():
                held.sink(self.failure or replica.failure or Failed("The ranks are gone."))
