"""Rank 0 decides each step, and the other ranks follow it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pipeline.runtime.contiguous.step import SlotExecutor, SlotStep, check_step
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array

_REST, _STOP = "rest", "stop"


class Lockstep:
    def __init__(self, world: World, executor: SlotExecutor, engine: EngineSpec) -> None:
        self._world, self._executor = world, executor
        self._limits, self._chunk, self._top_k = engine.limits, executor.chunk, executor.top_k
        self._vocab = engine.model.vocab_size
        self._vocab_slice = -(-self._vocab // engine.parallel.tp)

    def forward(self, step: SlotStep) -> Array:
        """Logits, [rows, picked, vocabulary], good until the next step; or if greedy, tokens, [rows, picked].

        After a `top` step, the logits of all but the best tokens are -inf.
        """
        check_step(step, self._limits, self._chunk)
        self._world.broadcast(step)
        own = self._executor.forward(step)
        width = 2 if step.greedy else 2 * self._top_k if step.top else self._vocab_slice
        gathered = self._world.gather_logits(own, (len(step.tokens), step.picked, width))
        if step.top:
            values, indices = gathered.reshape(-1, 2, self._top_k).swapaxes(0, 1)
            logits = np.full((len(values), self._vocab_slice), -np.inf, np.float32)
            # A row of NaN has no order, so its indices may be anything.
            np.put_along_axis(logits, indices.astype(np.int64) % self._vocab_slice, values, axis=1)
            gathered = logits.reshape(len(step.tokens), step.picked, -1)
        if not step.greedy:
            return gathered[..., : self._vocab]
        winner = gathered[..., 0::2].argmax(axis=-1, keepdims=True)
        index = np.take_along_axis(gathered[..., 1::2], winner, axis=-1).astype(np.int64)
        tokens: Array = (winner * self._vocab_slice + index)[..., 0]
        return tokens

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Lets the other ranks sleep while rank 0 waits for work."""
        self._world.broadcast(_REST)
        self._world.waiting = True
        yield
        self._world.waiting = False
        self._world.barrier()

    def stop(self) -> None:
        self._world.broadcast(_STOP)

    def follow(self, draft: SlotExecutor | None = None) -> None:
        while (order := self._world.broadcast()) != _STOP:
            if order == _REST:
                self._world.barrier()
            elif (logits := (draft if draft and order.draft else self._executor).forward(order)) is not None:
                self._world.send_logits(logits)
