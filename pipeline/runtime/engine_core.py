"""`Runtime`, which is what a backend loads on a rank, and `EngineCore`, the runtime that uses our scheduler."""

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
from pipeline.runtime.batch import single_sequence_step
from pipeline.runtime.constraints import llguidance_tokenizer
from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.prefixes import PrefixReusePolicy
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

_FULL_COLLECTION_INTERVAL = 1000  # middle-generation collections between two full ones; Python's default is 10
# A CPU computes about this many prompt tokens in the time that it takes to read the weights for one more step. A GPU
# computes more than a block of them, so there it never pays to wait a step for part of a block.
_CPU_STEP_COST_TOKENS = 8


class Runtime(Protocol):
    """A loaded engine. Rank 0 submits requests and steps it, and every other rank only follows."""

    @property
    def busy(self) -> bool:
        """Returns whether `step` has work to do."""

    @property
    def num_waiting_in_batch(self) -> int:
        """Returns how many requests the batch has places for, but that are not running. 0 if that is not known."""

    @property
    def kv_cache_usage(self) -> float | None:
        """Returns the share of the KV cache that running requests hold, or None if that is not known."""

    def submit(self, request_id: int, request: Request) -> None:
        """Queues a request."""

    def cancel(self, request_id: int) -> None:
        """Drops a request, if it is unfinished."""

    def step(self) -> Sequence[tuple[int, RequestUpdate | RequestFailed]]:
        """Does about one step's work. Returns the streamed tokens, final outputs and failures, with their ids."""

    def warm_up(self) -> None:
        """On rank 0: does the set-up that would otherwise count in the first request's time."""

    def idle_followers(self) -> AbstractContextManager[None]:
        """On rank 0: returns a context in which the other ranks sleep, to be entered while waiting for work."""

    def stop(self) -> None:
        """On rank 0: ends the engine's work on every rank."""

    def follow(self) -> None:
        """On any other rank: takes part in each step, until rank 0 calls `stop`."""

    def device_memory(self) -> int | None:
        """Returns the most bytes that this rank has held on its GPU, or None if it has no GPU."""

    def reported_kv_cache_tokens(self) -> int | None:
        """Returns, on rank 0, the tokens that a replica's KV cache holds, if the engine sizes and reports it."""


class LoadContext(NamedTuple):
    """What a backend needs to open an executor, for the plan's own engine or for its draft model's."""

    plan: Plan
    engine: EngineSpec
    folder: Path
    world: World
    kv_cache_owner: PagedExecutor | SlotExecutor | None = None  # an executor whose KV cache the new one shares

    @property
    def shard(self) -> Shard:
        """Returns this rank's share of the model."""
        return shards(self.engine.model, self.engine.parallel)[self.world.rank]

    @property
    def kv_cache_tokens(self) -> int:
        """Returns how many tokens a paged KV cache holds: the plan's figure, or else one sequence's, as for a draft."""
        if self.engine is self.plan.engine and self.plan.kv_cache_tokens:
            return self.plan.kv_cache_tokens
        return self.engine.limits.max_seq_len


OpenExecutor = Callable[[LoadContext], PagedExecutor | SlotExecutor]


