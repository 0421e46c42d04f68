"""What a backend is: a small description, with a builder (optional), a runner and an exporter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pipeline.backends.exporter import Exporter
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.kv_cache import KvPool, kv_bytes_per_token
from pipeline.models.resolve import Model
from pipeline.quant import QuantizedMatrix
from pipeline.quant.packed import PackedLayout
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.engine_core import EngineCore, LoadContext, Runtime
from pipeline.runtime.step import PagedExecutor
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec, MeasuredMemory, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.model import Layout, ModelSpec, Shard
from pipeline.spec.plan import SAMPLER_VERSION, Findings, Memory, Plan
from pipeline.spec.step_profile import StepProfile
from pipeline.spec.work import Generation
from pipeline.text import Section

# Takes a matrix, the bits to round it to, the quantization settings and the checkpoint's dtype.
Quantizer = Callable[[Array, int, Quantization, Dtype], QuantizedMatrix]


@dataclass(frozen=True)
class BuildContext:
    """Where and how a build happens. Nothing here may change what the engine computes."""

    checkpoint: Path
    folder: Path  # the builder writes the engine here
    cache_dir: Path
    devices: tuple[int, ...]  # the GPUs that the builder may use; empty means those from 0 upwards
    report_status: Callable[[str], None]
    report_progress: Callable[[int, int], None]  # takes the steps that are done, and their total

    def new_log(self, name: str) -> Path:
        """Returns the path for a log file, having deleted any earlier log of that name.

        The path is outside `folder`, since that is deleted if the build fails.
        """
        log = self.cache_dir / "logs" / f"{name}.log"
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        return log


class ForeignArtifact(Protocol):
    """An engine or checkpoint that another tool made, and that therefore has no manifest."""

    def describe(self, config: Config, findings: Findings) -> tuple[EngineSpec, Model]:
        """Returns the specs of the engine and its model. Raises Refused if the artifact cannot generate text."""

    def facts(self) -> dict[str, Any]:
        """Returns what `pipeline inspect --json` prints."""

    def section(self) -> Section:
        """Returns what `pipeline inspect` prints."""


class Builder(ABC):
    """Turns our checkpoint into an engine."""

    version = 1  # raise it whenever the same inputs would give another engine
    quantizer: Quantizer | None = None  # our rounding of the weights, if any, which the reference repeats
    narrows_floats = False  # a float32 matrix is stored in 16 bits wherever that loses nothing

    @property
    def versions(self) -> dict[str, str]:
        """Returns the versions of the format and the builder, for the cache key. Engines of later ones are refused."""
        return {"format": "1", "builder": str(self.version)}

    @abstractmethod
    def build(self, engine: EngineSpec, context: BuildContext) -> Sequence[MeasuredMemory] | None:
        """Writes the engine into `context.folder`. Returns each rank's measured sizes, if the builder has any."""

    def packed_layout(self, engine: EngineSpec) -> PackedLayout | None:
        """Returns how the engine stores weights that were published quantized, or None if it dequantizes them."""
        return None

    def dequantized_dtype(self, engine: EngineSpec) -> str:
        """Returns the dtype in which the engine stores quantized weights that it has no kernel for."""
        return engine.checkpoint.dtype

    def stored_float_dtype(self, engine: EngineSpec, folder: Path) -> Dtype | None:
        """Returns the `lossless_dtype` of the engine that was built in this folder, if the builder `narrows_floats`."""
        return None

    def min_dense_moe_batch(self, engine: EngineSpec) -> int | None:
        """Returns the batch size from which every token runs through every expert, which can take less memory.

        Returns None if no larger batch than the engine's would save memory that way.
        """
        return None

    def links_checkpoint(self, engine: EngineSpec) -> bool:
        """Returns whether the engine's files are hard links to the checkpoint's, and so take no more disk."""
        return False

    def host_memory_bytes(self, engine: EngineSpec) -> int | None:
        """Returns an estimate of the host memory that building one rank takes, or None if it is small."""
        return None

    def fixed_settings(self, engine: EngineSpec) -> dict[str, Any]:
        """Returns the settings of the `backend` section that a built engine fixes, by dotted key."""
        return {}

    def details(self, engine: EngineSpec) -> dict[str, str]:
        """Returns the extra lines that `pipeline inspect` shows for this backend's engines, by label."""
        return {}

    def read_foreign(self, folder: Path, file: str) -> ForeignArtifact | None:
        """Returns the artifact that another tool left in the folder, or None if `file` does not describe one."""
        return None


