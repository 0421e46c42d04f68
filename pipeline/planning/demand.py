"""The load that a plan is sized for, and the engine whose batch holds it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.backends import backend
from pipeline.config.schema import Settings
from pipeline.evaluation.checks.speed import scenario_lengths
from pipeline.forecast import Deployment, Forecaster
from pipeline.planning import fit
from pipeline.planning.engine import resolve_limits
from pipeline.planning.kv_cache import PoolBudget
from pipeline.planning.speculation import Drafting
from pipeline.requests.limits import FixedLimits
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.forecast import Forecast, Load
from pipeline.spec.hardware import Device
from pipeline.spec.work import Prompt

_UNMEASURED_PROMPT = 128


@dataclass(frozen=True)
class Demand:
    """All that sizes an engine, whatever its layout."""

    settings: Settings
    fixed: FixedLimits
    prompts: Sequence[Prompt]
    prompt_count: int
    seq_len: int  # that the work needs
    forecaster: Forecaster
    drafting: Drafting | None
    usual_sequences: int  # in a batch, where no load asks for more

    @property
    def stated(self) -> Load | None:
        """The load, where the user gave its concurrency or its rate."""
        asked = self.settings.evaluate
        if not ((lengths := scenario_lengths(self.settings)) and (asked.concurrency or asked.arrival_rate)):
            return None
        return Load(*lengths, None if asked.arrival_rate else asked.concurrency, asked.arrival_rate)

    def needed(self, engine: EngineSpec, device: Device) -> int:
        """Bytes of the fullest device, a draft's included."""
        return fit.required_bytes(engine, device) + (self.drafting.taken(engine, device) if self.drafting else 0)

    def fullness(self, engine: EngineSpec, device: Device) -> float:
        return self.needed(engine, device) / device.memory if device.memory else 0

    def deployment(self, engine: EngineSpec, device: Device, replicas: int, threads: int, needed: int) -> Deployment:
        """Returns it with the largest KV pool that fits beside the `needed` bytes, where our scheduler pages.

        A stated pool is left out, so that it has no part in the batch, and so none in the engine's key.
        """
        budget = PoolBudget.of(engine, device, needed)
        if budget and device.memory and backend(engine.backend).stepped:
            return Deployment(engine, device, replicas, threads, budget.fitting(device.memory))
        return Deployment(engine, device, replicas, threads)

    def limits(self, deployed: Callable[[Limits], Deployment], fullness: Callable[[Limits], float]) -> Limits:
        def wanted(limits: Limits) -> int:
            if not (load := self.stated):
                return 1
            deployment = deployed(limits)
            batch = self.forecaster.batch_size_for(deployment, load)
            if deployment.kv_cache_tokens:  # more places than prompts that fit would only take memory from the pool
                return min(batch, deployment.kv_cache_tokens // load.input_len)
            return batch

        return resolve_limits(
            self.fixed, self.settings.generation, self.seq_len, fullness, wanted, self.usual_sequences
        )

    def forecast(self, deployment: Deployment) -> Forecast | None:
        """Of the scenario, or else of the prompts, which are all queued at once."""
        if lengths := scenario_lengths(self.settings):
            full = deployment.engine.limits.max_batch_size * deployment.replicas
            load = self.stated or Load(*lengths, min(full, self.settings.evaluate.requests or full))
        else:
            sizes = [len(prompt.token_ids) for prompt in self.prompts] or [_UNMEASURED_PROMPT]
            mean = math.ceil(sum(sizes) / len(sizes))
            load = Load(mean, self.settings.generation.max_new_tokens, max(self.prompt_count, 1))
        return self.forecaster.forecast(deployment, load, is_scenario=bool(lengths))
