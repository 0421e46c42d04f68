"""Beam search, with the ranking and the stopping rule of transformers' `generate`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.sampling import apply_repetition_penalty, log_softmax, top_k_indices
from pipeline.runtime.sequences import Continuation, GeneratingGroup
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.base import Array
from pipeline.spec.work import FinishReason, GenerateRequest


class _FinishedBeam(NamedTuple):
    """A beam that has ended, and so is a candidate for the answer."""

    score: float  # the beam's log probability, divided by length ** length_penalty
    token_ids: tuple[int, ...]
    finish_reason: FinishReason


class BeamSearchGroup(GeneratingGroup):
    """The running and the finished beams of one request."""

    def __init__(self, request: GenerateRequest, stop_checker: StopChecker) -> None:
        super().__init__(request, stop_checker)
        self.max_num_seqs = self.generation.num_beams
        self._beams: list[tuple[int, ...]] = [()]  # each running beam's tokens after the prompt, best first
        self._beam_logprobs = np.zeros(1, np.float32)
        self._finished: list[_FinishedBeam] = []  # best first

    def advance(self, token: int | None, logits: Array | None, elapsed_s: float) -> list[Continuation]:
        """Takes one step of the search. Returns the best continuations that have not ended, or [] once it is over."""
        assert logits is not None
        self.step_times.append(elapsed_s)
        num_beams = self.max_num_seqs
        logprobs = self._cumulative_logprobs(logits)
        # Enough candidates to fill the beams even if every end token is among them.
        num_candidates = max(2, 1 + len(self.stop_checker.end_ids)) * num_beams
        candidates = top_k_indices(logprobs.ravel(), num_candidates)
        length_divisor = (len(self._beams[0]) + 1) ** self.generation.length_penalty

        continuations: list[Continuation] = []
        for rank, flat_index in enumerate(candidates.tolist()):
            candidate = Continuation(*divmod(flat_index, logprobs.shape[1]))
            token_ids = (*self._beams[candidate.parent], candidate.token)
            finish_reason = self.stop_checker.finish_reason(token_ids)
            if finish_reason:
                if rank < num_beams:
                    score = float(logprobs[candidate]) / length_divisor
                    self._finished.append(_FinishedBeam(score, token_ids, finish_reason))
            elif len(continuations) < num_beams:
                continuations.append(candidate)

        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:num_beams]
        self._beams = [(*self._beams[parent], next_token) for parent, next_token in continuations]
        self._beam_logprobs = np.array([logprobs[continuation] for continuation in continuations], np.float32)
        if continuations and len(self._finished) == num_beams:
            best_running_score = self._beam_logprobs[0] / length_divisor
            if best_running_score <= self._finished[-1].score:
                return []
        return continuations

    def final_sequence(self) -> tuple[Sequence[int], FinishReason]:
        """Returns the best finished beam's tokens, and why that beam ended."""
        best = self._finished[0]
        return best.token_ids, best.finish_reason

    def _cumulative_logprobs(self, logits: Array) -> Array:
        """Returns the log probability of each beam extended by each token, as [beams, vocabulary].

        Any repetition penalty is applied to the log probabilities, as in transformers, and not to the logits.
        """
        logprobs = log_softmax(logits)
        penalty = self.generation.repetition_penalty
        if penalty != 1:
            for row, beam in enumerate(self._beams):
                logprobs[row] = apply_repetition_penalty(logprobs[row], {*self.prompt, *beam}, penalty)
        logprobs += self._beam_logprobs[:, None]
        return logprobs
