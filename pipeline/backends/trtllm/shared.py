"""What holds for TensorRT-LLM itself, and so for both backend=trtllm and backend=trtllm_torch."""

from collections.abc import Iterator

from pipeline.backends import plan_ranks
from pipeline.backends.base import Backend, GpuSupport
from pipeline.backends.external import ExternalRunner
from pipeline.backends.rules import (
    TENSORRT_MIN_SM,
    even_tp_sizes,
    option_problem,
    smallest_window,
    split_problem,
    uneven_split_cause,
)
from pipeline.backends.trtllm import memory
from pipeline.backends.trtllm.options import POOL_SHARE, TOKEN_BUDGET, flag_name, kv_pool, min_token_budget
from pipeline.backends.trtllm.scoring import LogitScoringRuntime
from pipeline.backends.trtllm.toolchain import LIBRARY
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec, Shard
from pipeline.spec.plan import Findings, Memory
from pipeline.spec.step_profile import TENSORRT_LLM, StepProfile
from pipeline.spec.work import Generation
from pipeline.text import format_bytes, pluralize

ONLY_EVEN_SPLITS = "and TensorRT-LLM splits only evenly"
# For each of our settings, the names under which TensorRT-LLM's tools take what that setting decides.
DERIVED_OPTIONS = {
    "parallel.tp": "tp_size tensor_parallel_size",
    "parallel.pp": "pp_size pipeline_parallel_size",
    "parallel.tp and parallel.pp": "world_size cp_size context_parallel_size auto_parallel auto_parallel_world_size",
    "hardware.count": "gpus_per_node",
    "dtype": "dtype logits_dtype quant_config quant_algo use_weight_only weight_only_precision",
    "limits.max_batch_size": "max_batch_size",
    "limits.max_input_len": "max_input_len",
    "limits.max_seq_len": "max_seq_len max_decoder_seq_len max_output_len",
    "limits.max_beam_width": "max_beam_width",
    "limits": "build_config",
    "backend": "backend",
}
_MAX_TOP_K = 1024
_MAX_BEAM_WIDTH = 1024
_MIN_SM = 80


class TrtllmRuntime(LogitScoringRuntime):
    """A rank that runs TensorRT-LLM."""

    library = LIBRARY
    _gpu_index: int  # the index of this rank's GPU among the visible ones

    def device_memory(self) -> int | None:
        """Returns the bytes in use on the whole GPU, or None without CUDA.

        That is near the peak, since TensorRT-LLM allocates when it loads.
        """
        import torch

        if not torch.cuda.is_available():
            return None
        free, total = torch.cuda.mem_get_info(self._gpu_index)
        return int(total - free)


class TrtllmRunner(ExternalRunner):
    """Describes TensorRT-LLM's scheduler, KV cache and sampler."""

    kv_pool = staticmethod(kv_pool)

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        return TENSORRT_LLM

    def generation_problems(self, generation: Generation, max_beam_width: int) -> Iterator[Problem]:
        """Yields a problem for each setting that TensorRT-LLM cannot follow, or would change without saying so."""
        if generation.temperature and generation.top_k > _MAX_TOP_K:
            key = "generation.top_k"
            cause = f"exceeds TensorRT-LLM's {_MAX_TOP_K:,}"
            yield Problem(cause, [{key: _MAX_TOP_K}, {key: 0}], key=key, value=generation.top_k, limit=_MAX_TOP_K)

        num_beams = generation.num_beams
        if max_beam_width > _MAX_BEAM_WIDTH:
            key = "limits.max_beam_width"
            cause = f"exceeds TensorRT-LLM's {_MAX_BEAM_WIDTH:,}"
            fix = {key: _MAX_BEAM_WIDTH, "generation.num_beams": min(num_beams, _MAX_BEAM_WIDTH)}
            yield Problem(cause, [fix], key=key, value=max_beam_width, limit=_MAX_BEAM_WIDTH)

        if num_beams > 1 and generation.length_penalty < 0:
            key = "generation.length_penalty"
            cause = "is negative, which TensorRT-LLM rejects"
            yield Problem(cause, [{key: 0}], key=key, value=generation.length_penalty, limit=0)

        if num_beams > 1 and generation.stop:
            key = "generation.stop"
            cause = "cannot be combined with {}: TensorRT-LLM's beam search sees tokens, not text"
            fixes: list[Fix] = [{key: []}, {"generation.num_beams": 1}]
            yield Problem(cause, fixes, key=key, value=generation.stop, other=("generation.num_beams", num_beams))


