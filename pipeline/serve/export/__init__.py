"""`pipeline export`: a folder that holds the engine and all that serving it needs, wherever it is put."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import Script, backend
from pipeline.config import Config
from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed, Problem, Refused
from pipeline.planning.disk import check_writable
from pipeline.requests.builder import RequestBuilder
from pipeline.serve.export.container import opened, write_dockerfile, write_packages
from pipeline.serve.export.kubernetes import plan_pod, write_manifest
from pipeline.serve.export.launch import LAUNCH, check_launch, triton_leads, write_launch, write_leader
from pipeline.serve.export.results import without_place, write_results
from pipeline.serve.preprocessing import open_ended
from pipeline.serve.server import check_servable
from pipeline.serve.target import DRAFT, EXPORT, ServeTarget
from pipeline.serve.triton.repository import ENGINE, MODELS, write_repository
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.stages.runner import built_artifacts
from pipeline.store.cache import MANIFEST, read_manifest
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import absolute, to_json
from pipeline.text import MIB

EXPORT_VERSION = 1
_WEIGHTS = 8 * MIB  # a larger file holds weights, which an engine's spec stands for


class ExportManifest(Frozen, frozen=True):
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
    draft_key: str | None = None
    image: str | None = None  # the tag that kubernetes.yaml expects; None where there is no container
    notes: tuple[str, ...] = ()  # on the container, or on why there is none
    run_status: str | None = None
    skipped_gate: bool = False  # the run did not pass, and was exported with serve.skip_gate=true
    has_answers: bool = False  # the export holds prompts and answers, by serve.export_answers=true


def export(served: ServeTarget, observer: Observer) -> tuple[Path, ExportManifest]:
    settings = served.config.settings.serve
    plan = _for_the_toolchain(served) or served.plan("build")
    if settings.name == "triton" or plan.stages["build"].path:
        check_servable(served.config, plan)
    check_launch(plan, settings)
    wanted = _destination(settings)
    place = wanted or Path(plan.output_dir).resolve()
    if any(place.is_relative_to(Path(engine).resolve()) for engine, _ in _engines(plan).values()):
        key = "serve.export_dir" if wanted else "output_dir"
        cause = "would put the export inside the engine that it copies"
        raise Refused(served.config.problem(key, cause, advice="Give a serve.export_dir outside the engine's folder"))
    journal = served.journal(plan, observer)
    folder = wanted or Path(plan.output_dir) / "exports" / journal.folder.path.name
    aside = folder.with_name(f".{journal.folder.path.name}.partial")
    with built_artifacts(journal):
        try:
            aside.mkdir(parents=True)
            exported = _fill(aside, plan, served)
            aside.replace(folder)
        except OSError as error:
            raise Failed(
                f"The export to {folder} stopped: {error.strerror}. Free some space, or give another serve.export_dir."
            ) from error
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    return folder, exported


def _for_the_toolchain(served: ServeTarget) -> Plan | None:
    """A plan that stops short of an engine, where the backend's tools on the other machine take it from there."""
    settings = served.config.settings
    chosen = None if settings.engine or settings.backend.name == "auto" else backend(settings.backend.name)
    if not chosen or not chosen.toolchain:
        return None
    left_out = chosen.toolchain.check_export(served.config)
    # An engine that is built elsewhere gets no server of ours, but a script that answers the prompts as a run would.
    is_batch_job = chosen.builds and settings.serve.name == "openai"
    plan = served.plan("convert", with_prompts=True, is_batch_job=is_batch_job)
    builds_here = chosen.builds and all(obstacle.stage != "build" for obstacle in plan.obstacles)
    if builds_here:
        return None
    if settings.prompts.given and not settings.serve.export_answers:
        plan = replace(plan, prompts=())
        left_out = [
            *left_out,
            "The prompts are not exported. For a script that runs them, add serve.export_answers=true.",
        ]
    if chosen.builds and settings.serve.name != "triton":
        _check_stops(plan, served.config)
    return replace(plan, notes=(*plan.notes, *left_out))


