"""What a run leaves behind: result.json and the rows of generations.jsonl."""

from typing import Any, Literal

from msgspec import field

from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import KeptAnswer
from pipeline.spec.forecast import Forecast
from pipeline.spec.plan import Stage
from pipeline.spec.work import Asked, Chat, FinishReason, asked
from pipeline.text import number

RECORD_VERSION = 1

# "submitted" is what a detached run returns. Its job writes result.json.
Status = Literal["ok", "failed", "refused", "below_threshold", "interrupted", "submitted"]


class StageResult(Frozen, frozen=True, omit_defaults=True):
    status: Literal["done", "cached", "failed", "skipped"]
    seconds: float
    key: str | None = None
    path: str | None = None
    reason: str = ""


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
        return f"{'ok' if self.passed else 'FAILED':8}at {side} {number(self.bound)}"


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
    def asked(self) -> Asked:
        return asked(self.prompt, self.system, self.chat_template_kwargs)


class GitState(Frozen, frozen=True):
    commit: str
    dirty: bool

    def __str__(self) -> str:
        return self.commit[:10] + "-dirty" * self.dirty


class Result(Frozen, frozen=True, omit_defaults=True):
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


class JobRecord(Frozen, frozen=True):
    """job.json: the Slurm job that was last submitted for a run."""

    format_version: int
    job_id: str
