"""A rank's life: call the driver, join the others, load the engine, and serve until told to stop."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.backends import backend, launched
from pipeline.errors import Failed
from pipeline.launch import messages
from pipeline.launch.link import connect, sign_mpi_pickles
from pipeline.launch.loading import without_work
from pipeline.launch.messages import Cancel, Progress, Submit
from pipeline.launch.outer import outer_launcher
from pipeline.runtime.rank import Runtime
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.store.cache import read_manifest
from pipeline.store.records import RunFolder
from pipeline.system.host import share_of_cores
from pipeline.text import count, first_line
from pipeline.worker.control import ControlLink

_HEARTBEAT_S = 0.1


class Loaded(NamedTuple):
    """An engine that was loaded while the run was being planned."""

    runtime: Runtime
    printed: bytes


def main(run_folder: str, address: str, replica: str = "0", *, ahead: Loaded | None = None) -> None:
    folder = RunFolder(Path(run_folder))
    rank = launcher.rank if (launcher := outer_launcher()) else 0
    control = ControlLink(address, rank)  # before MPI starts, so that a rank that fails there is named
    try:
        plan = folder.read_plan().of_replica(number := int(replica))
        _log_to(folder.rank_logs(plan, number) / f"rank{rank}.log")
        world = control.join(lambda: World(launched(plan.engine)))
        if ahead:
            sys.stdout.buffer.write(ahead.printed + b"that was while the run was being planned\n")
            sys.stdout.flush()
        _work(ahead.runtime if ahead else load(plan, number, world), world, control, address)
        if world.size == 1 and not plan.device.is_gpu:  # it holds nothing but memory, which is slow to take apart
            sys.stdout.flush()
            os._exit(0)
    except BaseException as error:
        with suppress(OSError):  # the disk may be full
            traceback.print_exc()
        control.send(messages.Crash(_explained(error)))
        control.await_end()


def _explained(error: BaseException) -> str:
    if isinstance(error, Failed):
        return first_line(error)
    text = f"{type(error).__name__}: {first_line(error)}"
    if isinstance(error, MemoryError) or any(sign in text for sign in ("bad_alloc", "Failed to allocate memory")):
        return f"it ran out of memory ({text}). {messages.LESS_MEMORY}"
    return text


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
    print(f"place {world.local_rank} on {socket.gethostname()}, with {count(plan.launch.threads, 'thread')}")
    print(f"loaded {engine_dir} in {time.perf_counter() - started:.2f} s", flush=True)
    return runtime


def _work(runtime: Runtime, world: World, control: ControlLink, address: str) -> None:
    control.device_memory = runtime.device_memory
    world.barrier()
    if world.rank:
        control.send(messages.READY)
        runtime.follow()
    else:
        runtime.warm_up()
        control.send(messages.READY)
        lead(runtime, address)


def _log_to(path: Path) -> None:
    """By file descriptor, so that what C libraries print lands there too."""
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()


def lead(runtime: Runtime, address: str) -> None:
    """Rank 0: takes requests from the driver, steps the scheduler, and sends back what finishes."""
    channel = connect(address)
    channel.send(messages.CHANNEL)
    inbox: SimpleQueue[Any] = SimpleQueue()
    # Read by a thread, so that the driver and this rank never both block on sending.
    threading.Thread(target=_read, args=(channel, inbox), daemon=True).start()
    last_sent = 0.0
    while True:
        arrived = []
        if not runtime.busy and inbox.empty():
            with runtime.resting():
                arrived.append(inbox.get())
        arrived += [inbox.get() for _ in range(inbox.qsize())]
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
            channel.send(Progress(answers))
            last_sent = time.monotonic()


def _read(channel: Connection, inbox: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):  # the control link deals with a lost driver
        while True:
            inbox.put(channel.recv())
