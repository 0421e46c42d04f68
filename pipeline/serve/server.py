"""`pipeline serve`: checks what it can, builds what is missing, and answers until a signal or a failure comes."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from pipeline.config import Config, settings_of
from pipeline.errors import Failed, ProblemCollector, Refused
from pipeline.models import tokenizer
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.ports import ReservedPorts, take_api_key
from pipeline.serve.preprocessing import RequestPreprocessor, open_ended
from pipeline.serve.target import ServeTarget
from pipeline.serve.triton.frontend import TritonFront
from pipeline.serve.triton.install import find_server
from pipeline.serve.triton.process import find_mpirun, leader_command
from pipeline.serve.triton.repository import TEXT_MODEL, leader_backend
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.stages.runner import built_artifacts, check_hosts_early, loaded_ranks
from pipeline.stages.submit import check_loadable
from pipeline.store.files import absolute

# Settings that only one of the servers reads.
_ONLY_FOR = {
    "openai": ("serve.model_name", "serve.client_timeout_s"),
    "triton": ("serve.grpc_port", "serve.metrics_port", "serve.tritonserver", "serve.repository"),
}
_POLL_S = 0.1
# Not the hard limit, which may be a billion: children inherit it, and some close every descriptor up to it.
_OPEN_FILES = 2**18
_log = logging.getLogger(__name__)


class ServerObserver(Observer):
    def ready(self, where: Mapping[str, str]) -> None: ...

    def stopping(self) -> None: ...


class Front(Protocol):
    """What clients talk to."""

    async def start(self) -> Mapping[str, str]:
        """Returns once a request can be answered, with what a client needs to know."""

    def failure(self) -> Failed | None: ...

    async def drain(self) -> None:
        """Takes no more requests, and returns when those in hand have been answered."""

    async def close(self) -> None: ...


def serve(served: ServeTarget, observer: ServerObserver) -> None:
    """Returns once SIGTERM has come and the requests in hand have been answered."""
    settings, key, problems = served.config.settings.serve, take_api_key(), ProblemCollector()
    with problems.gather():
        plan = replace(open_ended(served.plan("run"), served.config), expects_grammars=True)
        check_servable(served.config, plan)
        check_loadable(plan)
        check_hosts_early(plan)
        tritonserver = _find_triton(served.config, plan) if settings.name == "triton" else None
    if settings.name == "openai" and not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        problems.add("serve=openai needs the serve extra. Install it with `pip install '.[serve]'` in the project.")
    if settings.name == "triton" and key and not find_spec("grpc"):
        install = "Install it with `pip install '.[triton]'` in the project"
        problems.add(f"serve=triton needs the triton extra to check an API key. {install}.")
    with ExitStack() as held:
        with problems.gather():
            ports = held.enter_context(closing(ReservedPorts(settings, key)))
        problems.check()

        if tritonserver and leader_backend(plan):  # in outline, for the plan's view; Triton's log has all of it
            words = leader_command(tritonserver, ["..."], plan.world_size, "")
            outline = tuple(word for word in words if not word.startswith("--backend-config"))
            plan = replace(plan, launch=replace(plan.launch, command=outline))
        journal = served.journal(plan, observer)
        held.enter_context(journal.folder.lock())
        front: Front
        if tritonserver and leader_backend(plan):
            held.enter_context(built_artifacts(journal))
            front = TritonFront(plan, settings, journal.folder, tritonserver, ports, key, None)
            _run(front, lambda: None, settings.drain_timeout_s, journal.folder.logs, observer)
        else:
            ranks = held.enter_context(loaded_ranks(journal))
            prompts = settings_of(plan).prompts
            clients = RequestPreprocessor(
                plan.engine, plan.generation, prompts, tokenizer.from_files(plan.tokenizer_files)
            )
            service = AsyncEngine(
                clients,
                ranks,
                settings.max_queue,
                replicas=lambda: sum(not each.failure_reason for each in ranks.replicas),
                waiting_in_batch=lambda: sum(each.num_waiting_in_batch for each in ranks.replicas),
            )
            if tritonserver:
                front = TritonFront(plan, settings, journal.folder, tritonserver, ports, key, service)
            else:
                from pipeline.serve.openai import OpenAIFrontend, body_reader

                body_reader.give_back_large_buffers()
                front = OpenAIFrontend(service, settings, plan, ports, key, journal.folder.logs)
            _run(front, lambda: ranks.crash, settings.drain_timeout_s, journal.folder.logs, observer)
        try:
            held.close()
        except OSError as error:  # a full disk: every request was answered, so the server has not failed
            _log.warning("The server has stopped, but its record could not be finished: %s.", error)


def check_servable(config: Config, plan: Plan) -> None:
    problems = ProblemCollector()
    if not plan.tokenizer_files:
        problems.add("The engine has no tokenizer, so it cannot take or give text. Give one with model.tokenizer.")
    for name, keys in _ONLY_FOR.items():
        idle = config.changed(*keys) if name != config.settings.serve.name else []
        problems.add(
            *(config.problem(key, f"is only for serve={name}", {"serve": name}, advice="Drop it") for key in idle)
        )
    problems.check()


def _find_triton(config: Config, plan: Plan) -> str:
    settings = config.settings.serve
    if settings.repository and not (absolute(settings.repository) / TEXT_MODEL).is_dir():
        advice = "Give the models folder of an export, or drop it"
        raise Refused(config.problem("serve.repository", f"has no model named {TEXT_MODEL}", advice=advice))
    if native := leader_backend(plan):
        if config.settings.launch.name != "local":
            raise Refused(f"Triton runs this engine on one host, not with {config.cite('launch.name')}. Drop it.")
        if plan.replicas > 1:
            cause = "cannot be used: Triton loads this engine itself, and only once"
            raise Refused(config.problem("parallel.dp", cause, {"serve": "openai"}, {"parallel.dp": 1}, limit=1))
        if settings.repository:
            raise Refused("This engine's repository is started by its own launch.sh. Drop serve.repository.")
        if not find_mpirun():
            raise Refused(
                f"Triton's {native.name} backend needs Open MPI's mpirun. Install it (openmpi-bin on Debian)."
            )
    return find_server(settings.tritonserver, native)


def _run(
    front: Front, crash: Callable[[], Failed | None], drain_timeout_s: float, logs: Path, observer: ServerObserver
) -> None:
    """Returns after SIGTERM. Ctrl-C drains too, then raises KeyboardInterrupt; so does a second signal, at once."""
    gc.freeze()  # or each full collection would stop every stream to walk all that has been imported
    _allow_many_connections()
    with _noting_signals() as signals:
        finished = asyncio.run(_live(front, crash, signals, drain_timeout_s, logs, observer))
    if not finished or signal.SIGINT in signals:
        raise KeyboardInterrupt


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit of 1,024 is less than one GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


async def _live(
    front: Front,
    crash: Callable[[], Failed | None],
    signals: list[int],
    drain_timeout_s: float,
    logs: Path,
    observer: ServerObserver,
) -> bool:
    async def watch(work: Awaitable[Any], signals_borne: int) -> bool:
        """Whether the work was done before one signal too many came."""
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=_POLL_S)
                if failure := crash() or front.failure():
                    raise failure
                if task.done():
                    task.result()
                    return True
                if len(signals) > signals_borne:
                    return False
        finally:
            task.cancel()

    try:
        if not await watch(starting := asyncio.create_task(front.start()), 0):
            return False
        observer.ready({**starting.result(), "logs": str(logs)})
        await watch(asyncio.Event().wait(), 0)
        observer.stopping()
        try:
            return await watch(asyncio.wait_for(front.drain(), drain_timeout_s), 1)
        except TimeoutError:
            raise Failed(
                f"Requests were still in hand after serve.drain_timeout_s={drain_timeout_s:g}, and were cut off."
            ) from None
    finally:
        await front.close()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    heeded = [s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in heeded}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
