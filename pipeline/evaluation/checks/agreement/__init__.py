"""Agreement with transformers: whether it can be checked here, and the thresholds that the engine is held to."""

import math
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends import backend
from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.evaluation.check import Check, CheckPlanContext, CheckRunContext, as_conditions, prompts_digest, require
from pipeline.evaluation.checks.agreement import logits
from pipeline.evaluation.checks.agreement.memory import place_reference
from pipeline.evaluation.metrics import Metric
from pipeline.evaluation.reference import ReferenceQuery, describe_placement
from pipeline.models.published import open_source
from pipeline.models.resolve import Model
from pipeline.requests.validator import check_scoring
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.evaluation import EvaluationPlan, ParityPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult, Verdict
from pipeline.store.digests import digest_of
from pipeline.text import Line, Section, format_bytes, pluralize


class _Thresholds(NamedTuple):
    min_top1_agreement: float
    max_kl: float
    max_logit_error: float | None = None  # narrower types have rare large errors that mean nothing
    max_rounded_kl: float | None = None  # int4's own error would hide a wrong layer from the other bounds


# From the tightest to the loosest. docs/internals/accuracy.md has the measurements behind them.
_THRESHOLDS = {
    "float32": _Thresholds(0.99, 1e-5, 0.02),
    "float16": _Thresholds(0.93, 5e-3),
    "bfloat16": _Thresholds(0.80, 2e-2),
    "int8": _Thresholds(0.80, 5e-2),
    "fp8": _Thresholds(0.75, 0.1),
    "int4": _Thresholds(0.50, 0.2, max_rounded_kl=5e-2),
}
MAX_FAITHFUL_KL = 0.05  # beyond this an engine is a noticeably worse model, however rightly it was built
_COMPARED = (
    Metric("top1_agreement", "agreed", "higher", "accuracy", "top-1", tolerance=0.01),
    Metric("kl", "nats", "lower", "accuracy", "KL", tolerance=0.01, logarithmic=True),
    Metric("max_logit_error", "logits", "lower"),
)
_LABELS = {"top1_agreement": "top-1", "kl": "KL", "rounded_kl": "rounded", "max_logit_error": "logits"}


