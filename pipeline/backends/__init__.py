"""What a backend is. Each module or package in this folder is one, and gives it as `BACKEND`.

Callers ask a backend what it can do, never who it is. Importing one is cheap: heavy libraries load when used.
"""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from pipeline.config import Config
from pipeline.config.schema import BACKEND_NAMES, Settings
from pipeline.errors import Problem, Refused, cite
from pipeline.models.kv_cache import KvPool
from pipeline.models.resolve import Model
from pipeline.models.sharding import shards
from pipeline.models.tokenizer import Tokenizer
from pipeline.quant import QuantizedMatrix
from pipeline.quant.packed import PackedLayout
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.rank import EngineCore, Loading, Runtime
from pipeline.runtime.step import PagedExecutor
from pipeline.runtime.world import World
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec, Measured, Quantization, Source
from pipeline.spec.base import Array, Dtype
from pipeline.spec.hardware import CPU, Device
from pipeline.spec.model import Layout, ModelSpec, Shard
from pipeline.spec.plan import SAMPLER_VERSION, Findings, Memory, Plan, RankPlan
from pipeline.spec.step_profile import StepProfile
from pipeline.spec.work import GenerateRequest, Generation, Sink
from pipeline.store.cache import DamagedArtifact, read_manifest
from pipeline.store.files import absolute
from pipeline.text import Section

Quantizer = Callable[
    [Array, int, Quantization, Dtype], QuantizedMatrix
]  # of a matrix, its bits, and the checkpoint's type


@dataclass(frozen=True)
class BuildContext:
    """Where and how a build happens. Nothing here may change what the engine computes."""

    checkpoint: Path
    folder: Path  # to be filled
    cache_dir: Path
    devices: tuple[int, ...]  # the GPUs that may be used; empty counts from 0
    doing: Callable[[str], None]
    progress: Callable[[int, int], None]

    def new_log(self, name: str) -> Path:
        """Outside `folder`, which a failed build loses."""
        log = self.cache_dir / "logs" / f"{name}.log"
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        return log


class ExportedModel(NamedTuple):
    """The settings with which our server finds the model of an export that holds no engine."""

    paths: Mapping[str, str]  # within the export
    settings: Mapping[str, Any]  # in place of the Plan's


class Script(NamedTuple):
    """What starts an export, and what its machine must have."""

    name: str
    needs: tuple[str, ...]
    model: ExportedModel | None = None


class Stack(NamedTuple):
    """What a container needs to run an engine."""

    tied: Mapping[str, str]  # the versions that it was built with, by the package's canonical name
    extras: tuple[str, ...] = ()  # of this package
    image: str | None = None  # a base that has those versions, where pip cannot install them
    triton_release: str | None = None  # the YY.MM of a Triton image that has them, if one is known
    compiles_kernels: bool = False  # with Triton, when it loads, so it needs a folder to keep them in
    needs_c_compiler: bool = False  # for Triton's own launcher


class Toolchain(Protocol):
    """Another project's tools, which take over from an export on a machine that lacks this package."""

    def commands(self, engine: EngineSpec, source: Source, settings: Settings) -> dict[str, str]:
        """By the name that a plan shows."""

    def check_export(self, config: Config) -> list[str]:
        """Refuses what cannot be exported. Returns a note for each setting that the export cannot carry."""

    def export(self, plan: Plan, folder: Path) -> Script: ...


class Tensor(NamedTuple):
    """An input or output of a Triton model."""

    name: str
    type: str
    dims: tuple[int, ...] = (1,)


class Submitter(Protocol):
    def submit(self, request: GenerateRequest, sink: Sink) -> int: ...

    def cancel(self, ticket: int) -> None: ...


class TritonBackend(NamedTuple):
    """One with which Triton loads the engine itself, with a server for each rank."""

    name: str
    image: str  # NVIDIA's, that has it
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    parameters: Callable[[Plan, str], Mapping[str, object]]  # of the Plan, and the path of the engine
    needs: Callable[[Plan], tuple[str, ...]]
    client: Callable[[EngineSpec, Tokenizer, Any, str], Submitter]  # also of Triton's module, and the model's name


class ForeignArtifact(Protocol):
    """An engine or checkpoint that another tool made, and so has no manifest."""

    def describe(self, config: Config, findings: Findings) -> tuple[EngineSpec, Model]: ...

    def facts(self) -> dict[str, Any]: ...

    def section(self) -> Section: ...


