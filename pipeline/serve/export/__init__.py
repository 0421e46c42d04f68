"""`pipeline export`: writes a folder with the engine and all that serving it needs. The folder can be moved."""

import shutil
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import StartScript, backend_server, get_backend
from pipeline.config import Config
from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed, Problem, Refused
from pipeline.planning.disk import check_writable
from pipeline.requests.builder import RequestBuilder
from pipeline.serve.export.container import (
    container_settings,
    write_dockerfile,
    write_packages,
    write_server_dockerfile,
)
from pipeline.serve.export.kubernetes import plan_pod, write_kubernetes_manifest
from pipeline.serve.export.launch import (
    LAUNCH_SCRIPT,
    check_launch_script,
    is_leader_mode,
    write_launch_script,
    write_leader_script,
)
from pipeline.serve.export.nodes import with_node_size
from pipeline.serve.export.results import write_results
from pipeline.serve.preprocessing import with_server_length
from pipeline.serve.server import check_servable
from pipeline.serve.target import DRAFT_ENGINE_KEY, EXPORT_FILE, ServeTarget
from pipeline.serve.triton.repository import ENGINE_DIR, MODELS_DIR, write_repository
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.stages.runner import built_artifacts
from pipeline.store.cache import MANIFEST, read_manifest
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import absolute, to_json
from pipeline.text import MIB, hide_local_path

EXPORT_VERSION = 1
_DRAFT_DIR = "draft"
_MIN_WEIGHTS_FILE_BYTES = 8 * MIB
_IMAGE_TAG_CHARS = 12


class ExportManifest(Frozen, frozen=True):
    """The contents of export.json."""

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
    image: str | None = None  # the name and tag that kubernetes.yaml expects; None if there is no container
    notes: tuple[str, ...] = ()  # messages about the container, or about why there is none
    run_status: str | None = None
    skipped_gate: bool = False  # the run did not pass, and was exported with serve.skip_gate=true
    has_answers: bool = False  # the export holds prompts and answers, because of serve.export_answers=true
    limits: Limits | None = None  # as planned; launch.sh resolves a length that was not stated again


class _EngineCopy(NamedTuple):
    """An engine, or a draft engine, that is copied into the export."""

    key: str  # the setting that gives the copy's path to a server
    source: Path
    folder_name: str  # the name of the copy's folder in the export


def export(target: ServeTarget, observer: Observer) -> tuple[Path, ExportManifest]:
    """Builds what is missing and writes the export. Returns its folder and its manifest."""
    settings = target.config.settings.serve
    plan = _plan_standalone_export(target) or target.make_plan("build")
    server = backend_server(plan.engine)
    if server:
        plan = with_node_size(plan, target)
        plan = replace(plan, notes=(*plan.notes, *server.check(plan, target.config)))
    else:
        if settings.name == "triton" or plan.stages["build"].path:
            check_servable(target.config, plan)
        check_launch_script(plan, settings)
    export_dir = _resolve_export_dir(settings)
    _check_outside_engines(export_dir, plan, target.config)

    journal = target.open_journal(plan, observer)
    record_name = journal.folder.path.name
    folder = export_dir or Path(plan.output_dir) / "exports" / record_name
    staging_dir = folder.with_name(f".{record_name}.partial")  # renamed at the end, so no export is ever half there
    with built_artifacts(journal):
        try:
            staging_dir.mkdir(parents=True)
            manifest = _write_export(staging_dir, plan, target)
            staging_dir.replace(folder)
        except OSError as error:
            raise Failed(
                f"The export to {folder} stopped: {error.strerror}. Free some space, or give another serve.export_dir."
            ) from error
        finally:
            shutil.rmtree(staging_dir, ignore_errors=True)
    return folder, manifest


def _plan_standalone_export(target: ServeTarget) -> Plan | None:
    """Returns the plan for an export that holds no engine, or None if the export will hold one.

    Without an engine, the backend's own tools build or load the model on the other machine. The user's prompts are
    dropped from the plan unless `serve.export_answers` is set. Raises Refused if the backend cannot export these
    settings.
    """
    settings = target.config.settings
    if settings.engine or settings.backend.name == "auto":
        return None
    backend = get_backend(settings.backend.name)
    if not backend.exporter.standalone:
        return None
    notes = backend.exporter.standalone.check(target.config)

    # An engine that is built elsewhere gets no OpenAI server, but a script that answers the prompts as a run would.
    has_builder = backend.builder is not None
    is_batch_job = has_builder and settings.serve.name == "openai"
    plan = target.make_plan("convert", with_prompts=True, is_batch_job=is_batch_job)
    can_build_here = has_builder and all(obstacle.stage != "build" for obstacle in plan.obstacles)
    if can_build_here:
        return None

    if settings.prompts.given and not settings.serve.export_answers:
        plan = replace(plan, prompts=())
        notes = [*notes, "The prompts are not exported. For a script that runs them, add serve.export_answers=true."]
    if is_batch_job:
        _check_stop_strings(plan, target.config)
    return replace(plan, notes=(*plan.notes, *notes))


