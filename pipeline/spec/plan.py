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
    action: Literal["build", "reuse", "run", "skip"]
    reason: str = ""
    key: str | None = None
    path: str | None = None
    host_memory: int | None = None  # a forecast in bytes, for a build that takes much


class Memory(Frozen, frozen=True):
    """A forecast of one rank's peak, in bytes."""

    weights: int
    kv_cache: int
    workspace: int
    overhead: int = 0  # the part of the workspace that no builder reports, such as a CUDA context

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.workspace


class RankPlan(Frozen, frozen=True):
    shard: Shard
    memory: Memory


class DraftPlan(Frozen, frozen=True):
    """An engine that guesses for another. The memory of the other's ranks includes it."""

    source: Source
    engine: EngineSpec
    stages: dict[Stage, StagePlan]  # convert and build
    shares_cache: bool  # it is the same model, and reads the other's keys and values


class Speculation(Frozen, frozen=True):
    max_guesses: int
    draft: DraftPlan | None = None  # n-grams guess in any case


class Workload(Frozen, frozen=True):
    origin: str
    count: int
    longest: int | None  # in tokens; None where no tokenizer could measure it
    chat: bool
    date: str | None = None  # that the chat template printed


class Obstacle(Frozen, frozen=True):
    """Why a stage cannot execute on this machine. It refuses only a command that reaches the stage."""

    stage: Stage
    problem: str


class Plan(Frozen, frozen=True):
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
    settings: dict[str, Any]  # by dotted key, with each `auto` resolved
    commands: dict[str, str] = field(default_factory=dict)  # those of an outside toolchain, by what they do
    forecast: Forecast | None = None  # of speed, on a GPU whose rates are known or a CPU that was probed
    sizing: Sizing | None = None  # what `parallel=auto` chose
    replicas: int = 1  # copies of the engine, each with `ranks` of its own
    speculation: Speculation | None = None
    prefix_reuse: bool = False
    expects_grammars: bool = False  # so rank 0 indexes the tokenizer for them while it loads
    needs_whole_answers: bool = False  # one that is cut at the length fails the run
    kv_cache_tokens: int | None = None  # the size of each rank's pool of KV blocks, unless the backend chooses that
    sampler_version: int = 1  # the backend's; records of the first sampler lack it
    # Bulk, left out of the Plan's JSON.
    prompts: tuple[Prompt, ...] = ()
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)

    @property
    def world_size(self) -> int:
        """The ranks of one replica."""
        return self.engine.parallel.world_size

    @property
    def total_ranks(self) -> int:
        return self.world_size * self.replicas

    @property
    def concurrency(self) -> int:
        """The requests that run at once."""
        return self.engine.limits.max_batch_size * self.replicas

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    @property
    def builds(self) -> list["Plan"]:
        """For each engine that it needs, a Plan that converts and builds that one."""
        if not (draft := self.draft):
            return [self]
        stages = self.stages | draft.stages
        return [self, replace(self, source=draft.source, engine=draft.engine, stages=stages, speculation=None)]

    @property
    def run_reuses_prefixes(self) -> bool:
        """Not if the run is itself the one pass that is timed."""
        checks = self.evaluation
        timed = self.stages["evaluate"].action == "run" and checks.speed and not checks.scenario and checks.passes == 1
        return self.prefix_reuse and (checks.prefix_reuse or not timed)

    def of_replica(self, number: int) -> "Plan":
        return replace(self, launch=self.launch.of_replica(number))

    def __repr__(self) -> str:
        actions = ", ".join(f"{name}={stage.action}" for name, stage in self.stages.items())
        return f"Plan({self.source.name!r}, {self.engine.parallel}, {self.engine.limits}, {actions})"


class Findings(ProblemCollector):
    """Problems refuse the Plan. Obstacles refuse only a command that reaches their stage. Notes inform."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.obstacles: list[tuple[Stage, Problem]] = []

    def add_obstacles(self, stage: Stage, *problems: Problem | str) -> None:
        self.obstacles += [(stage, as_problem(problem)) for problem in problems]

    @contextmanager
    def gather_obstacles(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self.add_obstacles(stage, *refusal.details)
