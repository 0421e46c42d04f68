"""The engine that guesses: a smaller model with a KV cache of its own, or a narrower copy that reads the target's."""

import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from operator import eq

import numpy as np

from pipeline.runtime.contiguous.step import SlotStep
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array

_ONE_STEP = 4  # so few tokens take about as long as one
_TRUSTED = 5  # of its steps: the first are slow
_TAIL = 64
# Until they are measured: its step, as a share of the target's, and a token of a prompt, as a share of its step.
_STEP, _READING = 0.25, 0.15


class Drafter:
    def __init__(
        self,
        forward: Callable[[SlotStep], Array],
        engine: EngineSpec,
        vocab_size: int,
        chunk: int,
        top_k: int,
        shares_cache: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`vocab_size` is the target's, which may be padded otherwise."""
        self.forward, self._engine, self._vocab_size, self._chunk = forward, engine, vocab_size, chunk
        self._top_k, self._shares_cache, self._clock = top_k, shares_cache, clock
        self._held = ""  # what its slot has the keys and values of
        self._steps: deque[float] = deque(maxlen=9)
        self._reading: float | None = None

    def step_seconds(self, target_step: float) -> float:
        return min(self._steps) if len(self._steps) >= _TRUSTED else _STEP * target_step

    def keep_only(self, tokens: int) -> None:
        self._held = self._held[:tokens]

    def begin(self, text: str) -> None:
        """The target has stored all of the text but its last token, in slot 0."""
        stored = text[:-1]
        if self._shares_cache:
            self._held = stored
        else:  # mostly only its last few guesses are wrong
            same = max(0, len(self._held) - _TAIL) * stored.startswith(self._held[:-_TAIL])
            self._held = stored[: same + sum(takewhile(bool, map(eq, self._held[same:], stored[same:])))]

    def takes(self, text: str) -> bool:
        return len(text) <= self._engine.limits.max_seq_len

    def seconds_behind(self, text: str, step_seconds: float) -> float:
        """What reading the text would take, beyond one step."""
        return max(0, len(text) - len(self._held) - _ONE_STEP) * (self._reading or _READING * step_seconds)

    def logits(self, text: str, candidates: float) -> Array:
        """For the token after a text that goes on from the last one. So many of the best will do."""
        started, last_id = self._clock(), self._engine.model.vocab_size - 1
        unread, top = len(text) - len(self._held), candidates <= self._top_k
        for start in range(len(self._held), len(text), self._chunk):
            tokens = [min(ord(each), last_id) for each in text[start : start + self._chunk]]
            logits: Array = self.forward(SlotStep([tokens], [start], top=top, draft=True))[0, 0]
        self._held, seconds = text, self._clock() - started
        if unread <= _ONE_STEP:
            self._steps.append(seconds)
        elif unread > 4 * _ONE_STEP:
            self._reading = seconds / unread
        if (missing := self._vocab_size - len(logits)) > 0:
            return np.pad(logits, (0, missing), constant_values=-np.inf)
        return logits[: self._vocab_size]
