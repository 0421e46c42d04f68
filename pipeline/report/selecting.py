"""What the `select` settings ask for, and whether the runs measure it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.schema import PER_DEVICE, SelectSettings
from pipeline.errors import Problems
from pipeline.evaluation.metrics import ENGINE_SIZE, SPREAD, TASK
from pipeline.spec.plan import Plan
from pipeline.text import nearest, some

_LATENCIES = [f"{name}{at}_ms" for name in ("ttft", "tpot", "itl", "e2el") for at in ("", "_p90", "_p99")]
_TIMED = [PER_DEVICE, "output_tokens_per_s", "requests_per_s", *_LATENCIES]
_PARITY = ("top1_agreement", "kl", "max_logit_error")
_PERPLEXITIES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
_METRICS_OF = {
    "speed": [
        *_TIMED,
        *(name + SPREAD for name in _TIMED),
        *("peak_memory_mib", "requests", "input_tokens", "output_tokens", "speed_passes"),
    ],
    "parity": [
        *(path + name for path in ("", "prefill_", "decode_") for name in _PARITY),
        *("rounded_kl", "compared_positions"),
    ],
    "perplexity": [*(whose + name for whose in ("", "reference_") for name in _PERPLEXITIES), "perplexity_tokens"],
}


@dataclass(frozen=True)
class Bound:
    metric: str
    side: str  # "min" or "max"
    limit: float

    def __str__(self) -> str:
        return f"{self.metric} {'≥' if self.side == 'min' else '≤'} {self.limit:g}"

    def missed_by(self, metrics: Mapping[str, float]) -> str | None:
        if (value := metrics.get(self.metric)) is None:
            return f"{self.metric} was not measured"
        met = value >= self.limit if self.side == "min" else value <= self.limit  # NaN meets neither
        return (
            None
            if met
            else f"{self.metric} is {value:.6g}, not at {'least' if self.side == 'min' else 'most'} {self.limit:g}"
        )


def bounds_of(select: SelectSettings) -> list[Bound]:
    sides = {"min": select.min or {}, "max": select.max or {}}
    return [Bound(metric, side, limit) for side, limits in sides.items() for metric, limit in limits.items()]


def named_metrics(select: SelectSettings) -> list[str]:
    return [select.objective, *(bound.metric for bound in bounds_of(select))]


def is_asked(select: SelectSettings) -> bool:
    """Whether the user wants a choice. Otherwise one is made only where speed was measured."""
    return named_metrics(select) != [PER_DEVICE]


def expected_metrics(plans: Sequence[Plan], select: SelectSettings) -> list[str]:
    """What some of these runs will measure. A task's scores are not known until it has run, so any may be."""
    checks = [plan.evaluation for plan in plans if plan.stages["evaluate"].action == "run"]
    names = [name for check, names in _METRICS_OF.items() if any(getattr(c, check) for c in checks) for name in names]
    if any(check.tasks for check in checks):
        names += [name for name in named_metrics(select) if name.startswith(TASK)]
    return names + [ENGINE_SIZE] * any(plan.stages["build"].path for plan in plans)


def check_metrics(select: SelectSettings, measured: Collection[str], problems: Problems) -> None:
    for metric in named_metrics(select) if is_asked(select) else ():
        if metric in measured:
            continue
        if check := next((check for check, names in _METRICS_OF.items() if metric in names), None):
            fix = f"Turn on the {check} check under `evaluate`"
        elif metric.startswith(TASK) and not any(name.startswith(TASK) for name in measured):
            fix = "Name the task in evaluate.tasks"
        else:
            guess = nearest(metric, measured)
            fix = f"Try {guess or some(list(measured)) or 'evaluate=default'}"
        role = "The objective" if metric == select.objective else "A bound"
        problems.add(f"{role} in `select` needs {metric}, which none of the runs measures. {fix}.")
