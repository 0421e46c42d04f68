"""Whether an engine fits its device, and what would if it does not."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import backend
from pipeline.errors import Fix, Problem
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout, Shard
from pipeline.spec.plan import Memory, RankPlan
from pipeline.store.cache import read_manifest
from pipeline.system.host import host_memory_bytes
from pipeline.text import format_bytes

_SHORTEST_SUGGESTED = 128
_LARGEST_BATCH = 4096


def _sharing(engine: EngineSpec, device: Device) -> tuple[RankPlan, ...]:
    """The ranks on the fullest device. A host's CPU has all the ranks on that host, of every replica."""
    ranks = backend(engine.backend).ranks(engine, device)
    largest_first = sorted(ranks, key=lambda rank: rank.memory.total, reverse=True)
    return tuple(islice(cycle(largest_first), 1 if device.is_gpu else device.ranks or len(largest_first)))


def required_bytes(engine: EngineSpec, device: Device) -> int:
    """Bytes of the fullest device."""
    if not device.is_gpu:
        return sum(rank.memory.total for rank in _sharing(engine, device))
    # Ranks that hold equal shares of like layers need the same.
    model = engine.model
    varied = model.windows or engine.checkpoint.packing or (model.experts and model.experts.dense_layers)

    def kind(shard: Shard) -> object:
        lengths = map(len, (shard.layers, shard.heads, shard.kv_heads, shard.mlp))
        return (shard.first_stage, shard.last_stage, varied and shard.layers, *lengths)

    unlike = {kind(shard): shard for shard in reversed(shards(model, engine.parallel))}
    return max(backend(engine.backend).forecast_on(device, engine, shard).total for shard in unlike.values())


def fits(engine: EngineSpec, device: Device) -> bool:
    return not device.memory or required_bytes(engine, device) <= device.memory


def largest_limits(engine: EngineSpec, device: Device) -> tuple[int, int]:
    """The largest batch that fits with the engine's other limits, and likewise the longest sequence."""

    def largest(name: str, most: int, least: int = 1) -> int:
        def too_large(value: int) -> bool:
            return not fits(replace(engine, limits=replace(engine.limits, **{name: value})), device)

        return least - 1 + bisect_left(range(least, most + 1), True, key=too_large)

    # Memory may fall at the leaner batch, and every batch from the engine's own to the answer must fit.
    own = engine.limits.max_batch_size if fits(engine, device) else 1
    leaner = backend(engine.backend).leaner_batch(engine) or own
    if (batch := largest("max_batch_size", leaner - 1, own)) == leaner - 1:
        batch = largest("max_batch_size", _LARGEST_BATCH, leaner)
    return batch, largest("max_seq_len", engine.model.max_positions)


