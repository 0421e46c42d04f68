"""With `engine=`, the manifest is the source of truth. Only what the user stated can contradict it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.foreign import describe_foreign
from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.models import tokenizer
from pipeline.models.resolve import UNAVAILABLE, Model, resolve_model
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.findings import Findings
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.store.manifests import MANIFEST, Damaged, inputs_of, verify
from pipeline.store.records import RunFolder


@dataclass(frozen=True)
class GivenEngine:
    path: Path
    key: str | None  # None for an engine that has no manifest
    spec: EngineSpec
    model: Model


def engine_settings(engine: EngineSpec) -> dict[str, Any]:
    """The settings that an engine fixes, by dotted key."""
    fixed: dict[str, Any] = {
        "backend.name": engine.backend,
        "model.weights": "random" if engine.checkpoint.weights == RANDOM_WEIGHTS else "pretrained",
        "dtype.compute": engine.checkpoint.dtype,
        "dtype.weights": "auto",
    }
    if engine.backend == "trtllm":
        fixed["backend.prompt_logits"] = engine.max_scored_len != 0
    for group, values in (("parallel", engine.parallel), ("limits", engine.limits), ("dtype", engine.quantization)):
        fixed |= {f"{group}.{name}": value for name, value in (msgspec.to_builtins(values) or {}).items()}
    return fixed


def not_an_artifact(path: Path) -> str:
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
        if not (artifact := read_artifact(path)):
            raise Refused(f"engine={folder} {not_an_artifact(path)}")
        spec, model = describe_foreign(config, path, artifact, findings)
        _check_stated(config, spec, findings)
        return GivenEngine(path, None, spec, model)
    try:
        manifest = verify(path)
        if manifest.kind != "engine":
            raise Damaged(f"it is a {manifest.kind}")
        spec = inputs_of(manifest, EngineSpec)
    except Damaged as error:
        raise Refused(f"engine={folder} cannot be used: {error}. Drop engine= to build a new one.") from None

    _check_stated(config, spec, findings)
    files = tokenizer.engine_files(path)
    source = manifest.source
    if any(map(config.stated, ("model.source", "model.revision", "model.adapter", "model.tokenizer"))):
        stated = config.settings.model
        if not config.stated("model.source"):
            known = {"source": source.name, "revision": stated.revision or source.revision}
            stated = msgspec.structs.replace(stated, **known, adapter=stated.adapter or source.adapter)
        elsewhere = Findings()
        other = resolve_model(stated, elsewhere)
        elsewhere.check()
        if other.weights != UNAVAILABLE and spec.checkpoint.weights != RANDOM_WEIGHTS:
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
            findings.add(f"{config.cite('model.tokenizer')} is not the engine's own. Drop it, or drop engine=.")
    if not files and spec.checkpoint.weights != RANDOM_WEIGHTS:
        findings.obstruct("run", f"engine={folder} has no tokenizer. Build it again with model.tokenizer.")
    model = Model(
        source=source,
        spec=spec.model,
        weights=spec.checkpoint.weights,
        adapter=spec.checkpoint.adapter,
        published_dtype=spec.checkpoint.dtype,
        end_token_ids=spec.end_token_ids,
        tokenizer=tokenizer.from_files(files) if files else None,
        tokenizer_files=files,
    )
    return GivenEngine(path, manifest.key, spec, model)


def _check_stated(config: Config, spec: EngineSpec, findings: Findings) -> None:
    values = config.values
    if values["limits.max_seq_len"] == "max":
        values["limits.max_seq_len"] = spec.model.max_positions
    for key, built in engine_settings(spec).items():
        if config.stated(key) and values[key] != built:
            findings.add(
                f"{config.cite(key)} contradicts the engine, which was built with {key}={built}. "
                "Drop it, or drop engine= to build another."
            )
