"""Builds each rank's engine in a process of its own, as many at a time as memory and GPUs allow."""

import selectors
from collections import deque
from contextlib import ExitStack

import psutil

from pipeline.backends.base import BuildContext
from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.backends.tensorrt.memory import build_memory
from pipeline.backends.tensorrt.rank_build import RankBuildRequest
from pipeline.errors import Failed
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec, MeasuredMemory
from pipeline.spec.model import Shard
from pipeline.store.digests import digest_of
from pipeline.system.gpus import device_order_env, survey_gpus
from pipeline.system.host import host_cores, host_memory_bytes
from pipeline.system.processes import SubprocessCall
from pipeline.text import pluralize


def build_engine(engine: EngineSpec, context: BuildContext) -> list[MeasuredMemory]:
    """Builds every rank's engine. Returns their measured sizes, or an empty list if TensorRT did not log them all."""
    waiting = deque(shards(engine.model, engine.parallel))
    progress_by_rank = [0.0] * len(waiting)
    measured: list[MeasuredMemory | None] = [None] * len(waiting)
    free_devices = _build_devices(engine, context)
    context.report_status(
        f"building {pluralize(len(waiting), 'rank')} with {library_of(engine).title}, {len(free_devices)} at a time"
    )
    with selectors.DefaultSelector() as running, ExitStack() as stack:
        while waiting or running.get_map():
            while waiting and free_devices:
                shard = waiting.popleft()
                device = free_devices.pop()
                call = stack.enter_context(_start_build(engine, shard, context, device))
                running.register(call.connection, selectors.EVENT_READ, (call, shard.rank, device))

            for key, _ in running.select():
                call, rank, device = key.data
                message = call.recv()  # the fraction that is done, or at the end the result
                if isinstance(message, float):
                    progress_by_rank[rank] = message
                else:
                    progress_by_rank[rank] = 1.0
                    measured[rank] = message
                    running.unregister(call.connection)
                    call.process.wait()  # so that its memory is free for the next
                    call.log.rename(context.folder / f"rank{rank}.build.log")
                    free_devices.append(device)
                context.report_progress(round(100 * sum(progress_by_rank) / len(progress_by_rank)), 100)
    if not all(measured):
        return []
    return [sizes for sizes in measured if sizes]


def _start_build(engine: EngineSpec, shard: Shard, context: BuildContext, device: int | None) -> SubprocessCall:
    """Starts the subprocess that builds one rank's engine, and returns its call."""
    request = RankBuildRequest(engine, shard, context.checkpoint, context.folder, context.cache_dir, device)
    log = context.new_log(f"{digest_of(engine)}-rank{shard.rank}")
    title = f"The build of rank {shard.rank}"
    return SubprocessCall(f"{__package__}.rank_build:build_rank", request, title, log, device_order_env())


def _build_devices(engine: EngineSpec, context: BuildContext) -> list[int | None]:
    """Returns an entry for each build that may run at once: its GPU, or None if the library needs none.

    Raises Failed if the library needs a GPU of the engine's target, and none is visible.
    """
    free_bytes = min(psutil.virtual_memory().available, host_memory_bytes())
    max_builds = max(1, min(engine.parallel.world_size, host_cores(), free_bytes // build_memory(engine)))
    if library_of(engine) is RTX:
        return [None] * max_builds
    # Kernels are chosen by timing them, so two builds never share a GPU.
    matching = [index for index, gpu in survey_gpus().select(context.devices).items() if gpu.target == engine.target]
    if not matching:
        raise Failed(f"TensorRT needs a {engine.target} to build on, and none is visible. Check launch.devices.")
    return [*matching[:max_builds]]