class FolderBuilder(ABC):
    """Writes a Hugging Face folder, for a backend that otherwise loads the published one.

    It runs only to quantize the weights or to merge an adapter, and reads the published folder, with no checkpoint.
    """

    versions: dict[str, str]  # as `Builder.versions`

    @abstractmethod
    def describe(self, engine: EngineSpec, model: Model, config: Config) -> EngineSpec:
        """Returns the spec with its `folder`, and the quantization that the folder will have."""

    @abstractmethod
    def check(self, config: Config, model: Model, engine: EngineSpec, device: Device, findings: Findings) -> None:
        """Adds the problems, obstacles and notes about writing the folder, and about running it on the device."""

    @abstractmethod
    def build(self, plan: Plan, context: BuildContext) -> None:
        """Writes the folder's files into `context.folder`."""

    @abstractmethod
    def rounded(self, engine: EngineSpec, module: str, weight: Array) -> Array:
        """Returns the values that a module's [out, in] matrix has in the folder, by transformers' name for it."""


class Runner(ABC):
    """Loads an engine in a rank. Subclass `ExecutorRunner` or `external.ExternalRunner`."""

    uses_our_scheduler: bool
    reuses_prefixes: bool
    speculation_methods: tuple[str, ...]  # the values of `speculate` that work, other than `off`
    sampler_version: int  # a Plan records this, since another sampler gives other tokens
    supports_logprobs: bool
    supports_grammars: bool  # JSON schemas and required tool calls need llguidance's grammars
    reasons_before_schema = True  # the backend is served by our server, where a schema applies after any reasoning
    max_top_logprobs: int | None = None  # set if scoring gives no logits, but only so many of the top logprobs
    kernel_packages: tuple[str, ...] = ()  # the packages that decide how it rounds, other than `EngineSpec.versions`
    has_fixed_beam_width = False  # every request must have as many beams as the engine
    starts_ranks = False  # we start one process, and the engine starts its own ranks
    starts_replicas = False  # the engine also starts its own replicas, so we start one process on each host
    supports_ep = False
    needs_open_mpi = False
    is_batch_invariant = False  # a sequence's logits never depend on the rest of its step, so speculation is exact
    kv_pool: Callable[[EngineSpec], KvPool] | None = None  # gives the sizes that a paged KV cache can have
    cpu_probe: str | None = None  # the function that times the backend's CPU kernels, as module:name

    @property
    def is_paged(self) -> bool:
        """Returns whether the KV cache is a pool of blocks, which needs room for only one request."""
        return self.kv_pool is not None

    @property
    def spans_hosts(self) -> bool:
        """Returns whether the ranks can be on several hosts."""
        return self.starts_replicas or not self.starts_ranks

    def host_sizes(self, model: ModelSpec, layout: Layout, replicas: int) -> Sequence[int]:
        """Returns every number of ranks that the fullest host can have, the best first."""
        num_ranks = layout.world_size * replicas
        return range(num_ranks, 0, -1) if self.spans_hosts else [num_ranks]

    def ranks_per_host(self, model: ModelSpec, layout: Layout, replicas: int, capacity: int) -> int | None:
        """Returns the ranks on the fullest host if each holds `capacity`, or None if the backend cannot start them."""
        return next((size for size in self.host_sizes(model, layout, replicas) if size <= capacity), None)

    def kv_bytes_per_token(self, engine: EngineSpec, shard: Shard) -> int:
        """Returns the bytes that one token takes in a rank's paged KV cache."""
        return kv_bytes_per_token(engine, shard)

    def kv_capacity_tokens(self, plan: Plan) -> int | None:
        """Returns a forecast of the tokens that the engine will report for a replica's KV cache, if it reports any."""
        return None

    def sequences_in_cache(
        self, engine: EngineSpec, device: Device, pool_tokens: int | None, length: int
    ) -> float | None:
        """Returns how many sequences of this length the KV cache holds, or None if the forecast's own rule applies.

        `pool_tokens` is the cache's size, unless the engine chooses that.
        """
        return None

    @abstractmethod
    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        """Returns this rank's share of the engine in `folder`, ready for requests."""

    def prepare(  # noqa: B027
        self, plan: Plan, report_status: Callable[[str], None], report_progress: Callable[[int, int], None]
    ) -> None:
        """Fetches or compiles what the ranks will load. The driver calls this before it starts them."""

    def shared_files(self, plan: Plan) -> dict[Path, str]:
        """Returns a name for messages, by path, for each file beyond the built engine that every host must read."""
        return {}

    def prepare_probe(self) -> None:  # noqa: B027
        """Compiles what `cpu_probe` will time, and logs that. The probe itself would do it unseen."""

    def loads_published(self, model: Model) -> bool:
        """Returns whether the backend loads the model's published folder unchanged, with no conversion or build."""
        return False

    def published_options(self, model: Model) -> dict[str, Any]:
        """Returns the `EngineSpec.options` that record how the model was published, if it is loaded as it is."""
        return {}

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        """Returns how a step spends its time, for the speed forecast."""
        return StepProfile()

    def quantizes_activations(self, engine: EngineSpec) -> bool:
        """Returns whether activations are rounded to 8 bits, so that a tiny numerical change can change a token."""
        return False

    def generation_problems(self, generation: Generation, max_beam_width: int) -> Iterable[Problem]:
        """Returns a problem for each generation setting that the engine's own decoding loop does not support."""
        return ()

    def sampler_problems(self, generation: Generation, engine: EngineSpec) -> Iterable[Problem]:
        """Returns a problem for each generation setting that this engine's sampler would ignore."""
        return ()


