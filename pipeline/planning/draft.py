"""Plans the draft engine of speculative decoding. It runs in the ranks of its target, the engine that it guesses for.

A draft is read and described by the same functions as its target. They take the names of the `speculate` settings to
report problems under.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import structs

from pipeline.backends import get_backend, plan_ranks, read_foreign_artifact
from pipeline.config import Config
from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.schema import DtypeSettings, ModelSettings
from pipeline.errors import Fix, Problem, Refused, cite, join_sentences
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.planning.engine import engine_factory
from pipeline.planning.given_engine import GivenEngine, open_engine
from pipeline.planning.hardware import ResolvedHardware
from pipeline.planning.model import ResolvedModel, resolve_model_cached
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec, Limits, Quantization
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Findings, Memory, RankPlan
from pipeline.spec.sizes import DTYPE_BITS
from pipeline.store.cache import MANIFEST
from pipeline.store.files import absolute

_MODEL_KEY = "speculate.model"
_ENGINE_KEY = "speculate.engine"
_USE_NGRAM = {"speculate": "ngram"}
_USE_SMALLER_MODEL = "Use speculate=draft with a smaller speculate.model"
_USE_A_PRESET = (
    "A draft takes its model.* settings from a preset: write conf/model/NAME.yaml and give speculate.model=NAME"
)
# The vocabularies of one family's models differ in size by less than this share, in rows that no token has.
_MAX_VOCAB_PADDING = 0.01


@dataclass(frozen=True)
class DraftModel:
    """A draft model, and how to describe its engine once the target's limits are chosen."""

    model: Model
    engine_for: Callable[[EngineSpec], EngineSpec]  # takes the target, and returns the draft's engine
    shares_cache: bool  # whether the draft is the target's own model, and reads the target's KV cache
    given: GivenEngine | None = None
    resolved_settings: dict[str, str] = field(default_factory=dict)  # the settings to record, by dotted key

    def required_bytes(self, target: EngineSpec, device: Device) -> int:
        """Returns the memory that the draft adds to the fullest device."""
        totals = sorted((memory.total for memory in self._added_memory(target, device)), reverse=True)
        if device.is_gpu:
            return totals[0]
        num_ranks = device.ranks or target.parallel.world_size
        replicas = max(1, num_ranks // target.parallel.world_size)  # each has a draft
        return replicas * sum(totals[:num_ranks])

    def add_to_ranks(self, ranks: Sequence[RankPlan], target: EngineSpec, device: Device) -> tuple[RankPlan, ...]:
        """Returns the target's ranks with the draft's memory added."""
        added_memory = self._added_memory(target, device)
        with_draft = []
        for rank, added in zip(ranks, added_memory, strict=False):
            own = rank.memory
            memory = Memory(
                own.weights + added.weights,
                own.kv_cache + added.kv_cache,
                own.workspace + added.workspace,
                own.overhead,
            )
            with_draft.append(RankPlan(rank.shard, memory))
        return (*with_draft, *ranks[len(added_memory) :])

    def _added_memory(self, target: EngineSpec, device: Device) -> list[Memory]:
        """Returns the memory that the draft adds to each of the target's first ranks, whose processes it shares."""
        added = []
        for rank in plan_ranks(self.engine_for(target), device):
            memory = rank.memory
            kv_cache = 0 if self.shares_cache else memory.kv_cache
            added.append(Memory(memory.weights, kv_cache, memory.workspace - memory.overhead))
        return added


def plan_draft(
    config: Config, target: ResolvedModel, hardware: ResolvedHardware, findings: Findings
) -> DraftModel | None:
    """Returns the draft, or None for `speculate=off` and `ngram`. Raises Refused if the draft cannot be used."""
    settings = config.settings.speculate
    if settings.name in ("off", "ngram"):
        return None
    if settings.engine:
        return _given_draft(config, settings.engine, target.model)

    library = target.given.spec.options.get("library") if target.given else None
    if library:  # one process loads both engines
        config = config.with_values({"backend.library": library})

    if settings.name == "self":
        model = _published_model(config, target.model) if target.given else target.model
        return _quantized_copy(config, model, hardware)
    if settings.model:
        return _smaller_model(config, settings.model, target.model, hardware, findings)

    precision = target.given.spec.precision if target.given else config.settings.dtype.weights
    is_quantized = target.model.scheme or DTYPE_BITS.get(precision, 16) < 16
    fix = _USE_NGRAM if is_quantized else {"speculate": "self"}
    advice = "Name a smaller model that has the same tokenizer"
    raise Refused(Problem("speculate=draft needs speculate.model", [fix], advice))


def _given_draft(config: Config, folder: str, target: Model) -> DraftModel:
    """Returns the draft that `speculate.engine` gives. Raises Refused if it is unreadable or has other tokens."""
    path = absolute(folder)
    if path.is_dir() and not (path / MANIFEST).exists() and read_foreign_artifact(path):
        raise Refused(_mismatch_problem(config, "the engine's backend"))

    given = open_engine(config, folder, key=_ENGINE_KEY, model_key=_MODEL_KEY)
    _check_vocabulary(config, _ENGINE_KEY, given.model, target)
    shares_cache = config.settings.speculate.name == "self"

    def engine_for(target_engine: EngineSpec) -> EngineSpec:
        if not given.spec.takes_any_limits:
            return given.spec
        limits = target_engine.limits if shares_cache else _one_sequence_limits(target_engine, given.model)
        return structs.replace(given.spec, limits=limits)

    return DraftModel(given.model, engine_for, shares_cache, given)


def _one_sequence_limits(target: EngineSpec, draft: Model) -> Limits:
    """Returns the limits of a draft with its own KV cache: one sequence, as long as both engines allow."""
    seq_len = min(target.limits.max_seq_len, draft.spec.max_positions)
    return Limits(max_batch_size=1, max_input_len=seq_len - 1, max_seq_len=seq_len, max_beam_width=1)


def _published_model(config: Config, built: Model) -> Model:
    """Returns the published model that a given engine was built from. Raises Refused if that has changed or gone.

    A model with random weights is returned as it is.
    """
    if built.weights == RANDOM_WEIGHTS:
        return built
    source = built.source
    settings = ModelSettings(source.name, source.revision, adapter=source.adapter, variant=built.spec.variant or "auto")
    try:
        model = resolve_model_cached(config, settings, Findings())
    except Refused:
        model = None
    if not model or (model.weights, model.adapter) != (built.weights, built.adapter):
        cause = f"speculate=self builds its draft from {source.name}, which no longer has the engine's weights"
        raise Refused(Problem(cause, [_USE_NGRAM], "Give a draft that is already built as speculate.engine"))
    return model


def _narrowest_weights(hardware: ResolvedHardware) -> Literal["int8", "int4"]:
    """Returns "int4", or "int8" on a GPU that is too old for the backend's int4 kernels."""
    sm = hardware.device.sm
    return "int8" if sm and sm < hardware.backend.gpu.int4_min_sm else "int4"


def _draft_weights(config: Config, hardware: ResolvedHardware) -> Literal["int8", "int4"] | None:
    """Returns the type that the draft's weights are quantized to, or None if they stay floats."""
    requested = config.settings.speculate.dtype
    if requested == "auto":
        return _narrowest_weights(hardware)
    return None if requested == "float" else requested


def _quantized_copy(config: Config, model: Model, hardware: ResolvedHardware) -> DraftModel:
    """Returns the draft for `speculate=self`: the target's engine with the weights that `speculate.dtype` asks for.

    It has the cache key that the same `dtype` gives, so both share a build. Raises Refused for a model that was
    published quantized.
    """
    if model.scheme:
        cause = f"speculate=self would quantize a model that is published in {model.scheme.algo} a second time"
        raise Refused(Problem(cause, [_USE_NGRAM], _USE_SMALLER_MODEL))
    weights = _draft_weights(config, hardware)
    quantization = Quantization(weights, hardware.device.usual_group_size, "search") if weights else None

    def engine_for(target: EngineSpec) -> EngineSpec:
        checkpoint_spec = structs.replace(target.checkpoint, versions=checkpoint.VERSIONS)
        engine = structs.replace(target, checkpoint=checkpoint_spec, quantization=quantization)
        return hardware.backend.describe(engine, config.settings, hardware.device)

    return DraftModel(model, engine_for, shares_cache=True)


def _smaller_model(
    config: Config, name: str, target: Model, hardware: ResolvedHardware, findings: Findings
) -> DraftModel:
    """Returns the draft that `speculate.model` names. It has one rank, and holds one sequence.

    Raises Refused if the model cannot be read or has another vocabulary. Adds any obstacle to converting the model to
    `findings`.
    """
    own_findings = Findings()
    try:
        settings = config.cached(("draft", name), lambda: _model_settings(config, name))
        like_target = structs.replace(settings, weights="random" if target.weights == RANDOM_WEIGHTS else "pretrained")
        model = resolve_model_cached(config, like_target, own_findings, source_key=_MODEL_KEY)
        own_findings.check()
    except Refused as refusal:
        raise Refused(*(_unusable_model_problem(config, problem) for problem in refusal.details)) from None
    _check_vocabulary(config, _MODEL_KEY, model, target)
    for stage, problem in own_findings.obstacles:
        if stage == "convert":
            findings.add_obstacles(stage, _unusable_model_problem(config, problem))

    weights = None if model.scheme else _draft_weights(config, hardware)
    dtype = DtypeSettings(weights=weights or "auto")
    with_target_tokenizer = replace(model, tokenizer_files=target.tokenizer_files)
    make_engine = engine_factory(config, with_target_tokenizer, hardware, dtype, Layout(), Findings())

    def engine_for(target_engine: EngineSpec) -> EngineSpec:
        return make_engine(_one_sequence_limits(target_engine, model))

    resolved_settings = {_MODEL_KEY: _name_for_record(name, settings, model)}
    return DraftModel(model, engine_for, shares_cache=False, resolved_settings=resolved_settings)


def _model_settings(config: Config, name: str) -> ModelSettings:
    """Returns the settings of the model that a hub id, a folder or a preset names."""
    if "/" in name or absolute(name).is_dir():
        return ModelSettings(name)
    return compose([f"model={name}"], config.config_dirs, BaseSettings({})).settings.model


def _name_for_record(name: str, settings: ModelSettings, model: Model) -> str:
    """Returns the `speculate.model` to record: the draft's source if that alone describes it, or else `name`.

    A preset's name is the last resort, because a record should run without presets.
    """
    source = model.source.name
    sets_only_source = structs.replace(settings, source=source, shape=None) == ModelSettings(source)
    needs_shape = settings.shape and model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS)
    if sets_only_source and "/" in source and not needs_shape:
        return source
    return name


