"""`pipeline serve`: checks what it can, builds what is missing, and puts a front before the engine."""

from contextlib import ExitStack, closing
from importlib.util import find_spec

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.errors import Problems, Refused
from pipeline.models import tokenizer
from pipeline.serve import lifetime
from pipeline.serve.address import Ports, take_api_key
from pipeline.serve.clients import ClientRequests
from pipeline.serve.lifetime import Front, ServerObserver
from pipeline.serve.served import Served
from pipeline.serve.service import Service
from pipeline.serve.triton.command import KEY_WARNING, find_mpirun, leader_command
from pipeline.serve.triton.front import TritonFront
from pipeline.serve.triton.install import find_server
from pipeline.serve.triton.repository import TEXT_MODEL, leader_backend
from pipeline.spec.plan import Plan
from pipeline.stages.runner import built, check_ahead, loaded
from pipeline.stages.submit import check_loadable
from pipeline.store.files import absolute

# Settings that only one of the servers reads.
_ONLY_FOR = {
    "openai": ("serve.model_name",),
    "triton": ("serve.grpc_port", "serve.metrics_port", "serve.tritonserver", "serve.repository"),
}


def serve(served: Served, observer: ServerObserver) -> None:
    """Returns once SIGTERM has come and the requests in hand have been answered."""
    settings, key, problems = served.config.settings.serve, take_api_key(), Problems()
    with problems.gather():
        plan = served.plan("run")
        check_servable(served.config, plan)
        check_loadable(plan)
        check_ahead(plan)
        tritonserver = _find_triton(served.config, plan) if settings.name == "triton" else None
    if settings.name == "openai" and not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        problems.add("serve=openai needs the serve extra. Install it with `pip install '.[serve]'` in the project.")
    with ExitStack() as held:
        with problems.gather():
            ports = held.enter_context(closing(Ports(settings, key)))
        problems.check()

        if tritonserver and leader_backend(plan):  # in outline, for the plan's view; Triton's log has all of it
            words = leader_command(tritonserver, ["..."], plan.world_size, "")
            outline = tuple(word for word in words if not word.startswith("--backend-config"))
            plan = replace(plan, launch=replace(plan.launch, command=outline))
        if tritonserver and key:
            plan = replace(plan, notes=(*plan.notes, KEY_WARNING))
        journal = served.journal(plan, observer)
        held.enter_context(journal.folder.claimed())
        if tritonserver and leader_backend(plan):
            with built(journal):
                leader = TritonFront(plan, settings, journal.folder, tritonserver, ports, key, None)
                lifetime.run(leader, lambda: None, settings.drain_timeout_s, journal.folder.logs, observer)
            return
        with loaded(journal) as ranks:
            clients = ClientRequests(plan.engine, plan.generation, tokenizer.from_files(plan.tokenizer_files))
            service = Service(clients, ranks, settings.max_queue)
            front: Front
            if tritonserver:
                front = TritonFront(plan, settings, journal.folder, tritonserver, ports, key, service)
            else:
                from pipeline.serve.openai import OpenAIFront

                front = OpenAIFront(service, settings, plan.source.name, ports, key)
            lifetime.run(front, lambda: ranks.crash, settings.drain_timeout_s, journal.folder.logs, observer)


def check_servable(config: Config, plan: Plan) -> None:
    problems, values = Problems(), config.values
    if not plan.tokenizer_files:
        problems.add("The engine has no tokenizer, so it cannot take or give text. Give one with model.tokenizer.")
    for name, keys in _ONLY_FOR.items():
        idle = [key for key in keys if name != values["serve.name"] and values[key] not in (None, "auto")]
        problems.add(*(f"{config.cite(key)} is only for serve={name}. Drop it, or try serve={name}." for key in idle))
    problems.check()


def _find_triton(config: Config, plan: Plan) -> str:
    settings = config.settings.serve
    if settings.repository and not (absolute(settings.repository) / TEXT_MODEL).is_dir():
        raise Refused(
            f"{config.cite('serve.repository')} has no model named {TEXT_MODEL}. Give the models folder of an "
            "export, or drop it."
        )
    if native := leader_backend(plan):
        if config.settings.launch.name != "local":
            raise Refused(f"Triton runs this engine on one host, not with {config.cite('launch.name')}. Drop it.")
        if settings.repository:
            raise Refused("This engine's repository is started by its own launch.sh. Drop serve.repository.")
        if not find_mpirun():
            raise Refused(
                f"Triton's {native.name} backend needs Open MPI's mpirun. Install it (openmpi-bin on Debian)."
            )
    return find_server(settings.tritonserver, native)
