"""Runs one rank: calls the driver, joins the other ranks, loads the engine, and serves requests until told to stop."""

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

from msgspec.structs import replace

from pipeline.backends import get_backend, launched_layout
from pipeline.errors import Failed
from pipeline.launch import messages
from pipeline.launch.external_launcher import detect_external_launcher, without_launcher_variables
from pipeline.launch.link import Link, connect, sign_mpi_pickles
from pipeline.launch.messages import CancelRequest, RankError, StartupActivity, StepUpdates, SubmitRequest
from pipeline.runtime.engine_core import Runtime
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.store.cache import read_manifest
from pipeline.store.records import RunFolder
from pipeline.system.host import threads_for_rank
from pipeline.text import pluralize
from pipeline.worker.control import ControlLink
from pipeline.worker.errors import describe_error

_HEARTBEAT_INTERVAL_S = 0.1
_MAX_MESSAGES_PER_STEP = 1024  # so that a flood of new requests does not hold up the running ones


def run_rank(run_folder: str, address: str, replica: int = 0) -> None:
    """Runs this rank until the driver at `address` stops it. The process may then exit without returning.

    Output goes to the rank's log. Once the driver is reached, an error is logged and sent to the driver, which then
    ends this process.
    """
    folder = RunFolder(Path(run_folder))
    launcher = detect_external_launcher()
    rank = launcher.rank if launcher else 0
    control = ControlLink(address, rank)  # before MPI starts, so that the driver can name a rank that fails there

    plan = None
    try:
        plan = folder.read_plan().of_replica(replica)
        _redirect_output(folder.rank_logs(plan, replica) / f"rank{rank}.log")
        layout = launched_layout(plan)
        world = control.join_world(lambda: World(layout))

        if plan.device.is_gpu and world.rank == 0:
            control.send(StartupActivity("loading the engine onto the GPU"))
        runtime = load_engine(plan, replica, world)
        _serve(runtime, plan, world, control, address)
        _exit_without_teardown(plan, world)
    except BaseException as error:
        with suppress(OSError):  # the disk may be full
            traceback.print_exc()
        control.send(RankError(describe_error(error, plan)))
        control.wait_to_be_killed()


def _redirect_output(log_path: Path) -> None:
    """Sends stdout and stderr to a log by their file descriptors, so that what C libraries print lands there too.

    A crash then writes its traceback there too.
    """
    with log_path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()


def load_engine(plan: Plan, replica: int, world: World) -> Runtime:
    """Loads this rank's share of the engine, and returns its runtime.

    Raises Failed if the world's size or the engine is not as planned. If ranks are on other hosts, this also has MPI
    sign its pickles from here on.
    """
    start_time = time.perf_counter()
    engine_dir = Path(plan.stages["build"].path or plan.source.name)
    if world.size != world.layout.world_size:
        raise Failed(
            f"it is in a world of {world.size}, but the engine needs tp × pp = {plan.world_size}. "
            f"{plan.launch.command[0]} does not belong to the MPI library that was loaded."
        )
    planned_key = plan.stages["build"].key  # only the engines that we build have one
    if planned_key and read_manifest(engine_dir).key != planned_key:
        raise Failed(f"{engine_dir} is no longer the engine that was planned. Run again.")

    if plan.launch.address and world.size > 1:
        sign_mpi_pickles()
    if plan.launch.share_cores:
        plan = _with_threads_for_this_host(plan, replica, world)
    if plan.launch.worker_per_host:  # a library in the engine's processes would take itself for this MPI rank
        for name in os.environ.keys() - without_launcher_variables(os.environ).keys():
            del os.environ[name]
    runtime = get_backend(plan.engine.backend).runner.load(plan, engine_dir, world)

    print(f"rank {world.rank} of {world.size}, pid {os.getpid()}: {_describe_share(plan, world)}")
    print(f"place {world.local_rank} on {socket.gethostname()}, with {pluralize(plan.launch.threads, 'thread')}")
    print(f"loaded {engine_dir} in {time.perf_counter() - start_time:.2f} s", flush=True)
    return runtime


