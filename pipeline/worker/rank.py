"""A rank's life: call the driver, join the others, load the engine, and serve until told to stop."""

import atexit
import faulthandler
import os
import select
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import backend, launched
from pipeline.errors import Failed
from pipeline.launch import messages
from pipeline.launch.link import connect, sign_mpi_pickles
from pipeline.launch.messages import Cancel, Progress, Starting, Submit
from pipeline.launch.outer import outer_launcher
from pipeline.launch.rank_plan import without_work
from pipeline.runtime.rank import Runtime
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.store.cache import read_manifest
from pipeline.store.records import RunFolder
from pipeline.system.host import share_of_cores
from pipeline.text import pluralize
from pipeline.worker.control import ControlLink
from pipeline.worker.errors import explained

_HEARTBEAT_S = 0.1
_MOST_MESSAGES = 1024  # between two steps, so that a flood of requests does not hold up the running ones


class Loaded(NamedTuple):
    """An engine that was loaded while the run was being planned."""

    runtime: Runtime
    printed: bytes


def main(run_folder: str, address: str, replica: str = "0", *, ahead: Loaded | None = None) -> None:
    folder = RunFolder(Path(run_folder))
    rank = launcher.rank if (launcher := outer_launcher()) else 0
    control = ControlLink(address, rank)  # before MPI starts, so that a rank that fails there is named
    plan = None
    try:
        plan = folder.read_plan().of_replica(number := int(replica))
        _log_to(folder.rank_logs(plan, number) / f"rank{rank}.log")
        world = control.join(lambda: World(launched(plan.engine)))
        if ahead:
            sys.stdout.buffer.write(ahead.printed + b"that was while the run was being planned\n")
            sys.stdout.flush()
        if plan.device.is_gpu and world.rank == 0:
            control.send(Starting("loading the engine onto the GPU"))
        runtime = ahead.runtime if ahead else load(plan, number, world)
        _work(runtime, plan, world, control, address)
        _exit_early(plan, world)
    except BaseException as error:
        with suppress(OSError):  # the disk may be full
            traceback.print_exc()
        control.send(messages.Crash(explained(error, plan)))
        control.await_end()


def _exit_early(plan: Plan, world: World) -> None:
    """Exits without taking the engine apart, which takes seconds, and can hang where a CUDA graph holds NCCL's calls.

    Returns instead where the usual exit is needed, as by a backend that has threads and processes of its own.
    """
    if plan.device.is_gpu and backend(plan.engine.backend).stepped:
        atexit._run_exitfuncs()  # TensorRT-RTX saves its kernels in one
    elif plan.device.is_gpu or world.size > 1:
        return
    if world.size > 1:
        from mpi4py import MPI

        MPI.Finalize()
    sys.stdout.flush()
    os._exit(0)


def load(plan: Plan, replica: int, world: World) -> Runtime:
    started, plan = time.perf_counter(), without_work(plan)
    engine_dir = Path(plan.stages["build"].path or plan.source.name)
    if world.size != world.layout.world_size:
        raise Failed(
            f"it is in a world of {world.size}, but the engine needs tp × pp = {plan.world_size}. "
            f"{plan.launch.command[0]} does not belong to the MPI library that was loaded."
        )
    if (key := plan.stages["build"].key) and read_manifest(engine_dir).key != key:  # only our own engines have one
        raise Failed(f"{engine_dir} is no longer the engine that was planned. Run again.")
    if plan.launch.address and world.size > 1:
        sign_mpi_pickles()
    if plan.launch.share_cores:
        sharing = plan.launch.replicas[replica].sharing if plan.launch.replicas else 1
        threads = share_of_cores(world.gather_on_host(os.sched_getaffinity(0)) * sharing)
        plan = replace(plan, launch=replace(plan.launch, threads=threads))
    runtime = backend(plan.engine.backend).load(plan, engine_dir, world)
    print(f"rank {world.rank} of {world.size}, pid {os.getpid()}: {plan.ranks[world.rank].shard}")
    print(f"place {world.local_rank} on {socket.gethostname()}, with {pluralize(plan.launch.threads, 'thread')}")
    print(f"loaded {engine_dir} in {time.perf_counter() - started:.2f} s", flush=True)
    return runtime


def _work(runtime: Runtime, plan: Plan, world: World, control: ControlLink, address: str) -> None:
    control.device_memory = runtime.device_memory
    world.barrier()
    if world.rank:
        control.send(messages.READY)
        runtime.follow()
    else:
        if plan.device.is_gpu:
            control.send(Starting("warming up the GPU, which compiles kernels the first time"))
        runtime.warm_up()
        control.send(messages.READY)
        lead(runtime, control, address)


def _log_to(path: Path) -> None:
    """By file descriptor, so that what C libraries print lands there too."""
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()


def lead(runtime: Runtime, control: ControlLink, address: str) -> None:
    """Rank 0: takes requests from the driver, steps the scheduler, and sends back what finishes.

    It reads between steps. A reading thread would take the interpreter's lock from the one that feeds the device.
    """
    channel = connect(address)
    channel.send(messages.CHANNEL)
    incoming = select.poll()
    incoming.register(channel, select.POLLIN)
    last_sent = 0.0
    while True:
        arrived: list[object] = []
        if not runtime.busy and not incoming.poll(0):
            with runtime.resting():
                incoming.poll()
        while len(arrived) < _MOST_MESSAGES and incoming.poll(0):
            try:
                arrived += channel.recv()
            except (EOFError, OSError):  # the control link deals with a lost driver
                control.await_end()
        for message in arrived:
            match message:
                case Submit(ticket, request):
                    runtime.submit(ticket, request)
                case Cancel(ticket):
                    runtime.cancel(ticket)
                case messages.STOP:
                    runtime.stop()
                    return
        if (answers := runtime.step()) or time.monotonic() - last_sent > _HEARTBEAT_S:
            waiting = runtime.num_waiting_in_batch if isinstance(runtime, Scheduler) else 0
            channel.send(Progress(answers, waiting))
            last_sent = time.monotonic()
