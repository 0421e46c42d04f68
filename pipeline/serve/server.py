"""`pipeline serve`: checks the request, builds what is missing, loads the engine and runs a frontend."""

import logging
from contextlib import ExitStack, closing
from importlib.util import find_spec

from msgspec.structs import replace

from pipeline.backends import BackendServer, ServerAddress, ServerProcess, backend_server, get_backend
from pipeline.config import Config, settings_of
from pipeline.config.schema import ServeSettings
from pipeline.errors import ProblemCollector, Refused
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.auth import pop_api_key
from pipeline.serve.backend_frontend import BackendFrontend
from pipeline.serve.lifecycle import Frontend, FrontendRunner, ServerObserver
from pipeline.serve.ports import ReservedPorts
from pipeline.serve.preprocessing import RequestPreprocessor, with_server_length
from pipeline.serve.target import ServeTarget
from pipeline.serve.triton.frontend import TritonFrontend
from pipeline.serve.triton.install import find_tritonserver
from pipeline.serve.triton.process import find_mpirun, leader_command
from pipeline.serve.triton.repository import TEXT_MODEL, native_triton_backend
from pipeline.spec.plan import Plan
from pipeline.stages.journal import Journal
from pipeline.stages.runner import built_artifacts, check_hosts_early, loaded_ranks
from pipeline.stages.submit import check_loadable
from pipeline.store.files import absolute

# The settings that only one of the servers reads, by the server's name.
_SERVER_SPECIFIC_KEYS = {
    "openai": ("serve.model_name", "serve.client_timeout_s"),
    "triton": ("serve.grpc_port", "serve.metrics_port", "serve.tritonserver", "serve.repository"),
}
_SERVE_EXTRA_MODULES = ("starlette", "uvicorn", "prometheus_client")
_log = logging.getLogger(__name__)


def serve(target: ServeTarget, observer: ServerObserver) -> None:
    """Builds what is missing and serves the target's engine. Returns after SIGTERM or SIGHUP, once it has drained.

    Raises Refused before any work if the server cannot run, and otherwise raises as `FrontendRunner.run` does.
    """
    settings = target.config.settings.serve
    api_key = pop_api_key()
    problems = ProblemCollector()
    server = None
    with problems.gather():
        plan, tritonserver = _plan_server(target)
        server = backend_server(plan.engine)
    if not server:
        with problems.gather():
            _check_extras(settings, api_key)

    with ExitStack() as stack:
        with problems.gather():
            ports = stack.enter_context(closing(ReservedPorts(settings, api_key)))
        problems.check()

        journal = target.open_journal(plan, observer)
        folder = journal.folder
        stack.enter_context(folder.lock())

        ranks = None
        engine = None
        if server or (tritonserver and native_triton_backend(plan)):  # that server loads the engine itself
            stack.enter_context(built_artifacts(journal))
        else:
            ranks = stack.enter_context(loaded_ranks(journal))
            engine = _create_async_engine(plan, ranks, settings.max_queue)

        frontend: Frontend
        if server:
            frontend = _start_backend_server(server, target.config, journal, ports, api_key)
        elif tritonserver:
            frontend = TritonFrontend(plan, settings, folder, tritonserver, ports, api_key, engine)
        else:
            # Imported here because only serve=openai needs the serve extra.
            from pipeline.serve.openai import OpenAIFrontend, body_reader

            assert engine, "only Triton can load the engine itself"
            body_reader.fix_mmap_threshold()
            frontend = OpenAIFrontend(engine, settings, plan, ports, api_key, folder.logs)

        runner = FrontendRunner(
            frontend,
            find_rank_failure=lambda: ranks.crash if ranks else None,
            drain_timeout_s=settings.drain_timeout_s,
            log_dir=folder.logs,
            observer=observer,
        )
        runner.run()
        try:
            stack.close()
        except OSError as error:  # the disk is full, but every request was answered, so the server has not failed
            _log.warning("The server has stopped, but its record could not be finished: %s.", error)


def check_servable(config: Config, plan: Plan) -> None:
    """Raises Refused if the engine has no tokenizer, or if a changed setting is for another `serve.name`."""
    problems = ProblemCollector()
    if not plan.tokenizer_files:
        problems.add("The engine has no tokenizer, so it cannot take or return text. Give one with model.tokenizer.")
    if config.settings.serve.options:
        cause = "is only for a backend that is served by its own server"
        problems.add(config.problem("serve.options", cause, advice="Drop it"))
    for server_name, keys in _SERVER_SPECIFIC_KEYS.items():
        if server_name == config.settings.serve.name:
            continue
        for key in config.changed(*keys):
            cause = f"is only for serve={server_name}"
            problems.add(config.problem(key, cause, {"serve": server_name}, advice="Drop it"))
    problems.check()


