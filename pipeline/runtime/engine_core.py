"""What a backend gives a rank to run, and the one that is built on a forward step."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.errors import RequestFailed
from pipeline.models import tokenizer
from pipeline.models.sharding import shards
from pipeline.models.tokenizer.spelling import TokenBytes
from pipeline.runtime.batch import logits_step
from pipeline.runtime.constraints import llguidance_tokenizer
from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.prefixes import Reuse
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.lockstep import DistributedExecutor, Executor, Lockstep
from pipeline.runtime.paged.cache import PagedKvCache
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.step import PagedExecutor
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.spec.plan import DraftPlan, Plan
from pipeline.spec.work import Request, RequestUpdate

_FULL_COLLECTION_INTERVAL = 1000  # in collections of the middle generation; Python's default is 10


class Runtime(Protocol):
    """A loaded engine. Rank 0 feeds it requests and steps it; every other rank only follows."""

    @property
    def busy(self) -> bool: ...

    def submit(self, request_id: int, request: Request) -> None: ...

    def cancel(self, request_id: int) -> None: ...

    def step(self) -> Sequence[tuple[int, RequestUpdate | RequestFailed]]:
        """Does a little work, and returns what finished or failed. It may also stream tokens to those who asked."""

    def warm_up(self) -> None:
        """Keeps the first call's set-up out of the first request's time."""

    def idle_followers(self) -> AbstractContextManager[None]:
        """Lets the other ranks sleep while rank 0 waits for work."""

    def stop(self) -> None: ...

    def follow(self) -> None:
        """Returns once rank 0 has called `stop`."""

    def device_memory(self) -> int | None:
        """The most bytes that this rank has held on its GPU, if it has one."""


class LoadContext(NamedTuple):
    """The engine that an executor is opened on: the Plan's own, or its draft."""

    plan: Plan
    engine: EngineSpec
    folder: Path
    world: World
    kv_cache_owner: PagedExecutor | SlotExecutor | None = None  # whose KV cache it uses, in place of one of its own

    @property
    def shard(self) -> Shard:
        return shards(self.engine.model, self.engine.parallel)[self.world.rank]

    @property
    def kv_cache_tokens(self) -> int:
        """Returns how many tokens a paged KV cache holds. A draft's own cache holds one sequence."""
        if self.engine is self.plan.engine and self.plan.kv_cache_tokens:
            return self.plan.kv_cache_tokens
        return self.engine.limits.max_seq_len


OpenExecutor = Callable[[LoadContext], PagedExecutor | SlotExecutor]


class EngineCore(Scheduler):
    """Our own scheduler, over a backend's executor."""

    def __init__(self, open_executor: OpenExecutor, loading: LoadContext, *, strict: bool) -> None:
        """`strict` is for an engine whose tokens a rounding error would change."""
        plan, engine, folder, world, _ = loading
        self._lockstep = Lockstep(world)
        local = open_executor(loading)
        cache = _kv_cache(local, loading, strict)
        executor = _on_all_ranks(local, loading, cache)

        self._draft: Executor | None = None
        drafter = None
        if plan.draft and (draft_loading := _draft_loading(loading, plan.draft, local)):
            local_draft = open_executor(draft_loading)
            self._draft = _on_all_ranks(local_draft, draft_loading)
            chunk = local_draft.chunk if isinstance(local_draft, SlotExecutor) else local_draft.max_step_tokens
            shared_cache = cache if plan.draft.shares_cache else None
            drafter = Drafter(self._draft, plan.draft.engine, engine.model.vocab_size, chunk, shared_cache)
        speculator = Speculator(plan.speculation.max_guesses, drafter) if plan.speculation else None

        files = tokenizer.engine_files(folder) if world.rank == 0 else None
        words = tokenizer.from_files(files) if files else None
        if words and plan.expects_grammars and TokenBytes(words).is_known:
            llguidance_tokenizer(words, engine.model.vocab_size)  # later, it would pause the batch
        super().__init__(executor, cache, engine, words, speculator)
        self.idle_followers, self.stop = self._lockstep.idle_followers, self._lockstep.stop
        self.device_memory = executor.device_memory

    def follow(self) -> None:
        self._warm_up_executors()
        self._lockstep.follow(self._executor, self._draft)

    def warm_up(self) -> None:
        self._warm_up_executors()
        for executor in filter(None, (self._executor, self._draft)):
            for token_ids in ([0, 0], [0]):  # a prefill step and a decode step
                block_table = np.arange(-(-len(token_ids) // executor.block_size), dtype=np.int32)[None]
                step = logits_step(token_ids, 0, block_table, long_rope=False, draft=executor is self._draft)
                executor.launch(step)()
        _limit_garbage_collection()

    def _warm_up_executors(self) -> None:
        self._executor.warm_up()
        if self._draft:
            self._draft.warm_up()


def _limit_garbage_collection() -> None:
    """A full collection takes as long as several steps, and the scheduler leaves next to no cycles for it to find."""
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_COLLECTION_INTERVAL)


def _on_all_ranks(local: PagedExecutor | SlotExecutor, loading: LoadContext, cache: KvCache | None = None) -> Executor:
    if isinstance(local, SlotExecutor):
        assert cache is None or isinstance(cache, ContiguousKvCache)
        return SlotAdapter(loading.world, local, loading.engine, cache)
    return DistributedExecutor(loading.world, local)


def _kv_cache(local: PagedExecutor | SlotExecutor, loading: LoadContext, strict: bool) -> KvCache:
    engine, prefix_reuse = loading.engine, loading.plan.prefix_reuse
    if not isinstance(local, SlotExecutor):
        return PagedKvCache(engine.limits, local.num_blocks, local.block_size, prefix_reuse=prefix_reuse)
    reuse = None
    if prefix_reuse:
        reuse = Reuse.exact(local.chunk, engine.model) if strict else Reuse(local.chunk)
    return ContiguousKvCache(engine.limits, local.chunk, reuse)


def _draft_loading(target: LoadContext, draft: DraftPlan, executor: PagedExecutor | SlotExecutor) -> LoadContext | None:
    """Returns the draft that this rank loads, if any.

    One that shares the KV cache is split as its target is. Any other is small, and rank 0 has it whole.
    """
    folder = Path(str(draft.stages["build"].path))
    if draft.shares_cache:
        return LoadContext(target.plan, draft.engine, folder, target.world, executor)
    if target.world.rank == 0:
        return LoadContext(target.plan, draft.engine, folder, World(draft.engine.parallel))
    return None
