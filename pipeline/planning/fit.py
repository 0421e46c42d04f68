"""Whether an engine fits its device, and the search for the overrides that make it fit.

Every such search is `find_fixes` over a series of alternatives, which begins with the least drastic.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import get_backend, kv_pool_of, plan_ranks
from pipeline.errors import Fix, Problem
from pipeline.models.sharding import distinct_shards
from pipeline.spec.artifacts import EngineSpec, Limits, Quantization
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Memory
from pipeline.store.cache import read_manifest
from pipeline.system.host import host_memory_bytes
from pipeline.text import format_bytes

_MIN_SUGGESTED_SEQ_LEN = 128
_MAX_BATCH_SIZE = 4096


class Alternative(NamedTuple):
    """Some overrides, and the engine that they would give."""

    fix: Fix
    engine: EngineSpec


def find_fixes(
    alternatives: Iterable[Alternative], fits: Callable[[EngineSpec], bool], count: int = 1
) -> list[Alternative]:
    """Returns the first `count` alternatives whose engines fit. Later ones are not tried."""
    fitting = (alternative for alternative in alternatives if fits(alternative.engine))
    return list(islice(fitting, count))


def required_bytes(engine: EngineSpec, device: Device) -> int:
    """Returns the memory that the engine needs on the fullest device, with the smallest KV cache that it can have."""
    if not device.is_gpu:
        return sum(memory.total for memory in _ranks_on_fullest_device(engine, device))
    backend = get_backend(engine.backend)
    return max(backend.estimate_memory(engine, shard, device).total for shard in distinct_shards(engine))


def _ranks_on_fullest_device(engine: EngineSpec, device: Device) -> list[Memory]:
    """Returns the memory of the largest rank on a GPU, or of all the ranks, of every replica, that share a CPU."""
    memories = [rank.memory for rank in plan_ranks(engine, device)]
    memories.sort(key=lambda memory: memory.total, reverse=True)
    if device.is_gpu:
        return memories[:1]
    return list(islice(cycle(memories), device.ranks or len(memories)))


def _fits(engine: EngineSpec, device: Device) -> bool:
    """Returns whether the engine fits, without any draft. Anything fits a device whose memory is not known."""
    return not device.memory or required_bytes(engine, device) <= device.memory


def _min_dense_moe_batch(engine: EngineSpec) -> int | None:
    """Returns the larger batch size at which the experts are built densely and may need less memory, or None."""
    builder = get_backend(engine.backend).builder
    return builder.min_dense_moe_batch(engine) if builder else None


def largest_limits(engine: EngineSpec, device: Device) -> tuple[int, int]:
    """Returns the largest batch size that fits with the engine's other limits, and likewise the longest sequence.

    Either is 0 if nothing fits.
    """

    def largest(name: str, low: int, high: int) -> int:
        """Returns the largest value of one limit that fits, or `low - 1` if none from `low` to `high` does."""

        def is_too_large(value: int) -> bool:
            return not _fits(replace(engine, limits=replace(engine.limits, **{name: value})), device)

        return low - 1 + bisect_left(range(low, high + 1), True, key=is_too_large)

    # Memory may fall where the experts become dense, and every batch from the engine's own to the answer must fit.
    start = engine.limits.max_batch_size if _fits(engine, device) else 1
    dense_start = _min_dense_moe_batch(engine) or start
    batch_size = largest("max_batch_size", start, dense_start - 1)
    if batch_size == dense_start - 1:
        batch_size = largest("max_batch_size", dense_start, _MAX_BATCH_SIZE)
    return batch_size, largest("max_seq_len", 1, engine.model.max_positions)


def memory_problem(engine: EngineSpec, device: Device, min_seq_len: int, draft_bytes: int = 0) -> Problem:
    """Returns the problem for an engine that is known not to fit beside its draft's `draft_bytes`.

    No fix lowers `max_seq_len` below `min_seq_len`.
    """
    available = _with_less_memory(device, draft_bytes)
    ranks = _ranks_on_fullest_device(engine, device)
    cause = f"{_describe_need(engine, device, ranks)}. The {device.name} has {format_bytes(available.memory or 0)}"
    fixes, advice = _memory_remedies(engine, available, min_seq_len)
    if draft_bytes:
        cause += f" beside the {format_bytes(draft_bytes)} of the draft"
        fixes.append({"speculate": "ngram"})
    return Problem(cause, fixes, advice, value=sum(rank.total for rank in ranks), limit=available.memory)


def _with_less_memory(device: Device, reserved_bytes: int) -> Device:
    """Returns the device without the reserved bytes. One byte stays, since 0 would mean that the memory is unknown."""
    return replace(device, memory=max(1, (device.memory or 0) - reserved_bytes))


def _describe_need(engine: EngineSpec, device: Device, ranks: list[Memory]) -> str:
    """Returns a sentence, without its full stop, that says how much memory these ranks need, and for what."""
    replicas = len(ranks) // engine.parallel.world_size
    subject = f"The engine's {replicas} replicas on a host need" if replicas > 1 else "The engine needs"
    total = format_bytes(sum(rank.total for rank in ranks))
    if device.is_gpu:
        total += " of a GPU"

    limits = engine.limits
    request = f"max_beam_width={limits.max_beam_width} × max_seq_len={limits.max_seq_len}"
    pool = kv_pool_of(engine)
    if pool and pool.reserved > pool.least:
        cached = f"the state of limits.max_batch_size={limits.max_batch_size} requests"
    elif pool:
        cached = f"one request of limits.{request}"
    else:
        cached = f"limits.max_batch_size={limits.max_batch_size} × {request}"

    weights = format_bytes(sum(rank.weights for rank in ranks))
    kv_cache = format_bytes(sum(rank.kv_cache for rank in ranks))
    need = f"{subject} {total}: {weights} of weights, {kv_cache} of KV cache for {cached}, and workspace"
    if pool and pool.memory_share < 1:
        need += f", all within the {pool.memory_share:.0%} of a GPU that backend={engine.backend} takes"
    return need


def _memory_remedies(engine: EngineSpec, device: Device, min_seq_len: int) -> tuple[list[Fix], str]:
    """Returns the fixes that make the engine fit the device, and advice on larger hardware.

    The advice is empty unless there is no fix, or the first fix quantizes the weights.
    """
    alternatives = _smaller_engines(engine, device, min_seq_len)
    fixes = [found.fix for found in find_fixes(alternatives, lambda other: _fits(other, device))]

    ranks = _ranks_on_fullest_device(engine, device)
    replicas = len(ranks) // engine.parallel.world_size
    fitting_replicas = (device.memory or 0) * replicas // sum(rank.total for rank in ranks)
    if replicas > 1 and fitting_replicas:
        fixes.append({"parallel.dp": fitting_replicas})

    if fixes and "dtype" not in fixes[0]:
        return fixes, ""
    if device.is_gpu:
        return fixes, "Use more ranks or a larger GPU"
    return fixes, "Use a smaller model or a larger machine"


def measured_memory_problem(engine: EngineSpec, folder: Path, device: Device, min_seq_len: int) -> Problem | None:
    """Returns the problem if the built engine in this folder does not fit, by the sizes that its builder measured.

    Returns None if it fits, if nothing was measured, or if the device's memory is not known.
    """
    if not device.memory:
        return None
    measurements = read_manifest(folder).measured
    if not measurements:
        return None

    as_built = []
    underestimate = 0
    for measured, rank in zip(measurements, plan_ranks(engine, device), strict=True):
        memory = Memory(measured.weights, rank.memory.kv_cache, max(measured.scratch.values()) + rank.memory.overhead)
        as_built.append(memory)
        underestimate = max(underestimate, memory.total - rank.memory.total)
    largest = max(as_built, key=lambda memory: memory.total)
    if largest.total <= device.memory:
        return None

    cause = (
        f"As built, the engine needs {format_bytes(largest.total)} of a GPU: {format_bytes(largest.weights)} of "
        f"weights, {format_bytes(largest.kv_cache)} of KV cache and {format_bytes(largest.workspace)} of workspace. "
        f"The {device.name} has {format_bytes(device.memory)}"
    )
    # Other limits can only be forecast, so they leave room for the same error.
    fixes, advice = _memory_remedies(engine, _with_less_memory(device, underestimate), min_seq_len)
    return Problem(cause, fixes, advice, value=largest.total, limit=device.memory)


def build_memory_problem(engine: EngineSpec, device: Device, needed_bytes: int | None) -> Problem | None:
    """Returns the problem if this machine has less memory than the `needed_bytes` to build a rank, or else None."""
    builder = get_backend(engine.backend).builder
    if not (builder and needed_bytes):
        return None
    available = host_memory_bytes()
    if needed_bytes <= available:
        return None

    alternatives = [*_quantized_engines(engine, device), *_deeper_pipelines(engine)]
    found = find_fixes(alternatives, lambda other: (builder.host_memory_bytes(other) or 0) <= available, count=2)
    cause = (
        f"Building the engine takes about {format_bytes(needed_bytes)} of host memory, "
        f"and this machine allows {format_bytes(available)}"
    )
    advice = "Build on a larger machine and give the result as engine="
    return Problem(cause, [each.fix for each in found], advice, value=needed_bytes, limit=available)


def _quantized_engines(engine: EngineSpec, device: Device) -> Iterator[Alternative]:
    """Yields the engine in int8 and then in int4, where those have fewer bits and the GPU supports them.

    Yields nothing for a model that was published quantized.
    """
    if engine.checkpoint.packing:
        return
    if engine.precision not in ("fp8", "int8", "int4"):
        int8 = Quantization("int8", device.usual_group_size, "search")
        yield Alternative({"dtype": "int8"}, replace(engine, quantization=int8))

    has_int4 = not engine.target or engine.target.sm >= get_backend(engine.backend).gpu.int4_min_sm
    if engine.precision != "int4" and has_int4:
        int4 = Quantization("int4", device.usual_group_size, "search")
        yield Alternative({"dtype": "int4"}, replace(engine, quantization=int4))


def _deeper_pipelines(engine: EngineSpec) -> Iterator[Alternative]:
    """Yields the engine with two, four and eight times its pipeline stages, as far as it has layers for them."""
    for factor in (2, 4, 8):
        pp = factor * engine.parallel.pp
        if pp <= engine.model.num_layers:
            checkpoint = replace(engine.checkpoint, parallel=Layout(engine.parallel.tp, pp))
            yield Alternative({"parallel.pp": pp}, replace(engine, checkpoint=checkpoint))


def _smaller_engines(engine: EngineSpec, device: Device, min_seq_len: int) -> Iterator[Alternative]:
    """Yields the engine at each of `_lower_limits`, first with its own weights and then with quantized ones."""
    for dtype_fix, base in [Alternative({}, engine), *_quantized_engines(engine, device)]:
        for limits in _lower_limits(base, min_seq_len):
            fix = dict(dtype_fix)
            for name in ("max_batch_size", "max_seq_len", "max_input_len"):
                if getattr(limits, name) != getattr(engine.limits, name):
                    fix[f"limits.{name}"] = getattr(limits, name)
            yield Alternative(fix, replace(base, limits=limits))


def _lower_limits(engine: EngineSpec, min_seq_len: int) -> Iterator[Limits]:
    """Yields the engine's limits, then halves the batch size down to 1, and then halves the sequence length.

    Last comes a larger batch size, if a mixture of experts may need less memory at one.
    """
    limits = engine.limits
    batch_size = limits.max_batch_size
    while batch_size:
        yield replace(limits, max_batch_size=batch_size)
        batch_size //= 2

    single = replace(limits, max_batch_size=1)
    seq_len = limits.max_seq_len // 2
    while seq_len >= max(min_seq_len, _MIN_SUGGESTED_SEQ_LEN):
        yield replace(single, max_seq_len=seq_len, max_input_len=min(limits.max_input_len, seq_len - 1))
        seq_len //= 2

    dense_batch_size = _min_dense_moe_batch(replace(engine, limits=single))
    if dense_batch_size:
        yield replace(limits, max_batch_size=dense_batch_size)
