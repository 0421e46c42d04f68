"""Builds each rank's engine in a process of its own, as many at a time as memory and GPUs allow."""

import os
import selectors
import subprocess
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from pipeline.backends import Site
from pipeline.backends.tensorrt import library as libraries
from pipeline.backends.tensorrt.memory import forecast
from pipeline.backends.tensorrt.rank_build import Job, Report
from pipeline.errors import Failed
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Shard
from pipeline.system.gpus import NUMBERING, survey
from pipeline.system.processes import python_module
from pipeline.text import GIB, count

_WEIGHT_COPIES = 4  # the parser's, the optimizer's and the serialized engine's, with room to spare


def build_engine(engine: EngineSpec, site: Site) -> None:
    waiting = deque(shards(engine.model, engine.parallel))
    shares = [0.0] * len(waiting)
    free = _places(engine, site, list(waiting))
    site.doing(f"building {count(len(waiting), 'rank')} with {libraries.of(engine).title}, {len(free)} at a time")
    with selectors.DefaultSelector() as running, ExitStack() as processes:
        while waiting or running.get_map():
            while waiting and free:
                job = Job(
                    engine, waiting.popleft(), str(site.checkpoint), str(site.folder), str(site.cache_dir), free.pop()
                )
                build = _Build(job, processes)
                running.register(build.reports, selectors.EVENT_READ, build)
            for key, _ in running.select():
                build = key.data
                if (share := build.read()) is None:
                    running.unregister(build.reports)
                    free.append(build.job.device)
                shares[build.job.shard.rank] = 1.0 if share is None else share
                site.progress(round(100 * sum(shares) / len(shares)), 100)


def _places(engine: EngineSpec, site: Site, ranks: list[Shard]) -> list[int | None]:
    """One entry for each build that may run at once: its GPU, where the library needs one."""
    each = GIB + _WEIGHT_COPIES * max(forecast(engine, shard).weights for shard in ranks)
    most = max(1, min(len(ranks), len(os.sched_getaffinity(0)), psutil.virtual_memory().available // each))
    if libraries.of(engine) is libraries.RTX:
        return [None] * most
    # Kernels are chosen by timing them, so two builds never share a GPU.
    alike = [index for index, gpu in survey().chosen(site.devices).items() if gpu.target == engine.target]
    if not alike:
        raise Failed(f"TensorRT needs a {engine.target} to build on, and none is visible. Check launch.devices.")
    return [*alike[:most]]


class _Build:
    def __init__(self, job: Job, processes: ExitStack) -> None:
        self.job = job
        self._log = Path(job.folder) / f"rank{job.shard.rank}.build.log"
        command, env = python_module("pipeline.backends.tensorrt.rank_build")
        pipe = subprocess.PIPE
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                0,
                env=NUMBERING | os.environ | env,
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                start_new_session=True,
            )
        processes.enter_context(self._process)
        processes.callback(self._process.kill)
        assert self._process.stdin
        assert self._process.stdout
        self.reports = self._process.stdout
        with suppress(BrokenPipeError):  # `read` says why
            self._process.stdin.write(msgspec.json.encode(job) + b"\n")

    def read(self) -> float | None:
        """The share that is done, or None once the engine is written."""
        rank = self.job.shard.rank
        if line := self.reports.readline():
            report = msgspec.json.decode(line, type=Report)
            if report.error:
                raise Failed(f"Rank {rank}: {report.error}")
            return report.share
        if status := self._process.wait():
            last = self._log.read_text(errors="replace").strip().splitlines()[-1:]
            cause = f"was killed by signal {-status}: it crashed or ran out of memory" if status < 0 else "failed"
            raise Failed("\n".join([f"The build of rank {rank} {cause}.", *last]))
        return None
