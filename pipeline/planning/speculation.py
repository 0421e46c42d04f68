"""What guesses for the engine: nothing, the text itself, or a draft engine that is planned like any other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from dataclasses import replace as changed

from msgspec.structs import replace

from pipeline.backends import Backend, backend, default_backend
from pipeline.config import Config
from pipeline.config.compose import compose
from pipeline.config.schema import DtypeSettings, ModelSettings, ParallelSettings, Settings
from pipeline.errors import Problem, Refused
from pipeline.models import checkpoint
from pipeline.models.resolve import Model
from pipeline.planning import memory
from pipeline.planning.engine import engine_maker
from pipeline.planning.given_engine import GivenEngine, open_engine
from pipeline.planning.models import resolve_once
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE, EngineSpec, Limits, Quantization
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Memory, RankPlan
from pipeline.store.files import absolute
from pipeline.text import size

_OFF, _NGRAM = {"speculate": "off"}, {"speculate": "ngram"}
_BITS = {"int4": 4, "mxfp4": 4, "int8": 8, "fp8": 8}
_PADDING = 0.01  # of a vocabulary: the sizes of one family differ by less, in rows that no token has


@dataclass(frozen=True)
class Drafting:
    model: Model
    beside: Callable[[EngineSpec], EngineSpec]  # the draft engine for a target
    shares_cache: bool
    given: GivenEngine | None = None

    def memory(self, target: EngineSpec) -> list[Memory]:
        """What it adds to each of the target's first ranks."""
        own = (rank.memory for rank in backend(target.backend).ranks(self.beside(target)))
        return [Memory(m.weights, m.kv_cache * (not self.shares_cache), m.workspace - m.overhead) for m in own]

    def room(self, target: EngineSpec, device: Device) -> Device:
        """The device, less what the draft takes of it."""
        totals = sorted((each.total for each in self.memory(target)), reverse=True)
        taken = sum(totals[: 1 if device.is_gpu else device.ranks])
        return replace(device, memory=device.memory and max(1, device.memory - taken))

    def shortage(self, target: EngineSpec, device: Device, needed_seq_len: int) -> Problem:
        room = self.room(target, device)
        found, taken = memory.shortage(target, room, needed_seq_len), (device.memory or 0) - (room.memory or 0)
        return found._replace(
            cause=f"{found.cause} beside the {size(taken)} of the draft", fixes=[*found.fixes, _NGRAM]
        )

    def ranks(self, target: EngineSpec) -> Iterator[RankPlan]:
        added = self.memory(target)
        for rank in backend(target.backend).ranks(target):
            own, more = rank.memory, added.pop(0) if added else Memory(0, 0, 0)
            sums = (own.weights + more.weights, own.kv_cache + more.kv_cache, own.workspace + more.workspace)
            yield RankPlan(rank.shard, Memory(*sums, own.overhead))


def reuses_prefixes(config: Config, chosen: Backend, findings: Findings) -> bool:
    asked = config.settings.prefix_reuse
    if asked is True and not chosen.stepped:
        cause = f"cannot be used: backend={chosen.name} has a scheduler of its own, whose reuse is left off"
        findings.add(config.problem("prefix_reuse", cause, {"prefix_reuse": "auto"}, _stepped(chosen)))
    return chosen.stepped and asked is not False


def plan_drafting(
    config: Config, chosen: Backend, model: Model, given: GivenEngine | None, device: Device, findings: Findings
) -> Drafting | None:
    """None where no engine guesses."""
    settings = config.settings.speculate
    unread = {"off": "max_guesses dtype engine model", "ngram": "dtype engine model", "self": "model", "draft": ""}
    findings.notes += config.idle(
        f"with speculate={settings.name}", *(f"speculate.{name}" for name in unread[settings.name].split())
    )
    if settings.name != "off" and not chosen.stepped:
        cause = f"cannot be used: backend={chosen.name} has a scheduler of its own"
        raise Refused(Problem(cause, [_OFF, _stepped(chosen)], key="speculate", value=settings.name))
    if settings.name in ("off", "ngram"):
        return None
    if settings.engine:
        return _given(config, settings.engine, model)
    if settings.name == "self":
        return _narrower(config, chosen, _published(config, model) if given else model, device, findings)
    if not settings.model:
        advice = "Name a smaller model that has the same tokenizer"
        raise Refused(Problem("speculate=draft needs speculate.model", [{"speculate": "self"}], advice))
    return _smaller(config, chosen, model, settings.model, device, findings)


