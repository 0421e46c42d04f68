"""Runs one rank's share of each step."""

import math
from collections.abc import Callable

import numpy as np

from pipeline.backends.numba.attention import KvBlocks
from pipeline.backends.numba.builder import rank_folder
from pipeline.backends.numba.ops import NumbaOps
from pipeline.backends.numba.program import shared_pool
from pipeline.backends.numba.sizes import BLOCK_SIZE, AttentionSizes, StepCapacity
from pipeline.backends.numba.weights import MappedWeights
from pipeline.graph.decoder import Decoder
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.sampling import sample
from pipeline.runtime.step import PagedStep, StepOutput


class NumbaExecutor:
    """One rank's weights and paged KV cache, and the recorded forward pass over them."""

    block_size = BLOCK_SIZE
    overlaps_steps = False

    def __init__(self, loading: LoadContext) -> None:
        """Maps the weights and records the forward pass. A draft model may share its target's KV cache."""
        engine = loading.engine
        shard = loading.shard
        self._shard = shard
        self._world = loading.world
        self._vocab_size = engine.model.vocab_size
        capacity = StepCapacity.of(engine)
        self.max_step_tokens = capacity.tokens
        self.max_logit_rows = capacity.logit_rows
        self.max_returned_rows = self.max_logit_rows

        self._cache: KvBlocks
        if isinstance(loading.kv_cache_owner, NumbaExecutor):
            self._cache = loading.kv_cache_owner._cache
        else:
            num_blocks = math.ceil(loading.kv_cache_tokens / BLOCK_SIZE)
            self._cache = KvBlocks(AttentionSizes.of(engine, shard), num_blocks, len(shard.layers))
        self.num_blocks = len(self._cache.array)

        weights = MappedWeights(rank_folder(loading.folder, shard.rank))
        pool = shared_pool(loading.plan.launch.threads)
        self._ops = NumbaOps(engine, shard, weights, self._cache, pool, loading.world)
        decoder = Decoder(self._ops, engine, shard)
        self._input = decoder.embed() if shard.first_stage else self._ops.new_hidden_state()
        hidden = decoder.layers(self._input)
        self._output = decoder.logits(hidden) if shard.last_stage else hidden

    def launch(self, step: PagedStep) -> Callable[[], StepOutput] | None:
        """Runs a step. Returns a function that gives its output, or None before the last pipeline stage."""
        self._cache.copy(step.copies)
        self._ops.set_step(step)
        if not self._shard.first_stage:
            hidden = self._input.current()
            received = np.empty(hidden.shape, hidden.dtype)
            self._world.receive(received)
            hidden[:] = received

        self._ops.program.run()

        if not self._shard.last_stage:
            self._world.send_next(np.ascontiguousarray(self._output.current()))
            return None
        output = self._sample(step)
        return lambda: output

    def _sample(self, step: PagedStep) -> StepOutput:
        """Returns the step's sampled tokens, and a copy of the logits that it asks for."""
        logits = self._output.current()
        if self._world.layout.tp > 1:
            logits = np.hstack(list(self._world.all_gather(logits)))[:, : self._vocab_size]
        num_sampled = len(step.sampling.temperatures)
        return StepOutput(sample(logits[:num_sampled], step.sampling), logits[step.returned_rows])

    def warm_up(self) -> None:
        """Does nothing, since the kernels were loaded with the engine."""

    def device_memory(self) -> None:
        """Returns None, since there is no GPU."""
        return