class EngineCore(Scheduler):
    """Our scheduler, with a backend's executors opened on all ranks and a KV cache to suit them."""

    def __init__(self, open_executor: OpenExecutor, context: LoadContext, *, strict: bool) -> None:
        """Opens this rank's executors, for the engine and any draft model.

        `strict` allows only prefix reuse that changes no logit, for an engine in which rounding can change a token.
        """
        plan, engine, folder, world, _ = context
        self._lockstep = Lockstep(world)
        local_executor = open_executor(context)
        cache = _create_kv_cache(local_executor, context, strict)
        executor = _distribute(local_executor, context, cache)

        self._draft_executor: Executor | None = None
        drafter = None
        draft_context = _draft_context(context, plan.draft, local_executor) if plan.draft else None
        if plan.draft and draft_context:
            local_draft = open_executor(draft_context)
            self._draft_executor = _distribute(local_draft, draft_context)
            chunk = local_draft.chunk if isinstance(local_draft, SlotExecutor) else local_draft.max_step_tokens
            shared_cache = cache if plan.draft.shares_cache else None
            drafter = Drafter(self._draft_executor, plan.draft.engine, engine.model.vocab_size, chunk, shared_cache)
        speculator = Speculator(plan.speculation.max_guesses, drafter) if plan.speculation else None

        tokenizer_files = tokenizer.engine_files(folder) if world.rank == 0 else None
        engine_tokenizer = tokenizer.from_files(tokenizer_files) if tokenizer_files else None
        expects_grammars = plan.expects_grammars or plan.generation.json_schema
        if engine_tokenizer and expects_grammars and TokenBytes(engine_tokenizer).is_known:
            llguidance_tokenizer(engine_tokenizer, engine.model.vocab_size)  # made later, it would pause the batch
        super().__init__(executor, cache, engine, engine_tokenizer, speculator)
        self.idle_followers = self._lockstep.idle_followers
        self.stop = self._lockstep.stop
        self.device_memory = executor.device_memory

    def reported_kv_cache_tokens(self) -> None:
        """Returns None, since the Plan has sized this KV cache."""

    def follow(self) -> None:
        """On any rank but 0: warms up, and then takes part in each step until rank 0 calls `stop`."""
        self._warm_up_executors()
        self._lockstep.follow(self._executor, self._draft_executor)

    def warm_up(self) -> None:
        """On rank 0: warms up each executor, and runs a prefill step and a decode step on each.

        It then makes full garbage collections rare, for the whole process.
        """
        self._warm_up_executors()
        for executor in filter(None, (self._executor, self._draft_executor)):
            is_draft = executor is self._draft_executor
            for token_ids in ([0, 0], [0]):
                num_blocks = -(-len(token_ids) // executor.block_size)
                block_table = np.arange(num_blocks, dtype=np.int32)[None]
                step = single_sequence_step(token_ids, 0, block_table, long_rope=False, draft=is_draft)
                wait_for_output = executor.launch(step)
                wait_for_output()
        _limit_garbage_collection()

    def _warm_up_executors(self) -> None:
        """Lets this rank's executors compile and record what their steps need."""
        self._executor.warm_up()
        if self._draft_executor:
            self._draft_executor.warm_up()


def _limit_garbage_collection() -> None:
    """Exempts all existing objects from garbage collection, and makes full collections rare.

    A full collection takes as long as several steps, and the scheduler leaves almost no cycles.
    """
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_COLLECTION_INTERVAL)


def _distribute(local: PagedExecutor | SlotExecutor, context: LoadContext, cache: KvCache | None = None) -> Executor:
    """Returns the executor that runs each step on all ranks, given this rank's own."""
    if isinstance(local, SlotExecutor):
        assert cache is None or isinstance(cache, ContiguousKvCache)
        return SlotAdapter(context.world, local, context.engine, cache)
    return DistributedExecutor(context.world, local)


def _create_kv_cache(local: PagedExecutor | SlotExecutor, context: LoadContext, strict: bool) -> KvCache:
    """Returns the bookkeeping for the executor's paged or contiguous KV cache. `strict` is as in `EngineCore`."""
    engine = context.engine
    prefix_reuse = context.plan.prefix_reuse
    if not isinstance(local, SlotExecutor):
        step_cost_tokens = None if context.plan.device.is_gpu else _CPU_STEP_COST_TOKENS
        return PagedKvCache(
            engine.limits,
            local.num_blocks,
            local.block_size,
            prefix_reuse=prefix_reuse,
            step_cost_tokens=step_cost_tokens,
        )

    if not prefix_reuse:
        reuse_policy = None
    elif strict:
        reuse_policy = PrefixReusePolicy.exact(local.chunk, engine.model)
    else:
        reuse_policy = PrefixReusePolicy(local.chunk)
    return ContiguousKvCache(engine.limits, local.chunk, reuse_policy)


def _draft_context(target: LoadContext, draft: DraftPlan, executor: PagedExecutor | SlotExecutor) -> LoadContext | None:
    """Returns the context in which this rank loads the draft model, or None if this rank has no part of it.

    A draft model that shares the KV cache is split as its target is. Any other is small, and rank 0 has it whole.
    """
    folder = Path(str(draft.stages["build"].path))
    if draft.shares_cache:
        return LoadContext(target.plan, draft.engine, folder, target.world, kv_cache_owner=executor)
    if target.world.rank == 0:
        return LoadContext(target.plan, draft.engine, folder, World(draft.engine.parallel))
    return None
