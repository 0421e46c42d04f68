"""Writes the script that starts an export's server, and the recipe that the script passes to `pipeline serve`."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.backends import StartScript, get_backend, has_fixed_limits
from pipeline.config import Config, settings_of
from pipeline.config.compose import to_yaml
from pipeline.config.schema import ServeSettings
from pipeline.errors import Problem, Refused
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.serve.export.wheel import PACKAGE_NAME
from pipeline.serve.limits import LENGTH_KEYS
from pipeline.serve.ports import configured_ports
from pipeline.serve.target import DRAFT_ENGINE_KEY, DRAFT_SOURCE_KEYS, ENGINE_KEYS, RUNTIME_KEYS
from pipeline.serve.triton.install import TRITON_VERSION
from pipeline.serve.triton.process import MPIRUN_FLAGS, rank_arguments, server_arguments
from pipeline.serve.triton.repository import ENGINE_DIR, MODELS_DIR, native_triton_backend
from pipeline.spec.hardware import CPU
from pipeline.spec.plan import Plan
from pipeline.text import pluralize

LAUNCH_SCRIPT = "launch.sh"
RECIPE_FILE = "serve.yaml"

# The recipe has the settings with these prefixes, except those that name local files or are about exporting.
_RECIPE_KEYS = ("serve.", *RUNTIME_KEYS, "backend.cuda_graphs")
_LOCAL_KEYS = ("serve.tritonserver", "serve.repository", DRAFT_ENGINE_KEY, *DRAFT_SOURCE_KEYS)
_EXPORT_KEYS = ("serve.export_dir", "serve.skip_gate", "serve.export_answers")

# The shell expands these when the script runs, so they must not be quoted.
_SHELL_SOCKET_DIR = '"$sockets"'
_SHELL_TRITONSERVER = '"${TRITONSERVER:-tritonserver}"'
_SHELL_SHM_PREFIX = "pipeline_$$_"

_KEY_CHECK = f': "${{{API_KEY_VARIABLE}:?is needed, because this server lets other machines in}}"\n'
_SERVE_TEMPLATE = """\
# Ranks and limits are read from the export. Overrides may follow, as in: ./launch.sh serve.port=9000
exec "${{PIPELINE:-pipeline}}" serve {paths} "$@"
"""
_LEADER_TEMPLATE = """\
cd "$here"
export TRTLLM_NO_USAGE_STATS=1
{key_check}{build}
# Triton listens in this private folder, behind a gateway that checks the key. So the key is on no command line.
sockets=$(mktemp -d)
# One server for each rank of the engine. Any other number fails with "mpiSize == tp * pp".
exec "${{PYTHON:-python3}}" -P -m pipeline.serve.triton {gateway} -- \\
    "${{MPIRUN:-mpirun}}" {flags} \\
    {ranks}
"""
_BUILD_TEMPLATE = f"""
if [ ! -d {ENGINE_DIR} ]; then
    rm -rf engine.partial
    {{command}}
    mv engine.partial {ENGINE_DIR}
