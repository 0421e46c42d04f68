"""Builds each rank's engine in a process of its own, as many at a time as memory and GPUs allow."""

import os
import selectors
from collections import deque
from contextlib import ExitStack

import psutil

from pipeline.backends import BuildContext
from pipeline.backends.tensorrt.library import RTX, library_of
from pipeline.backends.tensorrt.memory import forecast
from pipeline.backends.tensorrt.rank_build import BuildRequest
from pipeline.errors import Failed
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.store.digests import digest_of
from pipeline.system.gpus import numbering, survey
from pipeline.system.processes import Call
from pipeline.text import GIB, count

_WEIGHT_COPIES = 4  # the parser's, the optimizer's and the serialized engine's, with room to spare


def build_engine(engine: EngineSpec, context: BuildContext) -> None:
    waiting = deque(shards(engine.model, engine.parallel))
    shares = [0.0] * len(waiting)
    free = _places(engine, context, list(waiting))
    context.doing(f"building {count(len(waiting), 'rank')} with {library_of(engine).title}, {len(free)} at a time")
    with selectors.DefaultSelector() as running, ExitStack() as builds:
        while waiting or running.get_map():
            while waiting and free:
                shard, device = waiting.popleft(), free.pop()
                request = BuildRequest(engine, shard, context.checkpoint, context.folder, context.cache_dir, device)
                name, log = f"The build of rank {shard.rank}", context.new_log(f"{digest_of(engine)}-rank{shard.rank}")
                call = Call(f"{__package__}.rank_build:build_rank", request, name, log, numbering())
                running.register(
                    call.connection, selectors.EVENT_READ, (builds.enter_context(call), shard.rank, device)
                )
            for key, _ in running.select():
                call, rank, device = key.data
                if (share := call.recv()) is None:
                    running.unregister(call.connection)
                    call.process.wait()  # so that its memory is free for the next
                    call.log.rename(context.folder / f"rank{rank}.build.log")
                    free.append(device)
                shares[rank] = 1.0 if share is None else share
                context.progress(round(100 * sum(shares) / len(shares)), 100)


def _places(engine: EngineSpec, context: BuildContext, ranks: list[Shard]) -> list[int | None]:
    """One entry for each build that may run at once: its GPU, where the library needs one."""
    each = GIB + _WEIGHT_COPIES * max(forecast(engine, shard).weights for shard in ranks)
    most = max(1, min(len(ranks), len(os.sched_getaffinity(0)), psutil.virtual_memory().available // each))
    if library_of(engine) is RTX:
        return [None] * most
    # Kernels are chosen by timing them, so two builds never share a GPU.
    alike = [index for index, gpu in survey().chosen(context.devices).items() if gpu.target == engine.target]
    if not alike:
        raise Failed(f"TensorRT needs a {engine.target} to build on, and none is visible. Check launch.devices.")
    return [*alike[:most]]
