"""The script that starts an export's server, and the settings that it reads."""

import shlex
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.backends import backend
from pipeline.config import Config, settings_of
from pipeline.config.compose import to_yaml
from pipeline.config.schema import ServeSettings
from pipeline.errors import Problem, Refused
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.serve.export.wheel import PACKAGE
from pipeline.serve.ports import API_KEY, port_numbers
from pipeline.serve.target import CARRIED, DESCRIPTION, DRAFT, DRAFT_MAKINGS
from pipeline.serve.triton import install
from pipeline.serve.triton.process import MPIRUN_FLAGS, leader_groups, server_arguments
from pipeline.serve.triton.repository import ENGINE, MODELS, leader_backend
from pipeline.spec.hardware import CPU
from pipeline.spec.plan import Plan
from pipeline.text import pluralize

LAUNCH, RECIPE = "launch.sh", "serve.yaml"
_KEPT = ("serve.", *CARRIED, "backend.cuda_graphs")
_THIS_MACHINE = ("serve.tritonserver", "serve.repository", DRAFT, *DRAFT_MAKINGS)
_OF_THE_EXPORT = ("serve.export_dir", "serve.skip_gate", "serve.export_answers")
# Left for the shell to fill in.
_SOCKETS, _SERVER, _SHM = '"$sockets"', '"${TRITONSERVER:-tritonserver}"', "pipeline_$$_"

_OURS = """\
# Ranks and limits are read from the export. Overrides may follow, as in: ./launch.sh serve.port=9000
exec "${{PIPELINE:-pipeline}}" serve {paths} "$@"
"""
_LEADER = """\
cd "$here"
export TRTLLM_NO_USAGE_STATS=1
{key}{build}
# Triton listens in this private folder, behind a gateway that checks the key. So the key is on no command line.
sockets=$(mktemp -d)
# One server for each rank of the engine. Any other number fails with "mpiSize == tp * pp".
exec "${{PYTHON:-python3}}" -P -m pipeline.serve.triton {gateway} -- \\
    "${{MPIRUN:-mpirun}}" {flags} \\
    {groups}
"""
_BUILD = f"""
if [ ! -d {ENGINE} ]; then
    rm -rf engine.partial
    {{command}}
    mv engine.partial {ENGINE}
fi
"""


def triton_leads(plan: Plan, settings: ServeSettings) -> bool:
    """Whether Triton loads the engine itself, with no driver of ours beside it."""
    return settings.name == "triton" and leader_backend(plan) is not None


def check_launch(plan: Plan, settings: ServeSettings) -> None:
    """That a script can be written, before any work."""
    if triton_leads(plan, settings):
        if free := [name for name, number in port_numbers(settings).items() if not number]:
            cause = "means any free port, but the exported mpirun command needs a fixed port"
            raise Refused(Problem(cause, advice="Give a port number", key=f"serve.{free[0]}", value=0))
    elif settings_of(plan).engine and not plan.stages["build"].key:
        raise Refused(
            Problem("The engine was built elsewhere, so it holds no tokenizer to serve with", [{"serve": "triton"}])
        )


def write_launch(
    plan: Plan, config: Config, folder: Path, paths: Mapping[str, str], model: Mapping[str, Any] | None = None
) -> tuple[str, ...]:
    """A script that calls `pipeline serve`. Returns what it needs.

    `paths` has the settings that name something in the export. `model` stands for an engine where none is built.
    """
    wanted = (*_KEPT, *DESCRIPTION, "backend.") if model else _KEPT
    left_out = [*_THIS_MACHINE, *_OF_THE_EXPORT]
    if not config.stated(MAX_NEW_TOKENS_KEY):
        left_out.append(MAX_NEW_TOKENS_KEY)
    kept = {key: value for key, value in plan.settings.items() if key.startswith(wanted) and key not in left_out}
    if backend(plan.engine.backend).also_on_cpu and not plan.device.is_gpu:
        kept["hardware.name"] = CPU
    (folder / RECIPE).write_text(to_yaml(kept | dict(model or {})), encoding="utf-8")
    words = (f'"{key}=$here/{path}"' for key, path in {"recipe": RECIPE, **paths}.items())
    return _write(folder / LAUNCH, _needs(plan, config.settings.serve), _OURS.format(paths=" ".join(words)))


