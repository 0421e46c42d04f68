"""Makes a `SlotExecutor` look like a `PagedExecutor` whose blocks are whole slots."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.contiguous.step import SlotExecutor, SlotStep, check_step
from pipeline.runtime.sampling import is_plain_greedy, sample
from pipeline.runtime.step import PagedStep, SamplingParams, StepOutput
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array

_FLOAT32_MAX = np.finfo(np.float32).max


class SlotAdapter:
    """The `Executor` for a backend with slots. Rank 0 splits each step into `SlotStep`s, and broadcasts each."""

    overlaps_steps = False

    def __init__(
        self, world: World, executor: SlotExecutor, engine: EngineSpec, cache: ContiguousKvCache | None = None
    ) -> None:
        """Wraps an executor. After each step, `cache` is told which slots are free of NaN. It is None for a draft."""
        limits = engine.limits
        self._cache = cache
        self._world = world
        self._executor = executor
        self._limits = limits
        self._vocab_size = engine.model.vocab_size
        self._vocab_size_per_rank = -(-self._vocab_size // world.layout.tp)
        self.block_size = limits.max_seq_len
        self.num_blocks = limits.slots
        self.max_step_tokens = max(executor.chunk, limits.slots)
        self.max_logit_rows = max(limits.num_logits, limits.slots)
        self.max_returned_rows = self.max_logit_rows
        self.device_memory = executor.device_memory

    def launch(self, step: PagedStep) -> Callable[[], StepOutput]:
        """On rank 0: runs a step to its end on every rank. Returns a function that returns the step's output."""
        token_ids = np.empty(len(step.sampling.seeds), np.int32)
        logits = np.empty((len(step.returned_rows), self._vocab_size), np.float32)
        output = StepOutput(token_ids, logits)
        copies = step.copies
        for sequences in _split_into_rectangles(step):
            self._run_rectangle(step._replace(copies=copies), sequences, output)
            copies = ()  # the first rectangle has made them
        return lambda: output

    def follow(self, step: SlotStep) -> None:
        """On any other rank: runs a step that `launch` broadcast. The last stage sends rank 0 its logits or tokens."""
        output = self._executor.forward(step)
        if output is None:
            return
        if not step.sampling:
            self._world.send_logits(output)
        elif self._world.layout.pp > 1:
            self._world.send_output(output)

    def warm_up(self) -> None:
        """Does nothing, since a slot executor prepares itself as it loads."""

    def _run_rectangle(self, step: PagedStep, sequences: list[int], output: StepOutput) -> None:
        """Runs some of a step's sequences as one `SlotStep`, and fills in their rows of `output`.

        It also tells the cache which of their slots are free of NaN.
        """
        slot_step, local_rows = _build_slot_step(step, sequences)
        num_step_samples = len(output.token_ids)
        sampled_rows = [row for row in local_rows if row < num_step_samples]
        local_sampled_rows = [local_rows[row] for row in sampled_rows]
        samples_every_row = len(sampled_rows) == len(sequences) * slot_step.num_logits
        # From a row of `output.logits` to a row of the rectangle's logits.
        returned = {
            index: local_rows[row] for index, row in enumerate(step.returned_rows.tolist()) if row in local_rows
        }

        if not returned and is_plain_greedy(step.sampling):
            token_ids, probe_logits = self._run_greedy(slot_step._replace(greedy=True))
            output.token_ids[sampled_rows] = token_ids[local_sampled_rows]
        elif not returned and self._executor.samples and samples_every_row:
            params = _select_rows(step.sampling, sampled_rows)
            token_ids, probe_logits = self._run_sampling(slot_step._replace(sampling=params))
            output.token_ids[sampled_rows] = token_ids
        else:
            logits = self._run_and_gather(slot_step, self._vocab_size_per_rank)[:, : self._vocab_size]
            if sampled_rows:
                # Indexing with a list would copy every row.
                sampled_logits = logits if samples_every_row else logits[local_sampled_rows]
                output.token_ids[sampled_rows] = sample(sampled_logits, _select_rows(step.sampling, sampled_rows))
            for index, local_row in returned.items():
                output.logits[index] = logits[local_row]
            probe_logits = logits[:, 0]

        if self._cache:
            last_token_logits = probe_logits.reshape(len(sequences), -1)[:, -1]
            self._cache.record_finite(slot_step, _is_finite(last_token_logits))

    def _run_greedy(self, step: SlotStep) -> tuple[Array, Array]:
        """Runs a greedy step. Returns each row's best token, and that token's logit."""
        pairs = self._run_and_gather(step, width=2)  # each rank's best logit, and that logit's index in its slice
        num_rows = len(pairs)
        best_ranks = pairs[:, 0::2].argmax(axis=-1)
        best_logits, indices = pairs.reshape(num_rows, -1, 2)[np.arange(num_rows), best_ranks].T
        token_ids = best_ranks * self._vocab_size_per_rank + indices.astype(np.int64)
        return token_ids, best_logits

    def _run_sampling(self, step: SlotStep) -> tuple[Array, Array]:
        """Runs a step in which the executor samples. Returns each row's token, and one rank's best logit in the row."""
        pairs = self._broadcast_and_forward(step)
        if pairs is None:
            pairs = self._world.receive_output()
        best_logits, token_ids = pairs.reshape(-1, 2).T
        return token_ids, best_logits

    def _run_and_gather(self, step: SlotStep, width: int) -> Array:
        """Runs a step. Returns the last stage's outputs side by side, as [rows × num_logits, tp × width].

        The array is valid only until the next step.
        """
        own_output = self._broadcast_and_forward(step)
        gathered = self._world.gather_logits(own_output, (len(step.tokens), step.num_logits, width))
        return gathered.reshape(-1, gathered.shape[-1])

    def _broadcast_and_forward(self, step: SlotStep) -> Array | None:
        """Runs a step on every rank. Returns rank 0's own output, or None if rank 0 is not in the last stage.

        Raises ValueError if the step exceeds the engine's limits.
        """
        check_step(step, self._limits, self._executor.chunk)
        self._world.broadcast(step)
        return self._executor.forward(step)


