"""Describes vLLM's scheduler, KV cache and sampler, and loads its runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from pipeline.backends.external import ExternalRunner
from pipeline.backends.published import fetch_model, uses_preset_shape
from pipeline.backends.vllm import kv_cache, memory, speed
from pipeline.backends.vllm.arguments import MAX_LOGPROBS
from pipeline.backends.vllm.compressed_tensors import uses_groups
from pipeline.backends.vllm.installation import stored_release, vllm_command
from pipeline.backends.vllm.nodes import node_sizes
from pipeline.backends.vllm.options import VllmOptions
from pipeline.backends.vllm.rules import loads_model
from pipeline.backends.vllm.sampling import generation_problems, sampler_problems
from pipeline.config import settings_of
from pipeline.models.resolve import Model
from pipeline.models.sizes import has_experts
from pipeline.runtime.engine_core import Runtime
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import Layout, ModelSpec
from pipeline.spec.plan import Plan


class VllmRunner(ExternalRunner):
    """Runs `vllm serve` as a child process, and speaks to it in token ids."""

    starts_ranks = True
    starts_replicas = True
    supports_ep = True
    supports_logprobs = True
    supports_grammars = True
    reasons_before_schema = False  # vLLM gets the bare schema, in a run as when it serves
    reuses_prefixes = True
    speculation_methods = ("ngram",)
    max_top_logprobs = MAX_LOGPROBS
    generation_problems = staticmethod(generation_problems)
    sampler_problems = staticmethod(sampler_problems)
    kv_pool = staticmethod(kv_cache.kv_pool)
    kv_bytes_per_token = staticmethod(kv_cache.kv_bytes_per_token)
    kv_capacity_tokens = staticmethod(memory.kv_capacity_tokens)
    step_profile = staticmethod(speed.step_profile)
    sequences_in_cache = staticmethod(memory.sequences_in_cache)

    def host_sizes(self, model: ModelSpec, layout: Layout, replicas: int) -> list[int]:
        """Returns every number of ranks that each host can have, the best first. vLLM gives all hosts the same."""
        return node_sizes(layout, replicas, is_moe=has_experts(model))

    def quantizes_activations(self, engine: EngineSpec) -> bool:
        """Returns whether the build's scheme rounds activations to 8 bits, which those with a scale a row do."""
        return bool(engine.quantization) and not uses_groups(engine)

    def loads_published(self, model: Model) -> bool:
        """Returns whether the stored release has the model's architecture, and its quantization if it has any."""
        return loads_model(stored_release(), model)

    def published_options(self, model: Model) -> dict[str, Any]:
        """Returns the options that record the model's quantization scheme, and an architecture that we lack."""
        options = VllmOptions(quant_algo=model.scheme.algo if model.scheme else None, outlined=model.outlined)
        return dict(msgspec.to_builtins(options))

    def prepare(
        self, plan: Plan, report_status: Callable[[str], None], report_progress: Callable[[int, int], None]
    ) -> None:
        """Downloads the published model, unless a built folder or a preset's shape is used in its place."""
        if not plan.engine.folder and not uses_preset_shape(settings_of(plan)):
            fetch_model(plan, report_status)

    def shared_files(self, plan: Plan) -> dict[Path, str]:
        """Returns the program and a local model's config. A host downloads a model of the hub that it lacks."""
        program = Path(vllm_command(settings_of(plan))[0])
        files = {program: f"{program.name} of backend.command"}
        if not plan.stages["build"].path:
            files[Path(plan.source.name, "config.json")] = "the model"
        return {path: name for path, name in files.items() if path.is_absolute() and path.exists()}

    def load(self, plan: Plan, folder: Path, world: World) -> Runtime:
        """Starts vLLM, and returns the runtime once the server answers."""
        from pipeline.backends.vllm.runtime import VllmRuntime

        rank_log = Path("/proc/self/fd/1").resolve()  # a failure names that log, so vLLM's output belongs in it
        return VllmRuntime(plan, rank_log, world)