def write_leader(plan: Plan, settings: ServeSettings, script: Path) -> tuple[str, ...]:
    """A plain mpirun command, with the address written into it. Returns what it needs."""
    native = leader_backend(plan)
    assert native, "see triton_leads"
    arguments = server_arguments(MODELS, _SOCKETS, settings.host, port_numbers(settings), settings.drain_timeout_s)
    groups = leader_groups(_SERVER, arguments, plan.world_size, _SHM)
    ranks = (" \\\n        ".join([" ".join(group[:3]), *map(_shell_word, group[3:])]) for group in groups)
    key = f': "${{{API_KEY}:?is needed, because this server lets other machines in}}"\n' if settings.needs_key else ""
    build = "" if plan.stages["build"].path else _BUILD.format(command=plan.commands["builder"])
    body = _LEADER.format(
        key=key,
        build=build,
        gateway=" ".join(map(_shell_word, _gateway_arguments(settings))),
        flags=shlex.join(MPIRUN_FLAGS),
        groups=" : \\\n    ".join(ranks),
    )
    ours = f"{PACKAGE} {version(PACKAGE)} with its triton extra in Triton's Python, for the tokenizer and the gateway"
    return _write(script, (*native.needs(plan), ours), body)


def _gateway_arguments(settings: ServeSettings) -> list[str]:
    ports = port_numbers(settings)
    arguments = [f"--host={settings.host}", f"--port={ports['port']}", f"--grpc-port={ports['grpc_port']}"]
    arguments += [f"--allowed-host={name}" for name in settings.allowed_hosts]
    if settings.allow_unauthenticated:
        arguments.append("--allow-unauthenticated")
    return [*arguments, f"--sockets={_SOCKETS}"]


def _write(script: Path, needs: tuple[str, ...], body: str) -> tuple[str, ...]:
    head = ["#!/bin/sh", "# Needs:", *(f"#   {need}" for need in needs), "set -eu"]
    script.write_text("\n".join([*head, 'here=$(dirname "$(readlink -f "$0")")', body]), encoding="utf-8")
    script.chmod(0o755)
    return needs


def _needs(plan: Plan, settings: ServeSettings) -> tuple[str, ...]:
    tools = {name: found for name, found in plan.engine.versions.items() if name not in ("format", "builder")}
    extra = ", with its serve extra" if settings.name == "openai" else ", with its triton extra for an API key"
    needs = [f"{PACKAGE} {version(PACKAGE)}{extra}"]
    needs += [name if found == "absent" else f"{name} {found}" for name, found in tools.items()]
    chosen = backend(plan.engine.backend)
    stack = chosen.stack(plan)
    if not tools:  # which would name the library
        needs += [f"its {extra} extra" for extra in stack.extras]
    if stack.needs_c_compiler:
        needs.append("a C compiler and Python's headers, with which Triton launches its kernels")
    if plan.engine.target:
        needs.append(f"{plan.total_ranks} × {plan.engine.target}")
    elif plan.device.is_gpu:
        needs.append(f"{pluralize(plan.total_ranks, 'GPU')} of sm{chosen.oldest_sm} or later")
    if plan.world_size > 1:
        needs.append(f"MPICH or Open MPI, for {pluralize(plan.total_ranks, 'rank')}")
    if settings.name == "triton":
        needs.append(
            f"Triton {install.TRITON_VERSION} or later with the Python backend, as from `pipeline install-triton`"
        )
    return tuple(needs)


def _shell_word(argument: str) -> str:
    return argument if _SHM in argument or _SOCKETS in argument else shlex.quote(argument)
