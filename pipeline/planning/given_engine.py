"""Opens an engine that is already built, as `engine=` and `speculate.engine` give. Its manifest describes it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.models import tokenizer as tokenizers
from pipeline.models.end_tokens import with_end_of_turn
from pipeline.models.resolve import Model
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec, Manifest, Source
from pipeline.store.cache import MANIFEST, DamagedArtifact, decode_inputs, verify_artifact
from pipeline.store.files import absolute
from pipeline.store.runs import StoredRun


@dataclass(frozen=True)
class GivenEngine:
    """An engine that the user gave as a folder, and the model that it was built from."""

    path: Path
    key: str | None  # the cache key; None for another tool's engine, which has no manifest
    spec: EngineSpec
    model: Model

    def with_source(self, source: Source) -> "GivenEngine":
        """Returns a copy whose model is found at `source`."""
        return replace(self, model=replace(self.model, source=source))


def open_engine(config: Config, folder: str, *, key: str = "engine", model_key: str = "model.source") -> GivenEngine:
    """Returns the engine that this tool built in the folder.

    Its end tokens include the chat template's end of turn, even if the manifest's do not, unless it has random weights.
    Raises Refused, about the setting `key`, if the engine is missing, damaged or from a later release. `model_key` is
    the setting that takes a published model, for a user who gave one here.
    """
    path = absolute(folder)
    if not path.is_dir():
        advice = f"Give the one that holds its {MANIFEST} or config.json"
        raise Refused(config.problem(key, "is not a folder", advice=advice))
    if not (path / MANIFEST).exists():
        raise Refused(config.problem(key, why_not_an_artifact(path, model_key)))

    manifest, spec = _read_engine(config, key, path)
    tokenizer_files = tokenizers.engine_files(path)
    tokenizer = None
    if tokenizer_files:
        tokenizer = config.cached(("tokenizer", manifest.key), lambda: tokenizers.from_files(tokenizer_files))
    if spec.checkpoint.weights != RANDOM_WEIGHTS:  # a stored engine's end tokens may lack its chat template's
        spec = structs.replace(spec, end_token_ids=with_end_of_turn(spec.end_token_ids, tokenizer))

    model = Model(
        source=manifest.source,
        spec=spec.model,
        weights=spec.checkpoint.weights,
        adapter=spec.checkpoint.adapter,
        published_dtype=spec.checkpoint.dtype,
        end_token_ids=spec.end_token_ids,
        tokenizer=tokenizer,
        tokenizer_files=tokenizer_files,
        generation_config=spec.generation_config,
        outlined=spec.folder.outlined if spec.folder else None,
        built_folder=spec.folder,
    )
    return GivenEngine(path, manifest.key, spec, model)


def _read_engine(config: Config, key: str, path: Path) -> tuple[Manifest, EngineSpec]:
    """Returns an engine's manifest and spec.

    Raises Refused if the artifact is damaged, is not an engine, or is from a later release.
    """
    try:
        manifest = verify_artifact(path)
        if manifest.kind != "engine":
            raise DamagedArtifact(f"it is a {manifest.kind}")
        spec = decode_inputs(manifest, EngineSpec)
    except DamagedArtifact as error:
        advice = f"Drop {key}= to build a new one"
        raise Refused(config.problem(key, f"cannot be used: {error}", advice=advice)) from None

    backend = get_backend(spec.backend)
    builder = backend.builder
    any_builder = builder or backend.folder_builder
    newest_versions = any_builder.versions if any_builder else {}
    built_versions = spec.folder.versions if spec.folder else spec.versions
    for name, newest in newest_versions.items():
        version = built_versions.get(name, newest)
        if int(version) > int(newest):
            cause = f"has {name} version {version}, and this release reads up to {newest}"
            raise Refused(config.problem(key, cause, advice=f"Upgrade it, or drop {key}= to build a new one"))
    if builder:
        spec = structs.replace(spec, lossless_dtype=builder.stored_float_dtype(spec, path))
    return manifest, spec


def why_not_an_artifact(path: Path, model_key: str = "model.source") -> str:
    """Returns the rest of a sentence that begins with the path: why it is no engine or checkpoint, and what to give."""
    if StoredRun(path).result_file.is_file():
        with suppress(Refused):
            build = StoredRun(path).read_result().stages.get("build")
            if build and build.path:
                return f"is the record of a run. Give the engine that it used: {build.path}"
    if path.is_file() and (path.parent / MANIFEST).is_file():
        return f"is one file of an engine or checkpoint. Give its folder: {path.parent}"
    return (
        f"is not a whole engine or checkpoint: it has no {MANIFEST}, and no config.json of TensorRT-LLM's. "
        f"Check the path. A Hugging Face model is given as {model_key}."
    )
