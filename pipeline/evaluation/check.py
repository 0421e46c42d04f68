"""What a check is, and what it is given to plan and to measure with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec
from msgspec.structs import replace

from pipeline.config import Config
from pipeline.config.schema import EvaluateSettings, Settings
from pipeline.errors import Fix, Problem, Refused
from pipeline.evaluation.metrics import Metric, Timings
from pipeline.evaluation.reference import ReferenceQuery
from pipeline.launch.ranks import Ranks
from pipeline.models.resolve import Model
from pipeline.requests.limits import FixedLimits
from pipeline.requests.validator import check_scoring
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.spec.record import RunResult, Verdict
from pipeline.spec.work import Prompt
from pipeline.store.digests import digest_of, key_fields
from pipeline.store.records import RunFolder
from pipeline.text import Line, Section, format_number

T = TypeVar("T")
_WINDOW = 2048


@dataclass(frozen=True)
class CheckPlanContext:
    config: Config
    model: Model
    engine: EngineSpec
    prompts: Sequence[Prompt]
    findings: Findings
    device: Device | None = None  # None for an endpoint that is not ours to plan
    gpu: int | None = None  # one of this machine's that the ranks use, and that is free once they have gone

    @property
    def settings(self) -> EvaluateSettings:
        return self.config.settings.evaluate

    def note_unused(self, why: str, *names: str) -> None:
        self.findings.notes += self.config.unused_setting_notes(why, *(f"evaluate.{name}" for name in names))

    def check_fits(self, subject: str, key: str, input_len: int, seq_len: int) -> None:
        """That the engine takes sequences so long. `key` is the setting that would shorten them."""
        config, positions = self.config, self.engine.model.max_positions
        if not (exceeded := (limits := FixedLimits.from_engine(self.engine)).exceeded(input_len, seq_len)):
            return
        if seq_len > positions:
            cause = f"needs {seq_len:,} positions, and the model has {positions:,}"
            raise Refused(Problem(cause, (), f"Try a lower {key}", None, seq_len, positions, subject=subject))
        limits = limits if config.settings.engine else FixedLimits.stated(config, self.engine.model)
        name, length = list(exceeded.items())[-1]
        cause, most = f"needs {length:,} tokens, which exceeds {limits.cite(name)}", getattr(self.engine.limits, name)
        raise Refused(
            Problem(cause, [limits.raise_limits_fix(**exceeded)], f"Lower {key}", None, length, most, subject=subject)
        )

    @property
    def window(self) -> int:
        """How many tokens are scored together."""
        limits, stated = self.engine.limits, self.settings.window
        return min(_WINDOW, limits.max_seq_len, limits.max_input_len + 1) if stated == "auto" else stated

    def check_scores_text(self, key: str) -> None:
        """`key` is the setting that asks the engine to."""
        if self.model.weights == RANDOM_WEIGHTS:
            raise Refused(
                f"{key} scores text, which means nothing with random weights. Drop it, or model.weights=random."
            )
        if not self.model.tokenizer and self.model.weights != UNAVAILABLE_WEIGHTS:
            raise Refused(f"{key} scores text, and the engine has no tokenizer. Give one as model.tokenizer.")
        check_scoring(2, self.engine)  # a window is held to the longest prompt below
        # A window's last token is scored, but never read.
        self.check_fits(self.config.cite("evaluate.window"), "evaluate.window", self.window - 1, self.window)


@dataclass
class CheckRunContext:
    """A run whose ranks are up. Checks add to its metrics."""

    plan: Plan
    ranks: Ranks
    folder: RunFolder
    scratch: Path
    timings: Timings  # of the run's own prompts
    doing: Callable[[str], None]
    progress: Callable[[int, int], None]
    metrics: dict[str, float] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)  # for metrics that cannot be declared ahead
    num_non_finite: int = 0  # log probabilities
    # The reference needs the ranks' memory. Once they have gone, each callback gets a file for each of its questions.
    reference_jobs: list[tuple[Sequence[ReferenceQuery], Callable[[list[Path]], None]]] = field(default_factory=list)


class Check(ABC):
    name: str  # in records
    order = 50  # in which checks are planned, measured and shown
    metrics: Sequence[Metric] = ()
    disabling_overrides: ClassVar[Fix] = {"evaluate": "none"}
    scores_model_quality = False  # its scores say whether one model is better than another

    def metric(self, name: str) -> Metric | None:
        return next((metric for metric in self.metrics if metric.name == name), None)

    def is_accuracy(self, name: str) -> bool:
        """Returns whether one of its metrics says how good the engine's answers are."""
        return require(self.metric(name)).kind == "accuracy"

    @property
    def how_to_enable(self) -> str:
        return f"Turn on the {self.name} check under `evaluate`"

    def required_seq_len(self, settings: Settings) -> int:
        """The longest that it needs beyond the run's own. `auto` limits follow it."""
        return 0

    @abstractmethod
    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        """Returns `evaluation` as it is if the check is off, and else through `planned`. May raise Refused."""

    def add_to_plan(self, evaluation: EvaluationPlan, conditions: dict[str, str], **parts: object) -> EvaluationPlan:
        """A condition's name is a setting's, or else its value is a digest."""
        return replace(evaluation, conditions=evaluation.conditions | {self.name: conditions}, **parts)

    def is_planned(self, evaluation: EvaluationPlan) -> bool:
        return self.name in evaluation.conditions

    def describe(self, evaluation: EvaluationPlan) -> str:
        """For the plan's view."""
        return self.name

    def measure_speed(self, run: CheckRunContext) -> None:  # noqa: B027
        """Comes before every `measure`, since scoring takes memory that generating does not."""

    def measure(self, run: CheckRunContext) -> None: ...  # noqa: B027

    def judge(self, run: CheckRunContext) -> Iterable[Verdict]:
        """Once every metric is in."""
        return ()

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """How far a sound run's figure may be from a baseline's only because the sample is small."""
        return 0.0

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        measured = [metric for metric in self.metrics if metric.name in result.metrics]
        lines = [
            Line(each.heading or each.name, f"{format_number(result.metrics[each.name])} {each.unit}")
            for each in measured
        ]
        return Section(self.name.capitalize(), lines)


def as_conditions(section: str, values: object) -> dict[str, str]:
    return {f"{section}.{name}": msgspec.json.encode(value).decode() for name, value in key_fields(values).items()}


def prompts_digest(prompts: Sequence[Prompt]) -> str:
    return digest_of([prompt.token_ids for prompt in prompts])


def require(part: T | None) -> T:
    """A check's own part of the Plan, which is there whenever the check was planned."""
    assert part is not None
    return part
