"""An export's launch script, and what the machine that runs it must have."""

import shlex
from importlib.metadata import version
from pathlib import Path

from pipeline.config import settings_of
from pipeline.config.compose import to_yaml
from pipeline.config.schema import ServeSettings
from pipeline.errors import Refused
from pipeline.serve.address import API_KEY, port_numbers
from pipeline.serve.triton import install
from pipeline.serve.triton.command import MPIRUN_FLAGS, leader_groups, server_arguments
from pipeline.serve.triton.repository import ENGINE, MODELS, leader_backend
from pipeline.spec.plan import Plan
from pipeline.text import count

LAUNCH, _RECIPE = "launch.sh", "serve.yaml"
_PACKAGE = "llm-engine-pipeline"
_KEPT = ("serve.", "generation.", "prompts.chat", "backend.cuda_graphs")
_THIS_MACHINE = ("serve.export_dir", "serve.tritonserver", "serve.repository")
# Left for the shell to fill in.
_KEY, _SERVER, _SHM = f"${API_KEY}", '"${TRITONSERVER:-tritonserver}"', "pipeline_$$_"

_OURS = """\
# Ranks and limits are read from the engine. Overrides may follow, as in: ./launch.sh serve.port=9000
exec "${{PIPELINE:-pipeline}}" serve "recipe=$here/{recipe}" "engine=$here/{engine}"{repository} "$@"
"""
_LEADER = """\
cd "$here"
{key}{build}
# One server for each rank of the engine. Any other number fails with "mpiSize == tp * pp".
# A key goes on their command lines, where other users can read it unless /proc is mounted with hidepid=2.
exec "${{MPIRUN:-mpirun}}" {flags} \\
    {groups}
"""
_BUILD = f"""
if [ ! -d {ENGINE} ]; then
    rm -rf engine.partial
    {{command}}
    mv engine.partial {ENGINE}
fi
"""


def check_launch(plan: Plan, settings: ServeSettings) -> None:
    """That a script can be written, before any work."""
    if settings.name == "triton" and leader_backend(plan):
        if free := [name for name, number in port_numbers(settings).items() if not number]:
            raise Refused(f"serve.{free[0]}=0 takes any free port, which a plain mpirun command cannot. Give a number.")
    elif settings_of(plan).engine and not plan.stages["build"].key:
        raise Refused("The engine was built elsewhere, so it holds no tokenizer to serve with. Try serve=triton.")


def write_launch(plan: Plan, settings: ServeSettings, folder: Path) -> tuple[str, ...]:
    """Returns what it needs."""
    if settings.name == "triton" and (native := leader_backend(plan)):
        ours = f"{_PACKAGE} {version(_PACKAGE)} in Triton's Python, for the tokenizer"
        needs, body = (*native.needs(plan), ours), _leader(plan, settings)
    else:
        kept = {key: v for key, v in plan.settings.items() if key.startswith(_KEPT) and key not in _THIS_MACHINE}
        (folder / _RECIPE).write_text(to_yaml(kept), encoding="utf-8")
        repository = f' "serve.repository=$here/{MODELS}"' if settings.name == "triton" else ""
        needs, body = _needs(plan, settings), _OURS.format(recipe=_RECIPE, engine=ENGINE, repository=repository)
    head = ["#!/bin/sh", "# Needs:", *(f"#   {need}" for need in needs), "set -eu"]
    script = folder / LAUNCH
    script.write_text("\n".join([*head, 'here=$(dirname "$(readlink -f "$0")")', body]), encoding="utf-8")
    script.chmod(0o755)
    return needs


def _needs(plan: Plan, settings: ServeSettings) -> tuple[str, ...]:
    tools = {name: found for name, found in plan.engine.versions.items() if name not in ("format", "builder")}
    extra = ", with its serve extra" if settings.name == "openai" else ""
    needs = [f"{_PACKAGE} {version(_PACKAGE)}{extra}", *(f"{name} {found}" for name, found in tools.items())]
    if plan.engine.target:
        needs.append(f"{plan.world_size} × {plan.engine.target}")
    if plan.world_size > 1:
        needs.append(f"MPICH or Open MPI, for {count(plan.world_size, 'rank')}")
    if settings.name == "triton":
        needs.append(f"Triton {install.VERSION} or later with the Python backend, as from `pipeline install-triton`")
    return tuple(needs)


def _leader(plan: Plan, settings: ServeSettings) -> str:
    arguments = server_arguments(MODELS, settings.host, port_numbers(settings), settings.drain_timeout_s, _KEY)
    groups = leader_groups(_SERVER, arguments, plan.world_size, _SHM)
    ranks = (" \\\n        ".join([" ".join(group[:3]), *map(_shell_word, group[3:])]) for group in groups)
    key = f': "${{{API_KEY}:?is needed, because this server lets other machines in}}"\n' if settings.needs_key else ""
    build = "" if plan.stages["build"].path else _BUILD.format(command=plan.commands["builder"])
    return _LEADER.format(key=key, build=build, flags=shlex.join(MPIRUN_FLAGS), groups=" : \\\n    ".join(ranks))


def _shell_word(argument: str) -> str:
    if _KEY in argument:
        return f'${{{API_KEY}:+"{argument}"}}'  # only where a key is set
    return argument if _SHM in argument else shlex.quote(argument)
