"""What a run leaves behind: result.json and the rows of generations.jsonl."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from msgspec import field
from msgspec.structs import force_setattr

from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import KeptAnswer
from pipeline.spec.forecast import Forecast
from pipeline.spec.plan import Stage
from pipeline.spec.work import Chat, FinishReason, PromptInput, make_prompt_input
from pipeline.text import format_number

RECORD_VERSION = 1
REQUEST_VERSION = 1

# "submitted" is what a detached run returns. Its job writes result.json.
# "unchecked" failed no check, but one that was due could not run.
Status = Literal["ok", "unchecked", "failed", "refused", "below_threshold", "interrupted", "submitted"]
FINISHED_STATUSES = ("ok", "unchecked", "below_threshold")  # the run did all its work, whatever the checks found


class StageResult(Frozen, frozen=True, omit_defaults=True):
    status: Literal["done", "cached", "failed", "skipped"]
    seconds: float
    key: str | None = None
    path: str | None = None
    reason: str = ""


class _StageOutcome(Protocol):
    @property
    def status(self) -> str: ...
    @property
    def reason(self) -> str: ...


def is_unchecked(stages: Mapping[Stage, _StageOutcome], skipped_checks: Mapping[str, str]) -> bool:
    """Returns whether a run generated, was due to be evaluated, and had a check that could not run."""
    if not skipped_checks:
        return False
    return stages["run"].status == "done" and stages["evaluate"].reason != "not asked for"


class Verdict(Frozen, frozen=True, omit_defaults=True):
    """One metric held to one bound."""

    metric: str
    relation: Literal[">=", "<="]
    bound: float
    passed: bool
    baseline: float | None = None  # an earlier run's figure, where the bound comes from that

    @staticmethod
    def of(metric: str, value: float, bound: float, *, at_least: bool, baseline: float | None = None) -> "Verdict":
        """Written so that NaN passes no bound."""
        return Verdict(
            metric, ">=" if at_least else "<=", bound, value >= bound if at_least else value <= bound, baseline
        )

    def __str__(self) -> str:
        side = "least" if self.relation == ">=" else "most"
        return f"{'ok' if self.passed else 'FAILED':8}at {side} {format_number(self.bound)}"


class Completion(Frozen, frozen=True, omit_defaults=True):
    index: int
    prompt: str | Chat
    prompt_token_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    text: str
    finish_reason: FinishReason
    dropped_tokens: int = 0
    # Those that came with the prompt, not from the settings.
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def prompt_input(self) -> PromptInput:
        return make_prompt_input(self.prompt, self.system, self.chat_template_kwargs)


class GitState(Frozen, frozen=True):
    commit: str
    dirty: bool

    def __str__(self) -> str:
        return self.commit[:10] + "-dirty" * self.dirty


class RunResult(Frozen, frozen=True, omit_defaults=True):
    format_version: int
    status: Status
    run_dir: str
    command: tuple[str, ...]
    started: str
    model: dict[str, str | None]
    stages: dict[Stage, StageResult]
    metrics: dict[str, float]
    checks: tuple[Verdict, ...]
    skipped_checks: dict[str, str]
    notes: tuple[str, ...]
    versions: dict[str, str]
    hardware: dict[str, Any]
    world_size: int | None = None  # as the ranks saw it
    launch_command: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # each rank's, where we placed them
    job_id: str | None = None  # Slurm's
    error: str | None = None
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None  # of the working folder, when the run began
    answers: tuple[KeptAnswer, ...] = ()  # so that this file and plan.json are a whole baseline
    forecast: Forecast | None = None  # the Plan's, from which later plans learn how far off it was

    def __post_init__(self) -> None:
        # Decided here so that it also holds for stored records, some of which say "ok" beside a skipped check.
        if self.status == "ok" and is_unchecked(self.stages, self.skipped_checks):
            force_setattr(self, "status", "unchecked")


class RunRequest(Frozen, frozen=True):
    """request.json: what a run was asked to do. With prompts.jsonl, it is enough to repeat or resume the run."""

    format_version: int
    command: tuple[str, ...]
    until: Stage
    settings: dict[str, Any]  # by dotted key, with each `auto` resolved
    stated: tuple[str, ...]  # the keys that the user gave
    automatic: tuple[str, ...]  # the keys that were `auto`
    prompts: str | None = None  # a digest of the prompts in prompts.jsonl


class JobRecord(Frozen, frozen=True):
    """job.json: the Slurm job that was last submitted for a run."""

    format_version: int
    job_id: str
