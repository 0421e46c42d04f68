"""`pipeline export`: a folder that holds the engine and all that serving it needs, wherever it is put."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import Script, backend
from pipeline.config import Config
from pipeline.config.schema import ServeSettings
from pipeline.errors import Refused
from pipeline.planning.disk import check_writable
from pipeline.serve.clients import open_ended
from pipeline.serve.export.launch import LAUNCH, check_launch, triton_leads, write_launch, write_leader
from pipeline.serve.served import Served
from pipeline.serve.server import check_servable
from pipeline.serve.triton.repository import ENGINE, MODELS, write_repository
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.stages.runner import built
from pipeline.store.files import absolute, to_json

EXPORT_VERSION = 1
EXPORT, RESULTS = "export.json", "results"
_RESULTS = ("result.json", "config.yaml", "plan.json", "generations.jsonl")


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
    adapter: str | None = None
    replicas: int = 1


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
    script = _write_server(folder, plan, served.config)
    if served.run:
        (folder / RESULTS).mkdir()
        for file in filter(Path.exists, (served.run.path / name for name in _RESULTS)):
            shutil.copyfile(file, folder / RESULTS / file.name)
    exported = Export(
        format_version=EXPORT_VERSION,
        model=plan.source.model_title,
        backend=plan.engine.backend,
        engine_key=plan.stages["build"].key,
        world_size=plan.world_size,
        script=script.name,
        needs=script.needs,
        run=served.run_name,
        adapter=plan.source.adapter_title,
        replicas=plan.replicas,
    )
    (folder / EXPORT).write_bytes(to_json(exported))
    return exported


def _engines(plan: Plan) -> dict[str, tuple[str, str]]:
    """By the setting that names each to a server: where it is now, and its folder in the export."""
    engine = plan.stages["build"].path
    return {"engine": (engine, ENGINE)} if engine else {}


def _write_server(folder: Path, plan: Plan, config: Config) -> Script:
    """The engine, or what a backend's own tools make one from, and the script that starts it."""
    settings, paths, theirs = config.settings.serve, {}, None
    for key, (engine, name) in _engines(plan).items():
        shutil.copytree(engine, folder / name)  # copies, not links: a change to the export must not reach the cache
        paths[key] = name
    if not paths:
        toolchain = backend(plan.engine.backend).toolchain
        assert toolchain, "only a backend that has one is exported without an engine"
        theirs = toolchain.export(plan, folder)
    if settings.name == "triton":
        write_repository(open_ended(plan, config), settings, folder / MODELS)
        paths["serve.repository"] = MODELS
    if triton_leads(plan, settings):
        return Script(LAUNCH, write_leader(plan, settings, folder / LAUNCH))
    if not theirs:
        return Script(LAUNCH, write_launch(plan, config, folder, paths))
    return theirs
