"""The engine that guesses: a smaller model with a KV cache of its own, or a narrower copy that reads the target's."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from pipeline.runtime.batch import logits_step
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.lockstep import Executor
from pipeline.runtime.state import RequestState
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.text import common_prefix_len

_ONE_STEP = 4  # so few tokens take about as long as one
_TRUSTED = 5  # of its steps: the first are slow
_TAIL = 64
# Until they are measured: its step, as a share of the target's, and a token of a prompt, as a share of its step.
_STEP, _READING = 0.25, 0.15


class Drafter:
    def __init__(
        self,
        executor: Executor,
        engine: EngineSpec,
        vocab_size: int,
        chunk: int,
        shared_cache: KvCache | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`vocab_size` is the target's, which may be padded otherwise. `shared_cache` is the target's too."""
        self._executor = executor
        self._engine = engine
        self._vocab_size = vocab_size
        self._chunk = chunk
        self._shared_cache = shared_cache
        self._clock = clock
        self._block_table = np.arange(executor.num_blocks, dtype=np.int32)[None]
        self._request: RequestState | None = None
        self._held = ""  # what its cache has the keys and values of
        self._steps: deque[float] = deque(maxlen=9)
        self._reading: float | None = None

    def step_seconds(self, target_step: float) -> float:
        return min(self._steps) if len(self._steps) >= _TRUSTED else _STEP * target_step

    def begin(self, request: RequestState, text: str, room: int) -> None:
        """Prepares to guess up to `room` tokens. The target has stored all of the text but its last token."""
        if request is not self._request:
            # It reuses no more of another request's text than the target did, so it shares nothing between clients.
            self._request = request
            self._held = self._held[: request.num_reused_tokens]
        stored = text[:-1]
        if self._shared_cache:
            self._held = stored
            self._block_table = self._shared_cache.block_tables([request.sequences[0].row], len(text) + room)
            return
        # Mostly only its last few guesses are wrong, so the rest is compared at once.
        same = max(0, len(self._held) - _TAIL) if stored.startswith(self._held[:-_TAIL]) else 0
        self._held = stored[: same + common_prefix_len(self._held[same:], stored[same:])]

    def takes(self, text: str) -> bool:
        return len(text) <= self._engine.limits.max_seq_len

    def seconds_behind(self, text: str, step_seconds: float) -> float:
        """What reading the text would take, beyond one step."""
        return max(0, len(text) - len(self._held) - _ONE_STEP) * (self._reading or _READING * step_seconds)

    def logits(self, text: str) -> Array:
        """Returns the logits for the token after a text that goes on from the last one."""
        started, last_id = self._clock(), self._engine.model.vocab_size - 1
        unread = len(text) - len(self._held)
        long_rope = len(text) > (self._engine.rope_switch or len(text))
        for start in range(len(self._held), len(text), self._chunk):
            token_ids = [min(ord(each), last_id) for each in text[start : start + self._chunk]]
            block_table = self._block_table[:, : -(-(start + len(token_ids)) // self._executor.block_size)]
            step = logits_step(token_ids, start, block_table, long_rope=long_rope, draft=True)
            logits: Array = self._executor.launch(step)().logits[0]
        self._held, seconds = text, self._clock() - started
        if unread <= _ONE_STEP:
            self._steps.append(seconds)
        elif unread > 4 * _ONE_STEP:
            self._reading = seconds / unread
        if (missing := self._vocab_size - len(logits)) > 0:
            return np.pad(logits, (0, missing), constant_values=-np.inf)
        return logits[: self._vocab_size]
