"""Chooses a server's `limits.max_seq_len` where the user stated none: the model's own, or the longest that fits.

A run's length follows its prompts, which say nothing of what a server's clients will send.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.planning.demand import Demand
from pipeline.planning.kv_cache import PoolBudget
from pipeline.spec.artifacts import EngineSpec, Limits
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.text import format_bytes

SEQ_LEN_KEY = "limits.max_seq_len"
LENGTH_STEP = 1024  # a length that memory decides is a multiple of this
# The share of the memory that a longer sequence may fill. An export's pod has a quarter more than its forecast, so it
# finds the same length.
_HOST_SHARE = 0.8
_GPU_SHARE = 0.95


@dataclass(frozen=True)
class ServerPurpose:
    """Says that a plan is for a server or an export."""

    evaluated: Plan | None = None  # the plan of the run whose engine is deployed, if one was given


@dataclass(frozen=True)
class ServerLength:
    """Lengthens an engine whose limits are not built in."""

    config: Config
    demand: Demand
    make_engine: Callable[[Limits], EngineSpec]
    device: Device
    evaluated: Plan | None
    is_export: bool
    free_bytes: int | None  # what other processes leave of the GPU, if the engine is about to be loaded there

    def choose(self, engine: EngineSpec, findings: Findings) -> EngineSpec:
        """Returns the engine at the longest length that it can serve, and notes why if that is short of the model's.

        The result is never shorter than `engine`, or than the evaluated run.
        """
        if self.evaluated and self.evaluated.engine.limits.max_seq_len > engine.limits.max_seq_len:
            engine = self._with_length(engine, self.evaluated.engine.limits.max_seq_len)
        shortest = engine.limits.max_seq_len
        positions = engine.model.max_positions
        thresholds = get_backend(engine.backend).seq_len_thresholds(self.config, engine)
        longest = min([positions, *(threshold for threshold in thresholds if threshold >= shortest)])

        lengths = [shortest, *range(shortest - shortest % LENGTH_STEP + LENGTH_STEP, longest, LENGTH_STEP), longest]
        num_fitting = bisect_left(lengths, True, lo=1, key=lambda length: not self._fits(engine, length))
        length = lengths[num_fitting - 1]
        if length < positions:
            if length == longest:
                reason = f"With a longer limit, backend={engine.backend} may not compute what it does with this one"
            else:
                reason = self._why_no_more_fits()
            findings.notes.append(f"The server takes {length:,} tokens of the model's {positions:,}. {reason}.")
        return self._with_length(engine, length)

    def _with_length(self, engine: EngineSpec, seq_len: int) -> EngineSpec:
        """Returns the engine with this `max_seq_len`, and with prompts as long unless their limit is stated."""
        input_len = self.demand.workload.fixed_limits.max_input_len or seq_len - 1
        return self.make_engine(replace(engine.limits, max_seq_len=seq_len, max_input_len=input_len))

    @property
    def _memory(self) -> int | None:
        """Returns the bytes that the server can count on, or None if they are not known.

        An export that names no hardware must also fit the device that the run was evaluated on.
        """
        sizes = [self.device.memory, self.free_bytes]
        names_hardware = self.device.declared and self.device.memory
        if self.evaluated and self.is_export and not names_hardware:
            run_device = self.evaluated.device
            if run_device.is_gpu == self.device.is_gpu:
                sizes.append(run_device.memory)
        return min(filter(None, sizes), default=None)

    def _fits(self, engine: EngineSpec, seq_len: int) -> bool:
        """Returns whether one request of this length fits the memory, and any stated KV cache."""
        longer = self._with_length(engine, seq_len)
        required_bytes = self.demand.required_bytes(longer, self.device)
        budget = PoolBudget.of(longer, self.device, required_bytes)
        pool_tokens = self.config.settings.limits.kv_cache_tokens
        if budget and pool_tokens != "auto":
            if budget.pool.least > budget.pool.in_whole_blocks(pool_tokens):
                return False
            # The user has set the cache's memory aside already, so it needs no margin.
            return not self._memory or budget.required_bytes(pool_tokens) <= self._memory

        share = _HOST_SHARE if self.device.uses_host_memory else _GPU_SHARE
        return required_bytes <= share * (self._memory or 0)

    def _why_no_more_fits(self) -> str:
        """Returns what bounds the length, and how to get more, without the last full stop."""
        if self.config.settings.limits.kv_cache_tokens != "auto":
            return f"No more fits with {self.config.cite('limits.kv_cache_tokens')}"
        if not self._memory:
            return f"The GPU's memory is not known: name the GPU, as in hardware=h100, or state {SEQ_LEN_KEY}"
        return f"That is the longest that fits {format_bytes(self._memory)} with a margin. {SEQ_LEN_KEY} sets another"
