"""The model step: reads the model that the settings name, or the engine that `engine=` gives."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends import all_backends, backends_that_load, fixed_settings, get_backend, read_foreign_artifact
from pipeline.config import Config
from pipeline.config.schema import ModelSettings
from pipeline.errors import Refused, cite, join_sentences
from pipeline.models.fields import Unconvertible
from pipeline.models.resolve import Model, Unsizable, resolve_model
from pipeline.planning.given_engine import GivenEngine, open_engine
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec, Source
from pipeline.spec.plan import Findings
from pipeline.store.cache import MANIFEST
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute

_KEYS_THAT_NAME_A_MODEL = ("model.source", "model.revision", "model.adapter", "model.tokenizer")
_KEYS_THAT_A_FOLDER_FIXES = ("backend.name", "model.weights", "dtype.weights", "dtype.group_size", "dtype.method")


@dataclass(frozen=True)
class ResolvedModel:
    """The result of the model step."""

    model: Model
    given: GivenEngine | None = None  # the engine that `engine=` gives
    given_folder: GivenEngine | None = None  # in its place, a Hugging Face folder, which fixes no layout or limit
    fallback: str | None = None  # the backend that `backend=auto` takes, if the converter cannot read the model

    @property
    def given_spec(self) -> EngineSpec | None:
        return self.given.spec if self.given else None


def plan_model(config: Config, findings: Findings) -> ResolvedModel:
    """Returns the model, and the engine if one was given. Raises Refused if either cannot be read."""
    if config.settings.engine:
        return _resolve_given_engine(config, config.settings.engine, findings)
    return _resolve_published_model(config, findings)


def with_folder_settings(config: Config, model: ResolvedModel) -> Config:
    """Returns the config with the backend and the quantization of the folder that `engine=` gives, if it gives one."""
    if not model.given_folder:
        return config
    settings = _built_settings(model.given_folder.spec)
    if settings["dtype.weights"] == "fp8":  # or the plan would note that it has no effect
        del settings["dtype.group_size"]
    return config.with_values(settings)


def _built_settings(engine: EngineSpec) -> dict[str, Any]:
    """Returns the settings that cannot change once the engine is built, by dotted key."""
    settings = fixed_settings(engine)
    if engine.folder:
        return {key: value for key, value in settings.items() if key in _KEYS_THAT_A_FOLDER_FIXES}
    if engine.takes_any_limits:
        return {key: value for key, value in settings.items() if not key.startswith("limits.")}
    return settings


def resolve_model_cached(
    config: Config,
    settings: ModelSettings,
    findings: Findings,
    *,
    converted: bool = True,
    source_key: str = "model.source",
) -> Model:
    """Returns the result of `resolve_model`, but reads each model only once for a whole sweep.

    Every call adds the same findings, and raises the same Refused. The cache is there because a model's tokenizer alone
    takes longer to load than the rest of a plan takes.
    """

    def resolve() -> tuple[Model | Refused, Findings]:
        own_findings = Findings()
        try:
            return resolve_model(settings, own_findings, converted=converted, source_key=source_key), own_findings
        except Refused as refusal:
            return refusal, own_findings

    outcome, cached_findings = config.cached((msgspec.json.encode(settings), converted, source_key), resolve)
    findings.add(*cached_findings.refusal().details)
    findings.notes += cached_findings.notes
    findings.obstacles += cached_findings.obstacles
    if isinstance(outcome, Refused):
        raise outcome
    return outcome


def _resolve_published_model(config: Config, findings: Findings) -> ResolvedModel:
    """Returns the model that `model.source` names. Raises Refused if it cannot be read.

    If it only cannot be converted, `backend=auto` falls back on a backend that loads it unconverted. Otherwise the
    refusal suggests such backends.
    """
    backend_name = config.settings.backend.name
    if backend_name == "auto" and _is_beyond_our_decoder(config):
        resolved = _resolve_for_fallback(config, findings)
        if resolved:
            return resolved

    converted = backend_name == "auto" or get_backend(backend_name).builder is not None
    try:
        return ResolvedModel(resolve_model_cached(config, config.settings.model, findings, converted=converted))
    except Unconvertible as refusal:
        if backend_name == "auto" and not refusal.field:
            _check_is_sizable(config)
        names = _backends_that_load_unconverted(config)
        if not names:
            raise
        remark = f"backend={' or '.join(names)} reads such a folder itself"
        fixes = [{"backend": name} for name in names]
        problems = [each._replace(cause=join_sentences(each.cause, remark), fixes=fixes) for each in refusal.details]
        raise Refused(*problems) from None


def _is_beyond_our_decoder(config: Config) -> bool:
    """Returns whether our decoder lacks the model's architecture or its quantization."""
    try:
        resolve_model_cached(config, config.settings.model, Findings())
    except Refused as refusal:
        # A field that our decoder does not apply is not left to another backend unasked: that one may ignore it.
        return isinstance(refusal, Unconvertible) and not refusal.field
    return False


