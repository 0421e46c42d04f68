"""The agreement check: compares the engine's logits with those of transformers, the reference."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.config.schema import EvaluateSettings
from pipeline.errors import Fix, Refused
from pipeline.evaluation.check import (
    Check,
    CheckPlanContext,
    CheckRunContext,
    ReferenceJob,
    as_conditions,
    prompts_digest,
    require,
    verdict_style,
)
from pipeline.evaluation.checks.agreement import logits
from pipeline.evaluation.checks.agreement.reference_plan import plan_reference
from pipeline.evaluation.metrics import Metric
from pipeline.evaluation.reference import ReferenceQuery, describe_placement
from pipeline.models.resolve import Model
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype
from pipeline.spec.evaluation import EvaluationPlan, ParityPlan
from pipeline.spec.plan import Plan
from pipeline.spec.record import RunResult, Verdict
from pipeline.store.digests import digest_of
from pipeline.text import Line, Section, format_bytes, pluralize


class _Thresholds(NamedTuple):
    """The bounds that an engine must meet, named as the `evaluate` settings are. None is no bound."""

    min_top1_agreement: float
    max_kl: float
    max_logit_error: float | None = None  # narrower types have rare large errors that mean nothing
    max_rounded_kl: float | None = None  # int4's own error would hide a wrong layer from the other bounds


# The default bounds for each precision, tightest first. docs/internals/accuracy.md has the measurements behind them.
_THRESHOLDS = {
    "float32": _Thresholds(0.99, 1e-5, 0.02),
    "float16": _Thresholds(0.93, 5e-3),
    "bfloat16": _Thresholds(0.80, 2e-2),
    "int8": _Thresholds(0.80, 5e-2),
    "fp8": _Thresholds(0.75, 0.1),
    "int4": _Thresholds(0.50, 0.2, max_rounded_kl=5e-2),
}
MAX_FAITHFUL_KL = 0.05  # above this an engine is a noticeably worse model, even if it was built correctly

# Each of these is the worse of two figures, one for prefill and one for decode.
_OVERALL_METRICS = (
    Metric("top1_agreement", "agreed", "higher", "accuracy", "top-1", tolerance=0.01),
    Metric("kl", "nats", "lower", "accuracy", "KL", tolerance=0.01, logarithmic=True),
    Metric("max_logit_error", "logits", "lower"),
    Metric("max_logprob_error", "nats", "lower"),  # in place of the last, for an engine that gives no logits
)
_PHASE_METRICS = tuple(
    Metric(f"{phase}_{metric.name}", metric.unit, metric.better, logarithmic=metric.logarithmic)
    for phase in logits.PHASES
    for metric in _OVERALL_METRICS
)
_DIAGNOSTIC_METRICS = (
    Metric("rounded_kl", "nats", "lower", logarithmic=True),
    Metric("kl_stderr", "nats", "lower"),
    Metric("compared_positions"),
)
# The label under which a printed result shows each bounded metric.
_LABELS = {
    "top1_agreement": "top-1",
    "kl": "KL",
    "rounded_kl": "rounded",
    "max_logit_error": "logits",
    "max_logprob_error": "logprobs",
}


class AgreementCheck(Check):
    """Bounds the top-1 agreement, the KL divergence and the largest logit error between engine and reference."""

    name = "parity"
    order = 10
    disabling_overrides: ClassVar[Fix] = {"evaluate.parity": False}
    metrics = (*_OVERALL_METRICS, *_PHASE_METRICS, *_DIAGNOSTIC_METRICS)

    def is_accuracy(self, name: str) -> bool:
        return all(name != metric.name for metric in _DIAGNOSTIC_METRICS)

    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        """Returns the plan with this check, unless it is off. If the reference cannot run, the check is skipped.

        Raises Refused instead of skipping if the user asked for the check or for one of its thresholds.
        """
        config = planning.config
        settings = planning.settings
        can_round = _can_round_reference(planning.engine)
        if not can_round and settings.max_rounded_kl is not None:
            planning.note_unused("unless the build quantizes the weights itself", "max_rounded_kl")

        stated = _stated_thresholds(settings)
        stated_bounds = [name for name, bound in stated.items() if bound is not None]
        if settings.parity is False:
            planning.note_unused("with evaluate.parity=false", *stated_bounds, "reference_device")
            return evaluation

        try:
            loader, placement = plan_reference(planning, rounded=can_round)
        except Refused as refusal:
            reason = refusal.problems[0]
            for name in ("parity", *stated_bounds):
                if config.stated(f"evaluate.{name}"):
                    cause = f"asks for agreement with transformers. {reason}"
                    raise Refused(config.problem(f"evaluate.{name}", cause)) from None
            return replace(evaluation, skipped=evaluation.skipped | {self.name: reason})

        thresholds = _choose_thresholds(planning.model, planning.engine, placement.dtype, stated)
        parity = ParityPlan(
            max_prompts=settings.max_prompts,
            max_tokens=settings.max_tokens,
            **thresholds._asdict(),
            reference_dtype=placement.dtype,
            reference_memory=placement.host_bytes,
            reference_by_layer=placement.by_layer,
            reference_gpu=placement.gpu,
            top_logprobs=get_backend(planning.engine.backend).runner.max_top_logprobs or 0,
            reference_class=loader.model_class,
            transformers_unpacks=loader.transformers_unpacks,
        )
        conditions = {
            "architecture": digest_of(planning.model.spec),
            "prompts": prompts_digest(planning.prompts[: settings.max_prompts]),
            "evaluate.max_tokens": str(settings.max_tokens),
            **as_conditions("generation", config.settings.generation),
        }
        return self.add_to_plan(evaluation, conditions, parity=parity)

    def describe(self, evaluation: EvaluationPlan) -> str:
        parity = require(evaluation.parity)
        memory = format_bytes(parity.reference_memory)
        if parity.reference_gpu is not None:
            memory += " of host memory"
        return f"agreement with transformers in {parity.reference_dtype}{describe_placement(parity)} (needs {memory})"

    def measure(self, run: CheckRunContext) -> None:
        """Saves the engine's logits, and adds the reference jobs that will compare them with the reference's."""
        parity = require(run.plan.evaluation.parity)
        rope_switch = run.plan.engine.rope_switch
        samples = logits.sample_requests(run.folder.generations(), parity)
        run.report_status("scoring with the engine")
        logits.save_engine_logits(run.ranks, samples, rope_switch, run.scratch)
        top_only = parity.top_logprobs > 0

        def compare(reference_files: list[Path]) -> None:
            run.metrics.update(logits.compare_logits(run.scratch, reference_files, top_only=top_only))

        def compare_rounded(reference_files: list[Path]) -> None:
            run.metrics["rounded_kl"] = logits.compare_logits(run.scratch, reference_files, top_only=top_only)["kl"]

        queries = [ReferenceQuery.of_sample(logits.prefill_requests(sample, rope_switch)) for sample in samples]
        run.reference_jobs.append(ReferenceJob(queries, compare))
        if parity.max_rounded_kl is not None:
            rounded_queries = [replace(query, rounded=True) for query in queries]
            run.reference_jobs.append(ReferenceJob(rounded_queries, compare_rounded))

    def judge(self, run: CheckRunContext) -> Iterable[Verdict]:
        return logits.parity_verdicts(run.metrics, require(run.plan.evaluation.parity))

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """Returns two standard errors of the difference between the runs.

        The samples count as independent: once an answer departs from the baseline's, other positions are compared.
        """
        if metric == "kl":  # from the baseline's error alone, or a broken engine's scatter would excuse it
            return 2 * math.sqrt(2) * baseline.get("kl_stderr", 0.0)

        our_positions = ours.get("compared_positions")
        baseline_positions = baseline.get("compared_positions")
        if not (our_positions and baseline_positions):
            return 0.0
        num_agreed = ours[metric] * our_positions + baseline[metric] * baseline_positions
        pooled = num_agreed / (our_positions + baseline_positions)
        return 2 * math.sqrt(pooled * (1 - pooled) * (1 / our_positions + 1 / baseline_positions))

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        lines = []
        for verdict in result.checks:
            if verdict.baseline is None and verdict.metric in _LABELS:
                text = f"{result.metrics[verdict.metric]:<10.4g}{verdict}"
                if verdict.metric == "rounded_kl":
                    text += " (KL from a reference with the same quantized weights)"
                lines.append(Line(_LABELS[verdict.metric], text, verdict_style(verdict)))

        if result.metrics["kl"] > MAX_FAITHFUL_KL:
            lines.append(Line("loss", _explain_large_kl(plan, result), "yellow"))
        positions = pluralize(int(result.metrics["compared_positions"]), "position")
        details = [positions, "prefill and decode"]
        num_top = require(plan.evaluation.parity).top_logprobs
        if num_top:
            details.append(f"top {num_top} logprobs, so KL is a lower bound")
        return Section("Agreement with transformers", lines, details)


def _explain_large_kl(plan: Plan, result: RunResult) -> str:
    """Returns what a large KL means for the user, and what to do about it."""
    disagreement = 1 - result.metrics["top1_agreement"]
    text = f"This engine is a worse model than its source: its top token differs at {disagreement:.0%} of positions."
    passed = {verdict.metric: verdict.passed for verdict in result.checks if verdict.baseline is None}
    if passed["kl"]:
        return f"{text} Score it on your own task before you ship it."
    if passed.get("rounded_kl"):
        return f"{text} It was built correctly. Try dtype=int8, or accept the loss with evaluate.max_kl."
    if plan.engine.precision == "bfloat16":
        return f"{text} Some models need more precision than bfloat16 has. Try dtype=float16."
    return text


def _stated_thresholds(settings: EvaluateSettings) -> dict[str, float | None]:
    """Returns the thresholds that are not `auto`, by name. None turns a bound off."""
    values = {name: getattr(settings, name) for name in _Thresholds._fields}
    return {name: value for name, value in values.items() if value != "auto"}


def _choose_thresholds(
    model: Model, engine: EngineSpec, reference_dtype: Dtype, stated: Mapping[str, Any]
) -> _Thresholds:
    """Returns the stated thresholds, and for the rest those of the narrowest type in the engine or the reference.

    `max_rounded_kl` is None, even if stated, where the reference cannot be rounded as the engine was.
    """
    if model.scheme or engine.checkpoint.packing:  # the reference has those weights too, so only activations count
        precisions = [*_activation_precisions(model, engine), reference_dtype]
    else:
        precisions = [engine.precision, reference_dtype]
    if engine.kv_cache == "fp8":
        precisions.append("fp8")

    narrowest = max(precisions, key=list(_THRESHOLDS).index)
    thresholds = _THRESHOLDS[narrowest]._replace(**stated)
    if not _can_round_reference(engine):
        return thresholds._replace(max_rounded_kl=None)
    return thresholds


def _activation_precisions(model: Model, engine: EngineSpec) -> list[str]:
    """Returns the keys in `_THRESHOLDS` of the types that activations have beside weights published quantized."""
    backend = get_backend(engine.backend)
    precisions = [backend.activation_dtype(engine)]
    if model.scheme and not backend.builder:  # an engine that loads the published folder rounds as its config says
        precisions += [name if name in _THRESHOLDS else "int4" for name in model.scheme.activation_precisions]
    return precisions


def _can_round_reference(engine: EngineSpec) -> bool:
    """Returns whether we quantize the engine's weights ourselves, and so can do the same to the reference's."""
    if not engine.quantization:
        return False
    if engine.folder:
        return True
    builder = get_backend(engine.backend).builder
    return bool(builder and builder.quantizer)


CHECK = AgreementCheck()
