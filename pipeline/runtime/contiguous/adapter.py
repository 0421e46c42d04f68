"""Makes a `SlotExecutor` look like a `PagedExecutor` whose blocks are whole slots."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.step import SlotExecutor, SlotStep, check_step
from pipeline.runtime.sampling import sample
from pipeline.runtime.step import PagedStep, SamplingParams, StepOutput
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array

_FLOAT32_MAX = np.finfo(np.float32).max


class SlotAdapter:
    """Rank 0 splits each step into rectangles. It broadcasts each, and the other ranks `follow`."""

    overlaps_steps = False

    def __init__(
        self, world: World, executor: SlotExecutor, engine: EngineSpec, cache: ContiguousKvCache | None = None
    ) -> None:
        """The `cache` is told which steps gave finite logits, and reuses nothing else. A draft has none to tell."""
        self._cache = cache
        self._world = world
        self._executor = executor
        self._limits = limits = engine.limits
        self._vocab_size = engine.model.vocab_size
        self._vocab_slice = -(-self._vocab_size // world.layout.tp)
        self.block_size = limits.max_seq_len
        self.num_blocks = limits.slots
        self.max_step_tokens = max(executor.chunk, limits.slots)
        self.max_logit_rows = self.max_returned_rows = max(limits.num_logits, limits.slots)
        self.device_memory = executor.device_memory

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        token_ids = np.empty(len(step.sampling.seeds), np.int32)
        logits = np.empty((len(step.returned_rows), self._vocab_size), np.float32)
        copies = step.copies
        for sequences in _rectangles(step):
            self._run(step._replace(copies=copies), sequences, StepOutput(token_ids, logits))
            copies = ()
        return lambda: StepOutput(token_ids, logits)

    def follow(self, step: SlotStep) -> None:
        output = self._executor.forward(step)
        if output is None:
            return
        if not step.sampling:
            self._world.send_logits(output)
        elif self._world.layout.pp > 1:
            self._world.send_output(output)

    def warm_up(self) -> None:
        """A slot executor prepares itself as it loads."""

    def _run(self, step: PagedStep, sequences: list[int], output: StepOutput) -> None:
        """Runs these sequences as one rectangle, and fills in their part of the output."""
        slot_step, sources = _slot_step(step, sequences)
        num_sampled = len(output.token_ids)
        sampled = [row for row in sources if row < num_sampled]
        returned = {index: sources[row] for index, row in enumerate(step.returned_rows.tolist()) if row in sources}
        sampled_sources = [sources[row] for row in sampled]
        size = len(sequences) * slot_step.num_logits

        if not returned and not step.sampling.edits and not step.sampling.temperatures.any():
            tokens, best_logits = self._best_tokens(slot_step._replace(greedy=True))
            output.token_ids[sampled] = tokens[sampled_sources]
            finite = np.abs(best_logits) < _FLOAT32_MAX  # a maximum that skips NaN is left at its lowest value
        elif not returned and self._executor.samples and len(sampled) == size:
            params = _take(step.sampling, sampled)
            output.token_ids[sampled] = self._drawn_tokens(slot_step._replace(sampling=params))
            finite = output.token_ids[sampled] != _tokens_from_nan(params)
        else:
            logits = self._gather(slot_step, self._vocab_slice)[:, : self._vocab_size]
            if sampled:
                # Indexing with a list would copy every row.
                chosen = logits if len(sampled) == size else logits[sampled_sources]
                output.token_ids[sampled] = sample(chosen, _take(step.sampling, sampled))
            for index, source in returned.items():
                output.logits[index] = logits[source]
            finite = np.isfinite(logits[:, 0])  # a NaN in the hidden state reaches every logit
        if self._cache:
            self._cache.note_step(slot_step, finite.reshape(len(sequences), -1)[:, -1])

    def _best_tokens(self, step: SlotStep) -> tuple[Array, Array]:
        """Returns each row's best token, and its logit."""
        pairs = self._gather(step, 2)  # each rank's best logit, and its index
        winners = pairs[:, 0::2].argmax(axis=-1)
        best_logits, indices = pairs.reshape(len(pairs), -1, 2)[np.arange(len(pairs)), winners].T
        return winners * self._vocab_slice + indices.astype(np.int64), best_logits

    def _drawn_tokens(self, step: SlotStep) -> Array:
        own = self._forward(step)
        tokens: Array = self._world.receive_output() if own is None else own
        return tokens.ravel()

    def _gather(self, step: SlotStep, width: int) -> Array:
        """Returns the last stage's outputs side by side, [rows × picked, tp × width], good until the next step."""
        gathered = self._world.gather_logits(self._forward(step), (len(step.tokens), step.num_logits, width))
        return gathered.reshape(-1, gathered.shape[-1])

    def _forward(self, step: SlotStep) -> Array | None:
        check_step(step, self._limits, self._executor.chunk)
        self._world.broadcast(step)
        return self._executor.forward(step)


def _rectangles(step: PagedStep) -> list[list[int]]:
    """Returns the step's sequences in groups: those with one token in adjacent slots together, and any other alone."""
    slots = step.block_tables[:, 0].tolist()
    lengths = np.diff(step.query_starts).tolist()
    order = sorted(range(len(slots)), key=slots.__getitem__)
    rectangles = [order[:1]]
    for previous, sequence in pairwise(order):
        if lengths[previous] == lengths[sequence] == 1 and slots[sequence] == slots[previous] + 1:
            rectangles[-1].append(sequence)
        else:
            rectangles.append([sequence])
    return rectangles


def _slot_step(step: PagedStep, sequences: list[int]) -> tuple[SlotStep, dict[int, int]]:
    """Returns a rectangle, and for each of the step's logit rows in it, in its order, the index among its own."""
    starts = step.query_starts.tolist()
    token_ids = step.token_ids.tolist()
    seq_lens = step.seq_lens.tolist()
    first = sequences[0]
    length = starts[first + 1] - starts[first]
    logit_rows = {index: row for row, index in enumerate(step.logit_indices.tolist())}
    # A rectangle has logits for the last `picked` tokens of each sequence, and for at least one.
    picked = next((length - offset for offset in range(length) if starts[first] + offset in logit_rows), 1)
    with_logits = [index for each in sequences for index in range(starts[each + 1] - picked, starts[each + 1])]
    slot_step = SlotStep(
        tokens=[token_ids[starts[each] : starts[each + 1]] for each in sequences],
        num_cached_tokens=[seq_lens[each] - length for each in sequences],
        first_slot=int(step.block_tables[first, 0]),
        num_logits=picked,
        copies=step.copies,
        long_rope=len(sequences) == 1 and bool(step.long_rope[first]),
        draft=step.draft,
    )
    return slot_step, {logit_rows[index]: own for own, index in enumerate(with_logits) if index in logit_rows}


def _tokens_from_nan(params: SamplingParams) -> Array:
    """Returns the token that each row would draw from logits of NaN: the first that its grammar allows."""
    tokens = np.zeros(len(params.seeds), np.int32)
    for row, edits in params.edits.items():
        if edits.allowed is not None:
            tokens[row] = np.unpackbits(edits.allowed, bitorder="little").argmax()
    return tokens


def _take(params: SamplingParams, rows: Sequence[int]) -> SamplingParams:
    """Returns the parameters of these rows, in this order."""
    index = np.array(rows)
    return SamplingParams(
        params.temperatures[index],
        params.top_ks[index],
        params.top_ps[index],
        params.min_ps[index],
        params.seeds[index],
        params.positions[index],
        {new: params.edits[row] for new, row in enumerate(rows) if row in params.edits},
    )
