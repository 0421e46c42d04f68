"""The formats of a run's record: request.json, result.json, job.json and the rows of generations.jsonl."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import field

from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import KeptAnswer
from pipeline.spec.forecast import Forecast
from pipeline.spec.plan import Stage
from pipeline.spec.work import Chat, FinishReason, PromptInput, PromptRow, make_prompt_input
from pipeline.text import format_number

RECORD_VERSION = 1
REQUEST_VERSION = 1

# "submitted" is what a detached run returns; its Slurm job writes result.json later.
# "unchecked" means that no check failed, but a check that was due could not run.
Status = Literal["ok", "unchecked", "failed", "refused", "below_threshold", "interrupted", "submitted"]
FINISHED_STATUSES = ("ok", "unchecked", "below_threshold")  # the run did all its work, whatever the checks found


class StageResult(Frozen, frozen=True, omit_defaults=True):
    """How one stage ended, and the cache key and path of the artifact that it made or reused."""

    status: Literal["done", "cached", "failed", "skipped"]
    seconds: float
    key: str | None = None
    path: str | None = None
    reason: str = ""


def is_unchecked(stages: Mapping[Stage, StageResult], skipped_checks: Mapping[str, str]) -> bool:
    """Returns whether a run generated, was due to be evaluated, and had a check that could not run."""
    if not skipped_checks:
        return False
    return stages["run"].status == "done" and stages["evaluate"].reason != "not asked for"


class Verdict(Frozen, frozen=True, omit_defaults=True):
    """Whether one metric met one bound."""

    metric: str
    relation: Literal[">=", "<="]
    bound: float
    passed: bool
    baseline: float | None = None  # an earlier run's figure, if the bound was derived from that

    @staticmethod
    def of(metric: str, value: float, bound: float, *, at_least: bool, baseline: float | None = None) -> "Verdict":
        """Returns the verdict on a value that must be at least, or else at most, the bound. NaN meets no bound."""
        if at_least:
            return Verdict(metric, ">=", bound, value >= bound, baseline)
        return Verdict(metric, "<=", bound, value <= bound, baseline)

    def __str__(self) -> str:
        outcome = "ok" if self.passed else "FAILED"
        side = "least" if self.relation == ">=" else "most"
        return f"{outcome:8}at {side} {format_number(self.bound)}"


class Completion(Frozen, frozen=True, omit_defaults=True):
    """One row of generations.jsonl: a prompt and the engine's answer."""

    index: int
    prompt: str | Chat
    prompt_token_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    text: str
    finish_reason: FinishReason
    dropped_tokens: int = 0  # the tokens that truncation cut from the prompt
    reasoning: str | None = None  # under a JSON schema, what came before the JSON; otherwise that is part of `text`
    # These two are set only if they came with the prompt, and not from the settings.
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These two are the row's own, from the prompt file.
    id: Any = None
    expected: Any = None
    # These two are set once the row has been scored.
    answer: str | None = None  # `text` without its reasoning, where that differs from `text`
    scores: dict[str, float] | None = None  # by metric, such as "score.exact"

    @property
    def prompt_input(self) -> PromptInput:
        """Returns the prompt as it was given, with its own system prompt and template arguments."""
        return make_prompt_input(self.prompt, self.system, self.chat_template_kwargs)


class RecordedPrompt(PromptRow, frozen=True, omit_defaults=True):
    """One row of prompts.jsonl: a prompt, and the fields of its Label."""

    id: Any = None
    expected: Any = None
    columns: dict[str, Any] = field(default_factory=dict)


class GitState(Frozen, frozen=True):
    """A working folder's commit, and whether it had uncommitted changes."""

    commit: str
    dirty: bool

    def __str__(self) -> str:
        short_commit = self.commit[:10]
        return f"{short_commit}-dirty" if self.dirty else short_commit


class RunResult(Frozen, frozen=True, omit_defaults=True):
    """The content of result.json: how a run ended, what it measured, and on what it ran."""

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
    world_size: int | None = None  # the world size that the ranks saw
    launch_command: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # each rank's host, if this package placed the ranks
    job_id: str | None = None  # the id of the run's Slurm job
    error: str | None = None
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    git: GitState | None = None  # the state of the working folder when the run began
    answers: tuple[KeptAnswer, ...] = ()  # with these, this file and plan.json are a complete baseline
    # The plan's forecast, which later plans compare with `metrics` to calibrate theirs.
    forecast: Forecast | None = None


class RunRequest(Frozen, frozen=True):
    """request.json: what a run was asked to do. With prompts.jsonl, it is enough to repeat or resume the run."""

    format_version: int
    command: tuple[str, ...]
    until: Stage
    settings: dict[str, Any]  # every setting by its dotted key, with each `auto` resolved
    stated: tuple[str, ...]  # the keys that the user gave
    automatic: tuple[str, ...]  # the keys that were `auto`
    prompts: str | None = None  # a digest of the prompts in prompts.jsonl
    labels: str | None = None  # a digest of their ids and labels, if they have any


class JobRecord(Frozen, frozen=True):
    """job.json: the Slurm job that was last submitted for a run."""

    format_version: int
    job_id: str