def _unusable_model_problem(config: Config, problem: Problem) -> Problem:
    """Returns the problem with `speculate.model`, given one that was met while its preset or its files were read."""
    is_about_source = problem.key in ("model", _MODEL_KEY)
    if is_about_source and problem.value == config.settings.speculate.model and not problem.subject:
        names = [name for fix in problem.fixes for name in fix.values()]
        suggestions = " or ".join(cite(_MODEL_KEY, name) for name in names)
        advice = join_sentences(problem.advice, f"Use {suggestions}" if names else "")
        return config.problem(_MODEL_KEY, problem.cause, _USE_NGRAM, advice=advice)

    cause = join_sentences("cannot be used", problem.sentence())
    return config.problem(_MODEL_KEY, cause, _USE_NGRAM, advice="" if is_about_source else _USE_A_PRESET)


def _check_vocabulary(config: Config, key: str, draft: Model, target: Model) -> None:
    """Raises Refused, about the setting `key`, unless each token id means the same to the draft and its target.

    Without both tokenizers and both models' weights, only the sizes of the vocabularies are compared.
    """
    advice = "Give a model that has the same tokenizer"
    draft_size = draft.spec.vocab_size
    target_size = target.spec.vocab_size
    if abs(target_size - draft_size) > _MAX_VOCAB_PADDING * target_size:
        cause = f"has a vocabulary of {draft_size:,} tokens, and the model one of {target_size:,}"
        raise Refused(config.problem(key, cause, _USE_NGRAM, advice=advice))

    lacks_weights = UNAVAILABLE_WEIGHTS in (draft.weights, target.weights)
    if lacks_weights or not (draft.tokenizer and target.tokenizer):
        return
    if draft.tokenizer_files == target.tokenizer_files:
        return
    draft_token = draft.tokenizer.token
    target_token = target.tokenizer.token
    differing = (index for index in range(min(draft_size, target_size)) if draft_token(index) != target_token(index))
    first = config.cached((draft.tokenizer, target.tokenizer), lambda: next(differing, None))
    if first is not None:
        cause = (
            f"has another vocabulary: its token {first:,} is {draft_token(first)!r}, "
            f"and the model's is {target_token(first)!r}"
        )
        raise Refused(config.problem(key, cause, _USE_NGRAM, advice=advice))