def _check_is_sizable(config: Config) -> None:
    """Raises Unsizable, which names the field, if a fault in the config keeps the model from every backend."""
    try:
        resolve_model_cached(config, config.settings.model, Findings(), converted=False)
    except Unsizable:
        raise
    except Refused:
        return


def _resolve_for_fallback(config: Config, findings: Findings) -> ResolvedModel | None:
    """Returns the unconverted model with the backend that `backend=auto` takes for it, or None if there is none."""
    model = _unconverted_model(config)
    if not model:
        return None
    fallback = next((each.name for each in all_backends() if each.is_fallback_for(model, config.settings)), None)
    if not fallback:
        return None

    lacking = model.outlined or (f"this {model.scheme.algo} quantization" if model.scheme else "this model")
    findings.notes.append(f"Running with backend={fallback}, since our own decoder lacks {lacking}.")
    resolve_model_cached(config, config.settings.model, findings, converted=False)  # for the model's own findings
    return ResolvedModel(model, fallback=fallback)


def _backends_that_load_unconverted(config: Config) -> list[str]:
    """Returns the names of the backends that can load the model's published folder as it is."""
    model = _unconverted_model(config)
    return [backend.name for backend in backends_that_load(model)] if model else []


def _unconverted_model(config: Config) -> Model | None:
    """Returns the model as a backend that reads its folder would take it, or None if even that is refused."""
    try:
        return resolve_model_cached(config, config.settings.model, Findings(), converted=False)
    except Refused:
        return None


def _resolve_given_engine(config: Config, folder: str, findings: Findings) -> ResolvedModel:
    """Returns the engine in the folder, and its model. Raises Refused if the folder holds no usable engine.

    Adds a problem for each stated setting that contradicts them, and an obstacle if the engine has no tokenizer.
    """
    path = absolute(folder)
    if path.is_dir() and not (path / MANIFEST).exists():
        artifact = read_foreign_artifact(path)
        if artifact:
            spec, model = artifact.describe(config, findings)
            _check_stated_settings(config, spec, findings)
            return ResolvedModel(model, GivenEngine(path, None, spec, model))

    given = open_engine(config, folder)
    _check_stated_settings(config, given.spec, findings)
    if any(config.stated(key) for key in _KEYS_THAT_NAME_A_MODEL):
        given = given.with_source(_check_stated_model(config, given, findings))
    if not given.model.tokenizer_files and given.model.weights != RANDOM_WEIGHTS:
        advice = "Build it again with model.tokenizer"
        findings.add_obstacles("run", config.problem("engine", "has no tokenizer", advice=advice))
    if given.spec.folder:
        return ResolvedModel(given.model, given_folder=given)
    return ResolvedModel(given.model, given)


def contradicted_settings(config: Config, engine: EngineSpec) -> dict[str, Any]:
    """Returns the value that the engine was built with, by dotted key, for each stated setting that differs."""
    contradicted = {}
    for key, built_value in _built_settings(engine).items():
        value = config.values[key]
        if value == "max":
            value = engine.model.max_positions
        elif key == "parallel.ep":
            value = config.settings.parallel.has_ep
        if config.stated(key) and value != built_value:
            contradicted[key] = built_value
    return contradicted


def _check_stated_settings(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds a problem for each stated setting that differs from the one that the engine was built with."""
    for key, built_value in contradicted_settings(config, engine).items():
        cause = f"contradicts the engine, which was built with {cite(key, built_value)}"
        findings.add(config.problem(key, cause, advice=_advice_on_contradiction(config)))


def _advice_on_contradiction(config: Config) -> str:
    """Returns what to do about a setting that contradicts the engine, which may have come from a run."""
    source = "engine=" if config.stated("engine") else "the run"
    return f"Drop it, or drop {source} to build another"


def _check_stated_model(config: Config, given: GivenEngine, findings: Findings) -> Source:
    """Adds a problem if the stated model or tokenizer is not the engine's, and returns the source to record.

    That is the stated source, or the engine's own if the weights cannot be compared. Raises Refused if the stated model
    cannot be read.
    """
    built = given.model
    settings = config.settings.model
    if not config.stated("model.source"):
        settings = replace(
            settings,
            source=built.source.name,
            revision=settings.revision or built.source.revision,
            adapter=settings.adapter or built.source.adapter,
        )
    own_findings = Findings()
    stated = resolve_model_cached(config, settings, own_findings, converted=not given.spec.folder)
    own_findings.check()

    can_compare = stated.weights != UNAVAILABLE_WEIGHTS and built.weights != RANDOM_WEIGHTS
    if can_compare and (stated.weights, stated.adapter, stated.spec) != (built.weights, built.adapter, built.spec):
        findings.add(
            f"{stated.source.name} is not the model that the engine was built from ({built.source.name}): "
            f"its weights, adapter or config differ. {_advice_on_contradiction(config)}."
        )
    if config.stated("model.tokenizer") and digest_of(stated.tokenizer_files) != given.spec.tokenizer:
        advice = _advice_on_contradiction(config)
        findings.add(config.problem("model.tokenizer", "is not the engine's own", advice=advice))
    return stated.source if can_compare else built.source
