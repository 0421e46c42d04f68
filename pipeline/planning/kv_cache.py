"""Sizes a paged KV cache: resolves `limits.kv_cache_tokens`, and checks it against the limits and the memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.backends import Backend, all_backends, get_backend, has_fixed_limits, kv_pool_of
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.models.kv_cache import KvPool
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.launch import Launch
from pipeline.spec.plan import Findings, RankPlan
from pipeline.system.gpus import survey_gpus
from pipeline.text import format_bytes

_KEY = "limits.kv_cache_tokens"
_USE_AUTO = {_KEY: "auto"}
# The share of a device's memory that `auto` leaves free. A host also holds the driver, the reference and much else.
_GPU_MARGIN = 0.02
_HOST_MARGIN = 0.25


@dataclass(frozen=True)
class PoolBudget:
    """Converts between the size of an engine's KV pool and the memory of the fullest device."""

    pool: KvPool
    device: Device
    min_bytes: int  # the memory that the device needs with the smallest pool
    bytes_per_token: float  # the memory that each further token adds

    @staticmethod
    def of(engine: EngineSpec, device: Device, min_bytes: int) -> "PoolBudget | None":
        """Returns the engine's budget, or None if its KV cache is not paged. `min_bytes` includes the smallest pool."""
        pool = kv_pool_of(engine)
        if not pool:
            return None
        runner = get_backend(engine.backend).runner
        rank_shards = shards(engine.model, engine.parallel)
        bytes_per_token = max(runner.kv_bytes_per_token(engine, shard) for shard in rank_shards)
        if not device.is_gpu:
            bytes_per_token *= device.ranks or engine.parallel.world_size
        return PoolBudget(pool, device, min_bytes, bytes_per_token / pool.memory_share)

    @property
    def min_tokens(self) -> int:
        """Returns the size of the pool that `min_bytes` includes."""
        return max(self.pool.least, self.pool.reserved)

    def sized_as(self, shorter: EngineSpec) -> "PoolBudget":
        """Returns the budget whose `auto` pool holds one request of full length, or a full batch of `shorter`'s."""
        shorter_pool = kv_pool_of(shorter)
        assert shorter_pool
        most = max(self.pool.least, shorter_pool.most)
        return PoolBudget(self.pool._replace(most=most), self.device, self.min_bytes, self.bytes_per_token)

    def required_bytes(self, num_tokens: int) -> int:
        """Returns the memory that the fullest device needs with a pool of this size."""
        return self.min_bytes + int(max(0, num_tokens - self.min_tokens) * self.bytes_per_token)

    def largest_pool(self, memory: int) -> int:
        """Returns the tokens in the largest pool that leaves the margin free, or else in the smallest pool."""
        margin = _HOST_MARGIN if self.device.uses_host_memory else _GPU_MARGIN
        spare_bytes = max(0, memory * (1 - margin) - self.min_bytes)
        spare_blocks = int(spare_bytes / self.bytes_per_token) // self.pool.block_size
        return self.min_tokens + spare_blocks * self.pool.block_size

    def auto_pool(self, memory: int | None) -> int:
        """Returns the tokens for `auto`: as many as fit in `memory`, but no more than a full batch can use.

        An unknown `memory` gives the smallest pool.
        """
        if memory is None:  # the machine that runs the engine plans it again
            return self.pool.least
        return min(self.pool.most, self.largest_pool(memory))


def plan_kv_cache(
    config: Config,
    engine: EngineSpec,
    budget: PoolBudget | None,
    launch: Launch,
    findings: Findings,
    *,
    will_load: bool,
) -> int | None:
    """Returns the tokens in each rank's pool, or None if there is no pool or the backend sizes its own.

    The memory that other processes hold counts only if the command `will_load` the engine. Adds a problem or an
    obstacle if the pool is too small or too large.
    """
    backend = get_backend(engine.backend)
    stated = config.settings.limits.kv_cache_tokens
    if not budget:
        if stated != "auto":
            findings.add(_not_paged_problem(config, backend))
        return None
    if stated == "auto" and budget.device.is_gpu and not backend.runner.uses_our_scheduler:
        return None  # on a CPU, an engine that sized its own pool would take the host's memory

    device = budget.device
    num_tokens = _requested_tokens(config, engine, budget, findings)
    if engine.model.has_guessed_sizes:  # a guess refuses nothing
        return num_tokens
    if device.memory and budget.required_bytes(num_tokens) > device.memory:
        _report_too_large(config, budget, num_tokens, device.memory, findings)
        return num_tokens

    free_bytes = free_gpu_bytes(config, device, launch) if will_load or not device.declared else None
    if free_bytes is None:
        return num_tokens
    return _fit_beside_other_processes(config, budget, num_tokens, free_bytes, findings, will_load=will_load)


def with_pool_size(ranks: Sequence[RankPlan], engine: EngineSpec, num_tokens: int | None) -> tuple[RankPlan, ...]:
    """Returns the ranks with a pool of this size in their memory forecasts, in place of the smallest pool.

    Without a paged cache or a size, the ranks are unchanged.
    """
    pool = kv_pool_of(engine)
    if not (pool and num_tokens):
        return tuple(ranks)
    runner = get_backend(engine.backend).runner
    resized = []
    for rank in ranks:
        added_bytes = (num_tokens - pool.least) * runner.kv_bytes_per_token(engine, rank.shard)
        memory = replace(rank.memory, kv_cache=rank.memory.kv_cache + added_bytes)
        resized.append(replace(rank, memory=memory))
    return tuple(resized)