def check_draft(config: Config, draft: DraftModel, target: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds a problem if the draft cannot run beside this target, would not be faster, or breaks a backend's rule.

    The backend's obstacles to the draft are added too.
    """
    engine = draft.engine_for(target)
    backend = get_backend(target.backend)
    requirement = _unmet_requirement(engine, target, draft.shares_cache) if draft.given else None
    if requirement:
        findings.add(_mismatch_problem(config, requirement))
        return

    target_bits = DTYPE_BITS[target.precision]
    if draft.shares_cache and DTYPE_BITS[engine.precision] >= target_bits:
        fixes: list[Fix] = [_USE_NGRAM]
        narrowest = _narrowest_weights(ResolvedHardware(backend, device))
        if DTYPE_BITS[narrowest] < target_bits and not draft.given:
            fixes.insert(0, {"speculate.dtype": narrowest})
        cause = f"speculate=self needs an engine narrower than {target.precision}, and would have {engine.precision}"
        findings.add(Problem(cause, fixes, _USE_SMALLER_MODEL))
        return

    own_findings = Findings()
    backend.check_engine(config, engine, device, own_findings, str(draft.given.path) if draft.given else None)
    findings.add(*(as_draft_problem(problem) for problem in own_findings.refusal().details))
    findings.obstacles += [obstacle for obstacle in own_findings.obstacles if obstacle not in findings.obstacles]


def as_draft_problem(problem: Problem) -> Problem:
    """Returns the problem reworded to be about the draft, with `speculate=ngram` as its only fix.

    The problem's own fixes and advice are dropped, since they would change the target.
    """
    return Problem(join_sentences(problem.format_cause()), [_USE_NGRAM], subject="The draft:")


def _unmet_requirement(draft: EngineSpec, target: EngineSpec, shares_cache: bool) -> str | None:
    """Returns the first thing that a given draft lacks to run in the target's ranks, such as "one rank", or None."""
    is_same = {
        "backend": draft.backend == target.backend,
        "backend.library": draft.options.get("library") == target.options.get("library"),
    }
    if shares_cache:
        is_same |= {
            "model": draft.model == target.model,
            "layout": draft.parallel == target.parallel,
            "limits": draft.limits == target.limits,
            "dtype.compute": draft.checkpoint.dtype == target.checkpoint.dtype,
        }
    for name, same in is_same.items():
        if not same:
            return f"the engine's {name}"
    if not shares_cache and draft.parallel.world_size > 1:
        return "one rank"
    return None


def _mismatch_problem(config: Config, requirement: str) -> Problem:
    """Returns the problem with a given draft that cannot run in the target's ranks."""
    settings = config.settings.speculate
    can_build_one = settings.name == "self" or settings.model
    remedy = "Drop it" if can_build_one else "Give speculate.model in its place"
    return config.problem(_ENGINE_KEY, f"must have {requirement}", advice=f"{remedy}, to build one")
