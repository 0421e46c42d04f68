"""A running engine as the driver sees it: requests go in, answers come out."""

import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Self, overload

from pipeline.errors import Failed
from pipeline.launch.messages import Cancel, Progress, Submit
from pipeline.launch.supervisor import Supervisor
from pipeline.spec.plan import Plan
from pipeline.spec.work import Answer, Generated, GenerateRequest, Partial, Request, Scored, ScoreRequest, Sink, Update
from pipeline.store.records import RunFolder


class Ranks:
    """A context manager that starts the ranks and leaves none behind. Any thread may submit work."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._sinks: dict[int, Sink] = {}
        self._tickets = count()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        self._supervisor = Supervisor(self._plan, self._folder, self._deliver, self._fail_all)
        try:
            self.world_size = self._supervisor.wait_until_ready()
        except BaseException:
            self._supervisor.close(gracefully=False)
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        self._supervisor.close(gracefully=error_type is None)
        self._fail_all()

    @property
    def crash(self) -> Failed | None:
        """Why the ranks ended, if they were not told to."""
        return self._supervisor.failure

    @property
    def failure(self) -> Failed | None:
        stopped = Failed("The engine has been stopped. Use it inside its `with` block.") if self._closed else None
        return self.crash or stopped

    def peak_memory(self) -> list[int]:
        return self._supervisor.peak_memory()

    def submit(self, request: Request, sink: Sink) -> int:
        """`sink` is called from another thread, with any Partial updates and then the answer, or why none will come."""
        with self._lock:
            if failure := self.failure:
                raise failure
            ticket = next(self._tickets)
            self._sinks[ticket] = sink
            if len(self._sinks) == 1:
                self._restart_clock()
        self._supervisor.send(Submit(ticket, request))
        return ticket

    def cancel(self, ticket: int) -> None:
        with self._lock:
            known = self._sinks.pop(ticket, None)
            if not self._sinks:
                self._restart_clock()
        if known:
            self._supervisor.send(Cancel(ticket))

    @overload
    def answers(self, requests: Iterable[GenerateRequest]) -> Iterator[tuple[int, Generated]]: ...
    @overload
    def answers(self, requests: Iterable[ScoreRequest]) -> Iterator[tuple[int, Scored]]: ...
    def answers(self, requests: Iterable[Request]) -> Iterator[tuple[int, Answer]]:
        """Each request's index and answer, as they finish. Only enough to fill the batch are sent ahead."""
        finished: SimpleQueue[tuple[int, Update | Failed]] = SimpleQueue()
        numbered, tickets = enumerate(requests), dict[int, int]()
        window = 4 * self._plan.engine.limits.max_batch_size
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

    def _deliver(self, progress: Progress) -> None:
        with self._lock:
            due = [
                (self._sinks.get(ticket) if isinstance(update, Partial) else self._sinks.pop(ticket, None), update)
                for ticket, update in progress.answers
            ]
            self._restart_clock()
        for sink, update in due:
            if sink:
                sink(update)

    def _restart_clock(self) -> None:
        timeout = self._plan.launch.stall_timeout_s
        self._supervisor.deadline = time.monotonic() + timeout if self._sinks else None

    def _fail_all(self) -> None:
        with self._lock:
            sinks, self._sinks = self._sinks, {}
        for sink in sinks.values():
            sink(self.failure or Failed("The ranks are gone."))
