"""What guesses for the engine: nothing, the text itself, or a draft engine that is planned like any other."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from dataclasses import replace as changed

from msgspec.structs import replace

from pipeline.backends import Backend, backend, default_backend
from pipeline.config import Config
from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.schema import DtypeSettings, ModelSettings, ParallelSettings, Settings
from pipeline.errors import Problem, Refused
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.planning import fit
from pipeline.planning.engine import engine_maker
from pipeline.planning.given_engine import GivenEngine, open_engine
from pipeline.planning.model import resolve_once
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec, Limits, Quantization
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Memory, RankPlan
from pipeline.store.files import absolute
from pipeline.text import format_bytes

_OFF, _NGRAM = {"speculate": "off"}, {"speculate": "ngram"}
_BITS = {"int4": 4, "mxfp4": 4, "int8": 8, "fp8": 8}
_PADDING = 0.01  # of a vocabulary: the sizes of one family differ by less, in rows that no token has
_IN_A_PRESET = "Set those in a preset of the draft's own, conf/model/NAME.yaml, and give speculate.model=NAME"


@dataclass(frozen=True)
class Drafting:
    model: Model
    beside: Callable[[EngineSpec], EngineSpec]  # the draft engine for a target
    shares_cache: bool
    given: GivenEngine | None = None
    resolved: dict[str, str] = field(default_factory=dict)  # settings, as the record keeps them

    def memory(self, target: EngineSpec, device: Device) -> list[Memory]:
        """What it adds to each of the target's first ranks."""
        own = (rank.memory for rank in backend(target.backend).ranks(self.beside(target), device))
        return [Memory(m.weights, m.kv_cache * (not self.shares_cache), m.workspace - m.overhead) for m in own]

    def taken(self, target: EngineSpec, device: Device) -> int:
        """Bytes of the fullest device."""
        totals = sorted((each.total for each in self.memory(target, device)), reverse=True)
        if device.is_gpu:
            return totals[0]
        ranks = device.ranks or target.parallel.world_size
        return sum(totals[:ranks]) * max(1, ranks // target.parallel.world_size)  # each replica has a draft

    def shortage(self, target: EngineSpec, device: Device, needed_seq_len: int) -> Problem:
        taken = self.taken(target, device)
        found = fit.shortage(target, replace(device, memory=max(1, (device.memory or 0) - taken)), needed_seq_len)
        return found._replace(
            cause=f"{found.cause} beside the {format_bytes(taken)} of the draft", fixes=[*found.fixes, _NGRAM]
        )

    def ranks(self, target: EngineSpec, device: Device) -> Iterator[RankPlan]:
        added = self.memory(target, device)
        for rank in backend(target.backend).ranks(target, device):
            own, more = rank.memory, added.pop(0) if added else Memory(0, 0, 0)
            sums = (own.weights + more.weights, own.kv_cache + more.kv_cache, own.workspace + more.workspace)
            yield RankPlan(rank.shard, Memory(*sums, own.overhead))


def reuses_prefixes(config: Config, chosen: Backend, device: Device, findings: Findings) -> bool:
    asked = config.settings.prefix_reuse
    if asked is True and not chosen.stepped:
        cause = f"cannot be used: backend={chosen.name} has a scheduler of its own, whose reuse is left off"
        findings.add(config.problem("prefix_reuse", cause, {"prefix_reuse": "auto"}, _stepped(device)))
    return chosen.stepped and asked is not False


def plan_drafting(
    config: Config, chosen: Backend, model: Model, given: GivenEngine | None, device: Device, findings: Findings
) -> Drafting | None:
    """None where no engine guesses."""
    settings = config.settings.speculate
    unread = {
        "off": "max_guesses exact dtype engine model",
        "ngram": "dtype engine model",
        "self": "model",
        "draft": "",
    }
    findings.notes += config.unused_setting_notes(
        f"with speculate={settings.name}", *(f"speculate.{name}" for name in unread[settings.name].split())
    )
    if settings.engine and settings.name in ("self", "draft"):
        built = "dtype" if settings.name == "self" else "dtype model"
        findings.notes += config.unused_setting_notes(
            "with speculate.engine", *(f"speculate.{name}" for name in built.split())
        )
    if settings.name != "off" and not chosen.stepped:
        cause = f"cannot be used: backend={chosen.name} has a scheduler of its own"
        raise Refused(Problem(cause, [_OFF, _stepped(device)], key="speculate", value=settings.name))
    if settings.name in ("off", "ngram"):
        return None
    if settings.engine:
        return _given(config, settings.engine, model)
    if given and (library := given.spec.options.get("library")):  # one rank loads both
        alike = replace(config.settings.backend, library=library)
        config = changed(config, settings=replace(config.settings, backend=alike))
    if settings.name == "self":
        return _narrower(config, chosen, _published(config, model) if given else model, device, findings)
    if not settings.model:
        narrow = model.scheme or (given.spec.precision if given else config.settings.dtype.weights) in _BITS
        advice, fix = "Name a smaller model that has the same tokenizer", _NGRAM if narrow else {"speculate": "self"}
        raise Refused(Problem("speculate=draft needs speculate.model", [fix], advice))
    return _smaller(config, chosen, model, settings.model, device, findings)


def check_draft(config: Config, drafting: Drafting, target: EngineSpec, device: Device, findings: Findings) -> None:
    draft, chosen = drafting.beside(target), backend(target.backend)
    if drafting.given and (lacking := _unlike(draft, target, drafting.shares_cache)):
        settings = config.settings.speculate
        instead = "Drop it" if settings.name == "self" or settings.model else "Give speculate.model in its place"
        findings.add(config.problem("speculate.engine", f"must have {lacking}", advice=f"{instead}, to build one"))
        return
    if drafting.shares_cache and _bits(draft.precision) >= (bits := _bits(target.precision)):
        cause = f"speculate=self needs an engine narrower than {target.precision}, and would have {draft.precision}"
        narrowest = _narrowest(chosen, device)
        narrower = [{"speculate.dtype": narrowest}] * (_bits(narrowest) < bits and not drafting.given)
        findings.add(Problem(cause, [*narrower, _NGRAM], "Use speculate=draft with a smaller speculate.model"))
        return
    own = Findings()
    engine = str(drafting.given.path) if drafting.given else None
    chosen.check(changed(config, settings=replace(config.settings, engine=engine)), draft, device, own)
    findings.add(*(of_the_draft(problem) for problem in own.refusal().details))
    findings.obstacles += [each for each in own.obstacles if each not in findings.obstacles]


def check_exactness(config: Config, engine: EngineSpec, findings: Findings) -> None:
    settings = config.settings.speculate
    if settings.name == "off":
        return
    if config.settings.generation.num_beams > 1:
        findings.notes.append("Beam search does not speculate.")
    if backend(engine.backend).magnifies_rounding(engine):  # a request may still ask for one beam
        rounds = f"a step that checks guesses rounds otherwise, and {engine.precision} magnifies that"
        if settings.exact:
            cause = f"would change some tokens: {rounds}"
            findings.add(Problem(cause, [{"speculate.exact": False}, _OFF], key="speculate", value=settings.name))
        else:
            findings.notes.append(f"Answers may differ from those without speculation, and from run to run: {rounds}.")


def _stepped(device: Device) -> dict[str, str]:
    return {"backend": default_backend(on_gpu=device.is_gpu, sm=device.sm).name}


def of_the_draft(problem: Problem) -> Problem:
    return Problem(f"The draft: {problem._replace(fixes=(), advice='').sentence().rstrip('.')}", [_NGRAM])


def _unlike(draft: EngineSpec, target: EngineSpec, shares_cache: bool) -> str:
    """What a draft that was given would need in order to run in the target's ranks."""

    def traits(engine: EngineSpec) -> dict[str, object]:
        loaded = {"backend": engine.backend, "backend.library": engine.options.get("library")}
        shape = {"model": engine.model, "layout": engine.parallel, "limits": engine.limits}
        return {**loaded, **shape, "dtype.compute": engine.checkpoint.dtype} if shares_cache else {**loaded}

    if differing := next((name for name, value in traits(target).items() if traits(draft)[name] != value), None):
        return f"the engine's {differing}"
    return "one rank" * (not shares_cache and draft.parallel.world_size > 1)


def _bits(precision: str) -> int:
    return _BITS.get(precision, 16)


def _narrowest(chosen: Backend, device: Device) -> str:
    return "int8" if device.sm and device.sm < chosen.int4_sm else "int4"


def _weights(config: Config, chosen: Backend, device: Device) -> str:
    return _narrowest(chosen, device) if (stated := config.settings.speculate.dtype) == "auto" else stated


def _reworded(said: str) -> str:
    """What was said of a model or an engine, with the keys that name a draft's."""
    return re.sub(r"(?<![\w./-])(?:(engine|model)(?==)|(model)\.source\b)", r"speculate.\1\2", said)


def _given(config: Config, folder: str, target: Model) -> Drafting:
    try:
        given = open_engine(changed(config, settings=Settings(), origins={}), folder, Findings())
    except Refused as refusal:
        raise Refused(*map(_reworded, refusal.problems)) from None
    _check_vocabulary(config, "speculate.engine", given.model, target)
    return Drafting(given.model, lambda _: given.spec, config.settings.speculate.name == "self", given)


def _published(config: Config, built: Model) -> Model:
    """The model that an engine was built from, since its draft is built from that too."""
    if built.weights == RANDOM_WEIGHTS:
        return built
    source = built.source
    described = ModelSettings(
        source.name, source.revision, adapter=source.adapter, variant=built.spec.variant or "auto"
    )
    try:
        model = resolve_once(config, described, Findings())
    except Refused:
        model = None
    if not model or (model.weights, model.adapter) != (built.weights, built.adapter):
        cause = f"speculate=self builds its draft from {source.name}, which no longer has the engine's weights"
        raise Refused(Problem(cause, [_NGRAM], "Give a draft that is already built as speculate.engine"))
    return model


def _narrower(config: Config, chosen: Backend, model: Model, device: Device, findings: Findings) -> Drafting:
    """It has the key that `dtype=int4` would, so each finds the other in the cache."""
    if model.scheme:
        cause = f"speculate=self would quantize a model that is published in {model.scheme.algo} a second time"
        raise Refused(Problem(cause, [_NGRAM], "Use speculate=draft with a smaller speculate.model"))
    weights = _weights(config, chosen, device)
    how = None if weights == "float" else Quantization(weights, device.usual_group_size, "search")  # type: ignore[arg-type]

    def beside(target: EngineSpec) -> EngineSpec:
        source = replace(target.checkpoint, versions=checkpoint.VERSIONS)
        return chosen.describe(replace(target, checkpoint=source, quantization=how), config.settings, device)

    return Drafting(model, beside, shares_cache=True)


def _smaller(config: Config, chosen: Backend, target: Model, name: str, device: Device, findings: Findings) -> Drafting:
    own, kind = Findings(), "random" if target.weights == RANDOM_WEIGHTS else "pretrained"
    try:
        described = config.cached(("draft", name), lambda: _described(config, name))
        model = resolve_once(config, replace(described, weights=kind), own)
        own.check()
    except Refused as refusal:
        raise Refused(*(_unusable(config, each) for each in refusal.problems)) from None
    _check_vocabulary(config, "speculate.model", model, target)
    findings.add_obstacles(
        "convert", *(_unusable(config, each.sentence()) for at, each in own.obstacles if at == "convert")
    )
    weights = _weights(config, chosen, device)
    dtype = DtypeSettings(weights="auto" if model.scheme or weights == "float" else weights)  # type: ignore[arg-type]
    alone = changed(config, settings=replace(config.settings, dtype=dtype, parallel=ParallelSettings()), origins={})
    make = engine_maker(alone, chosen, changed(model, tokenizer_files=target.tokenizer_files), device, Findings())

    def beside(engine: EngineSpec) -> EngineSpec:
        length = min(engine.limits.max_seq_len, model.spec.max_positions)
        return make(Limits(1, length - 1, length, 1))

    # A record must run without the presets, so it names the source wherever that says as much.
    source = model.source.name
    plain = replace(described, source=source, shape=None) == ModelSettings(source) and "/" in source
    whole = plain and not (described.shape and model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS))
    return Drafting(model, beside, shares_cache=False, resolved={"speculate.model": source if whole else name})


