"""`pipeline export`: a folder that holds the engine and all that serving it needs, wherever it is put."""

import shlex
import shutil
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import backend
from pipeline.config import settings_of
from pipeline.config.compose import to_yaml
from pipeline.config.schema import ServeSettings
from pipeline.errors import Problem, Refused
from pipeline.planning.disk import check_writable
from pipeline.serve.address import API_KEY, port_numbers
from pipeline.serve.served import CHAT_SETTINGS, Served
from pipeline.serve.server import check_servable
from pipeline.serve.triton import install
from pipeline.serve.triton.process import MPIRUN_FLAGS, leader_groups, server_arguments
from pipeline.serve.triton.repository import ENGINE, MODELS, leader_backend, write_repository
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.stages.runner import built
from pipeline.store.files import absolute, to_json
from pipeline.text import count

LAUNCH, _RECIPE = "launch.sh", "serve.yaml"
_PACKAGE = "llm-engine-pipeline"
_KEPT = ("serve.", "generation.", *CHAT_SETTINGS, "backend.cuda_graphs")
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
EXPORT_VERSION = 1
_RESULTS = ("result.json", "config.yaml", "generations.jsonl")


def check_launch(plan: Plan, settings: ServeSettings) -> None:
    """That a script can be written, before any work."""
    if settings.name == "triton" and leader_backend(plan):
        if free := [name for name, number in port_numbers(settings).items() if not number]:
            raise Refused(f"serve.{free[0]}=0 takes any free port, which a plain mpirun command cannot. Give a number.")
    elif settings_of(plan).engine and not plan.stages["build"].key:
        raise Refused(
            Problem("The engine was built elsewhere, so it holds no tokenizer to serve with", [{"serve": "triton"}])
        )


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


class Export(Frozen, frozen=True):
    """export.json."""

    format_version: int
    model: str
    backend: str
    engine_key: str | None
    world_size: int
    script: str
    needs: tuple[str, ...]
    run: str | None  # the run whose results are in results/


def export(served: Served, observer: Observer) -> tuple[Path, Export]:
    settings = served.config.settings.serve
    plan = _for_the_toolchain(served) or served.plan("build")
    if settings.name == "triton" or plan.stages["build"].path:
        check_servable(served.config, plan)
    check_launch(plan, settings)
    wanted = _destination(settings)
    engine = plan.stages["build"].path
    if engine and (wanted or Path(plan.output_dir).resolve()).is_relative_to(Path(engine).resolve()):
        raise Refused("The export would be inside the engine that it copies. Give a serve.export_dir outside that.")
    journal = served.journal(plan, observer)
    folder = wanted or Path(plan.output_dir) / "exports" / journal.folder.path.name
    aside = folder.with_name(f".{journal.folder.path.name}.partial")
    with built(journal):
        try:
            aside.mkdir(parents=True)
            exported = _fill(aside, plan, served)
            aside.replace(folder)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    return folder, exported


def _for_the_toolchain(served: Served) -> Plan | None:
    """A plan that stops short of an engine, where the backend's tools on the other machine take it from there."""
    settings = served.config.settings
    chosen = None if settings.engine or settings.backend.name == "auto" else backend(settings.backend.name)
    if not chosen or not chosen.toolchain:
        return None
    left_out = chosen.toolchain.check_export(served.config)
    plan = served.plan("convert", with_prompts=True)
    builds_here = chosen.builds and all(obstacle.stage != "build" for obstacle in plan.obstacles)
    return None if builds_here else replace(plan, notes=(*plan.notes, *left_out))


def _destination(settings: ServeSettings) -> Path | None:
    if not settings.export_dir:
        return None
    folder = absolute(settings.export_dir).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise Refused(f"serve.export_dir={settings.export_dir} is already there. Give a new folder.")
    check_writable("serve.export_dir", folder.parent)
    return folder


def _fill(folder: Path, plan: Plan, served: Served) -> Export:
    settings = served.config.settings.serve
    if settings.name == "triton":
        write_repository(plan, settings, folder / MODELS)
    if engine := plan.stages["build"].path:
        shutil.copytree(engine, folder / ENGINE)  # copies, not links: a change to the export must not reach the cache
        script, needs = LAUNCH, write_launch(plan, settings, folder)
    else:
        toolchain = backend(plan.engine.backend).toolchain
        assert toolchain, "only a backend that has one is exported without an engine"
        script, needs = toolchain.export(plan, folder)
        if settings.name == "triton":
            script, needs = LAUNCH, write_launch(plan, settings, folder)
    if served.run:
        (folder / "results").mkdir()
        for file in filter(Path.exists, (served.run.path / name for name in _RESULTS)):
            shutil.copyfile(file, folder / "results" / file.name)
    run = served.run.path.name if served.run else None
    key = plan.stages["build"].key
    exported = Export(EXPORT_VERSION, plan.source.name, plan.engine.backend, key, plan.world_size, script, needs, run)
    (folder / "export.json").write_bytes(to_json(exported))
    return exported
