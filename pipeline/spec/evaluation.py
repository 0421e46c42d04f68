"""The checks that a Plan will make. Each check has a part of its own, and all are stored in plan.json."""

from typing import Any, Literal

from msgspec import field

from pipeline.spec.base import Dtype, Frozen
from pipeline.text import shorten

_MAX_ID_CHARS = 40

# For each planned check, everything but the engine that its figures depend on. Two runs can be compared on a check
# only if its conditions are equal.
Conditions = dict[str, dict[str, str]]


class ParityPlan(Frozen, frozen=True):
    """How the engine's logits are compared with those of transformers, the reference, and the bounds to meet."""

    max_prompts: int  # only this many of the run's first prompts are compared
    max_tokens: int  # only this many of each answer's first tokens are compared
    min_top1_agreement: float
    max_kl: float
    max_logit_error: float | None
    max_rounded_kl: float | None  # the KL bound against a reference quantized alike; None skips that comparison
    reference_dtype: Dtype
    reference_memory: int  # the bytes of host memory that the reference needs
    reference_by_layer: bool = False  # the whole model does not fit, so one layer is loaded at a time
    reference_gpu: int | None = None  # the GPU that the reference computes on; None is the CPU
    top_logprobs: int = 0  # how many top logprobs are compared at each position; 0 compares all the logits
    reference_class: str | None = None  # transformers' class, for a model that is not loaded as one of our families
    transformers_unpacks: bool = False  # the weights are quantized in a way that only transformers itself reads


class PerplexityPlan(Frozen, frozen=True):
    """The text whose perplexity is measured, and the sliding window, in tokens, that scores it."""

    file: str
    digest: str
    window: int
    stride: int


class TasksPlan(Frozen, frozen=True):
    """The lm-eval tasks to run."""

    names: tuple[str, ...]  # lm-eval's own names, names defined in `folders`, or the paths of task files
    folders: tuple[str, ...]
    packaged: bool  # whether any task is one of lm-eval's own, whose index takes seconds to read
    digest: str  # a digest of the names, the task files and their data
    limit: int | None
    num_fewshot: int | None
    window: int
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each other thing that decides the scores
    chat: Literal["auto"] | bool = False  # `evaluate.task_chat`, which is False here if no task uses the template
    chat_tasks: tuple[str, ...] = ()  # the tasks that use the chat template, with groups and tags expanded


class ScoresPlan(Frozen, frozen=True):
    """How the run's own answers are scored against the labels of its prompts."""

    scorers: tuple[str, ...]  # as in `evaluate.scorers`, with absolute paths
    metrics: tuple[str, ...]  # the name of each scorer's metric, in the same order, such as "score.exact"
    num_rows: int
    json_fields: dict[str, str] = field(default_factory=dict)  # the metric of each field that `json` scores
    lists_are_answers: bool = False  # every label is a list, so `json` takes a list as one answer and not as several
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each file of the user's scorers


class ScoredRow(Frozen, frozen=True, omit_defaults=True):
    """One labelled row's answer and scores."""

    key: str  # the same in any run for the same prompt and label; a row that repeats another has a key of its own
    index: int  # the row's position in its own run, from 0
    expected: str  # the label as text
    answer: str  # the text that was scored, which has no reasoning
    scores: dict[str, float]  # by metric, such as "score.exact"; 1 is right and 0 is wrong
    id: Any = None
    is_cut: bool = False  # `generation.max_new_tokens` ended the answer

    @property
    def name(self) -> str:
        """Returns the row's name in a message, such as "prompt 3 (id a7)"."""
        return row_name(self.index, self.id)


def row_name(index: int, row_id: object) -> str:
    """Returns how a message names the row at this position: by its number, and by its id if it has one."""
    if row_id is None:
        return f"prompt {index + 1:,}"
    return f"prompt {index + 1:,} (id {shorten(str(row_id), _MAX_ID_CHARS)})"


class Scenario(Frozen, frozen=True):
    """A synthetic load of fixed lengths. It has either a concurrency or an arrival rate."""

    input_len: int
    output_len: int
    requests: int
    concurrency: int | None
    arrival_rate: float | None  # requests a second
    warmup: int  # requests that are sent first and not timed


class KeptAnswer(Frozen, frozen=True, omit_defaults=True):
    """Enough of an answer to tell whether a later run gives the same one, and to show the change if it does not."""

    prompt: str  # a digest of the prompt
    tokens: str  # a digest of the answer's token ids
    text: str  # the start of the answer
    prompt_tokens: str = (
        ""  # a digest of the prompt's token ids, which tells one template or system prompt from another
    )
    scored: ScoredRow | None = None  # with only the start of its label and its answer


class BaselinePlan(Frozen, frozen=True):
    """An earlier run's figures and answers, and how far this run's may be from them.

    They are copied while planning, so it does not matter what then happens to that run or to `outputs/latest`.
    """

    path: str
    metrics: dict[str, float]
    tolerance: float | None  # None gives each metric its own default
    tolerances: dict[str, float]  # the tolerances of single metrics, by name
    answers: tuple[KeptAnswer, ...] = ()  # the baseline's answers to the prompts that both runs have
    max_changed_answers: float | None = None  # the share that may change; None where other metrics judge the change
    changes: tuple[str, ...] = ()  # the differences between the runs that only their answers can judge
    row_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # its scores, by `ScoredRow.key`


class EvaluationPlan(Frozen, frozen=True):
    """The checks that a run will make, and those that it must skip."""

    parity: ParityPlan | None = None
    speed: bool = False
    skipped: dict[str, str] = field(default_factory=dict)  # checks that cannot run, with the reason
    passes: int = 1  # how many times speed is measured
    scenario: Scenario | None = None  # without a scenario, speed is measured on the run's own prompts
    prefix_reuse: bool = False  # whether timed requests may reuse cached prefixes
    perplexity: PerplexityPlan | None = None
    tasks: TasksPlan | None = None
    baseline: BaselinePlan | None = None
    conditions: Conditions = field(default_factory=dict)
    scores: ScoresPlan | None = None
