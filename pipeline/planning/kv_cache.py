"""The size of a paged KV cache: `limits.kv_cache_tokens`, held to the limits and to the device's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.backends import Backend, all_backends, backend
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Findings, RankPlan
from pipeline.system.gpus import survey_gpus
from pipeline.text import format_bytes

KEY = "limits.kv_cache_tokens"
_AUTO = {KEY: "auto"}
# The share of a device's memory that `auto` leaves free. A host also holds the driver, the reference and much else.
_GPU_MARGIN, _HOST_MARGIN = 0.02, 0.25


@dataclass(frozen=True)
class PoolBudget:
    """The memory that an engine's KV pool can grow into."""

    pool: KvPool
    device: Device
    needed: int  # bytes of the fullest device, with the smallest pool
    token_bytes: float  # what each further token adds to that

    @staticmethod
    def of(engine: EngineSpec, device: Device, needed: int) -> "PoolBudget | None":
        """Returns None for a backend whose cache is not paged."""
        pool = backend(engine.backend).kv_pool(engine)
        if not pool:
            return None
        token_bytes = max(kv_bytes_per_token(engine, shard) for shard in shards(engine.model, engine.parallel))
        if not device.is_gpu:
            token_bytes *= device.ranks or engine.parallel.world_size
        return PoolBudget(pool, device, needed, token_bytes / pool.memory_share)

    def needed_with(self, tokens: int) -> int:
        """Returns the bytes of the fullest device, with a pool of this size."""
        return self.needed + int(max(0, tokens - self.pool.least) * self.token_bytes)

    def fitting(self, memory: int) -> int:
        """Returns the largest pool that leaves the margin free in so much memory, or else the smallest pool."""
        margin = _HOST_MARGIN if self.device.uses_host_memory else _GPU_MARGIN
        spare = max(0, memory * (1 - margin) - self.needed)
        blocks = int(spare / self.token_bytes) // self.pool.block_size
        return self.pool.least + blocks * self.pool.block_size

    def automatic(self, memory: int | None) -> int:
        """With unknown memory it is the smallest pool. The machine that runs the engine plans it again."""
        if memory is None:
            return self.pool.least
        return min(self.pool.most, self.fitting(memory))


def plan_kv_cache(
    config: Config, engine: EngineSpec, budget: PoolBudget | None, launch: Launch, findings: Findings, *, runs: bool
) -> int | None:
    """Returns the tokens in each rank's pool, or None where that is left to the backend.

    `runs` says that the command goes on to load the engine. Only then does it count what other processes hold.
    """
    chosen, stated = backend(engine.backend), config.settings.limits.kv_cache_tokens
    if not budget:
        if stated != "auto":
            findings.add(_not_paged(config, chosen))
        return None
    if stated == "auto" and not chosen.stepped:
        return None

    device = budget.device
    if stated == "auto":
        tokens = budget.automatic(device.memory)
        if not device.memory and config.settings.launch.name == "hosts":
            cause = "cannot be worked out, since the memory of the hosts' GPUs is not known"
            advice = "Give a number, or name the GPU, as in hardware=l4"
            findings.add_obstacles("run", config.problem(KEY, cause, advice=advice))
    else:
        tokens = budget.pool.in_whole_blocks(stated)
        findings.add(*_below_one_request(config, engine, budget.pool, tokens))

    if device.memory and budget.needed_with(tokens) > device.memory:
        _report_too_large(config, budget, tokens, device.memory, findings)
    elif device.is_gpu and config.settings.launch.name == "local" and (runs or not device.declared):
        return _beside_other_processes(config, budget, tokens, _free_memory(launch), findings, runs=runs)
    return tokens