def _plan_server(target: ServeTarget) -> tuple[Plan, str | None]:
    """Returns the server's plan and the path of tritonserver, which is None for serve=openai.

    Raises Refused if the server cannot run with these settings.
    """
    config = target.config
    plan = target.make_plan("run")
    server = backend_server(plan.engine)
    if server:
        _check_one_host(config, server)
        check_loadable(plan)
        return replace(plan, notes=(*plan.notes, *server.check(plan, config))), None

    plan = with_server_length(plan, config)
    plan = replace(plan, expects_grammars=True)
    check_servable(config, plan)
    check_loadable(plan)
    check_hosts_early(plan)
    if config.settings.serve.name != "triton":
        return plan, None

    _check_triton_settings(config, plan)
    native_backend = native_triton_backend(plan)
    tritonserver = find_tritonserver(config.settings.serve.tritonserver, native_backend)
    if native_backend:
        plan = _with_leader_command(plan, tritonserver)
    return plan, tritonserver


def _check_one_host(config: Config, server: BackendServer) -> None:
    """Raises Refused unless the backend's own server is to run on this machine alone."""
    if config.settings.launch.name != "local":
        cause = f"cannot be used: `pipeline serve` starts {server.name} only on this machine"
        advice = "For several hosts, use `pipeline export`, and start its script on each"
        raise Refused(config.problem("launch.name", cause, advice=advice))


def _start_backend_server(
    server: BackendServer, config: Config, journal: Journal, ports: ReservedPorts, api_key: str | None
) -> Frontend:
    """Fetches what the backend's own server loads, starts that server, and returns its frontend."""
    plan = journal.plan
    observer = journal.observer
    log = journal.folder.logs / f"{server.name.lower()}.log"

    def start_process(address: ServerAddress) -> ServerProcess:
        return server.start(plan, config, address, api_key, log)

    with journal.stage("run"):
        get_backend(plan.engine.backend).runner.prepare(plan, observer.doing, observer.progress)
        return BackendFrontend(start_process, ports)


def _check_extras(settings: ServeSettings, api_key: str | None) -> None:
    """Raises Refused if an optional package that this server needs is not installed."""
    if settings.name == "openai" and not all(find_spec(module) for module in _SERVE_EXTRA_MODULES):
        raise Refused("serve=openai needs the serve extra. Install it with `pip install '.[serve]'` in the project.")
    if settings.name == "triton" and api_key and not find_spec("grpc"):
        raise Refused(
            "serve=triton needs the triton extra to check an API key. "
            "Install it with `pip install '.[triton]'` in the project."
        )


def _check_triton_settings(config: Config, plan: Plan) -> None:
    """Raises Refused if Triton cannot serve the plan with these settings."""
    repository = config.settings.serve.repository
    if repository and not (absolute(repository) / TEXT_MODEL).is_dir():
        advice = "Give the models folder of an export, or drop it"
        raise Refused(config.problem("serve.repository", f"has no model named {TEXT_MODEL}", advice=advice))

    native_backend = native_triton_backend(plan)
    if not native_backend:
        return
    if config.settings.launch.name != "local":
        cause = "cannot be used: Triton runs this engine on one host"
        raise Refused(config.problem("launch.name", cause, advice="Drop it"))
    if plan.replicas > 1:
        cause = "cannot be used: Triton loads this engine itself, and only once"
        raise Refused(config.problem("parallel.dp", cause, {"serve": "openai"}, {"parallel.dp": 1}, limit=1))
    if repository:
        cause = "cannot be used: this engine's repository is started by its own launch.sh"
        raise Refused(config.problem("serve.repository", cause, advice="Drop it"))
    if not find_mpirun():
        raise Refused(
            f"Triton's {native_backend.name} backend needs Open MPI's mpirun. Install it (openmpi-bin on Debian)."
        )


def _with_leader_command(plan: Plan, tritonserver: str) -> Plan:
    """Returns the plan with an outline of the mpirun command, for display. Triton's log has the whole command."""
    command = leader_command(tritonserver, ["..."], plan.world_size, shm_prefix="")
    outline = tuple(word for word in command if not word.startswith("--backend-config"))
    return replace(plan, launch=replace(plan.launch, command=outline))


def _create_async_engine(plan: Plan, ranks: Ranks, max_queue: int) -> AsyncEngine:
    """Returns the queue in front of the loaded ranks, with the plan's settings as the defaults for requests."""
    model_tokenizer = tokenizer.from_files(plan.tokenizer_files)
    preprocessor = RequestPreprocessor(plan.engine, plan.generation, settings_of(plan).prompts, model_tokenizer)
    reports_kv_cache = get_backend(plan.engine.backend).runner.uses_our_scheduler
    return AsyncEngine(
        preprocessor,
        ranks,
        max_queue,
        count_replicas=ranks.count_live_replicas,
        count_waiting_in_batch=lambda: sum(replica.num_waiting_in_batch for replica in ranks.replicas),
        kv_cache_usage=ranks.kv_cache_usage if reports_kv_cache else None,
    )
