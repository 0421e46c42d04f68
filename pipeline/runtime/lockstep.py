"""Rank 0 decides each step, and the other ranks follow it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from pipeline.runtime.step import PagedExecutor, PagedStep, StepOutput
from pipeline.runtime.world import World

_REST, _STOP = "rest", "stop"


class Executor(PagedExecutor, Protocol):
    """An engine on all its ranks."""

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        """On rank 0: starts a step on every rank. Returns what waits for its output."""

    def follow(self, step: Any) -> None:
        """On any other rank: runs what `launch` broadcast."""


class DistributedExecutor:
    """A paged executor on all its ranks."""

    def __init__(self, world: World, executor: PagedExecutor) -> None:
        self._world = world
        self._executor = executor
        self._unread: Callable[[], StepOutput] | None = None
        self.block_size = executor.block_size
        self.num_blocks = executor.num_blocks
        self.max_step_tokens = executor.max_step_tokens
        self.max_logit_rows = executor.max_logit_rows
        self.max_returned_rows = executor.max_returned_rows
        self.overlaps_steps = executor.overlaps_steps and world.layout.pp == 1
        self.warm_up = executor.warm_up
        self.device_memory = executor.device_memory

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        self._world.broadcast(step)
        return self._executor.launch(step) or self._world.receive_output

    def follow(self, step: PagedStep) -> None:
        wait = self._executor.launch(step)
        if self.overlaps_steps:  # it stays one step behind, as rank 0 does
            wait, self._unread = self._unread, wait
        if wait:
            output = wait()
            if self._world.layout.pp > 1:
                self._world.send_output(output)


class Lockstep:
    def __init__(self, world: World) -> None:
        self._world = world

    @contextmanager
    def idle_followers(self) -> Iterator[None]:
        """Lets the other ranks sleep while rank 0 waits for work."""
        self._world.broadcast(_REST)
        self._world.waiting = True
        yield
        self._world.waiting = False
        self._world.barrier()

    def stop(self) -> None:
        self._world.broadcast(_STOP)

    def follow(self, executor: Executor, draft: Executor | None) -> None:
        while (order := self._world.broadcast()) != _STOP:
            if order == _REST:
                self._world.barrier()
            elif draft and order.draft:
                draft.follow(order)
            else:
                executor.follow(order)
