"""Builds each rank's engine in a process of its own, as many at a time as memory and GPUs allow."""

import selectors
from collections import deque
from contextlib import ExitStack

import psutil

from pipeline.backends.base import BuildContext
from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.backends.tensorrt.memory import build_memory
from pipeline.backends.tensorrt.rank_build import BuildRequest
from pipeline.errors import Failed
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec, MeasuredMemory
from pipeline.store.digests import digest_of
from pipeline.system.gpus import device_order_env, survey_gpus
from pipeline.system.host import host_cores, host_memory_bytes
from pipeline.system.processes import SubprocessCall
from pipeline.text import pluralize


def build_engine(engine: EngineSpec, context: BuildContext) -> list[MeasuredMemory]:
    waiting = deque(shards(engine.model, engine.parallel))
    shares = [0.0] * len(waiting)
    measured: list[MeasuredMemory | None] = [None] * len(waiting)
    free = _places(engine, context)
    context.report_status(
        f"building {pluralize(len(waiting), 'rank')} with {library_of(engine).title}, {len(free)} at a time"
    )
    with selectors.DefaultSelector() as running, ExitStack() as builds:
        while waiting or running.get_map():
            while waiting and free:
                shard, device = waiting.popleft(), free.pop()
                request = BuildRequest(engine, shard, context.checkpoint, context.folder, context.cache_dir, device)
                name, log = f"The build of rank {shard.rank}", context.new_log(f"{digest_of(engine)}-rank{shard.rank}")
                call = SubprocessCall(f"{__package__}.rank_build:build_rank", request, name, log, device_order_env())
                running.register(
                    call.connection, selectors.EVENT_READ, (builds.enter_context(call), shard.rank, device)
                )
            for key, _ in running.select():
                call, rank, device = key.data
                if not isinstance(share := call.recv(), float):
                    measured[rank], share = share, 1.0
                    running.unregister(call.connection)
                    call.process.wait()  # so that its memory is free for the next
                    call.log.rename(context.folder / f"rank{rank}.build.log")
                    free.append(device)
                shares[rank] = share
                context.report_progress(round(100 * sum(shares) / len(shares)), 100)
    return [each for each in measured if each] if all(measured) else []


def _places(engine: EngineSpec, context: BuildContext) -> list[int | None]:
    """One entry for each build that may run at once: its GPU, where the library needs one."""
    room = min(psutil.virtual_memory().available, host_memory_bytes())
    most = max(1, min(engine.parallel.world_size, host_cores(), room // build_memory(engine)))
    if library_of(engine) is RTX:
        return [None] * most
    # Kernels are chosen by timing them, so two builds never share a GPU.
    alike = [index for index, gpu in survey_gpus().select(context.devices).items() if gpu.target == engine.target]
    if not alike:
        raise Failed(f"TensorRT needs a {engine.target} to build on, and none is visible. Check launch.devices.")
    return [*alike[:most]]