def _check_stop_strings(plan: Plan, config: Config) -> None:
    """Raises Refused if stop strings would act differently in the exported script than in a run.

    The script searches all the text for them, while a run skips the model's reasoning.
    """
    builder = RequestBuilder.for_plan(plan)
    if any(builder.request(prompt, plan.generation).stop_rules.new_filter for prompt in plan.prompts):
        cause = "would also match inside the model's reasoning in the exported script"
        raise Refused(config.problem("generation.stop", cause, {"generation.stop": []}, {"serve": "triton"}))


def _resolve_export_dir(settings: ServeSettings) -> Path | None:
    """Returns `serve.export_dir` as a real path, or None if that setting is unset.

    Raises Refused unless the folder is new or empty, and can be written.
    """
    if not settings.export_dir:
        return None

    folder = absolute(settings.export_dir).resolve()
    is_replaceable = folder.is_dir() and not any(folder.iterdir()) and folder != Path.cwd()
    if folder.exists() and not is_replaceable:
        raise Refused(
            Problem("already exists", advice="Give a new folder", key="serve.export_dir", value=settings.export_dir)
        )
    check_writable("serve.export_dir", folder.parent)
    return folder


def _check_outside_engines(export_dir: Path | None, plan: Plan, config: Config) -> None:
    """Raises Refused if the export would be written inside an engine that it copies."""
    destination = export_dir or Path(plan.output_dir).resolve()
    if any(destination.is_relative_to(engine.source.resolve()) for engine in _engines_to_copy(plan)):
        key = "serve.export_dir" if export_dir else "output_dir"
        cause = "would put the export inside the engine that it copies"
        raise Refused(config.problem(key, cause, advice="Give a serve.export_dir outside the engine's folder"))


def _write_export(folder: Path, plan: Plan, target: ServeTarget) -> ExportManifest:
    """Writes every file of the export into an empty folder, and returns the manifest."""
    settings = target.config.settings.serve
    server = backend_server(plan.engine)
    image: str | None
    notes: list[str] = []
    if server:
        script = server.write(plan, target.config, folder)
        image = _write_server_container_files(folder, plan, container_settings(settings), script)
    else:
        script = _write_server_files(folder, plan, target.config_to_export(plan))
        image, notes = _write_container_files(folder, plan, container_settings(settings))
    if target.run:
        write_results(target.run, folder, with_answers=settings.export_answers)

    manifest = ExportManifest(
        format_version=EXPORT_VERSION,
        model=plan.source.model_title,
        backend=plan.engine.backend,
        engine_key=plan.stages["build"].key,
        world_size=plan.world_size,
        script=script.name,
        needs=script.needs,
        run=target.run_name,
        adapter=plan.source.adapter_title,
        replicas=plan.replicas,
        draft_key=plan.draft.stages["build"].key if plan.draft else None,
        image=image,
        notes=tuple(notes),
        run_status=target.result.status if target.result else None,
        skipped_gate=target.skipped_gate,
        has_answers=settings.export_answers,
        limits=plan.engine.limits,
    )
    (folder / EXPORT_FILE).write_bytes(to_json(manifest))
    return manifest


def _engines_to_copy(plan: Plan) -> list[_EngineCopy]:
    """Returns the plan's engine and its draft, leaving out any that the plan gives no folder on this machine."""
    destinations = (("engine", ENGINE_DIR), (DRAFT_ENGINE_KEY, _DRAFT_DIR))
    copies = []
    for (key, folder_name), build in zip(destinations, plan.builds, strict=False):
        path = build.stages["build"].path
        if path:
            copies.append(_EngineCopy(key, Path(path), folder_name))
    return copies