def _describe_share(plan: Plan, world: World) -> str:
    """Returns what this worker runs, for its log."""
    if plan.launch.worker_per_host:
        return f"{plan.launch.ranks_per_host} of the engine's {pluralize(plan.total_ranks, 'rank')}"
    return str(plan.ranks[world.rank].shard)


def _with_threads_for_this_host(plan: Plan, replica: int, world: World) -> Plan:
    """Returns the plan with this rank's share of the cores of the host that it is on, which the planner never saw."""
    if plan.launch.worker_per_host:
        num_sharing = plan.launch.ranks_per_host
    elif plan.launch.replicas:
        num_sharing = plan.launch.replicas[replica].sharing
    else:
        num_sharing = 1
    affinities = world.gather_on_host(os.sched_getaffinity(0))
    threads = threads_for_rank(affinities * num_sharing)
    return replace(plan, launch=replace(plan.launch, threads=threads))


def _serve(runtime: Runtime, plan: Plan, world: World, control: ControlLink, address: str) -> None:
    """Reports this rank ready, and then leads the steps on rank 0 or follows them elsewhere, until told to stop."""
    control.device_memory = runtime.device_memory
    world.barrier()
    if world.rank > 0:
        control.send(messages.READY)
        runtime.follow()
        return

    if plan.device.is_gpu:
        control.send(StartupActivity("warming up the GPU, which compiles kernels the first time"))
    runtime.warm_up()
    kv_cache_tokens = runtime.reported_kv_cache_tokens()
    if kv_cache_tokens:
        control.send(messages.KvCacheReport(kv_cache_tokens))
    control.send(messages.READY)
    _run_step_loop(runtime, control, address)


def _run_step_loop(runtime: Runtime, control: ControlLink, address: str) -> None:
    """On rank 0: takes the driver's requests, steps the runtime and sends back the updates, until told to stop.

    Messages are read between steps. A reading thread would take the GIL from the thread that feeds the device.
    """
    link = connect(address)
    link.send(messages.REQUEST_LINK)
    poller = select.poll()
    poller.register(link, select.POLLIN)

    last_send_time = 0.0
    while True:
        if not runtime.busy and not poller.poll(0):
            with runtime.idle_followers():
                poller.poll()

        for message in _read_waiting_messages(link, poller, control):
            match message:
                case SubmitRequest(request_id, request):
                    runtime.submit(request_id, request)
                case CancelRequest(request_id):
                    runtime.cancel(request_id)
                case messages.STOP:
                    runtime.stop()
                    return

        updates = runtime.step()
        is_heartbeat_due = time.monotonic() - last_send_time > _HEARTBEAT_INTERVAL_S
        # A cancellation gives no update, and an idle rank sends no heartbeat to say that the cache is free again.
        if updates or is_heartbeat_due or not runtime.busy:
            link.send(StepUpdates(updates, runtime.num_waiting_in_batch, runtime.kv_cache_usage))
            last_send_time = time.monotonic()


def _read_waiting_messages(link: Link, poller: "select.poll", control: ControlLink) -> list[object]:
    """Returns the messages that have arrived on the request link, without blocking.

    If the link has closed, this never returns: it waits for the rank to be killed.
    """
    received: list[object] = []
    while len(received) < _MAX_MESSAGES_PER_STEP and poller.poll(0):
        try:
            received += link.recv()
        except (EOFError, OSError):  # the driver is gone, which the control link deals with
            control.wait_to_be_killed()
    return received


def _exit_without_teardown(plan: Plan, world: World) -> None:
    """Exits without freeing the engine, which takes seconds and can hang if a CUDA graph holds NCCL's calls.

    Returns instead where the usual exit is needed: for several ranks on CPUs, and for a GPU backend with a scheduler of
    its own, which has its own threads and processes.
    """
    if plan.device.is_gpu and get_backend(plan.engine.backend).runner.uses_our_scheduler:
        atexit._run_exitfuncs()  # TensorRT-RTX saves its kernels in an exit handler
    elif plan.device.is_gpu or world.size > 1:
        return

    if world.size > 1:
        from mpi4py import MPI

        MPI.Finalize()
    sys.stdout.flush()
    os._exit(0)
