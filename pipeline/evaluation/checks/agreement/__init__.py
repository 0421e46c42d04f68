"""Which checks will run, and the thresholds that they hold the engine to."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.evaluation.checks.baseline.record import conditions, plan_baseline
from pipeline.evaluation.checks.perplexity import plan_perplexity
from pipeline.evaluation.checks.speed import SCENARIO_KEYS, count_passes, plan_scenario, scenario_lengths
from pipeline.evaluation.checks.tasks.files import plan_tasks
from pipeline.models.parts import parameters
from pipeline.models.published import locate
from pipeline.models.resolve import UNAVAILABLE, Model
from pipeline.planning.rules import check_scoring
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.backends import BACKENDS
from pipeline.spec.base import Dtype
from pipeline.spec.evaluation import Evaluation, Parity
from pipeline.spec.findings import Findings
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import Prompt
from pipeline.system.host import host_memory
from pipeline.text import GIB, count, size

T = TypeVar("T")


class _Thresholds(NamedTuple):
    min_top1_agreement: float
    max_kl: float
    max_logit_error: float | None = None  # narrower types have rare large errors that mean nothing
    max_rounded_kl: float | None = None  # int4's own error would hide a wrong layer from the other bounds


# From the tightest to the loosest. docs/evaluation.md has the measurements behind them.
_THRESHOLDS = {
    "float32": _Thresholds(0.99, 1e-5, 0.02),
    "float16": _Thresholds(0.93, 2e-3),
    "bfloat16": _Thresholds(0.85, 2e-2),
    "int8": _Thresholds(0.80, 5e-2),
    "int4": _Thresholds(0.50, 0.75, max_rounded_kl=5e-2),
}
_TORCH = GIB  # the reference's process before any weights


def sequence_needed(config: Config) -> int:
    """The longest sequence that a check needs beyond the run's own. `auto` limits follow it."""
    settings = config.settings.evaluate
    window = settings.window if settings.window != "auto" and (settings.text or settings.tasks) else 0
    return max(window, sum(scenario_lengths(config.settings) or ()))


def plan_evaluation(
    config: Config, model: Model, engine: EngineSpec, prompts: Sequence[Prompt], findings: Findings
) -> Evaluation:
    def attempt(plan: Callable[..., T], *arguments: object) -> T | None:
        try:
            return plan(config, *arguments)
        except Refused as refusal:
            findings.obstruct("evaluate", *refusal.problems)
            return None

    settings, skipped, obstacles = config.settings, dict[str, str](), len(findings.obstacles)
    perplexity = attempt(plan_perplexity, model, engine)
    evaluation = Evaluation(
        parity=attempt(_plan_parity, model, engine, prompts, perplexity.window if perplexity else 0, skipped),
        speed=settings.evaluate.speed,
        skipped=skipped,
        passes=count_passes(settings, prompts),
        scenario=attempt(plan_scenario, engine),
        perplexity=perplexity,
        tasks=attempt(plan_tasks, model, engine),
    )
    findings.notes += _idle_settings(config, engine)
    batch, timed = engine.limits.max_batch_size, evaluation.speed and not evaluation.scenario
    if timed and config.stated("limits.max_batch_size") and 0 < len(prompts) < batch:
        findings.notes.append(
            f"Speed is timed on {count(len(prompts), 'prompt')}, which do not fill limits.max_batch_size={batch}. "
            "Give more, or time a full batch with evaluate.input_len=128."
        )
    if len(findings.obstacles) > obstacles:  # a check that was refused would look like one that is missing
        return evaluation
    evaluation = replace(evaluation, conditions=conditions(evaluation, model, engine, prompts, settings.generation))
    return replace(evaluation, baseline=attempt(plan_baseline, evaluation, findings.notes))


def _idle_settings(config: Config, engine: EngineSpec) -> list[str]:
    settings = config.settings.evaluate
    idle = {
        "without evaluate.text or evaluate.tasks": (not settings.text and not settings.tasks, ["window"]),
        "without evaluate.text": (not settings.text, ["stride"]),
        "without evaluate.tasks": (not settings.tasks, ["task_limit", "num_fewshot"]),
        "with evaluate.speed=false": (not settings.speed, ["repeats", *SCENARIO_KEYS]),
        "without a scenario. Set evaluate.concurrency": (not scenario_lengths(config.settings), ["warmup"]),
        "without evaluate.baseline": (not settings.baseline, ["tolerance", "tolerances"]),
        "with evaluate.parity=false": (settings.parity is False, _Thresholds._fields),
        "without int8 or int4 on onnxruntime or tensorrt": (not _rounds(engine), ["max_rounded_kl"]),
    }
    return [
        f"{config.cite(f'evaluate.{name}')} has no effect {why}."
        for why, (applies, names) in idle.items()
        for name in names
        if applies and getattr(settings, name) not in (None, "auto")
    ]


