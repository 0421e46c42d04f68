"""The checks that a Plan will make."""

from msgspec import field

from pipeline.spec.base import Dtype, Frozen

# For each planned check, all that its figures depend on but the engine. Runs compare only where these are equal.
Conditions = dict[str, dict[str, str]]


class ParityPlan(Frozen, frozen=True):
    max_prompts: int
    max_tokens: int
    min_top1_agreement: float
    max_kl: float
    max_logit_error: float | None
    max_rounded_kl: float | None  # from a reference whose weights are quantized alike; None does not ask it
    reference_dtype: Dtype
    reference_memory: int
    reference_by_layer: bool = False  # it loads one layer at a time, since the whole model does not fit
    reference_gpu: int | None = None  # the GPU that it computes on; None is the CPU


class PerplexityPlan(Frozen, frozen=True):
    file: str
    digest: str
    window: int
    stride: int


class TasksPlan(Frozen, frozen=True):
    names: tuple[str, ...]  # lm-eval's own, or those defined in `folders`, or the paths of task files
    folders: tuple[str, ...]
    packaged: bool  # whether any is one of lm-eval's own, whose index takes seconds to read
    digest: str  # of the names, the task files and their data
    limit: int | None
    num_fewshot: int | None
    window: int
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each other thing that decides the scores


class Scenario(Frozen, frozen=True):
    """A made-up load of fixed lengths. It has either a concurrency or an arrival rate."""

    input_len: int
    output_len: int
    requests: int
    concurrency: int | None
    arrival_rate: float | None
    warmup: int


class KeptAnswer(Frozen, frozen=True):
    """Enough of an answer to tell whether a later run gives the same one, and to show it if not."""

    prompt: str  # a digest
    tokens: str  # a digest
    text: str  # its start
    prompt_tokens: str = ""  # a digest, which tells one template or system prompt from another


class BaselinePlan(Frozen, frozen=True):
    """Read while planning, so it does not matter what then happens to the run, or to `outputs/latest`."""

    path: str
    metrics: dict[str, float]
    tolerance: float | None  # None leaves it to the kind of metric
    tolerances: dict[str, float]
    answers: tuple[KeptAnswer, ...] = ()  # to those of this run's prompts that it was asked too
    max_changed_answers: float | None = None  # a share. None where other metrics judge the change
    changes: tuple[str, ...] = ()  # what differs from it that only the answers can judge


class EvaluationPlan(Frozen, frozen=True):
    parity: ParityPlan | None = None
    speed: bool = False
    skipped: dict[str, str] = field(default_factory=dict)  # checks that cannot run, with the reason
    passes: int = 1  # how many times speed is measured
    scenario: Scenario | None = None  # without one, speed is that of the run's own prompts
    prefix_reuse: bool = False  # in what is timed
    perplexity: PerplexityPlan | None = None
    tasks: TasksPlan | None = None
    baseline: BaselinePlan | None = None
    conditions: Conditions = field(default_factory=dict)
