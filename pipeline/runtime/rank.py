"""What a backend gives a rank to run, and the one that is built on a forward step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from pipeline.errors import RequestFailed
from pipeline.models import tokenizer
from pipeline.models.sharding import shards
from pipeline.models.tokenizer.spelling import Spelling
from pipeline.runtime.constraints import vocabulary
from pipeline.runtime.contiguous.step import SlotExecutor, SlotStep
from pipeline.runtime.lockstep import Lockstep
from pipeline.runtime.prefixes import Reuse
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.spec.plan import Plan
from pipeline.spec.work import Request, Update


class Runtime(Protocol):
    """A loaded engine. Rank 0 feeds it requests and steps it; every other rank only follows."""

    @property
    def busy(self) -> bool: ...

    def submit(self, ticket: int, request: Request) -> None: ...

    def cancel(self, ticket: int) -> None: ...

    def step(self) -> Sequence[tuple[int, Update | RequestFailed]]:
        """Does a little work, and returns what finished or failed. It may also stream tokens to those who asked."""

    def warm_up(self) -> None:
        """Keeps the first call's set-up out of the first request's time."""

    def resting(self) -> AbstractContextManager[None]:
        """Lets the other ranks sleep while rank 0 waits for work."""

    def stop(self) -> None: ...

    def follow(self) -> None:
        """Returns once rank 0 has called `stop`."""

    def device_memory(self) -> int | None:
        """The most bytes that this rank has held on its GPU, if it has one."""


class Loading(NamedTuple):
    """The engine that an executor is opened on: the Plan's own, or its draft."""

    plan: Plan
    engine: EngineSpec
    folder: Path
    world: World
    sharing: SlotExecutor | None = None  # whose KV cache it uses, in place of one of its own

    @property
    def shard(self) -> Shard:
        return shards(self.engine.model, self.engine.parallel)[self.world.rank]

    @property
    def kv_cache_tokens(self) -> int:
        """Returns how many tokens a paged KV cache holds. A draft's own cache holds one sequence."""
        if self.engine is self.plan.engine and self.plan.kv_cache_tokens:
            return self.plan.kv_cache_tokens
        return self.engine.limits.max_seq_len


class Stepped(Scheduler):
    """Our own scheduler, over a backend's forward step."""

    def __init__(self, open_executor: Callable[[Loading], SlotExecutor], loading: Loading, *, strict: bool) -> None:
        """`strict` is for an engine whose tokens a rounding error would change."""
        plan, engine, folder, world, _ = loading
        executor = open_executor(loading)
        self._lockstep = Lockstep(world, executor, engine)
        self._draft: SlotExecutor | None = None
        drafter = self._drafter = self._open_draft(open_executor, loading, executor)
        speculator = Speculator(plan.speculation.max_guesses, drafter) if plan.speculation else None
        files = tokenizer.engine_files(folder) if world.rank == 0 else None
        words = tokenizer.from_files(files) if files else None
        if words and plan.expects_grammars and Spelling(words).is_known:
            vocabulary(words, engine.model.vocab_size)  # later, it would pause the batch
        reuse = None
        if plan.prefix_reuse:
            reuse = Reuse.exact(executor.chunk, engine.model) if strict else Reuse(executor.chunk)
        super().__init__(self._lockstep.forward, engine, words, executor.chunk, executor.top_k, reuse, speculator)
        self.resting, self.stop = self._lockstep.resting, self._lockstep.stop
        self.device_memory = executor.device_memory

    def _open_draft(
        self, open_executor: Callable[[Loading], SlotExecutor], loading: Loading, target: SlotExecutor
    ) -> Drafter | None:
        """One that shares the KV cache is split as its target is. Any other is small, and rank 0 has it whole."""
        if not (draft := loading.plan.draft) or (loading.world.rank and not draft.shares_cache):
            return None
        world, sharing = (loading.world, target) if draft.shares_cache else (World(draft.engine.parallel), None)
        folder = Path(str(draft.stages["build"].path))
        self._draft = executor = open_executor(Loading(loading.plan, draft.engine, folder, world, sharing))
        forward, vocab_size = Lockstep(world, executor, draft.engine).forward, loading.engine.model.vocab_size
        return Drafter(forward, draft.engine, vocab_size, executor.chunk, executor.top_k, draft.shares_cache)

    def follow(self) -> None:
        self._lockstep.follow(self._draft)

    def warm_up(self) -> None:
        for tokens in ([0, 0], [0]):  # a prefill step and a decode step
            self._forward(SlotStep([tokens], [0]))
            if self._drafter:
                self._drafter.forward(SlotStep([tokens], [0], draft=True))