class ExecutorRunner(Runner):
    """Runs our scheduler and sampler over the backend's executor, which only has to do forward steps."""

    uses_our_scheduler = True
    reuses_prefixes = True
    speculation_methods = ("ngram", "self", "draft")
    sampler_version = SAMPLER_VERSION
    supports_logprobs = True
    supports_grammars = True

    @abstractmethod
    def open_executor(self, loading: LoadContext) -> SlotExecutor | PagedExecutor:
        """Returns the executor for one rank of an engine, or of its draft."""

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        """Returns our scheduler, over this rank's executor."""
        loading = LoadContext(plan, plan.engine, folder, world)
        return EngineCore(self.open_executor, loading, strict=self.quantizes_activations(plan.engine))


@dataclass(frozen=True)
class GpuSupport:
    """Which GPUs a backend runs on. An `sm` is a compute capability, such as 90 for an H100."""

    min_sm: int = 0  # unused where the engine is tied to a GPU
    int4_min_sm: int = 0
    fp8_kv_cache_min_sm: int | None = None  # None: the backend has no FP8 KV cache
    engine_is_tied: bool = False  # an engine is built for one kind of GPU, so a plan must know which
    default_batch_size: int = 8  # what limits.max_batch_size=auto gives, if it fits and no load asks for more