def check_draft(config: Config, drafting: Drafting, target: EngineSpec, device: Device, findings: Findings) -> None:
    draft, key = drafting.beside(target), "speculate.engine" if drafting.given else "speculate.name"
    if drafting.shares_cache and _BITS.get(draft.precision, 16) >= _BITS.get(target.precision, 16):
        cause = f"speculate=self needs an engine narrower than {target.precision}, and would have {draft.precision}"
        findings.add(Problem(cause, [_NGRAM], "Use speculate=draft with a smaller speculate.model"))
        return
    wanted = (target.parallel, target.limits, target.model, target.checkpoint.dtype)
    has = (draft.parallel, draft.limits, draft.model, draft.checkpoint.dtype)
    if draft.backend != target.backend or (has != wanted if drafting.shares_cache else draft.parallel.world_size > 1):
        needs = "model, layout, limits and backend" if drafting.shares_cache else "backend, and one rank"
        findings.add(config.problem(key, f"must have the engine's {needs}", advice="Drop it to build one that has"))
        return
    own = Findings()
    engine = str(drafting.given.path) if drafting.given else None
    backend(draft.backend).check(changed(config, settings=replace(config.settings, engine=engine)), draft, device, own)
    findings.add(*(_of_the_draft(problem) for problem in own.refusal().details))
    findings.obstacles += [each for each in own.obstacles if each not in findings.obstacles]


def speculation_notes(config: Config, engine: EngineSpec) -> Iterator[str]:
    if config.settings.speculate.name == "off":
        return
    if config.settings.generation.num_beams > 1:
        yield "Beam search does not speculate."
    elif backend(engine.backend).magnifies_rounding(engine):
        yield (
            f"In {engine.precision}, a step that checks guesses rounds otherwise than one that does not. "
            "Answers are as good, but may differ from those without speculation, and from run to run."
        )


def _stepped(chosen: Backend) -> dict[str, str]:
    return {"backend": default_backend(on_gpu=chosen.on_gpu).name}


def _of_the_draft(problem: Problem) -> Problem:
    return Problem(f"The draft: {problem._replace(fixes=(), advice='').sentence().rstrip('.')}", [_NGRAM])


def _weights(config: Config, chosen: Backend, device: Device) -> str:
    if (stated := config.settings.speculate.dtype) != "auto":
        return stated
    return "int8" if device.sm and device.sm < chosen.int4_sm else "int4"


def _given(config: Config, folder: str, target: Model) -> Drafting:
    own = Findings()
    try:
        given = open_engine(changed(config, settings=Settings(), origins={}), folder, own)
    except Refused as refusal:
        raise Refused(*(each.replace("engine=", "speculate.engine=") for each in refusal.problems)) from None
    _check_vocabulary(config, "speculate.engine", given.model, target)
    return Drafting(given.model, lambda _: given.spec, config.settings.speculate.name == "self", given)


def _published(config: Config, built: Model) -> Model:
    """The model that an engine was built from, since its draft is built from that too."""
    if built.weights == RANDOM_WEIGHTS:
        return built
    source, own = built.source, Findings()
    try:
        model = resolve_once(config, ModelSettings(source.name, source.revision, adapter=source.adapter), own)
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
    own = Findings()
    try:
        named = "/" in name or absolute(name).is_dir()
        described = ModelSettings(name) if named else compose([f"model={name}"]).settings.model
        described = replace(described, weights="random" if target.weights == RANDOM_WEIGHTS else "pretrained")
        model = resolve_once(config, described, own)
        own.check()
    except Refused as refusal:
        said = " ".join(each._replace(fixes=(), advice="").sentence() for each in refusal.details)
        said = said.replace("model.source", "speculate.model").rstrip(".")
        raise Refused(config.problem("speculate.model", f"cannot be used. {said}", _NGRAM)) from None
    findings.obstacles += [(stage, problem) for stage, problem in own.obstacles if stage == "convert"]
    _check_vocabulary(config, "speculate.model", model, target)
    weights = _weights(config, chosen, device)
    dtype = DtypeSettings(weights="auto" if model.scheme or weights == "float" else weights)  # type: ignore[arg-type]
    alone = changed(config, settings=replace(config.settings, dtype=dtype, parallel=ParallelSettings()), origins={})
    make = engine_maker(alone, chosen, changed(model, tokenizer_files=target.tokenizer_files), device, Findings())

    def beside(engine: EngineSpec) -> EngineSpec:
        length = min(engine.limits.max_seq_len, model.spec.max_positions)
        return make(Limits(1, length - 1, length, 1))

    return Drafting(model, beside, shares_cache=False)


def _check_vocabulary(config: Config, key: str, draft: Model, target: Model) -> None:
    advice = "Give a model that has the same tokenizer"
    ours, theirs = target.spec.vocab_size, draft.spec.vocab_size
    if abs(ours - theirs) > _PADDING * ours:
        cause = f"has a vocabulary of {theirs:,} tokens, and the model one of {ours:,}"
        raise Refused(config.problem(key, cause, _NGRAM, advice=advice))
    if not (draft.tokenizer and target.tokenizer) or UNAVAILABLE in (draft.weights, target.weights):
        return
    if draft.tokenizer_files != target.tokenizer_files:
        for token in range(min(ours, theirs)):
            guessed, meant = draft.tokenizer.token(token), target.tokenizer.token(token)
            if guessed != meant:
                cause = f"has another vocabulary: its token {token:,} is {guessed!r}, and the model's is {meant!r}"
                raise Refused(config.problem(key, cause, _NGRAM, advice=advice))
