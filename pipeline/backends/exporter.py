"""A backend's exporter: what its engines need in a container, and the ways to serve them without our server."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pipeline.config import Config
from pipeline.config.schema import ServeSettings, Settings
from pipeline.errors import Failed
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, UpdateCallback

# The `serve` settings that are about writing the export, not about the server.
_EXPORT_SETTINGS = ("name", "export_dir", "skip_gate", "export_answers")


class ExportedModel(NamedTuple):
    """The settings with which our server finds the model of an export that holds no engine."""

    paths: Mapping[str, str]  # the settings that are paths within the export, by dotted key
    settings: Mapping[str, Any]  # the settings that replace the Plan's, by dotted key


class StartScript(NamedTuple):
    """The script that starts an export, and what its machine must have."""

    name: str
    needs: tuple[str, ...]
    model: ExportedModel | None = None


class ContainerRequirements(NamedTuple):
    """What a container needs to run an engine."""

    pinned_versions: Mapping[str, str]  # the versions that built the engine, by canonical package name
    extras: tuple[str, ...] = ()  # the extras of this package to install
    image: str | None = None  # a base image with the pinned versions, where pip cannot install them
    triton_release: str | None = None  # the YY.MM of a Triton server image with the pinned versions, if one is known
    compiles_kernels: bool = False  # loading the engine compiles GPU kernels, which need a cache folder
    needs_c_compiler: bool = False  # the kernel compiler builds its launcher with one
    dockerfile_steps: str = ""  # instructions to run as root, once this package is installed


class StandaloneExport(Protocol):
    """An export that runs with another project's tools, on a machine that lacks this package."""

    def commands(self, engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
        """Returns the export's commands, and any config file's text, by the label that a plan shows for each."""

    def check(self, config: Config) -> list[str]:
        """Returns a note for each setting that the export ignores. Raises Refused if the settings allow no export."""

    def write(self, plan: Plan, folder: Path) -> StartScript:
        """Writes the export into the folder, and returns its start script."""


class TritonTensor(NamedTuple):
    """An input or output of a model in Triton Inference Server."""

    name: str
    type: str
    dims: tuple[int, ...] = (1,)


class Submitter(Protocol):
    """Takes generation requests, and delivers their updates to a sink."""

    def submit(self, request: GenerateRequest, sink: UpdateCallback) -> int:
        """Starts the request, and returns its id."""

    def cancel(self, request_id: int, /) -> None:
        """Stops a request that is no longer wanted."""


class TritonBackend(NamedTuple):
    """A backend of Triton Inference Server that loads the engine itself, with a server for each rank."""

    name: str
    image: str  # NVIDIA's image that has this backend
    inputs: Sequence[TritonTensor]
    outputs: Sequence[TritonTensor]
    # Takes the Plan and the engine's path, and returns the parameters in config.pbtxt.
    parameters: Callable[[Plan, str], Mapping[str, object]]
    needs: Callable[[Plan], tuple[str, ...]]  # returns what the machine must have, in words
    # Takes the engine, its tokenizer, triton_python_backend_utils and the name of the engine's model.
    client: Callable[[EngineSpec, Tokenizer, Any, str], Submitter]


class ServerAddress(NamedTuple):
    """Where a server listens."""

    host: str
    port: int


class ServerProcess(Protocol):
    """A backend's own server, started as a child process."""

    model_name: str
    uses_tls: bool

    def is_ready(self) -> bool:
        """Returns whether the server takes requests."""

    def has_ended(self) -> bool:
        """Returns whether the server's process has exited."""

    def exit_failure(self) -> Failed:
        """Returns the error that says why the server has ended."""

    def begin_drain(self) -> None:
        """Asks the server to answer the requests in flight, and then to exit."""

    def close(self) -> None:
        """Ends the server, whatever its state, with all that it started."""


class ServerImage(NamedTuple):
    """The published image of a backend's own server. Its start script takes --host and --port."""

    name: str
    user: str  # as UID:GID
    cache_variables: tuple[str, ...]  # the variables that name the folders for compiled kernels
    pod_ip_variable: str  # the variable that tells a node the address at which the others reach it
    uses_tls: bool
    node_variables: tuple[str, ...] = ()  # those that place a container among several nodes; empty for one node


class BackendServer(NamedTuple):
    """A backend's own OpenAI-compatible server, which `pipeline serve` and an export run in place of ours."""

    name: str
    command: Callable[[Plan], str]  # returns the command that a plan shows
    check: Callable[[Plan, Config], list[str]]  # returns notes on the settings, or raises Refused
    start: Callable[[Plan, Config, ServerAddress, str | None, Path], ServerProcess]  # also takes the API key and a log
    write: Callable[[Plan, Config, Path], StartScript]  # writes the export, with its model, into the folder
    image: Callable[[Plan], ServerImage]


class Exporter:
    """Says how an engine is shipped. By default our own server runs it, and needs nothing more."""

    server: BackendServer | None = None
    standalone: StandaloneExport | None = None
    triton: TritonBackend | None = None

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        """Returns what a container needs to run the planned engine."""
        return ContainerRequirements({})


def ignored_serve_keys(config: Config, *supported: str) -> list[str]:
    """Returns the `serve` keys that the user changed and a standalone export ignores.

    `supported` names the settings that the export does follow, without the "serve." prefix.
    """
    names = [name for name in ServeSettings.__struct_fields__ if name not in (*_EXPORT_SETTINGS, *supported)]
    return config.changed(*(f"serve.{name}" for name in names))


def copy_files(paths: Iterable[Path], folder: Path) -> None:
    """Creates the folder, which must not exist, and copies the files into it under their base names.

    A path that is no file is skipped. Nothing is linked, since a change to an export must not reach the cache.
    """
    folder.mkdir(parents=True)
    for path in paths:
        if path.is_file():
            shutil.copyfile(path, folder / path.name)


def write_script(folder: Path, script: StartScript, template: str, **fields: str) -> None:
    """Writes the executable start script from a template, whose {needs} becomes a comment for each requirement."""
    needs = "\n".join(f"# Needs {' '.join(need.split())}." for need in script.needs)
    path = folder / script.name
    path.write_text(template.format(needs=needs, **fields), encoding="utf-8")
    path.chmod(0o755)