def _copy_tree(source: Path, destination: Path) -> None:
    """Copies a folder. Unlike `shutil.copytree`, it stops at the first error.

    Files are not linked, because a change to the export must not reach the cache.
    """
    destination.mkdir()
    for path in source.iterdir():
        if path.is_dir():
            _copy_tree(path, destination / path.name)
        else:
            shutil.copyfile(path, destination / path.name)


def _hide_source_paths(engine_dir: Path) -> None:
    """Removes from a copied engine's manifest the local paths of its weights, which would end up in the image.

    No cache key or digest depends on those paths.
    """
    manifest = read_manifest(engine_dir)
    source = replace(manifest.source, name=hide_local_path(manifest.source.name))
    if source.adapter:
        source = replace(source, adapter=hide_local_path(source.adapter))
    (engine_dir / MANIFEST).write_bytes(to_json(replace(manifest, source=source)))


def _write_server_files(folder: Path, plan: Plan, config: Config) -> StartScript:
    """Writes what the server needs, and returns the script that starts the export.

    That is the engine and its draft or else the backend's standalone export, Triton's model repository for
    serve=triton, and the launch script.
    """
    settings = config.settings.serve
    paths = {}  # paths relative to the export, by the setting that takes each
    for engine in _engines_to_copy(plan):
        copy = folder / engine.folder_name
        _copy_tree(engine.source, copy)
        if (copy / MANIFEST).exists():
            _hide_source_paths(copy)
        paths[engine.key] = engine.folder_name

    standalone_script = None
    if not paths:
        standalone = get_backend(plan.engine.backend).exporter.standalone
        assert standalone, "only a backend that has a standalone export is exported without an engine"
        standalone_script = standalone.write(plan, folder)

    if settings.name == "triton":
        write_repository(with_server_length(plan, config), settings, folder / MODELS_DIR)
        paths["serve.repository"] = MODELS_DIR
    if is_leader_mode(plan, settings):
        return write_leader_script(plan, settings, folder / LAUNCH_SCRIPT)
    if not standalone_script:
        return write_launch_script(plan, config, folder, paths)

    model = standalone_script.model
    if model and plan.tokenizer_files:  # the container runs our server, because the backend's own checks no API key
        write_launch_script(plan, config, folder, model.paths, model.settings)
    return standalone_script


def _write_container_files(folder: Path, plan: Plan, settings: ServeSettings) -> tuple[str | None, list[str]]:
    """Writes the Dockerfile, its packages and kubernetes.yaml. Returns the image's name, and notes for the user.

    Without a launch.sh nothing is written, and the name is None. Ranks on several hosts get no kubernetes.yaml.
    """
    if not (folder / LAUNCH_SCRIPT).exists():
        advice = "Try serve=triton, or export where the engine can be built"
        if not plan.tokenizer_files:
            advice = "Give model.tokenizer"
        return None, [f"There is no Dockerfile or kubernetes.yaml, since nothing here starts our server. {advice}."]

    wheel_name, package_notes = write_packages(plan, settings, folder)
    pod = plan_pod(plan, settings, _image_tag(plan, folder))
    notes = write_dockerfile(plan, settings, folder, wheel_name, pod.image, pod.docker_flags())
    notes += package_notes
    if plan.launch.ranks_per_host < plan.world_size:
        notes.append("There is no kubernetes.yaml, since a pod has one host and the ranks span several.")
    else:
        write_kubernetes_manifest(plan, settings, pod, folder)
    return pod.image, notes


def _write_server_container_files(folder: Path, plan: Plan, settings: ServeSettings, script: StartScript) -> str:
    """Writes the Dockerfile and kubernetes.yaml for a backend's own server, and returns the image's name."""
    pod = plan_pod(plan, settings, _image_tag(plan, folder))
    write_server_dockerfile(plan, settings, folder, script.name, pod.image, pod.docker_flags())
    write_kubernetes_manifest(plan, settings, pod, folder)
    return pod.image


def _image_tag(plan: Plan, folder: Path) -> str:
    """Returns a digest of all that the image will hold, since a node does not pull a tag that it already has.

    The engines' specs stand in for the large files, which hold their weights.
    """
    file_digests = {}
    for file in folder.rglob("*"):
        if file.is_file() and file.stat().st_size < _MIN_WEIGHTS_FILE_BYTES:
            file_digests[str(file.relative_to(folder))] = file_digest(file)
    engine_specs = [build.engine for build in plan.builds]
    return digest_of([engine_specs, file_digests])[:_IMAGE_TAG_CHARS]
