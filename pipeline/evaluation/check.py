"""The base class of a check, and the contexts in which a check is planned and run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from pipeline.backends import has_fixed_limits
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
_MAX_AUTO_WINDOW = 2048  # the most tokens that evaluate.window=auto scores in one request


@dataclass(frozen=True)
class CheckPlanContext:
    """What a check is planned from: the config, the model, the planned engine and the run's prompts."""

    config: Config
    model: Model
    engine: EngineSpec
    prompts: Sequence[Prompt]
    findings: Findings
    device: Device | None = None  # None for an endpoint, whose hardware is unknown
    gpu: int | None = None  # a GPU of this machine that the ranks use, and that is free once they have stopped
    date: str | None = None  # the date that the chat template prints, if it prints one

    @property
    def settings(self) -> EvaluateSettings:
        """Returns the `evaluate` settings."""
        return self.config.settings.evaluate

    @property
    def scoring_window(self) -> int:
        """Returns the number of tokens that are scored in one request: `evaluate.window`, with `auto` resolved."""
        if self.settings.window != "auto":
            return self.settings.window
        limits = self.engine.limits
        return min(_MAX_AUTO_WINDOW, limits.max_seq_len, limits.max_input_len + 1)

    def note_unused(self, condition: str, *names: str) -> None:
        """Adds the note "has no effect CONDITION" for each of these `evaluate` settings that the user changed."""
        keys = [f"evaluate.{name}" for name in names]
        self.findings.notes += self.config.unused_setting_notes(condition, *keys)

    def check_fits(self, subject: str, key: str, input_len: int, seq_len: int) -> None:
        """Raises Refused if these lengths exceed the engine's limits or the model's positions.

        `subject` begins the message, and `key` is the setting that would shorten the sequence.
        """
        limits = FixedLimits.from_engine(self.engine)
        exceeded = limits.exceeded(input_len, seq_len)
        if not exceeded:
            return

        max_positions = self.engine.model.max_positions
        if seq_len > max_positions:
            cause = f"needs {seq_len:,} positions, and the model has {max_positions:,}"
            advice = f"Try a lower {key}"
            raise Refused(Problem(cause, advice=advice, value=seq_len, limit=max_positions, subject=subject))

        if not (self.config.settings.engine and has_fixed_limits(self.engine)):  # the settings can raise the limits
            limits = FixedLimits.from_config(self.config, self.engine.model)
        name, num_tokens = list(exceeded.items())[-1]
        cause = f"needs {num_tokens:,} tokens, which exceeds {limits.cite(name)}"
        fix = limits.raise_limits_fix(**exceeded)
        limit = getattr(self.engine.limits, name)
        raise Refused(Problem(cause, [fix], f"Lower {key}", value=num_tokens, limit=limit, subject=subject))

    def check_can_score_text(self, key: str) -> None:
        """Raises Refused if the engine cannot score windows of text, which the setting `key` asks for."""
        if self.model.weights == RANDOM_WEIGHTS:
            raise Refused(
                f"{key} scores text, which means nothing with random weights. Remove {key} or model.weights=random."
            )
        if not self.model.tokenizer and self.model.weights != UNAVAILABLE_WEIGHTS:
            raise Refused(f"{key} scores text, and the engine has no tokenizer. Give one as model.tokenizer.")

        check_scoring(2, self.engine)  # only that the engine can score at all; the length is checked next
        window = self.scoring_window
        input_len = window - 1  # a window's last token is scored, but is never an input
        self.check_fits(self.config.cite("evaluate.window"), "evaluate.window", input_len, window)


class ReferenceJob(NamedTuple):
    """A check's queries to the reference, and the callback that gets an output file for each query."""

    queries: Sequence[ReferenceQuery]
    on_outputs: Callable[[list[Path]], None]


@dataclass
class CheckRunContext:
    """A run whose ranks are up and whose prompts have been answered. Checks add their figures to `metrics`."""

    plan: Plan
    ranks: Ranks
    folder: RunFolder
    scratch: Path  # a temporary folder
    timings: Timings  # the timings of the pass that answered the run's own prompts
    report_status: Callable[[str], None]
    report_progress: Callable[[int, int], None]  # takes the steps that are done, and their total
    metrics: dict[str, float] = field(default_factory=dict)
    # The better direction of each metric that cannot be declared in advance, such as a task's score.
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    num_non_finite: int = 0  # the number of log probabilities that were NaN or infinite
    # The reference needs the ranks' memory, so these run after the ranks have stopped.
    reference_jobs: list[ReferenceJob] = field(default_factory=list)