class Backend(ABC):
    on_gpu = True  # the kind of device that it is for. Where one plan computes is `Plan.device`
    also_on_cpu = False  # a GPU backend that `hardware=cpu` moves to the CPU
    auto_order: int | None = None  # `backend=auto` takes the lowest that can run, among those for the kind of device
    builds = True  # or it reads the published folder, quantized or not
    tied_to_gpu = False  # a plan must know the GPU, and the engine may need that very model
    starts_ranks = False  # we start one process, and the backend starts the ranks
    stepped = True  # our scheduler drives its `executor`, and so it speculates and reuses prefixes; or it has a `load`
    needs_open_mpi = False
    paged = False  # its KV cache is a pool of blocks, which needs room for only one request
    probe: str | None = None  # on a CPU, the function that times its kernels, as module:name
    gives_logprobs = True
    follows_grammars = True  # llguidance's, and so JSON schemas and required tool calls
    fixed_beams = False  # every request must have as many beams as the engine
    oldest_sm = 0  # the oldest GPU that it runs on, where an engine is not tied to one
    usual_gpu_batch = 8  # what limits.max_batch_size=auto is on a GPU, if that fits and no load asks for more
    int4_sm = 0  # the oldest GPU that it has int4 for
    fp8_cache_sm: int | None = None  # likewise for an FP8 KV cache, if it has one
    builder_version = 1  # raise it whenever the same inputs would give another engine
    reads: tuple[str, ...] = ()  # its keys in the `backend` section
    quantizer: Quantizer | None = None  # where the rounding is ours, so that the reference's can be the same
    toolchain: Toolchain | None = None
    triton: TritonBackend | None = None

    @property
    def name(self) -> str:
        return type(self).__module__.removeprefix(f"{__name__}.").partition(".")[0]

    @property
    def versions(self) -> dict[str, str]:
        """An engine that has a higher one is refused."""
        return {"format": "1", "builder": str(self.builder_version)}

    @property
    def sampler_version(self) -> int:
        """Returns what a Plan records. A backend that is not stepped samples by itself, so ours does not count."""
        return SAMPLER_VERSION if self.stepped else 1

    def computes_on_gpu(self, hardware: str) -> bool:
        """Returns whether it takes a GPU, given `hardware.name`."""
        return self.on_gpu and not (self.also_on_cpu and hardware == CPU)

    @abstractmethod
    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Adds the versions of the format, builder and tools, and all else that belongs in the cache key."""

    @abstractmethod
    def forecast(self, engine: EngineSpec, shard: Shard) -> Memory: ...

    def forecast_on(self, device: Device, engine: EngineSpec, shard: Shard) -> Memory:
        """Returns a rank's peak memory. Only a backend that runs on both kinds of device needs more than `forecast`."""
        return self.forecast(engine, shard)

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        """Returns how its steps spend their time, for the speed forecast."""
        return StepProfile()

    def kv_pool(self, engine: EngineSpec) -> KvPool | None:
        """Returns the sizes that its KV cache can have, if it is `paged`."""
        return None

    def is_installed_for(self, sm: int | None) -> bool:
        """Returns whether `backend=auto` may take it for a GPU of this architecture, which need not be here."""
        return sm is None or sm >= self.oldest_sm

    def loads(self, model: Model) -> bool:
        """Of a backend that builds nothing: whether it knows the model's architecture and quantization."""
        return False

    def holding(self, engine: EngineSpec) -> PackedLayout | None:
        """How it keeps the levels of a model that was published quantized. None is that it widens them."""
        return None

    def leaner_batch(self, engine: EngineSpec) -> int | None:
        """A larger batch that is built another way, and so may take less memory than the one before it."""
        return None

    def held_precision(self, engine: EngineSpec) -> str:
        """The type that the layers' weights are in, on the device."""
        if not (self.builds and engine.checkpoint.packing):
            return engine.precision
        if not (held := self.holding(engine)):
            return engine.checkpoint.dtype
        return "int8" if engine.precision == "mxfp4" and held.bits == 8 else engine.precision

    def widened_dtype(self, engine: EngineSpec) -> str:
        """Returns the type that it holds a publisher's levels in, where it has no kernel for them."""
        return engine.checkpoint.dtype

    def activations(self, engine: EngineSpec) -> str:
        """The type that they are rounded to, where they meet a publisher's levels."""
        return engine.checkpoint.dtype

    def build(self, engine: EngineSpec, context: BuildContext) -> Sequence[Measured] | None:
        raise NotImplementedError(f"{self.name} builds nothing")

    def links_checkpoint(self, engine: EngineSpec) -> bool:
        """Returns whether the engine's files are hard links to the checkpoint's, and so take no more disk."""
        return False

    def build_memory(self, engine: EngineSpec) -> int | None:
        """A forecast of the host memory that building one rank takes, where that is much."""
        return None

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        loading = Loading(plan, plan.engine, folder, world)
        return EngineCore(self.executor, loading, strict=self.magnifies_rounding(plan.engine))

    def executor(self, loading: Loading) -> SlotExecutor | PagedExecutor:
        raise NotImplementedError(f"{self.name} has a scheduler of its own")

    def magnifies_rounding(self, engine: EngineSpec) -> bool:
        """Whether a difference in the last bit of its attention is likely to change a token."""
        return False

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:  # noqa: B027
        """Its own rules. Called for an engine that was given, too."""

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        most_tp, what = min((model.num_heads, "attention heads"), (model.intermediate_size, "MLP channels"))
        for key, most, of in (("parallel.tp", most_tp, what), ("parallel.pp", model.num_layers, "layers")):
            if config.values[key] > most:
                findings.add(config.problem(key, f"exceeds the model's {most} {of}", {key: most}, limit=most))

    def generation_problems(self, generation: Generation, max_beam_width: int) -> Iterable[Problem]:
        """With settings that a generation loop of the backend's own does not have."""
        return ()

    def sampler_problems(self, generation: Generation, engine: EngineSpec) -> Iterable[Problem]:
        """Returns a problem for each setting that this engine's sampler would ignore, given its options."""
        return ()

    def download(self, plan: Plan, doing: Callable[[str], None]) -> None:  # noqa: B027
        """Fetches the published files that its ranks will read. The driver calls this before it starts them."""

    def missing(self, devices: tuple[int, ...] = ()) -> Sequence[Problem]:
        """Returns what this machine lacks, other than a GPU, to run on these `launch.devices`."""
        return ()

    def stack(self, plan: Plan) -> Stack:
        return Stack({})

    def read_foreign(self, folder: Path, file: str) -> ForeignArtifact | None:
        return None

    def details(self, engine: EngineSpec) -> dict[str, str]:
        """What `inspect` shows of it, beyond what every engine has."""
        return {}

    def ranks(self, engine: EngineSpec, device: Device) -> tuple[RankPlan, ...]:
        held = shards(engine.model, engine.parallel)
        return tuple(RankPlan(shard, self.forecast_on(device, engine, shard)) for shard in held)

    def fixed_settings(self, engine: EngineSpec) -> dict[str, Any]:
        """The settings that an engine fixes, by dotted key."""
        fixed: dict[str, Any] = {
            "backend.name": engine.backend,
            "model.weights": "random" if engine.checkpoint.weights == RANDOM_WEIGHTS else "pretrained",
            "dtype.compute": engine.checkpoint.dtype,
            "dtype.weights": "auto",
            "dtype.kv_cache": engine.kv_cache,
        }
        for group, values in (("parallel", engine.parallel), ("limits", engine.limits), ("dtype", engine.quantization)):
            fixed |= {f"{group}.{name}": value for name, value in (msgspec.to_builtins(values) or {}).items()}
        return fixed

    def rebuild_advice(self, config: Config, engine: EngineSpec) -> str:
        """How to build the engine that was given again, for another GPU or library."""
        try:
            source = read_manifest(absolute(config.settings.engine or "")).source
        except DamagedArtifact:  # another tool's engine
            return "Drop engine= to build a new one"
        settings = {key: v for key, v in config.values.items() if key.startswith("hardware.") and config.stated(key)}
        settings |= {"model.source": source.name, "model.revision": source.revision, "model.adapter": source.adapter}
        words = [
            cite(key, value) for key, value in (settings | self.fixed_settings(engine)).items() if value is not None
        ]
        return f"Build it again with `{shlex.join(['pipeline', 'build', *words])}`"