def _requested_tokens(config: Config, engine: EngineSpec, budget: PoolBudget, findings: Findings) -> int:
    """Returns the pool's tokens on an idle device: the stated number in whole blocks, or else those of `auto`.

    Adds a problem if the stated pool is too small, or an obstacle if `auto` does not know the hosts' memory.
    """
    stated = config.settings.limits.kv_cache_tokens
    if stated != "auto":
        num_tokens = budget.pool.in_whole_blocks(stated)
        if num_tokens < budget.pool.least:
            findings.add(_too_small_problem(config, engine, budget.pool))
        return num_tokens

    if not budget.device.memory and config.settings.launch.name == "hosts":
        cause = "cannot be worked out, since the memory of the hosts' GPUs is not known"
        advice = "Give a number, or name the GPU, as in hardware=l4"
        findings.add_obstacles("run", config.problem(_KEY, cause, advice=advice))
    return budget.auto_pool(budget.device.memory)


def free_gpu_bytes(config: Config, device: Device, launch: Launch) -> int | None:
    """Returns the free bytes of the fullest of the ranks' GPUs, or None unless they are on GPUs of this machine."""
    if not (device.is_gpu and config.settings.launch.name == "local"):
        return None
    survey = survey_gpus()
    gpus = list(survey.select(launch.devices).values())[: launch.ranks_per_host]
    return min(map(survey.free_bytes, gpus), default=None)


def _not_paged_problem(config: Config, backend: Backend) -> Problem:
    """Returns the problem with a stated pool on a backend that has none."""
    cause = (
        f"cannot be used: backend={backend.name} has no paged KV cache. It reserves limits.max_seq_len tokens for "
        "each of limits.max_batch_size requests"
    )
    fixes: list[Fix] = [_USE_AUTO]
    if not config.settings.engine:
        fixes += _paged_backend_fixes(on_gpu="gpu" in backend.device_types)
    return config.problem(_KEY, cause, *fixes)


def _paged_backend_fixes(*, on_gpu: bool) -> list[Fix]:
    """Returns a fix for each backend that has our paged KV cache on a GPU, or on this machine's CPU."""
    device_type = "gpu" if on_gpu else "cpu"
    fixes: list[Fix] = []
    for backend in all_backends():
        has_our_paged_cache = backend.runner.is_paged and backend.runner.uses_our_scheduler
        if not (has_our_paged_cache and device_type in backend.device_types and backend.is_installed_for(None)):
            continue
        if not on_gpu and "gpu" in backend.device_types:
            fixes.append({"backend": backend.name, "hardware": CPU})
        else:
            fixes.append({"backend": backend.name})
    return fixes


def _too_small_problem(config: Config, engine: EngineSpec, pool: KvPool) -> Problem:
    """Returns the problem with a stated pool that cannot hold one request of full length."""
    limits = engine.limits
    request = f"limits.max_seq_len={limits.max_seq_len}"
    if limits.max_beam_width > 1:
        request += f" with {limits.max_beam_width} beams"
    cause = f"is less than the {pool.least:,} tokens that one request of {request} takes"
    advice = "" if config.settings.engine and has_fixed_limits(engine) else "Lower limits.max_seq_len"
    return config.problem(_KEY, cause, {_KEY: pool.least}, _USE_AUTO, advice=advice, limit=pool.least)


def _too_large_problem(config: Config, budget: PoolBudget, num_tokens: int, memory: int, available: str) -> Problem:
    """Returns the problem with a pool that exceeds `memory`. `available` says in words how much there is."""
    largest = budget.largest_pool(memory)
    cause = f"needs {format_bytes(budget.required_bytes(num_tokens))} with the weights and workspace, and {available}"
    return config.problem(_KEY, cause, {_KEY: largest}, _USE_AUTO, limit=largest)


def _report_too_large(config: Config, budget: PoolBudget, num_tokens: int, memory: int, findings: Findings) -> None:
    """Reports a pool that exceeds `memory`: as a problem on a declared device, or else as an obstacle to the run.

    Reports nothing if even the smallest pool is too large.
    """
    if budget.min_bytes > memory:
        return  # no pool fits, which the stages step reports as a problem with the engine
    available = f"the {budget.device.name} has {format_bytes(memory)}"
    problem = _too_large_problem(config, budget, num_tokens, memory, available)
    if budget.device.declared:
        findings.add(problem)
    else:
        findings.add_obstacles("run", problem)


def _fit_beside_other_processes(
    config: Config, budget: PoolBudget, num_tokens: int, free_bytes: int, findings: Findings, *, will_load: bool
) -> int:
    """Returns the pool's tokens on a GPU that has only `free_bytes` free. Only an `auto` pool shrinks to fit.

    A pool that does not fit is an obstacle to the run. Without `will_load`, nothing shrinks and it is only a note.
    """
    available = f"only {format_bytes(free_bytes)} of the GPU is free"
    if budget.min_bytes > free_bytes:
        cause = f"The engine needs at least {format_bytes(budget.min_bytes)}, and {available}"
        advice = "Stop the other processes that nvidia-smi lists, or choose another GPU with launch.devices"
        problem = Problem(cause, advice=advice, value=budget.min_bytes, limit=free_bytes)
    elif config.settings.limits.kv_cache_tokens == "auto":
        fewer = min(num_tokens, budget.auto_pool(free_bytes))
        if fewer < (1 - _GPU_MARGIN) * num_tokens:
            findings.notes.append(f"A run's KV cache holds {fewer:,} tokens, not {num_tokens:,}, while {available}.")
        return fewer if will_load else num_tokens
    elif budget.required_bytes(num_tokens) > free_bytes:
        problem = _too_large_problem(config, budget, num_tokens, free_bytes, available)
    else:
        return num_tokens

    if will_load:
        findings.add_obstacles("run", problem)
    else:
        findings.notes.append(problem.sentence())
    return num_tokens
