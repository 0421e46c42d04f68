"""The CPU backend. It takes any model and layout. Weights are stored as declared, and all arithmetic is float32."""

from importlib.metadata import version

import numpy as np
from msgspec.structs import replace

from pipeline.backends import Backend, BuildContext, Stack
from pipeline.backends.onnxruntime.memory import forecast, holding
from pipeline.backends.onnxruntime.speed import step_profile
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.quant import QuantizedMatrix, quantize, quantize_fp8
from pipeline.runtime.contiguous.step import SlotExecutor
from pipeline.runtime.rank import Loading
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array, Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.spec.step_profile import StepProfile


def quantized(weight: Array, bits: int, how: Quantization, _: Dtype) -> QuantizedMatrix:
    if how.weights == "fp8":
        return quantize_fp8(weight, np.float32)
    search = how.searches(bits)
    return quantize(weight, bits, how.group_size, grid="offset" if search else "signed", search=search)


class OnnxRuntime(Backend):
    on_gpu = False
    auto_order = 1
    probe = f"{__name__}.probe:probe"
    quantizer = staticmethod(quantized)
    forecast = staticmethod(forecast)
    holding = staticmethod(holding)

    def activations(self, engine: EngineSpec) -> str:
        return "int8" if holding(engine) else engine.checkpoint.dtype

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        return step_profile(engine)

    def widened_dtype(self, engine: EngineSpec) -> str:
        return "float32"

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        return replace(engine, versions={**self.versions, "onnxruntime": version("onnxruntime")})

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        findings.notes += config.idle("on a CPU", "launch.devices", "hardware.count")
        if engine.quantization and engine.precision == "fp8":
            findings.notes.append("A CPU rehearses FP8: it rounds as a GPU would, but holds the weights in float32.")
        if (dtype := engine.checkpoint.dtype) != "float32":
            findings.notes.append(f"On a CPU, weights are stored as {dtype} and computed in float32.")

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        from pipeline.backends.onnxruntime.builder import build_engine

        build_engine(engine, context.checkpoint, context.folder, context.progress)

    def executor(self, loading: Loading) -> SlotExecutor:
        from pipeline.backends.onnxruntime.executor import CpuExecutor

        plan, engine, folder, world, sharing = loading
        return CpuExecutor(engine, loading.shard, folder, world, plan.launch.threads, sharing)

    def stack(self, plan: Plan) -> Stack:
        return Stack({"onnxruntime": plan.engine.versions["onnxruntime"]})

    def magnifies_rounding(self, engine: EngineSpec) -> bool:
        """A quantized product rounds its inputs too."""
        return bool(engine.quantization or holding(engine))


BACKEND = OnnxRuntime()