class Backend(ABC):
    """Describes a backend to the planner, and holds its three roles."""

    builder: Builder | None = None  # None: the runner loads the published folder, quantized or not
    folder_builder: FolderBuilder | None = None  # for a backend with no builder; see `EngineSpec.folder`
    runner: Runner
    exporter = Exporter()

    # A backend that has both types takes a GPU unless `hardware=cpu` or `defaults_to_cpu`. See `Plan.device`.
    device_types: tuple[Literal["gpu", "cpu"], ...]
    gpu = GpuSupport()
    auto_order: int | None = None  # `backend=auto` prefers the lowest for a type of device, and never takes None
    keeps_published_dtype = False  # the engine computes in the dtype of config.json, whatever `dtype.compute` says
    setting_names: tuple[str, ...] = ()  # the keys that the backend reads in the `backend` section

    @property
    def name(self) -> str:
        """Returns the value of `backend=` that selects this backend, which is the name of its folder."""
        return type(self).__module__.removeprefix(f"{__package__}.").partition(".")[0]

    def uses_gpu(self, hardware_name: str) -> bool:
        """Returns whether the backend computes on a GPU, given `hardware.name`."""
        if hardware_name == CPU and "cpu" in self.device_types:
            return False
        return "gpu" in self.device_types

    def is_fallback_for(self, model: Model, settings: Settings) -> bool:
        """Returns whether `backend=auto` takes this backend for the model, which the converter cannot read."""
        return False

    def defaults_to_cpu(self, settings: Settings) -> bool:
        """Returns whether a backend for both types of device computes on the CPU when `hardware` describes no GPU."""
        return False

    def compute_dtypes(self, config: Config, model: Model, device: Device) -> tuple[Dtype, ...]:
        """Returns the dtypes that the backend can compute this model in, beginning with the one to fall back on."""
        return ("float32", "bfloat16", "float16")

    def recorded_settings(self, settings: Settings) -> dict[str, str]:
        """Returns the backend's settings that a record keeps in another form, such as an absolute path."""
        return {}

    def program_versions(self) -> dict[str, str]:
        """Returns the versions of the installed programs that the backend starts by default, for `pipeline doctor`."""
        return {}

    @abstractmethod
    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the engine's spec with the backend's part of the cache key added, such as versions and options."""

    @abstractmethod
    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        """Returns a forecast of one rank's peak memory."""

    def weight_dtype(self, engine: EngineSpec) -> str:
        """Returns the type that the layers' weights have on the device."""
        if not (self.builder and engine.checkpoint.packing):
            return engine.precision
        layout = self.builder.packed_layout(engine)
        if not layout:
            return engine.checkpoint.dtype
        if engine.precision == "mxfp4" and layout.bits == 8:
            return "int8"
        return engine.precision

    def activation_dtype(self, engine: EngineSpec) -> str:
        """Returns the type of the activations that are multiplied by weights that were published quantized."""
        return engine.checkpoint.dtype

    @abstractmethod
    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds the problems, obstacles and notes that the backend's own rules find.

        The engine may be a draft. `engine_dir` is its folder if the user gave one, and None if it is to be built.
        """

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        """Adds a problem if the model cannot be split as `parallel.tp` and `parallel.pp` ask."""
        max_tp, tp_unit = min((model.num_heads, "attention heads"), (model.intermediate_size, "MLP channels"))
        for key, limit, unit in (("parallel.tp", max_tp, tp_unit), ("parallel.pp", model.num_layers, "layers")):
            if config.values[key] > limit:
                findings.add(config.problem(key, f"exceeds the model's {limit} {unit}", {key: limit}, limit=limit))

    def seq_len_thresholds(self, config: Config, engine: EngineSpec) -> list[int]:
        """Returns the lengths that `max_seq_len` cannot cross without changing how short requests are answered.

        Our scheduler picks LongRoPE's factors for each sequence. Other engines pick them once, by their limit.
        """
        scaling = engine.model.rope.scaling if engine.model.rope else None
        if scaling and scaling.kind == "longrope" and not self.runner.uses_our_scheduler:
            return [scaling.original_positions]
        return []

    def lacks_gpu_to_plan(self, config: Config, engine: EngineSpec, device: Device) -> bool:
        """Returns whether `check_engine` refuses the plan because no GPU is present or named."""
        return False

    def missing(self, devices: tuple[int, ...] = ()) -> Sequence[Problem]:
        """Returns a problem for each thing, other than a GPU, that this machine lacks to run on `launch.devices`."""
        return ()

    def is_installed_for(self, sm: int | None) -> bool:
        """Returns whether `backend=auto` may take this backend for a GPU of this architecture, present or not.

        A backend for the CPU answers for this machine's processor.
        """
        return sm is None or sm >= self.gpu.min_sm