class Check(ABC):
    """One kind of evaluation, such as perplexity or speed.

    The planner calls `plan`. For each planned check, a run then calls `measure_speed`, `measure` and `judge`.
    """

    name: str  # the check's name in stored plans and results
    order = 50  # checks are planned, measured and shown in ascending order
    metrics: Sequence[Metric] = ()
    disabling_overrides: ClassVar[Fix] = {"evaluate": "none"}  # the overrides that turn the check off
    scores_model_quality = False  # whether the check's scores can rank one model against another

    def find_metric(self, name: str) -> Metric | None:
        """Returns the check's metric of this name, or None if the check measures no such thing."""
        return next((metric for metric in self.metrics if metric.name == name), None)

    def is_accuracy(self, name: str) -> bool:
        """Returns whether one of the check's metrics says how good the engine's answers are."""
        return require(self.find_metric(name)).kind == "accuracy"

    @property
    def how_to_enable(self) -> str:
        """Returns advice on how to turn the check on."""
        return f"Turn on the {self.name} check under `evaluate`"

    def required_seq_len(self, settings: Settings) -> int:
        """Returns the sequence length that `auto` limits must allow for this check, or 0 if any length will do."""
        return 0

    @abstractmethod
    def plan(self, planning: CheckPlanContext, evaluation: EvaluationPlan) -> EvaluationPlan:
        """Returns the result of `add_to_plan`, or `evaluation` unchanged if the check is off. May raise Refused."""

    def add_to_plan(self, evaluation: EvaluationPlan, conditions: dict[str, str], **fields: object) -> EvaluationPlan:
        """Returns `evaluation` with this check planned, and with `fields` set.

        `conditions` is what must be the same in a baseline: settings' values by their keys, and digests of inputs by
        names such as "prompts".
        """
        return replace(evaluation, conditions=evaluation.conditions | {self.name: conditions}, **fields)

    def matching_overrides(self, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Fix | None:
        """Returns overrides that turn this run's conditions into a baseline's, or None if the check knows of none."""
        return None

    def is_planned(self, evaluation: EvaluationPlan) -> bool:
        return self.name in evaluation.conditions

    def describe(self, evaluation: EvaluationPlan) -> str:
        """Returns the phrase with which a printed plan lists the check."""
        return self.name

    def measure_speed(self, run: CheckRunContext) -> None:  # noqa: B027
        """Adds timings and peak memory to `run.metrics`. It precedes every `measure`, as scoring takes more memory."""

    def measure(self, run: CheckRunContext) -> None:  # noqa: B027
        """Adds the check's figures to `run.metrics`, or adds a reference job that will."""

    def judge(self, run: CheckRunContext) -> Iterable[Verdict]:
        """Returns a verdict for each of the check's bounds. It is called once every metric has been measured."""
        return ()

    def sampling_error(self, metric: str, ours: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """Returns how far a correct engine's figure may be from a baseline's only because the sample is small."""
        return 0.0

    def result_section(self, plan: Plan, result: RunResult) -> Section:
        """Returns the check's part of a printed result."""
        lines = [
            Line(metric.heading or metric.name, f"{format_number(result.metrics[metric.name])} {metric.unit}")
            for metric in self.metrics
            if metric.name in result.metrics
        ]
        return Section(self.name.capitalize(), lines)


def as_conditions(section: str, values: object) -> dict[str, str]:
    """Returns the fields of a struct or a dict as conditions: `section.field`, and the value in JSON.

    A struct's fields are left out where its digest omits them: see `key_fields`.
    """
    return {f"{section}.{name}": msgspec.json.encode(value).decode() for name, value in key_fields(values).items()}


def prompts_digest(prompts: Sequence[Prompt]) -> str:
    """Returns a digest of the prompts' token ids."""
    return digest_of([prompt.token_ids for prompt in prompts])


def verdict_style(verdict: Verdict) -> str:
    """Returns the colour of the line that shows a verdict."""
    return "green" if verdict.passed else "red"


def require(value: T | None) -> T:
    """Returns a value that cannot be None here, such as a planned check's own part of the plan."""
    assert value is not None
    return value