def with_pool(ranks: Sequence[RankPlan], engine: EngineSpec, tokens: int | None) -> tuple[RankPlan, ...]:
    """Returns the ranks' forecasts with a pool of this size in place of the smallest one."""
    pool = backend(engine.backend).kv_pool(engine)
    if not (pool and tokens):
        return tuple(ranks)
    grown = []
    for rank in ranks:
        more = (tokens - pool.least) * kv_bytes_per_token(engine, rank.shard)
        grown.append(replace(rank, memory=replace(rank.memory, kv_cache=rank.memory.kv_cache + more)))
    return tuple(grown)


def _free_memory(launch: Launch) -> int | None:
    """Returns the least that is free on any of the ranks' GPUs, or None if this machine has none."""
    here = survey_gpus()
    gpus = list(here.select(launch.devices).values())[: launch.ranks_per_host]
    return min(map(here.free_bytes, gpus), default=None)


def _not_paged(config: Config, chosen: Backend) -> Problem:
    cause = (
        f"cannot be used: backend={chosen.name} has no paged KV cache. It reserves limits.max_seq_len tokens for "
        "each of limits.max_batch_size requests"
    )
    fixes: list[Fix] = [_AUTO]
    if not config.settings.engine:
        where = {} if chosen.on_gpu else {"hardware": "cpu"}
        fixes += [{"backend": each.name, **where} for each in all_backends() if each.paged and each.stepped]
    return config.problem(KEY, cause, *fixes)


def _below_one_request(config: Config, engine: EngineSpec, pool: KvPool, tokens: int) -> Iterator[Problem]:
    if tokens >= pool.least:
        return
    limits = engine.limits
    request = f"limits.max_seq_len={limits.max_seq_len}"
    if limits.max_beam_width > 1:
        request += f" with {limits.max_beam_width} beams"
    cause = f"is less than the {pool.least:,} tokens that one request of {request} takes"
    advice = "" if config.settings.engine else "Lower limits.max_seq_len"
    yield config.problem(KEY, cause, {KEY: pool.least}, _AUTO, advice=advice, limit=pool.least)


def _report_too_large(config: Config, budget: PoolBudget, tokens: int, memory: int, findings: Findings) -> None:
    if budget.needed > memory:
        return  # no pool fits, which the planner reports of the engine
    problem = _beyond(config, budget, tokens, memory, f"the {budget.device.name} has {format_bytes(memory)}")
    if budget.device.declared:
        findings.add(problem)
    else:
        findings.add_obstacles("run", problem)


def _beside_other_processes(
    config: Config, budget: PoolBudget, tokens: int, free: int | None, findings: Findings, *, runs: bool
) -> int:
    """Returns the pool's tokens. A command that loads no engine plans for an idle GPU, and only notes a busy one."""
    if free is None:
        return tokens
    only_free = f"only {format_bytes(free)} of the GPU is free"
    if budget.needed > free:
        advice = "Stop the other processes that nvidia-smi lists, or choose another GPU with launch.devices"
        cause = f"The engine needs at least {format_bytes(budget.needed)}, and {only_free}"
        problem = Problem(cause, (), advice, value=budget.needed, limit=free)
    elif config.settings.limits.kv_cache_tokens == "auto":
        fewer = min(tokens, budget.automatic(free))
        if fewer < (1 - _GPU_MARGIN) * tokens:
            findings.notes.append(f"A run's KV cache holds {fewer:,} tokens, not {tokens:,}, while {only_free}.")
        return fewer if runs else tokens
    elif budget.needed_with(tokens) > free:
        problem = _beyond(config, budget, tokens, free, only_free)
    else:
        return tokens
    if runs:
        findings.add_obstacles("run", problem)
    else:
        findings.notes.append(problem.sentence())
    return tokens


def _beyond(config: Config, budget: PoolBudget, tokens: int, memory: int, shortage: str) -> Problem:
    fitting = budget.fitting(memory)
    cause = f"needs {format_bytes(budget.needed_with(tokens))} with the weights and workspace, and {shortage}"
    return config.problem(KEY, cause, {KEY: fitting}, _AUTO, limit=fitting)
