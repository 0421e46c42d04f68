"""With `engine=`, the manifest is the source of truth. Only what the user stated can contradict it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.backends import backend, read_foreign
from pipeline.config import Config
from pipeline.errors import Refused, cite
from pipeline.models import tokenizer
from pipeline.models.end_tokens import with_end_of_turn
from pipeline.models.resolve import Model
from pipeline.planning.model import resolve_once
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.plan import Findings
from pipeline.store.cache import MANIFEST, DamagedArtifact, decode_inputs, verify_artifact
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.store.records import RunFolder


@dataclass(frozen=True)
class GivenEngine:
    path: Path
    key: str | None  # None for an engine that has no manifest
    spec: EngineSpec
    model: Model


def why_not_an_artifact(path: Path) -> str:
    """The rest of a sentence about a path that was given as an engine."""
    if (path / "result.json").is_file():
        with suppress(Refused):
            if (built := RunFolder(path).read_result().stages.get("build")) and built.path:
                return f"is the record of a run. Give the engine that it used: {built.path}"
    if path.is_file() and (path.parent / MANIFEST).is_file():
        return f"is one file of an engine or checkpoint. Give its folder: {path.parent}"
    return (
        f"is not a whole engine or checkpoint: it has no {MANIFEST}, and no config.json of TensorRT-LLM's. "
        "Check the path. A Hugging Face model is given as model.source."
    )


def open_engine(config: Config, folder: str, findings: Findings) -> GivenEngine:
    path = absolute(folder)
    if not path.is_dir():
        raise Refused(f"engine={folder} is not a folder. Give the one that holds its {MANIFEST} or config.json.")
    if not (path / MANIFEST).exists():
        if not (artifact := read_foreign(path)):
            raise Refused(f"engine={folder} {why_not_an_artifact(path)}")
        spec, model = artifact.describe(config, findings)
        _check_stated(config, spec, findings)
        return GivenEngine(path, None, spec, model)
    try:
        manifest = verify_artifact(path)
        if manifest.kind != "engine":
            raise DamagedArtifact(f"it is a {manifest.kind}")
        spec = decode_inputs(manifest, EngineSpec)
    except DamagedArtifact as error:
        raise Refused(f"engine={folder} cannot be used: {error}. Drop engine= to build a new one.") from None
    for name, newest in backend(spec.backend).versions.items():
        if int(built := spec.versions.get(name, newest)) > int(newest):
            raise Refused(
                f"engine={folder} has {name} version {built}, and this release reads up to {newest}. "
                "Upgrade it, or drop engine= to build a new one."
            )

    _check_stated(config, spec, findings)
    files = tokenizer.engine_files(path)
    source = manifest.source
    if any(map(config.stated, ("model.source", "model.revision", "model.adapter", "model.tokenizer"))):
        stated = config.settings.model
        if not config.stated("model.source"):
            known = {"source": source.name, "revision": stated.revision or source.revision}
            stated = msgspec.structs.replace(stated, **known, adapter=stated.adapter or source.adapter)
        elsewhere = Findings()
        other = resolve_once(config, stated, elsewhere)
        elsewhere.check()
        if other.weights != UNAVAILABLE_WEIGHTS and spec.checkpoint.weights != RANDOM_WEIGHTS:
            if (other.weights, other.adapter, other.spec) != (
                spec.checkpoint.weights,
                spec.checkpoint.adapter,
                spec.model,
            ):
                findings.add(
                    f"{other.source.name} is not the model that the engine was built from ({source.name}): "
                    "its weights, adapter or config differ. Drop it, or drop engine= to build another."
                )
            source = other.source
        if config.stated("model.tokenizer") and digest_of(other.tokenizer_files) != spec.tokenizer:
            findings.add(
                config.problem("model.tokenizer", "is not the engine's own", advice="Drop it, or drop engine=")
            )
    if not files and spec.checkpoint.weights != RANDOM_WEIGHTS:
        findings.add_obstacles("run", f"engine={folder} has no tokenizer. Build it again with model.tokenizer.")
    own_tokenizer = config.cached(("tokenizer", manifest.key), lambda: tokenizer.from_files(files)) if files else None
    if spec.checkpoint.weights != RANDOM_WEIGHTS:  # a stored engine's end tokens may lack its template's
        spec = msgspec.structs.replace(spec, end_token_ids=with_end_of_turn(spec.end_token_ids, own_tokenizer))
    model = Model(
        source=source,
        spec=spec.model,
        weights=spec.checkpoint.weights,
        adapter=spec.checkpoint.adapter,
        published_dtype=spec.checkpoint.dtype,
        end_token_ids=spec.end_token_ids,
        tokenizer=own_tokenizer,
        tokenizer_files=files,
        generation_config=spec.generation_config,
    )
    return GivenEngine(path, manifest.key, spec, model)


def _check_stated(config: Config, spec: EngineSpec, findings: Findings) -> None:
    for key, built in backend(spec.backend).fixed_settings(spec).items():
        stated = spec.model.max_positions if config.values[key] == "max" else config.values[key]
        if config.stated(key) and stated != built:
            cause = f"contradicts the engine, which was built with {cite(key, built)}"
            findings.add(config.problem(key, cause, advice="Drop it, or drop engine= to build another"))
