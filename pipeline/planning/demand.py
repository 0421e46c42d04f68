"""The load that a plan is sized for, and the limits that `auto` takes in order to hold that load."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.backends import get_backend
from pipeline.config.schema import Settings
from pipeline.evaluation.checks.speed import scenario_lengths
from pipeline.forecast import Deployment, Forecaster
from pipeline.planning import fit
from pipeline.planning.draft import DraftModel
from pipeline.planning.kv_cache import PoolBudget
from pipeline.planning.workload import ResolvedWorkload
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.forecast import Forecast, Load
from pipeline.spec.hardware import Device

DEFAULT_BATCH_SIZE = 8
_MIN_AUTO_SEQ_LEN = 2048
_ASSUMED_PROMPT_TOKENS = 128  # a prompt's length when no tokenizer could measure it
# A batch grows only up to this share of a device's memory. A build may need more than was forecast, and be wasted.
_MAX_MEMORY_SHARE = 0.95


@dataclass(frozen=True)
class Demand:
    """All that decides the size of an engine, whatever its layout."""

    workload: ResolvedWorkload
    forecaster: Forecaster
    draft: DraftModel | None
    default_num_sequences: int  # the sequences in a batch, beams included, when no load asks for more

    @property
    def settings(self) -> Settings:
        return self.workload.config.settings

    @property
    def stated_load(self) -> Load | None:
        """Returns the speed check's load, or None unless it has lengths and a stated concurrency or arrival rate."""
        evaluate = self.settings.evaluate
        lengths = scenario_lengths(self.settings)
        if lengths and evaluate.arrival_rate:
            return Load(*lengths, None, evaluate.arrival_rate)
        if lengths and evaluate.concurrency:
            return Load(*lengths, evaluate.concurrency)
        return None

    def draft_bytes(self, engine: EngineSpec, device: Device) -> int:
        """Returns the memory that the draft takes on the fullest device, or 0 if there is no draft."""
        return self.draft.required_bytes(engine, device) if self.draft else 0

    def required_bytes(self, engine: EngineSpec, device: Device) -> int:
        """Returns the memory that the engine and its draft need on the fullest device."""
        return fit.required_bytes(engine, device) + self.draft_bytes(engine, device)

    def fits(self, engine: EngineSpec, device: Device) -> bool:
        """Returns whether the engine and its draft fit. Anything fits a device whose memory is not known."""
        return not device.memory or self.required_bytes(engine, device) <= device.memory

    def limits_with_batch(self, batch_size: int) -> Limits:
        """Returns the limits with this batch size. The other limits are as stated, or else sized for the workload.

        `max_seq_len` never exceeds the model's context.
        """
        fixed = self.workload.fixed_limits
        generation = self.settings.generation
        seq_len = fixed.max_seq_len
        if not seq_len:
            # The length moves in doublings, so that small changes to the prompts reuse the engine.
            needed = max(self.workload.min_seq_len, (fixed.max_input_len or 0) + generation.max_new_tokens)
            seq_len = _MIN_AUTO_SEQ_LEN
            while seq_len < needed:
                seq_len *= 2
        seq_len = min(seq_len, fixed.model.max_positions)
        return Limits(
            max_batch_size=batch_size,
            max_input_len=fixed.max_input_len or seq_len - 1,
            max_seq_len=seq_len,
            max_beam_width=fixed.max_beam_width or generation.num_beams,
        )

    def size_deployment(
        self,
        make_engine: Callable[[Limits], EngineSpec],
        device: Device,
        replicas: int,
        threads: int,
        required_bytes: Callable[[Limits], int] | None = None,
    ) -> Deployment:
        """Returns the deployment with the stated batch size, or else one that holds as much of the load as fits.

        The result may still not fit the device. `required_bytes` gives the memory for some limits, if the caller has a
        quicker way than a new estimate.
        """

        def bytes_for(batch_size: int) -> int:
            limits = self.limits_with_batch(batch_size)
            if required_bytes:
                return required_bytes(limits)
            return self.required_bytes(make_engine(limits), device)

        def memory_share(batch_size: int) -> float:
            return bytes_for(batch_size) / device.memory if device.memory else 0

        def deploy(batch_size: int) -> Deployment:
            engine = make_engine(self.limits_with_batch(batch_size))
            return Deployment(engine, device, replicas, threads, _largest_pool(engine, device, bytes_for(batch_size)))

        stated_batch_size = self.workload.fixed_limits.max_batch_size
        if stated_batch_size:
            return deploy(stated_batch_size)

        default = self._default_batch_size(memory_share)
        deployment = deploy(default)
        wanted = self._batch_size_for_load(deployment)
        if wanted <= default:
            return deployment
        return deploy(_largest_batch_size(default, wanted, memory_share))

    def _default_batch_size(self, memory_share: Callable[[int], float]) -> int:
        """Returns the batch size for no stated load: the default, halved until the engine fits or the size is 1."""
        beam_width = self.limits_with_batch(1).max_beam_width
        batch_size = max(DEFAULT_BATCH_SIZE, self.default_num_sequences // beam_width)
        while batch_size > 1 and memory_share(batch_size) > 1:
            batch_size //= 2
        return batch_size

    def _batch_size_for_load(self, deployment: Deployment) -> int:
        """Returns the batch size that a replica needs for its share of the stated load, or 1 if none is stated.

        The size is capped at the number of prompts that the KV pool holds.
        """
        load = self.stated_load
        if not load:
            return 1
        batch_size = self.forecaster.batch_size_for(deployment, load)
        if deployment.kv_cache_tokens:  # a batch of more prompts than the pool holds would only take memory from it
            return min(batch_size, deployment.kv_cache_tokens // load.input_len)
        return batch_size

    def default_limits(self) -> Limits:
        """Returns the limits before memory and load are considered, for rules that hardly depend on the batch."""
        return self.limits_with_batch(self.workload.fixed_limits.max_batch_size or DEFAULT_BATCH_SIZE)

    def forecast(self, deployment: Deployment) -> Forecast | None:
        """Returns the forecast for the speed check's scenario, or else for the prompts, all queued at once.

        Returns None for a device whose rates are not known.
        """
        lengths = scenario_lengths(self.settings)
        if lengths:
            capacity = deployment.engine.limits.max_batch_size * deployment.replicas
            concurrency = min(capacity, self.settings.evaluate.requests or capacity)
            load = self.stated_load or Load(*lengths, concurrency)
        else:
            prompt_lens = [len(prompt.token_ids) for prompt in self.workload.prompts] or [_ASSUMED_PROMPT_TOKENS]
            mean_len = math.ceil(sum(prompt_lens) / len(prompt_lens))
            load = Load(mean_len, self.settings.generation.max_new_tokens, max(self.workload.summary.count, 1))
        return self.forecaster.forecast(deployment, load, is_scenario=bool(lengths))


def _largest_pool(engine: EngineSpec, device: Device, required_bytes: int) -> int | None:
    """Returns the tokens in the largest KV pool that fits, or None if the memory is unknown or the pool is not ours.

    A pool is ours if our scheduler pages the cache. A stated `limits.kv_cache_tokens` is ignored here, so that it has
    no part in the batch size, and so none in the engine's key.
    """
    budget = PoolBudget.of(engine, device, required_bytes)
    if budget and device.memory and get_backend(engine.backend).runner.uses_our_scheduler:
        return budget.largest_pool(device.memory)
    return None


def _largest_batch_size(minimum: int, wanted: int, memory_share: Callable[[int], float]) -> int:
    """Returns the largest batch size up to `wanted` that leaves a margin of memory, but at least `minimum`."""

    def is_too_large(batch_size: int) -> bool:
        return memory_share(batch_size) > _MAX_MEMORY_SHARE

    if not is_too_large(wanted):
        return wanted
    return minimum + bisect_left(range(minimum + 1, wanted), True, key=is_too_large)