def _split_into_rectangles(step: PagedStep) -> list[list[int]]:
    """Returns the indices of a step's sequences, with one list for each `SlotStep` that is needed.

    Sequences that have one token each and are in adjacent slots go together. Any other goes alone.
    """
    slots = step.block_tables[:, 0].tolist()
    query_lens = np.diff(step.query_starts).tolist()
    by_slot = sorted(range(len(slots)), key=slots.__getitem__)
    rectangles = [by_slot[:1]]
    for previous, sequence in pairwise(by_slot):
        if query_lens[previous] == query_lens[sequence] == 1 and slots[sequence] == slots[previous] + 1:
            rectangles[-1].append(sequence)
        else:
            rectangles.append([sequence])
    return rectangles


def _build_slot_step(step: PagedStep, sequences: list[int]) -> tuple[SlotStep, dict[int, int]]:
    """Returns the `SlotStep` for some of a step's sequences, and a map from the step's logit rows to its own.

    The map has only the rows that are in the `SlotStep`, in the order that they have there.
    """
    starts = step.query_starts.tolist()
    token_ids = step.token_ids.tolist()
    seq_lens = step.seq_lens.tolist()
    first = sequences[0]
    query_len = starts[first + 1] - starts[first]
    row_by_index = {index: row for row, index in enumerate(step.logit_indices.tolist())}

    # A `SlotStep` has logits for the last `num_logits` tokens of each sequence, and for at least one.
    num_logits = 1
    for offset in range(query_len):
        if starts[first] + offset in row_by_index:
            num_logits = query_len - offset
            break
    slot_step = SlotStep(
        tokens=[token_ids[starts[each] : starts[each + 1]] for each in sequences],
        num_cached_tokens=[seq_lens[each] - query_len for each in sequences],
        first_slot=int(step.block_tables[first, 0]),
        num_logits=num_logits,
        copies=step.copies,
        long_rope=len(sequences) == 1 and bool(step.long_rope[first]),
        draft=step.draft,
    )

    logit_indices = [index for each in sequences for index in range(starts[each + 1] - num_logits, starts[each + 1])]
    local_rows = {row_by_index[index]: row for row, index in enumerate(logit_indices) if index in row_by_index}
    return slot_step, local_rows


def _is_finite(probe_logits: Array) -> Array:
    """Returns whether each row of logits is free of NaN, given any one of the row's logits, or its maximum.

    A NaN in the hidden state reaches every logit. A maximum that skips NaN is left at float32's lowest value.
    """
    is_finite: Array = np.abs(probe_logits) < _FLOAT32_MAX
    return is_finite


def _select_rows(params: SamplingParams, rows: Sequence[int]) -> SamplingParams:
    """Returns the parameters of these rows, in this order."""
    indices = np.array(rows)
    return SamplingParams(
        temperatures=params.temperatures[indices],
        top_ks=params.top_ks[indices],
        top_ps=params.top_ps[indices],
        min_ps=params.min_ps[indices],
        seeds=params.seeds[indices],
        positions=params.positions[indices],
        edits={new_row: params.edits[row] for new_row, row in enumerate(rows) if row in params.edits},
    )