class TrtllmBackend(Backend):
    """The GPUs, memory forecast and rules that the two backends share."""

    device_types = ("gpu",)
    gpu = GpuSupport(min_sm=_MIN_SM, fp8_kv_cache_min_sm=89)

    def estimate_memory(self, engine: EngineSpec, shard: Shard, device: Device) -> Memory:
        return memory.forecast(engine, shard)

    def check_engine(
        self, config: Config, engine: EngineSpec, device: Device, findings: Findings, engine_dir: str | None
    ) -> None:
        """Adds problems with the GPU, the sliding window and the token budget, and a note on the KV cache."""
        if device.sm and device.sm < _MIN_SM:
            cause = f"needs sm{_MIN_SM} or later, and the GPU is {device.target}"
            fixes: list[Fix] = [{"backend": "tensorrt"}] if device.sm >= TENSORRT_MIN_SM else []
            findings.add(Problem(cause, fixes, "Use a newer GPU", key="backend", value=self.name, limit=_MIN_SM))
        findings.add(*_sliding_window_problems(engine))
        findings.add(*_token_budget_problems(config, engine))
        if config.settings.limits.kv_cache_tokens == "auto":
            findings.notes += _kv_pool_notes(engine, device)

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        """Adds a problem unless the ranks get equal shares of each layer, and the pipeline stages are valid."""
        cause = uneven_split_cause(model, config.settings.parallel.layout.tp)
        if cause:
            findings.add(split_problem(config, "parallel.tp", f"{cause}, {ONLY_EVEN_SPLITS}", even_tp_sizes(model)))
        findings.add(*self._pp_problems(config, model))

    def _pp_problems(self, config: Config, model: ModelSpec) -> list[Problem]:
        """Returns a problem if `parallel.pp` exceeds the layers. `LLM`, like us, takes stages of unequal size."""
        num_layers = model.num_layers
        if config.settings.parallel.layout.pp <= num_layers:
            return []
        cause = f"exceeds the model's {num_layers} layers"
        return [config.problem("parallel.pp", cause, {"parallel.pp": num_layers}, limit=num_layers)]


def _sliding_window_problems(engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem if a beam search could run past the model's sliding window."""
    limits = engine.limits
    window = smallest_window(engine.model)
    if limits.max_beam_width > 1 and window and window < limits.max_seq_len:
        key = "limits.max_seq_len"
        cause = f"exceeds the model's sliding window of {window:,} tokens, and TensorRT-LLM cannot slide it with {{}}"
        fixes = [{key: window}, {"generation.num_beams": 1, "limits.max_beam_width": 1}]
        other = ("limits.max_beam_width", limits.max_beam_width)
        yield Problem(cause, fixes, key=key, value=limits.max_seq_len, limit=window, other=other)


def _token_budget_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem if `backend.options` sets max_num_tokens too low, or to something that is no integer."""
    minimum = min_token_budget(engine)
    for name, value in (config.settings.backend.options or {}).items():
        if flag_name(name) == TOKEN_BUDGET and not (type(value) is int and value >= minimum):
            cause = f"={value}, but a step must hold {minimum:,} tokens: the longest prompt beside a full batch"
            yield option_problem(config, name, cause, minimum)


def _kv_pool_notes(engine: EngineSpec, device: Device) -> list[str]:
    """Returns a note on how many requests the KV cache will hold, since the memory forecast counts only one.

    There is no note for a batch of one, if no request fits, or if the GPU's memory is unknown.
    """
    if not device.memory:
        return []
    batch_size = engine.limits.max_batch_size
    forecasts = [rank.memory for rank in plan_ranks(engine, device)]
    num_requests = batch_size
    for forecast in forecasts:
        spare_bytes = (device.memory - forecast.total) * POOL_SHARE
        num_requests = min(num_requests, 1 + int(spare_bytes // forecast.kv_cache))
    if num_requests <= 0 or batch_size == 1:
        return []

    pool_bytes = num_requests * max(forecast.kv_cache for forecast in forecasts)
    num_tokens = num_requests * kv_pool(engine).least
    capacity = "a full batch"
    if num_requests < batch_size:
        capacity = f"{num_requests:,} of the batch's {batch_size:,} at full length; the rest wait"
    return [
        f"The KV cache is paged, and is forecast for one request. It will take up to {format_bytes(pool_bytes)} a "
        f"rank: {pluralize(num_tokens, 'token')}, enough for {capacity}."
    ]