def shortage(engine: EngineSpec, device: Device, needed_seq_len: int) -> Problem:
    ranks, limits = [rank.memory for rank in _sharing(engine, device)], engine.limits
    smaller, total = _smaller(engine, needed_seq_len, device.usual_group_size), sum(rank.total for rank in ranks)
    fixes = list(islice((fix for fix, other in smaller if fits(other, device)), 1))
    replicas = len(ranks) // engine.parallel.world_size
    if replicas > 1 and (fitting := (device.memory or 0) * replicas // total):
        fixes.append({"parallel.dp": fitting})
    subject = f"The engine's {replicas} replicas on a host need" if replicas > 1 else "The engine needs"
    batch = (
        "one request of limits."
        if backend(engine.backend).paged
        else f"limits.max_batch_size={limits.max_batch_size} × "
    )
    cause = (
        f"{subject} {format_bytes(total)}{' of a GPU' * device.is_gpu}: "
        f"{format_bytes(sum(r.weights for r in ranks))} of weights, "
        f"{format_bytes(sum(r.kv_cache for r in ranks))} of KV cache for {batch}"
        f"max_beam_width={limits.max_beam_width} × max_seq_len={limits.max_seq_len}, and workspace. "
        f"The {device.name} has {format_bytes(device.memory or 0)}"
    )
    advice = "Use more ranks or a larger GPU" if device.is_gpu else "Use a smaller model or a larger machine"
    return Problem(cause, fixes, "" if fixes and "dtype" not in fixes[0] else advice, value=total, limit=device.memory)


def measured_memory_problem(engine: EngineSpec, folder: Path, device: Device, needed_seq_len: int) -> Problem | None:
    """By its builder's own figures, if the engine in this folder has any."""
    if not device.memory or not (measured := read_manifest(folder).measured):
        return None
    forecasts = [rank.memory for rank in backend(engine.backend).ranks(engine, device)]
    ranks = [
        Memory(built.weights, forecast.kv_cache, max(built.scratch.values()) + forecast.overhead)
        for built, forecast in zip(measured, forecasts, strict=True)
    ]
    if (worst := max(ranks, key=lambda rank: rank.total)).total <= device.memory:
        return None
    # Other limits are forecast, with room for as much as this forecast fell short.
    missed = max(0, *(rank.total - forecast.total for rank, forecast in zip(ranks, forecasts, strict=True)))
    cause = (
        f"As built, the engine needs {format_bytes(worst.total)} of a GPU: {format_bytes(worst.weights)} of weights, "
        f"{format_bytes(worst.kv_cache)} of KV cache and {format_bytes(worst.workspace)} of workspace. "
        f"The {device.name} has {format_bytes(device.memory)}"
    )
    found = shortage(engine, replace(device, memory=max(1, device.memory - missed)), needed_seq_len)
    return found._replace(cause=cause, value=worst.total, limit=device.memory)


def host_shortage(engine: EngineSpec, device: Device, taken: int | None) -> Iterator[Problem]:
    """Of this machine's memory, to build in. Ranks are built one at a time where they must be."""
    if taken and taken > (here := host_memory_bytes()):
        chosen, tp, pp = backend(engine.backend), engine.parallel.tp, engine.parallel.pp
        staged = {more: replace(engine.checkpoint, parallel=Layout(tp, more)) for more in (2 * pp, 4 * pp, 8 * pp)}
        others = [(fix, replace(engine, quantization=how)) for fix, how in _narrower(engine, device.usual_group_size)]
        others += [
            ({"parallel.pp": more}, replace(engine, checkpoint=checkpoint))
            for more, checkpoint in staged.items()
            if more <= engine.model.num_layers
        ]
        fixes = [fix for fix, other in others if (chosen.build_memory(other) or 0) <= here][:2]
        cause = f"Building the engine takes about {format_bytes(taken)} of host memory, and this machine allows {format_bytes(here)}"
        yield Problem(cause, fixes, "Build on a larger one and bring it here with engine=", value=taken, limit=here)


def _narrower(engine: EngineSpec, group_size: int) -> Iterator[tuple[Fix, Quantization]]:
    if engine.checkpoint.packing:
        return
    if engine.precision not in ("fp8", "int8", "int4"):
        yield {"dtype": "int8"}, Quantization("int8", group_size, "search")
    if engine.precision != "int4" and (not engine.target or engine.target.sm >= backend(engine.backend).int4_sm):
        yield {"dtype": "int4"}, Quantization("int4", group_size, "search")


def _smaller(engine: EngineSpec, needed_seq_len: int, group_size: int) -> Iterator[tuple[Fix, EngineSpec]]:
    """Overrides and the engines that they give, the least drastic first."""
    limits = engine.limits
    batches = [limits.max_batch_size >> shift for shift in range(limits.max_batch_size.bit_length())]
    lengths = [limits.max_seq_len >> shift for shift in range(1, limits.max_seq_len.bit_length())]
    smaller = [replace(limits, max_batch_size=batch) for batch in batches] + [
        replace(limits, max_batch_size=1, max_seq_len=length, max_input_len=min(limits.max_input_len, length - 1))
        for length in lengths
        if length >= max(needed_seq_len, _SHORTEST_SUGGESTED)
    ]
    for dtype, quantization in [({}, engine.quantization), *_narrower(engine, group_size)]:
        alone = replace(engine, limits=replace(limits, max_batch_size=1), quantization=quantization)
        leaner = backend(engine.backend).leaner_batch(alone)
        last_resort = [replace(limits, max_batch_size=leaner)] if leaner else []
        for other in smaller + last_resort:
            names = ("max_batch_size", "max_seq_len", "max_input_len")
            changed = {f"limits.{n}": getattr(other, n) for n in names if getattr(other, n) != getattr(limits, n)}
            yield {**dtype, **changed}, replace(engine, limits=other, quantization=quantization)
