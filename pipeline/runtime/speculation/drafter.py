"""Runs the draft model: a smaller model with a KV cache of its own, or a narrower copy that reads the target's."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from pipeline.runtime.batch import single_sequence_step
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.lockstep import Executor
from pipeline.runtime.state import RequestState
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len

_MAX_DECODE_TOKENS = 4  # a step with so few tokens takes about as long as a step with one
_MAX_UNTIMED_PREFILL_TOKENS = 4 * _MAX_DECODE_TOKENS  # only a longer prefill shows what a token costs
_MAX_STEP_SAMPLES = 9  # the durations of this many recent decode steps are kept
_MIN_STEP_SAMPLES = 5  # fewer durations than this are not trusted, since the first steps are slow
_TAIL_TOKENS = 64  # rejected tokens are usually among this many at the end of the draft's cache
# These costs are assumed until they are measured.
_DEFAULT_STEP_COST = 0.25  # a draft step, as a share of the target's
_DEFAULT_PREFILL_TOKEN_COST = 0.15  # a token of prefill, as a share of a draft step


class Drafter:
    """Feeds one sequence to the draft model, and times its steps. Sequences are strings, from `to_token_string`."""

    def __init__(
        self,
        executor: Executor,
        engine: EngineSpec,
        target_vocab_size: int,
        prefill_chunk: int,
        shared_cache: KvCache | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Wraps the draft's executor. `shared_cache` is the target's KV cache, if the draft has none of its own."""
        self._executor = executor
        self._engine = engine
        self._target_vocab_size = target_vocab_size  # the two vocabularies may be padded differently
        self._prefill_chunk = prefill_chunk
        self._shared_cache = shared_cache
        self._clock = clock
        self._block_table = np.arange(executor.num_blocks, dtype=np.int32)[None]
        self._request: RequestState | None = None
        self._cached = ""  # the tokens whose keys and values the draft's cache has
        self._step_times_s: deque[float] = deque(maxlen=_MAX_STEP_SAMPLES)
        self._prefill_token_s: float | None = None

    def step_time_s(self, target_step_s: float) -> float:
        """Returns the expected duration of one decode step of the draft model."""
        if len(self._step_times_s) >= _MIN_STEP_SAMPLES:
            return min(self._step_times_s)
        return _DEFAULT_STEP_COST * target_step_s

    def begin(self, request: RequestState, token_string: str, max_draft_tokens: int) -> None:
        """Prepares to draft for a request, by forgetting the tokens in the draft's cache that its sequence lacks.

        All of the request's tokens but the last must be in the target's cache.
        """
        if request is not self._request:
            # The draft reuses no more of another request than the target did, so it shares nothing between clients.
            self._request = request
            self._cached = self._cached[: request.num_reused_tokens]
        target_cached = token_string[:-1]
        if self._shared_cache:
            self._cached = target_cached
            max_seq_len = len(token_string) + max_draft_tokens
            self._block_table = self._shared_cache.block_tables([request.sequences[0].table_row], max_seq_len)
            return

        # Usually only the last few cached tokens were rejected, so all before the tail is compared at once.
        num_valid = 0
        if target_cached.startswith(self._cached[:-_TAIL_TOKENS]):
            num_valid = max(0, len(self._cached) - _TAIL_TOKENS)
        num_valid += common_prefix_len(self._cached[num_valid:], target_cached[num_valid:])
        self._cached = target_cached[:num_valid]

    def fits(self, token_string: str) -> bool:
        """Returns whether a sequence is within the draft engine's `max_seq_len`."""
        return len(token_string) <= self._engine.limits.max_seq_len

    def catch_up_time_s(self, token_string: str, draft_step_s: float) -> float:
        """Returns how long prefilling a sequence's uncached tokens is expected to take, beyond one decode step."""
        num_extra_tokens = max(0, len(token_string) - len(self._cached) - _MAX_DECODE_TOKENS)
        prefill_token_s = self._prefill_token_s or _DEFAULT_PREFILL_TOKEN_COST * draft_step_s
        return num_extra_tokens * prefill_token_s

    def next_logits(self, token_string: str) -> Array:
        """Runs the draft model over a sequence's uncached tokens, and returns the logits for the token after them.

        The sequence must extend the cached one. The logits are cut or padded to the target's vocabulary. The run's
        duration updates the estimates.
        """
        start_time = self._clock()
        num_new_tokens = len(token_string) - len(self._cached)
        max_token_id = self._engine.model.vocab_size - 1
        rope_switch = self._engine.rope_switch
        long_rope = bool(rope_switch and len(token_string) > rope_switch)
        for start in range(len(self._cached), len(token_string), self._prefill_chunk):
            chunk = token_string[start : start + self._prefill_chunk]
            token_ids = [min(ord(character), max_token_id) for character in chunk]
            num_blocks = -(-(start + len(token_ids)) // self._executor.block_size)
            block_table = self._block_table[:, :num_blocks]
            step = single_sequence_step(token_ids, start, block_table, long_rope=long_rope, draft=True)
            wait_for_output = self._executor.launch(step)
            logits: Array = wait_for_output().logits[0]
        self._cached = token_string

        duration_s = self._clock() - start_time
        if num_new_tokens <= _MAX_DECODE_TOKENS:
            self._step_times_s.append(duration_s)
        elif num_new_tokens > _MAX_UNTIMED_PREFILL_TOKENS:
            self._prefill_token_s = duration_s / num_new_tokens

        num_missing = self._target_vocab_size - len(logits)
        if num_missing > 0:
            return np.pad(logits, (0, num_missing), constant_values=-np.inf)
        return logits[: self._target_vocab_size]
