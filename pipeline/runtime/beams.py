"""Beam search, with the ranking and the stopping rule of transformers' `generate`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.sampling import largest, log_softmax, penalised
from pipeline.runtime.sequences import Branch, Generating
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.base import Array
from pipeline.spec.work import FinishReason, GenerateRequest


class _Finished(NamedTuple):
    score: float
    tokens: tuple[int, ...]
    finish_reason: FinishReason


class BeamSearch(Generating):
    def __init__(self, request: GenerateRequest, ending: StopChecker) -> None:
        super().__init__(request, ending)
        self.width = self.generation.num_beams
        self._beams: list[tuple[int, ...]] = [()]
        self._logprobs = np.zeros(1, np.float32)
        self._finished: list[_Finished] = []

    def advance(self, token: int | None, logits: Array | None, elapsed: float) -> list[Branch]:
        assert logits is not None
        self.step_times.append(elapsed)
        totals = log_softmax(logits)
        if (penalty := self.generation.repetition_penalty) != 1:
            for row, beam in enumerate(self._beams):
                totals[row] = penalised(totals[row], {*self.prompt, *beam}, penalty)
        totals += self._logprobs[:, None]
        # Enough candidates to fill the beam even if every end token is among them.
        candidates = largest(totals.ravel(), max(2, 1 + len(self.ending.end_ids)) * self.width)
        norm = (len(self._beams[0]) + 1) ** self.generation.length_penalty

        branches: list[Branch] = []
        for place, candidate in enumerate(candidates.tolist()):
            branch = Branch(*divmod(candidate, totals.shape[1]))
            tokens = (*self._beams[branch.parent], branch.token)
            if reason := self.ending.finish_reason(tokens):
                if place < self.width:
                    self._finished.append(_Finished(float(totals[branch]) / norm, tokens, reason))
            elif len(branches) < self.width:
                branches.append(branch)
        self._finished = sorted(self._finished, key=lambda done: -done.score)[: self.width]
        self._beams = [(*self._beams[parent], last) for parent, last in branches]
        self._logprobs = np.array([totals[branch] for branch in branches], np.float32)

        full = len(self._finished) == self.width
        return [] if not branches or (full and self._logprobs[0] / norm <= self._finished[-1].score) else branches

    def outcome(self) -> tuple[Sequence[int], FinishReason]:
        return self._finished[0][1:]
