"""ONNX Runtime on any CPU, with any model and layout. Weights are stored as declared, and arithmetic is float32."""

from importlib.metadata import version

from msgspec.structs import replace

from pipeline.backends.base import Backend, BuildContext, Builder, ExecutorRunner
from pipeline.backends.exporter import ContainerRequirements, Exporter
from pipeline.backends.onnxruntime import formats, memory, speed
from pipeline.backends.rules import cpu_notes
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.engine_core import LoadContext
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Shard
from pipeline.spec.plan import Findings, Memory, Plan
from pipeline.spec.step_profile import StepProfile


class OnnxRuntimeBuilder(Builder):
    """Writes each rank's ONNX graph and weights."""

    quantizer = staticmethod(formats.quantize_weight)
    packed_layout = staticmethod(formats.packed_layout)

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        """Writes a folder for each rank, with its weights and the pieces of its graph."""
        from pipeline.backends.onnxruntime.builder import build_engine

        build_engine(engine, context.checkpoint, context.folder, context.report_progress)

    def dequantized_dtype(self, engine: EngineSpec) -> str:
        return "float32"


class OnnxRuntimeRunner(ExecutorRunner):
    """Runs the graph in ONNX Runtime sessions, under our scheduler."""

    cpu_probe = f"{__name__}.probe:probe"

    def open_executor(self, loading: LoadContext) -> SlotExecutor:
        """Returns the executor for one rank, with its sessions open."""
        from pipeline.backends.onnxruntime.executor import CpuExecutor

        threads = loading.plan.launch.threads
        return CpuExecutor(
            loading.engine, loading.shard, loading.folder, loading.world, threads, loading.kv_cache_owner
        )

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        return speed.step_profile(engine)

    def quantizes_activations(self, engine: EngineSpec) -> bool:
        """Returns whether any weights are quantized, since a quantized product rounds its inputs too."""
        return bool(engine.quantization or formats.packed_layout(engine))


class OnnxRuntimeExporter(Exporter):
    """Pins ONNX Runtime to the version that the engine was built for."""

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        return ContainerRequirements({"onnxruntime": plan.engine.versions["onnxruntime"]})


class OnnxRuntimeBackend(Backend):
    """Describes `backend=onnxruntime`."""

    builder: Builder = OnnxRuntimeBuilder()
    runner = OnnxRuntimeRunner()
    exporter = OnnxRuntimeExporter()
    device_types = ("cpu",)
    auto_order = 2

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        return replace(engine, versions={**self.builder.versions, "onnxruntime": version("onnxruntime")})

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard)

    def activation_dtype(self, engine: EngineSpec) -> str:
        return "int8" if formats.packed_layout(engine) else engine.checkpoint.dtype

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds notes on the settings that mean less, or nothing, on a CPU. It refuses nothing."""
        findings.notes += cpu_notes(config, engine)


BACKEND = OnnxRuntimeBackend()
