"""Runs a frontend from its start until a signal or a failure, and then drains and closes it."""

import asyncio
import gc
import resource
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import Failed
from pipeline.stages.observer import Observer

_POLL_S = 0.1
# The hard limit may be a billion, which is too high: children inherit it, and some close every descriptor up to it.
_MAX_OPEN_FILES = 2**18
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ServerObserver(Observer):
    """Receives a server's progress, in addition to that of the stages."""

    def ready(self, where: Mapping[str, str]) -> None:
        """Reports that requests can be answered. `where` has the addresses, the model's name and the log folder."""

    def stopping(self) -> None:
        """Reports that a signal has arrived, and that the server is finishing the requests in flight."""


class Frontend(Protocol):
    """The server that clients connect to: the OpenAI-compatible API, or Triton."""

    async def start(self) -> Mapping[str, str]:
        """Waits until a request can be answered, and returns the addresses and the model's name."""

    def failure(self) -> Failed | None:
        """Returns the error that has stopped the frontend, or None while it is healthy."""

    async def drain(self) -> None:
        """Stops taking requests, and waits until those in flight have been answered."""

    async def close(self) -> None:
        """Stops the frontend, whatever its state, and frees what it holds."""


@dataclass
class FrontendRunner:
    """Runs a frontend while watching for signals, and for a failure of the frontend or of the ranks."""

    frontend: Frontend
    find_rank_failure: Callable[[], Failed | None]
    drain_timeout_s: float
    log_dir: Path
    observer: ServerObserver
    _signals: list[int] = field(default_factory=list, init=False)

    def run(self) -> None:
        """Serves until a signal arrives, and returns once the requests in flight have been answered.

        After Ctrl-C it drains too, and then raises KeyboardInterrupt. A second signal, or one during the start, raises
        that at once. Raises Failed if the frontend or a rank fails, or if the drain times out.
        """
        gc.freeze()  # or each full collection would pause every stream to walk all that has been imported
        _raise_open_file_limit()
        with _record_signals(self._signals):
            is_drained = asyncio.run(self._serve())
        if not is_drained or signal.SIGINT in self._signals:
            raise KeyboardInterrupt

    async def _serve(self) -> bool:
        """Starts, serves, drains and closes. Returns False if a signal cut the start or the drain short."""
        try:
            starting = asyncio.create_task(self.frontend.start())
            if not await self._wait_for(starting, tolerated_signals=0):
                return False
            self.observer.ready({**starting.result(), "logs": str(self.log_dir)})

            forever = asyncio.Event().wait()
            await self._wait_for(forever, tolerated_signals=0)
            self.observer.stopping()
            return await self._drain()
        finally:
            await self.frontend.close()

    async def _drain(self) -> bool:
        """Drains the frontend. Returns False if a second signal arrives, and raises Failed on a timeout."""
        try:
            draining = asyncio.wait_for(self.frontend.drain(), self.drain_timeout_s)
            return await self._wait_for(draining, tolerated_signals=1)
        except TimeoutError:
            raise Failed(
                f"Requests were still in flight after serve.drain_timeout_s={self.drain_timeout_s:g}, and were cut off."
            ) from None

    async def _wait_for(self, work: Awaitable[Any], tolerated_signals: int) -> bool:
        """Returns True when `work` is done, or cancels it and returns False on a signal beyond `tolerated_signals`.

        Signals are counted from the server's start. Raises Failed if the ranks or the frontend fail in the meantime.
        """
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=_POLL_S)
                failure = self.find_rank_failure() or self.frontend.failure()
                if failure:
                    raise failure
                if task.done():
                    task.result()
                    return True
                if len(self._signals) > tolerated_signals:
                    return False
        finally:
            task.cancel()


def _raise_open_file_limit() -> None:
    """Raises the soft limit on open files. Each connection takes one, and 1,024 is less than a GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


@contextmanager
def _record_signals(received: list[int]) -> Iterator[None]:
    """Appends each stop signal to `received` instead of acting on it. An ignored signal stays ignored."""
    old_handlers = {}
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            old_handlers[number] = signal.signal(number, lambda signum, _: received.append(signum))
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
