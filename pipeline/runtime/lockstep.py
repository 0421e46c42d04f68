"""Keeps an engine's ranks in lockstep: rank 0 decides each step and broadcasts it, and the other ranks follow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from pipeline.runtime.step import PagedExecutor, PagedStep, StepOutput
from pipeline.runtime.world import World

# What rank 0 broadcasts besides steps.
_SLEEP = "sleep"
_STOP = "stop"


class Executor(PagedExecutor, Protocol):
    """An engine on all its ranks, as the scheduler sees it."""

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        """On rank 0: starts a step on every rank. Returns a function that waits for the step's output."""

    def follow(self, step: Any) -> None:
        """On any other rank: runs a step that `launch` broadcast."""


class DistributedExecutor:
    """The `Executor` for a backend whose KV cache is paged."""

    def __init__(self, world: World, executor: PagedExecutor) -> None:
        self._world = world
        self._executor = executor
        self._wait_for_previous: Callable[[], StepOutput] | None = None
        self.block_size = executor.block_size
        self.num_blocks = executor.num_blocks
        self.max_step_tokens = executor.max_step_tokens
        self.max_logit_rows = executor.max_logit_rows
        self.max_returned_rows = executor.max_returned_rows
        self.overlaps_steps = executor.overlaps_steps and world.layout.pp == 1
        self.warm_up = executor.warm_up
        self.device_memory = executor.device_memory

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        """On rank 0: starts a step on every rank. Returns a function that waits for the step's output."""
        self._world.broadcast(step)
        wait_for_output = self._executor.launch(step)  # None unless rank 0 is in the last pipeline stage
        return wait_for_output or self._world.receive_output

    def follow(self, step: PagedStep) -> None:
        """On any other rank: runs a step. With several pipeline stages, the last one sends rank 0 the output."""
        wait_for_output = self._executor.launch(step)
        if self.overlaps_steps:  # this rank reads each output one step late, as rank 0 does
            wait_for_output, self._wait_for_previous = self._wait_for_previous, wait_for_output
        if wait_for_output:
            output = wait_for_output()
            if self._world.layout.pp > 1:
                self._world.send_output(output)


class Lockstep:
    """The loop of the ranks that follow, and rank 0's means to pause and end that loop."""

    def __init__(self, world: World) -> None:
        self._world = world

    @contextmanager
    def idle_followers(self) -> Iterator[None]:
        """On rank 0: lets the other ranks sleep for the length of the `with` block."""
        self._world.broadcast(_SLEEP)
        self._world.waiting = True
        yield
        self._world.waiting = False
        self._world.barrier()

    def stop(self) -> None:
        """On rank 0: makes `follow` return on the other ranks."""
        self._world.broadcast(_STOP)

    def follow(self, executor: Executor, draft_executor: Executor | None) -> None:
        """On any other rank: runs each step that rank 0 broadcasts, until rank 0 calls `stop`."""
        while (message := self._world.broadcast()) != _STOP:
            if message == _SLEEP:
                self._world.barrier()
            elif draft_executor and message.draft:
                draft_executor.follow(message)
            else:
                executor.follow(message)