def _check_stops(plan: Plan, config: Config) -> None:
    """A script that answers prompts looks for stop strings in all the text, while a run passes over reasoning."""
    builder = RequestBuilder(plan.tokenizer_files)
    if any(builder.request(prompt, plan.generation).stop_rules.new_filter for prompt in plan.prompts):
        cause = "would also match inside the model's reasoning in the exported script"
        raise Refused(config.problem("generation.stop", cause, {"generation.stop": []}, {"serve": "triton"}))


def _destination(settings: ServeSettings) -> Path | None:
    if not settings.export_dir:
        return None
    folder = absolute(settings.export_dir).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise Refused(
            Problem("already exists", advice="Give a new folder", key="serve.export_dir", value=settings.export_dir)
        )
    check_writable("serve.export_dir", folder.parent)
    return folder


def _fill(folder: Path, plan: Plan, served: ServeTarget) -> ExportManifest:
    settings = served.config.settings.serve
    script = _write_server(folder, plan, served.config)
    image, notes = _write_deployment(folder, plan, opened(settings))
    if served.run:
        write_results(served.run, folder, with_answers=settings.export_answers)
    exported = ExportManifest(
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
        draft_key=plan.draft.stages["build"].key if plan.draft else None,
        image=image,
        notes=tuple(notes),
        run_status=served.result.status if served.result else None,
        skipped_gate=served.skipped_gate,
        has_answers=settings.export_answers,
    )
    (folder / EXPORT).write_bytes(to_json(exported))
    return exported


def _engines(plan: Plan) -> dict[str, tuple[str, str]]:
    """By the setting that names each to a server: where it is now, and its folder in the export."""
    places = zip((("engine", ENGINE), (DRAFT, "draft")), plan.builds, strict=False)
    return {key: (path, name) for (key, name), each in places if (path := each.stages["build"].path)}


def _copy_engine(engine: Path, copy: Path) -> None:
    """Copies, not links: a change to the export must not reach the cache. Unlike copytree, it stops at an error."""
    copy.mkdir()
    for path in engine.iterdir():
        if path.is_dir():
            _copy_engine(path, copy / path.name)
        else:
            shutil.copyfile(path, copy / path.name)


def _hide_source(engine: Path) -> None:
    """The manifest goes into the image, and says where the weights were. That is in no key and no digest."""
    manifest = read_manifest(engine)
    source = manifest.source
    source = replace(source, name=without_place(source.name), adapter=source.adapter and without_place(source.adapter))
    (engine / MANIFEST).write_bytes(to_json(replace(manifest, source=source)))


def _write_server(folder: Path, plan: Plan, config: Config) -> Script:
    """The engine, or what a backend's own tools make one from, and the script that starts it."""
    settings, paths, theirs = config.settings.serve, {}, None
    for key, (engine, name) in _engines(plan).items():
        _copy_engine(Path(engine), folder / name)
        if (folder / name / MANIFEST).exists():
            _hide_source(folder / name)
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
    if theirs.model and plan.tokenizer_files:  # for the container, since their server checks no key
        write_launch(plan, config, folder, theirs.model.paths, theirs.model.settings)
    return theirs


def _write_deployment(folder: Path, plan: Plan, settings: ServeSettings) -> tuple[str | None, list[str]]:
    """The image's tag, and notes."""
    if not (folder / LAUNCH).exists():
        fix = (
            "Try serve=triton, or export where the engine can be built"
            if plan.tokenizer_files
            else "Give model.tokenizer"
        )
        return None, [f"There is no Dockerfile or kubernetes.yaml, since nothing here starts our server. {fix}."]
    wheel, on_pins = write_packages(plan, settings, folder)
    pod = plan_pod(plan, settings, _tag(plan, folder))
    notes = [*write_dockerfile(plan, settings, folder, wheel, pod.image, pod.docker_flags), *on_pins]
    if plan.launch.ranks_per_host < plan.world_size:
        return pod.image, [*notes, "There is no kubernetes.yaml, since a pod has one host and the ranks span several."]
    write_manifest(plan, settings, pod, folder)
    return pod.image, notes


def _tag(plan: Plan, folder: Path) -> str:
    """Of all that the image will hold, since a node keeps the image that it has for a tag."""
    small = (file for file in folder.rglob("*") if file.is_file() and file.stat().st_size < _WEIGHTS)
    files = {str(file.relative_to(folder)): file_digest(file) for file in small}
    return digest_of([[each.engine for each in plan.builds], files])[:12]