fi
"""


def is_leader_mode(plan: Plan, settings: ServeSettings) -> bool:
    """Returns whether Triton loads the engine itself, with no driver of ours beside it."""
    return settings.name == "triton" and native_triton_backend(plan) is not None


def check_launch_script(plan: Plan, settings: ServeSettings) -> None:
    """Raises Refused if no script could start this export."""
    if is_leader_mode(plan, settings):
        for name, port in configured_ports(settings).items():
            if port == 0:
                cause = "means any free port, but the exported mpirun command needs a fixed port"
                raise Refused(Problem(cause, advice="Give a port number", key=f"serve.{name}", value=0))
    elif settings_of(plan).engine and not plan.stages["build"].key:
        cause = "The engine was built elsewhere, so it holds no tokenizer to serve with"
        raise Refused(Problem(cause, fixes=[{"serve": "triton"}]))


def write_launch_script(
    plan: Plan, config: Config, folder: Path, paths: Mapping[str, str], model_settings: Mapping[str, Any] | None = None
) -> StartScript:
    """Writes serve.yaml and a launch.sh that runs `pipeline serve`. Returns the script's name and what it needs.

    `paths` has the settings whose values are paths inside the export. `model_settings` identify the model in an export
    that holds no engine.
    """
    recipe = _recipe_settings(plan, config, model_settings or {})
    (folder / RECIPE_FILE).write_text(to_yaml(recipe), encoding="utf-8")

    overrides = [f'"{key}=$here/{path}"' for key, path in {"recipe": RECIPE_FILE, **paths}.items()]
    body = _SERVE_TEMPLATE.format(paths=" ".join(overrides))
    return _write_script(folder / LAUNCH_SCRIPT, _machine_requirements(plan, config.settings.serve), body)


def write_leader_script(plan: Plan, settings: ServeSettings, path: Path) -> StartScript:
    """Writes a script that starts Triton under mpirun, on a fixed host and ports. Returns its name and what it needs.

    If the export holds no engine, the script builds one at its first start.
    """
    native_backend = native_triton_backend(plan)
    assert native_backend, "only leader mode has this script"

    ports = configured_ports(settings)
    arguments = server_arguments(MODELS_DIR, _SHELL_SOCKET_DIR, settings.host, ports, settings.drain_timeout_s)
    rank_commands = []
    for rank in range(plan.world_size):
        words = [_shell_quote(argument) for argument in rank_arguments(arguments, rank, _SHELL_SHM_PREFIX)]
        rank_commands.append(" \\\n        ".join([f"-n 1 {_SHELL_TRITONSERVER}", *words]))

    has_engine = bool(plan.stages["build"].path)
    body = _LEADER_TEMPLATE.format(
        key_check=_KEY_CHECK if settings.needs_key else "",
        build="" if has_engine else _BUILD_TEMPLATE.format(command=plan.commands["builder"]),
        gateway=" ".join(map(_shell_quote, _gateway_arguments(settings))),
        flags=shlex.join(MPIRUN_FLAGS),
        ranks=" : \\\n    ".join(rank_commands),
    )
    our_package = f"{_package_release()} with its triton extra in Triton's Python, for the tokenizer and the gateway"
    return _write_script(path, [*native_backend.needs(plan), our_package], body)


def _recipe_settings(plan: Plan, config: Config, model_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the contents of serve.yaml, by dotted key."""
    prefixes: tuple[str, ...] = _RECIPE_KEYS
    if model_settings:  # there is no manifest to read these from
        prefixes += (*ENGINE_KEYS, "backend.")
    excluded = [*_LOCAL_KEYS, *_EXPORT_KEYS]
    if not has_fixed_limits(plan.engine):
        prefixes += ("limits.",)
        excluded += [key for key in LENGTH_KEYS if not config.stated(key)]  # they follow the memory that is there
    if not config.stated(MAX_NEW_TOKENS_KEY):
        excluded.append(MAX_NEW_TOKENS_KEY)
    recipe = {key: value for key, value in plan.settings.items() if key.startswith(prefixes) and key not in excluded}

    runs_on_both_devices = {"gpu", "cpu"} <= set(get_backend(plan.engine.backend).device_types)
    if runs_on_both_devices and not plan.device.is_gpu:  # or the server would take a GPU if it found one
        recipe["hardware.name"] = CPU
    return recipe | dict(model_settings)


def _gateway_arguments(settings: ServeSettings) -> list[str]:
    """Returns the flags for `python -m pipeline.serve.triton`."""
    ports = configured_ports(settings)
    arguments = [f"--host={settings.host}", f"--port={ports['port']}", f"--grpc-port={ports['grpc_port']}"]
    arguments += [f"--allowed-host={name}" for name in settings.allowed_hosts]
    if settings.allow_unauthenticated:
        arguments.append("--allow-unauthenticated")
    return [*arguments, f"--sockets={_SHELL_SOCKET_DIR}"]


def _write_script(path: Path, needs: Sequence[str], body: str) -> StartScript:
    """Writes an executable script that runs `body`, and returns the script's name with `needs`.

    The script lists `needs` in a comment, and sets `$here` to its own folder.
    """
    lines = ["#!/bin/sh", "# Needs:"]
    lines += [f"#   {need}" for need in needs]
    lines += ["set -eu", 'here=$(dirname "$(readlink -f "$0")")', body]
    path.write_text("\n".join(lines), encoding="utf-8")
    path.chmod(0o755)
    return StartScript(path.name, tuple(needs))


def _machine_requirements(plan: Plan, settings: ServeSettings) -> list[str]:
    """Returns the software and hardware that `pipeline serve` needs for this export, each as a phrase."""
    backend = get_backend(plan.engine.backend)
    container = backend.exporter.container_requirements(plan)
    server_extra = "serve extra" if settings.name == "openai" else "triton extra for an API key"
    needs = [f"{_package_release()}, with its {server_extra}"]

    libraries = {name: release for name, release in plan.engine.versions.items() if name not in ("format", "builder")}
    for name, release in libraries.items():
        needs.append(name if release == "absent" else f"{name} {release}")
    if not libraries:  # otherwise the extras would only repeat them
        needs += [f"its {extra} extra" for extra in container.extras]
    if container.needs_c_compiler:
        needs.append("a C compiler and Python's headers, with which Triton launches its kernels")

    if plan.engine.target:
        needs.append(f"{plan.total_ranks} × {plan.engine.target}")
    elif plan.device.is_gpu:
        needs.append(f"{pluralize(plan.total_ranks, 'GPU')} of sm{backend.gpu.min_sm} or later")
    if plan.world_size > 1:
        needs.append(f"MPICH or Open MPI, for {pluralize(plan.total_ranks, 'rank')}")
    if settings.name == "triton":
        needs.append(f"Triton {TRITON_VERSION} or later with the Python backend, as from `pipeline install-triton`")
    return needs


def _package_release() -> str:
    """Returns this package's name and version."""
    return f"{PACKAGE_NAME} {version(PACKAGE_NAME)}"


def _shell_quote(argument: str) -> str:
    """Returns the argument quoted for the shell, unless it has a variable that the shell must expand."""
    if _SHELL_SHM_PREFIX in argument or _SHELL_SOCKET_DIR in argument:
        return argument
    return shlex.quote(argument)