def backend(name: str) -> Backend:
    if name not in BACKEND_NAMES:
        raise Refused(f"The engine is for the backend {name}, which this release does not have. Upgrade it.")
    found: Backend = import_module(f"{__name__}.{name}").BACKEND
    return found


def all_backends() -> Iterator[Backend]:
    return map(backend, BACKEND_NAMES)


def readers_of(model: Model) -> list[Backend]:
    """Those that would load its published folder as it is, on some hardware."""
    return [each for each in all_backends() if each.loads(model)]


def auto_backends(*, on_gpu: bool) -> list[Backend]:
    """Returns those that `backend=auto` chooses among, the preferred one first."""
    candidates = [each for each in all_backends() if each.auto_order and each.on_gpu == on_gpu]
    return sorted(candidates, key=lambda each: each.auto_order or 0)


def installed_for(candidates: list[Backend], sm: int | None) -> list[Backend]:
    """Returns those that are installed for the GPU. If none is, it returns all, whose rules say what is lacking."""
    return [each for each in candidates if each.is_installed_for(sm)] or candidates


def default_backend(*, on_gpu: bool, sm: int | None = None) -> Backend:
    return installed_for(auto_backends(on_gpu=on_gpu), sm)[0]


def read_foreign(folder: Path, file: str = "config.json") -> ForeignArtifact | None:
    return next(filter(None, (each.read_foreign(folder, file) for each in all_backends())), None)


def overflows_float16(model: ModelSpec) -> bool:
    """Returns whether its activations pass float16's range, which gives empty or wrong text. The list is vLLM's."""
    return model.family in ("gemma2", "gemma3", "gemma3_text", "glm4")


def launched(engine: EngineSpec) -> Layout:
    """The processes that we start."""
    return Layout() if backend(engine.backend).starts_ranks else engine.parallel