def _described(config: Config, name: str) -> ModelSettings:
    if "/" in name or absolute(name).is_dir():
        return ModelSettings(name)
    return compose([f"model={name}"], config.config_dirs, BaseSettings({})).settings.model


def _unusable(config: Config, said: str) -> Problem:
    """`said` is about the draft's model, as if it were the main one."""
    said, cited = _reworded(said).removesuffix("."), f"speculate.model={config.settings.speculate.model} "
    cause = said.removeprefix(cited) if said.startswith(cited) else f"cannot be used. {said}"
    advice = _IN_A_PRESET * bool(re.search(r"(?<![\w./-])model\.(tokenizer|trust_remote_code|variant|adapter)", said))
    return config.problem("speculate.model", cause, _NGRAM, advice=advice)


def _check_vocabulary(config: Config, key: str, draft: Model, target: Model) -> None:
    advice = "Give a model that has the same tokenizer"
    ours, theirs = target.spec.vocab_size, draft.spec.vocab_size
    if abs(ours - theirs) > _PADDING * ours:
        cause = f"has a vocabulary of {theirs:,} tokens, and the model one of {ours:,}"
        raise Refused(config.problem(key, cause, _NGRAM, advice=advice))
    if not (draft.tokenizer and target.tokenizer) or UNAVAILABLE_WEIGHTS in (draft.weights, target.weights):
        return
    guessed, meant = draft.tokenizer.token, target.tokenizer.token
    if draft.tokenizer_files != target.tokenizer_files:
        differing = (token for token in range(min(ours, theirs)) if guessed(token) != meant(token))
        if (at := config.cached((draft.tokenizer, target.tokenizer), lambda: next(differing, None))) is not None:
            cause = f"has another vocabulary: its token {at:,} is {guessed(at)!r}, and the model's is {meant(at)!r}"
            raise Refused(config.problem(key, cause, _NGRAM, advice=advice))
