"""TensorRT-LLM's engine flow: `trtllm-build` on our checkpoint, then `ModelRunnerCpp` in every rank."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.backends.base import BuildContext, Builder, ForeignArtifact
from pipeline.backends.exporter import Exporter
from pipeline.backends.rules import split_problem
from pipeline.backends.trtllm import export, rules
from pipeline.backends.trtllm.architectures import GEMMA, WITHOUT_PIPELINE_PARALLELISM
from pipeline.backends.trtllm.builder import build_engine, gpus_per_node
from pipeline.backends.trtllm.config import read_artifact
from pipeline.backends.trtllm.foreign import ForeignTrtllmArtifact
from pipeline.backends.trtllm.options import TrtllmOptions, fuses_attention
from pipeline.backends.trtllm.shared import ONLY_EVEN_SPLITS, TrtllmBackend, TrtllmRunner
from pipeline.backends.trtllm.toolchain import ABSENT, builder_release, missing_runtime
from pipeline.backends.trtllm.triton import TENSORRTLLM, triton_problems
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.runtime.engine_core import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings, Plan
from pipeline.system.host import installed_version


class EngineFlowBuilder(Builder):
    """Runs trtllm-build, and reads the engines that others built with it."""

    version = 2

    def build(self, engine: EngineSpec, context: BuildContext) -> None:
        build_engine(engine, context)

    def fixed_settings(self, engine: EngineSpec) -> dict[str, Any]:
        return {"backend.prompt_logits": engine.max_scored_len != 0}

    def read_foreign(self, folder: Path, file: str) -> ForeignArtifact | None:
        """Returns the TensorRT-LLM engine or checkpoint that `file` describes, if it describes one."""
        artifact = read_artifact(folder, file)
        return ForeignTrtllmArtifact(artifact, folder) if artifact else None


class EngineFlowRunner(TrtllmRunner):
    """Runs `ModelRunnerCpp` in each of our ranks."""

    needs_open_mpi = True

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        """Returns this rank's runtime, with the engine loaded in a `ModelRunnerCpp`."""
        from pipeline.backends.trtllm.runner import ModelRunnerRuntime

        return ModelRunnerRuntime(plan, folder, world)


class EngineFlowExporter(Exporter):
    """Exports a script that builds and runs the engine, or a repository for Triton's `tensorrtllm` backend."""

    standalone = export
    triton = TENSORRTLLM
    container_requirements = staticmethod(export.container_requirements)


class EngineFlowBackend(TrtllmBackend):
    """Describes `backend=trtllm`."""

    builder: Builder = EngineFlowBuilder()
    runner = EngineFlowRunner()
    exporter = EngineFlowExporter()
    setting_names = ("prompt_logits", "options")

    def describe(self, engine: EngineSpec, settings: Settings, device: Device) -> EngineSpec:
        """Returns the spec with the checkpoint layout, versions and flags that trtllm-build will use."""
        checkpoint = replace(
            engine.checkpoint,
            split_embedding=engine.model.family in GEMMA and engine.parallel.tp > 1,
            kv_scales=engine.kv_cache == "fp8",
        )
        tool_versions = {
            "tensorrt_llm": builder_release() or ABSENT,
            "tensorrt": installed_version("tensorrt") or ABSENT,
        }
        flags = rules.valid_flags(settings)
        world_size = engine.parallel.world_size
        options = TrtllmOptions(flags, gpus_per_node(device.ranks or world_size, world_size))

        max_scored_len = None
        if not settings.backend.prompt_logits:
            max_scored_len = 0
        elif not fuses_attention(flags):
            max_scored_len = engine.limits.max_input_len + 1

        return replace(
            engine,
            checkpoint=checkpoint,
            versions=self.builder.versions | tool_versions,
            options=msgspec.to_builtins(options),
            max_scored_len=max_scored_len,
        )

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds what the shared rules find, and then the rules for an engine that is given, or is to be built."""
        super().check_engine(config, engine, device, findings, engine_dir)
        if config.settings.serve.name == "triton":
            findings.add(*triton_problems(config))
        if engine_dir:
            rules.check_given_engine(config, engine, engine_dir, findings)
        else:
            rules.check_new_engine(config, engine, device, findings)

    def missing(self, devices: tuple[int, ...] = ()) -> list[Problem]:
        return missing_runtime() or rules.missing_builder()

    def _pp_problems(self, config: Config, model: ModelSpec) -> list[Problem]:
        """Returns a problem unless the family has pipeline parallelism, and `parallel.pp` divides the layers."""
        pp = config.settings.parallel.layout.pp
        if pp > 1 and model.family in WITHOUT_PIPELINE_PARALLELISM:
            cause = f"cannot be used: TensorRT-LLM's {model.family} has no pipeline parallelism"
            return [config.problem("parallel.pp", cause, {"parallel.pp": 1}, limit=1)]

        num_layers = model.num_layers
        if pp <= num_layers and num_layers % pp:
            divisors = [size for size in range(1, num_layers + 1) if num_layers % size == 0]
            cause = f"does not divide the model's {num_layers} layers, {ONLY_EVEN_SPLITS}"
            return [split_problem(config, "parallel.pp", cause, divisors)]
        return super()._pp_problems(config, model)


BACKEND = EngineFlowBackend()