def _rounds(engine: EngineSpec) -> bool:
    """Whether we quantize its weights, and so can do the same to the reference's."""
    return bool(engine.quantization) and BACKENDS[engine.backend].has_dialect


def _plan_parity(
    config: Config, model: Model, engine: EngineSpec, prompts: Sequence[Prompt], window: int, skipped: dict[str, str]
) -> Parity | None:
    """`window` is that of a text which the reference scores too. A reason not to check goes into `skipped`."""
    settings = config.settings.evaluate
    if settings.parity is False:
        return None
    longest = max((len(prompt.token_ids) for prompt in prompts[: settings.max_prompts]), default=0)
    stated = {name: value for name in _Thresholds._fields if (value := getattr(settings, name)) != "auto"}
    try:
        check_scoring(longest + min(settings.max_tokens, config.settings.generation.max_new_tokens), engine)
        _check_reference(config, model, engine)
        dtype, memory = _reference_size(model, longest + settings.max_tokens, window, untied=_rounds(engine))
    except Refused as refusal:
        skipped["parity"] = cause = refusal.problems[0]
        keys = ["parity", *(name for name, bound in stated.items() if bound is not None)]
        if asking := [key for key in keys if config.stated(f"evaluate.{key}")]:
            asked = config.cite(f"evaluate.{asking[0]}")
            raise Refused(f"{asked} asks for agreement with transformers. {cause}") from None
        return None

    usual = _THRESHOLDS[max(engine.precision, dtype, key=list(_THRESHOLDS).index)]
    bounds = usual._replace(**stated)
    if not _rounds(engine):
        bounds = bounds._replace(max_rounded_kl=None)
    return Parity(settings.max_prompts, settings.max_tokens, *bounds, dtype, memory)


def _check_reference(config: Config, model: Model, engine: EngineSpec) -> None:
    if model.weights == RANDOM_WEIGHTS:
        raise Refused("Random weights have no reference. Drop model.weights=random to check agreement.")
    if model.quant_algo:
        raise Refused(f"The weights are {model.quant_algo} as published, so there are no float ones to compare with.")
    if config.settings.engine and model.weights == UNAVAILABLE:
        raise Refused("The engine does not say which weights it was built from. Give them as model.source.")
    if missing := [name for name in ("torch", *(["peft"] if model.adapter else [])) if not _installed(name)]:
        names = " ".join(missing)
        raise Refused(f"The reference needs {' and '.join(missing)}: `pip install {names}` (the reference extra).")
    if config.settings.engine:
        try:
            locate(model.source, engine.checkpoint)
        except Refused:
            raise Refused(
                f"The engine's weights are no longer at {model.source.name}. Give them as model.source."
            ) from None


def _installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _reference_size(model: Model, tokens: int, window: int, *, untied: bool) -> tuple[Dtype, int]:
    """float32 where that fits, else the type that the weights were published in. Rounding unties the head."""
    spec = replace(model.spec, tied_head=False) if untied else model.spec
    choices: list[tuple[Dtype, int]] = [("float32", _reference_memory(spec, 4, tokens, window))]
    if model.published_dtype in ("float16", "bfloat16"):
        half: Dtype = "float16" if model.published_dtype == "float16" else "bfloat16"
        choices.append((half, _reference_memory(spec, 2, tokens, window)))
    there = host_memory()
    if fitting := [choice for choice in choices if choice[1] <= there]:
        return fitting[0]
    raise Refused(f"The reference needs {size(choices[-1][1])} and this machine has {size(there)}. Try evaluate=speed.")


def _reference_memory(model: ModelSpec, itemsize: int, tokens: int, window: int) -> int:
    tokens, logits = max(tokens, window), window * model.vocab_size
    activations = tokens * (8 * model.hidden_size + 4 * model.intermediate_size)
    mask = 3 * model.num_heads * tokens**2 if model.positions == "alibi" else 2 * tokens**2 * bool(model.windows)
    return _TORCH + int(1.1 * itemsize * parameters(model)) + 4 * (activations + mask + logits)
