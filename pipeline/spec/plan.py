"""The Plan: every setting resolved and checked. Stages and ranks read nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

from msgspec import field
from msgspec.structs import replace

from pipeline.errors import Problem, ProblemCollector, Refused, as_problem
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import EvaluationPlan
from pipeline.spec.forecast import Forecast, Sizing
from pipeline.spec.hardware import Device
from pipeline.spec.launch import Launch
from pipeline.spec.model import Shard
from pipeline.spec.work import Generation, Prompt

PLAN_VERSION = 1
SAMPLER_VERSION = 2  # raise it whenever runtime/sampling.py would give a seed other tokens

Stage = Literal["convert", "build", "run", "evaluate"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StagePlan(Frozen, frozen=True):
    """What one stage will do, and why. Convert and build also have their artifact's cache key and folder."""

    action: Literal["build", "reuse", "run", "skip"]
    reason: str = ""
    key: str | None = None
    path: str | None = None
    host_memory: int | None = None  # a forecast in bytes, for a build that needs much host memory


class Memory(Frozen, frozen=True):
    """A forecast of one rank's peak, in bytes."""

    weights: int
    kv_cache: int
    workspace: int
    overhead: int = 0  # the part of the workspace that no builder reports, such as a CUDA context

    @property
    def total(self) -> int:
        """Returns the rank's peak bytes. `overhead` is already part of `workspace`."""
        return self.weights + self.kv_cache + self.workspace


class SizeSummary(Frozen, frozen=True):
    """The whole model's sizes, whatever its layout."""

    parameters: int
    active_parameters: int  # without the experts that a token does not choose
    weight_bytes: int  # in the engine's precision, with scales, and without what a backend pads, widens or copies
    kv_bytes_per_token: int  # over all layers
    windowed_kv_bytes_per_token: int  # the part of that which is needed only while the token is within a window
    state_bytes_per_sequence: int  # of Mamba and linear attention
    is_guess: bool


class RankPlan(Frozen, frozen=True):
    """One rank's share of the model, and a forecast of its memory."""

    shard: Shard
    memory: Memory


class DraftPlan(Frozen, frozen=True):
    """The draft engine of speculative decoding. Its memory is included in that of the Plan's ranks."""

    source: Source
    engine: EngineSpec
    stages: dict[Stage, StagePlan]  # only the convert and build stages
    shares_cache: bool  # the draft is the same model as the main engine, and reads that engine's KV cache


class Speculation(Frozen, frozen=True):
    """How the engine speculates."""

    max_guesses: int  # the most draft tokens for one sequence in a step
    draft: DraftPlan | None = None  # n-grams are used with or without a draft


class Workload(Frozen, frozen=True):
    """A summary of the prompts."""

    origin: str
    count: int
    longest: int | None  # the longest prompt's tokens; None where no tokenizer could measure it
    chat: bool  # a chat template is applied
    date: str | None = None  # the date that the chat template printed


class Obstacle(Frozen, frozen=True):
    """Why a stage cannot execute on this machine. Only a command that reaches the stage is refused."""

    stage: Stage
    problem: str


class Plan(Frozen, frozen=True):
    """All that a command will do, and what is forecast of it."""

    format_version: int
    source: Source
    engine: EngineSpec
    stages: dict[Stage, StagePlan]
    ranks: tuple[RankPlan, ...]
    device: Device
    launch: Launch
    workload: Workload
    generation: Generation
    evaluation: EvaluationPlan
    notes: tuple[str, ...]
    obstacles: tuple[Obstacle, ...]
    output_dir: str
    cache_dir: str
    settings: dict[str, Any]  # every setting by its dotted key, with each `auto` resolved
    commands: dict[str, str] = field(default_factory=dict)  # an outside toolchain's equivalent commands, by purpose
    forecast: Forecast | None = None  # the expected speed, on a GPU whose rates are known or a CPU that was probed
    sizing: Sizing | None = None  # what `parallel=auto` chose
    replicas: int = 1  # copies of the engine, each with `ranks` of its own
    speculation: Speculation | None = None
    prefix_reuse: bool = False
    expects_grammars: bool = False  # grammars are likely, so rank 0 indexes the tokenizer while the engine loads
    needs_whole_answers: bool = False  # an answer that reaches max_new_tokens fails the run
    reasons_before_schema: bool = False  # the model may reason before its JSON; older records never let it
    kv_cache_tokens: int | None = None  # the size of each rank's pool of KV blocks, unless the backend chooses that
    kv_capacity_tokens: int | None = None  # a forecast of the size that the engine will report for a replica's KV cache
    sampler_version: int = 1  # the version of the backend's sampler; records of the first sampler lack it
    sizes: SizeSummary | None = None  # older records lack it
    # These are large, and are left out of the Plan's JSON.
    prompts: tuple[Prompt, ...] = ()
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)

    @property
    def world_size(self) -> int:
        """Returns the number of ranks in one replica."""
        return self.engine.parallel.world_size

    @property
    def total_ranks(self) -> int:
        """Returns the number of ranks over all replicas."""
        return self.world_size * self.replicas

    @property
    def num_jobs(self) -> int:
        """Returns the MPI jobs that the driver starts: one for each replica, unless the engine starts those itself."""
        return 1 if self.launch.worker_per_host else self.replicas

    @property
    def concurrency(self) -> int:
        """Returns the most requests that run at once, over all replicas."""
        return self.engine.limits.max_batch_size * self.replicas

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    @property
    def builds(self) -> list["Plan"]:
        """Returns a Plan for each engine that must be converted and built: this one, and then one for the draft."""
        draft = self.draft
        if not draft:
            return [self]
        stages = self.stages | draft.stages
        return [self, replace(self, source=draft.source, engine=draft.engine, stages=stages, speculation=None)]

    @property
    def checks_speed(self) -> bool:
        """Returns whether any request will be timed."""
        return self.stages["evaluate"].action == "run" and self.evaluation.speed

    @property
    def run_reuses_prefixes(self) -> bool:
        """Returns whether the run stage reuses prefixes. By default, reuse is off when the run itself is timed."""
        evaluation = self.evaluation
        run_is_timed = self.checks_speed and not evaluation.scenario and evaluation.passes == 1
        return self.prefix_reuse and (evaluation.prefix_reuse or not run_is_timed)

    def of_replica(self, number: int) -> "Plan":
        """Returns the Plan whose launch starts only this replica."""
        return replace(self, launch=self.launch.of_replica(number))

    def __repr__(self) -> str:
        actions = ", ".join(f"{name}={stage.action}" for name, stage in self.stages.items())
        return f"Plan({self.source.name!r}, {self.engine.parallel}, {self.engine.limits}, {actions})"


class Findings(ProblemCollector):
    """Collects what planning finds.

    A problem refuses the Plan. An obstacle refuses only a command that reaches its stage. A note refuses nothing.
    A doubt is a problem that another machine may not have: it is shown as a note, and no fix or search leads to it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.doubts: list[Problem] = []
        self.obstacles: list[tuple[Stage, Problem]] = []

    def add_obstacles(self, stage: Stage, *problems: Problem | str) -> None:
        self.obstacles += [(stage, as_problem(problem)) for problem in problems]

    @contextmanager
    def gather_obstacles(self, stage: Stage) -> Iterator[None]:
        """Catches a Refused that the block raises, and adds its problems as obstacles to this stage."""
        try:
            yield
        except Refused as refusal:
            self.add_obstacles(stage, *refusal.details)
