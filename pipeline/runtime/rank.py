"""What a backend gives a rank to run, and the one that is built on a forward step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from pipeline.models import tokenizer
from pipeline.runtime.lockstep import Lockstep
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.step import Executor, Step
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Request, Update


class Runtime(Protocol):
    """A loaded engine. Rank 0 feeds it requests and steps it; every other rank only follows."""

    @property
    def busy(self) -> bool: ...

    def submit(self, ticket: int, request: Request) -> None: ...

    def cancel(self, ticket: int) -> None: ...

    def step(self) -> Sequence[tuple[int, Update]]:
        """Does a little work, and returns what finished. It may also stream tokens to those who asked."""

    def warm_up(self) -> None:
        """Keeps the first call's set-up out of the first request's time."""

    def resting(self) -> AbstractContextManager[None]:
        """Lets the other ranks sleep while rank 0 waits for work."""

    def stop(self) -> None: ...

    def follow(self) -> None:
        """Returns once rank 0 has called `stop`."""

    def device_memory(self) -> int | None:
        """The most bytes that this rank has held on its GPU, if it has one."""


class Stepped(Scheduler):
    """Our own scheduler, over a backend's forward step."""

    def __init__(
        self, executor: Executor, engine: EngineSpec, folder: Path, world: World, chunk: int = 0, top_k: int = 0
    ) -> None:
        """The executor takes `chunk` prompt tokens in a step, and can pick out the `top_k` best logits of a row."""
        chunk = chunk or engine.limits.chunk
        lockstep = Lockstep(world, executor, engine, chunk, top_k)
        files = tokenizer.engine_files(folder) if world.rank == 0 else None
        super().__init__(lockstep.forward, engine, tokenizer.from_files(files) if files else None, chunk, top_k)
        self.resting, self.stop, self.follow = lockstep.resting, lockstep.stop, lockstep.follow
        self.device_memory = executor.device_memory

    def warm_up(self) -> None:
        for tokens in ([0, 0], [0]):  # a prefill step and a decode step
            self._forward(Step([tokens], [0]))