class AgreementCheck(Check):
    name, order, disabling_overrides = "parity", 10, {"evaluate.parity": False}
    metrics = (
        *_COMPARED,
        *(
            Metric(f"{path}_{m.name}", m.unit, m.better, logarithmic=m.logarithmic)
            for path in logits.PATHS
            for m in _COMPARED
        ),
        Metric("rounded_kl", "nats", "lower", logarithmic=True),
        Metric("kl_stderr", "nats", "lower"),
        Metric("compared_positions"),
    )

    def is_accuracy(self, name: str) -> bool:
        return name not in ("rounded_kl", "kl_stderr", "compared_positions")

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        config, settings, engine = planning.config, planning.settings, planning.engine
        if not _rounds(engine) and settings.max_rounded_kl is not None:
            planning.note_unused("without int8 or int4 on torch, tensorrt or onnxruntime", "max_rounded_kl")
        stated = {name: value for name in _Thresholds._fields if (value := getattr(settings, name)) != "auto"}
        bounded = [name for name, bound in stated.items() if bound is not None]
        if settings.parity is False:
            planning.note_unused("with evaluate.parity=false", *bounded, "reference_device")
            return evaluation
        prompts = planning.prompts[: settings.max_prompts]
        longest = max((len(prompt.token_ids) for prompt in prompts), default=0)
        window = planning.window if settings.text else 0  # the reference scores that text too
        try:
            check_scoring(longest + min(settings.max_tokens, config.settings.generation.max_new_tokens), engine)
            _check_reference(config, planning.model, engine)
            dtype, memory, by_layer, gpu = place_reference(
                planning.model,
                longest + settings.max_tokens,
                window,
                untied=_rounds(engine),
                gpu=planning.gpu if settings.reference_device == "auto" else None,
            )
        except Refused as refusal:
            if asking := [key for name in ("parity", *bounded) if config.stated(key := f"evaluate.{name}")]:
                raise Refused(
                    config.problem(asking[0], f"asks for agreement with transformers. {refusal.problems[0]}")
                ) from None
            return replace(evaluation, skipped=evaluation.skipped | {self.name: refusal.problems[0]})
        # A publisher's rounding is in the reference too.
        precision = backend(engine.backend).activations(engine) if engine.checkpoint.packing else engine.precision
        cache = "fp8" if engine.kv_cache == "fp8" else dtype
        bounds = _THRESHOLDS[max(precision, cache, dtype, key=list(_THRESHOLDS).index)]._replace(**stated)
        bounds = bounds if _rounds(engine) else bounds._replace(max_rounded_kl=None)
        conditions = {"architecture": digest_of(planning.model.spec), "prompts": prompts_digest(prompts)}
        conditions |= {"evaluate.max_tokens": str(settings.max_tokens)} | as_conditions(
            "generation", config.settings.generation
        )
        parity = ParityPlan(settings.max_prompts, settings.max_tokens, *bounds, dtype, memory, by_layer, gpu)
        return self.add_to_plan(evaluation, conditions, parity=parity)

    def describe(self, evaluation: EvaluationPlan) -> str:
        parity = require(evaluation.parity)
        needs = format_bytes(parity.reference_memory)
        if parity.reference_gpu is not None:
            needs += " of host memory"
        return f"agreement with transformers in {parity.reference_dtype}{describe_placement(parity)} (needs {needs})"

    def measure(self, run: CheckRunContext) -> None:
        parity = require(run.plan.evaluation.parity)
        samples, switch = logits.sample_requests(run.folder.generations(), parity), run.plan.engine.rope_switch
        run.doing("scoring with the engine")
        logits.save_engine_logits(run.ranks, samples, switch, run.scratch)
        plain = [ReferenceQuery.of_sample(logits.prefill_requests(sample, switch)) for sample in samples]
        run.reference_jobs.append((plain, lambda files: run.metrics.update(logits.compare_logits(run.scratch, files))))
        if parity.max_rounded_kl is not None:
            rounded = [replace(question, rounded=True) for question in plain]
            run.reference_jobs.append(
                (rounded, lambda files: run.metrics.update(rounded_kl=logits.compare_logits(run.scratch, files)["kl"]))
            )

    def judge(self, run: CheckRunContext) -> Iterable[Verdict]:
        parity = require(run.plan.evaluation.parity)
        return logits.parity_verdicts(run.metrics, parity)

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """Two standard errors of the difference: once an answer parts from the baseline's, the positions differ too."""
        if metric == "kl":  # by the baseline's error alone, or a broken engine's scatter would excuse it
            return 2 * math.sqrt(2) * baseline.get("kl_stderr", 0.0)
        here, there = ours.get("compared_positions"), baseline.get("compared_positions")
        if not (here and there):
            return 0.0
        pooled = (ours[metric] * here + baseline[metric] * there) / (here + there)
        return 2 * math.sqrt(pooled * (1 - pooled) * (1 / here + 1 / there))

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        lines = []
        for verdict in result.checks:
            if verdict.baseline is None and verdict.metric in _LABELS:
                text = f"{result.metrics[verdict.metric]:<10.4g}{verdict}"
                text += " (KL, with its weights rounded alike)" * (verdict.metric == "rounded_kl")
                lines.append(Line(_LABELS[verdict.metric], text, "green" if verdict.passed else "red"))
        if result.metrics["kl"] > MAX_FAITHFUL_KL:
            lines.append(Line("loss", _loss(plan, result), "yellow"))
        positions = pluralize(int(result.metrics["compared_positions"]), "position")
        return Section("Agreement with transformers", lines, [positions, "prefill and decode"])


def _loss(plan: Plan, result: RunResult) -> str:
    """Returns what a large KL means for the user, and what to do about it."""
    differing = 1 - result.metrics["top1_agreement"]
    text = f"This engine is a worse model than its source: {differing:.0%} of its best tokens are others."
    passed = {verdict.metric: verdict.passed for verdict in result.checks if verdict.baseline is None}
    if passed["kl"]:
        return f"{text} Score it on your own task before you ship it."
    if passed.get("rounded_kl"):
        return f"{text} It was built rightly. Try dtype=int8, or accept the loss with evaluate.max_kl."
    if plan.engine.precision == "bfloat16":
        return f"{text} Some models need more precision than bfloat16 has. Try dtype=float16."
    return text


def _rounds(engine: EngineSpec) -> bool:
    """Whether we quantize its weights, and so can do the same to the reference's."""
    return bool(engine.quantization) and bool(backend(engine.backend).quantizer)


def _check_reference(config: Config, model: Model, engine: EngineSpec) -> None:
    if model.weights == RANDOM_WEIGHTS:
        raise Refused("Random weights have no reference. Drop model.weights=random to check agreement.")
    if model.outlined:
        raise Refused(f"The reference is not known to compute this {model.outlined} as it was published.")
    if model.scheme and not model.packing:
        raise Refused(f"The weights are {model.scheme.algo} as published, which the reference cannot unpack.")
    if config.settings.engine and model.weights == UNAVAILABLE_WEIGHTS:
        raise Refused("The engine does not say which weights it was built from. Give them as model.source.")
    if missing := [name for name in ("torch", *(["peft"] if model.adapter else [])) if not _installed(name)]:
        names = " ".join(missing)
        raise Refused(f"The reference needs {' and '.join(missing)}: `pip install {names}` (the reference extra).")
    if config.settings.engine:
        try:
            open_source(model.source, engine.checkpoint)
        except Refused:
            raise Refused(
                f"The engine's weights are no longer at {model.source.name}. Give them as model.source."
            ) from None


def _installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except (ImportError, ValueError):
        return False


CHECK = AgreementCheck()
