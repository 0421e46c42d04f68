"""Sequence groups: what each kind of request needs from a step, and what it does with the step's output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from pipeline.runtime.edits import LogitEditor
from pipeline.runtime.sampling import log_softmax, sample, top_k_indices
from pipeline.runtime.step import SamplingParams
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.base import Array
from pipeline.spec.work import (
    FinalOutput,
    FinishReason,
    GenerateOutput,
    GenerateRequest,
    Likelihood,
    PartialOutput,
    ScoreOutput,
    ScoreRequest,
)

_MAX_TOP_K = 2**31 - 1  # a step carries top_k as int32


class Continuation(NamedTuple):
    """A token that extends one of a request's sequences. In beam search, several may extend the same one."""

    parent: int  # the index of that sequence
    token: int


class SequenceGroup(ABC):
    """The sequences of one request: a single one, or one for each beam."""

    prompt: Sequence[int]  # the tokens that are prefilled before any is decoded
    max_cached_tokens: int  # no sequence ever has more in the KV cache
    max_num_seqs = 1  # the most sequences that the group has at once
    needs_logits = True  # the group needs its logits on the host at every step
    is_plain = False  # the group needs only a token from each step, sampled with no edits
    can_overlap = False  # the next step can be launched before `advance` has had the output of this one
    can_end_early = False  # the group may finish before it reaches `max_cached_tokens`

    @property
    def first_logits_position(self) -> int:
        """Returns the first position of the prompt whose logits the group still needs."""
        return len(self.prompt) - 1

    def score_prompt_tokens(self, logits: Array) -> None:
        """Records scores from the logits of prompt positions from `first_logits_position` on, but not the last one."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, token: int | None, logits: Array | None, elapsed_s: float) -> list[Continuation]:
        """Takes one step's output. Returns how the sequences continue, or an empty list if the request is finished.

        Only a `SamplingGroup` gets a `token`. `logits` has a row for each sequence, if the group `needs_logits`.
        `elapsed_s` counts from when the request joined the batch.
        """

    def partial_output(self) -> PartialOutput | None:
        """Returns the update for a streaming client after a step that did not finish the request, or None."""
        return None

    @abstractmethod
    def answer(self) -> FinalOutput:
        """Returns the final output of the finished request."""


class GeneratingGroup(SequenceGroup):
    """What sampling and beam search have in common."""

    def __init__(self, request: GenerateRequest, stop_checker: StopChecker) -> None:
        self.prompt = request.token_ids
        self.generation = request.generation
        self.stop_checker = stop_checker
        self.max_cached_tokens = len(self.prompt) + self.generation.max_new_tokens - 1  # the last token is never fed
        self.can_end_early = bool(stop_checker.end_ids or self.generation.stop)
        self.step_times: list[float] = []
        self.likelihoods: list[Likelihood] = []

    def answer(self) -> GenerateOutput:
        """Returns the finished answer, with its text."""
        token_ids, finish_reason = self.final_sequence()
        return GenerateOutput(
            token_ids=tuple(token_ids),
            text=self.stop_checker.text(token_ids),
            finish_reason=finish_reason,
            step_times=tuple(self.step_times),
            likelihoods=tuple(self.likelihoods),
        )

    @abstractmethod
    def final_sequence(self) -> tuple[Sequence[int], FinishReason]:
        """Returns the answer's tokens, and why the answer ended."""


class SamplingGroup(GeneratingGroup):
    """One sequence, greedy or sampled. Its random numbers depend on the seed and the prompt, never on the batch."""

    def __init__(self, request: GenerateRequest, stop_checker: StopChecker, editor: LogitEditor) -> None:
        super().__init__(request, stop_checker)
        self._request = request
        self.editor = editor if editor.is_needed else None
        self.needs_logits = request.logprobs is not None
        self.is_plain = not (self.editor or self.needs_logits)
        self.can_overlap = not editor.depends_on_tokens
        self.top_k = min(self.generation.top_k, _MAX_TOP_K)
        self.seed = _request_seed(self.generation.seed, self.prompt) if self.generation.temperature else 0
        self._output_ids: list[int] = []
        self._num_streamed_likelihoods = 0

    @property
    def first_logits_position(self) -> int:
        """Returns the prompt's last position, or its first unscored one if the request scores its prompt."""
        last_position = len(self.prompt) - 1
        if self._request.score_prompt:
            return min(len(self.likelihoods), last_position)
        return last_position

    def score_prompt_tokens(self, logits: Array) -> None:
        """Records the likelihood of the prompt token that follows each row of logits."""
        start = 1 + len(self.likelihoods)  # the prompt's first token has no likelihood
        self._add_likelihoods(logits, self.prompt[start : start + len(logits)])

    def advance(self, token: int | None, logits: Array | None, elapsed_s: float) -> list[Continuation]:
        """Appends the sampled token. Returns that token's continuation, or [] if the answer ends with it."""
        assert token is not None
        self.step_times.append(elapsed_s)
        if self.editor:
            token = self.editor.accept_token(token)
        if logits is not None:
            self._add_likelihoods(logits, [token])
        self._output_ids.append(token)
        if self.stop_checker.finish_reason(self._output_ids):
            return []
        return [Continuation(0, token)]

    def final_sequence(self) -> tuple[Sequence[int], FinishReason]:
        """Returns the answer's tokens and finish reason, which is `length` if the grammar reached a dead end."""
        if self.editor and self.editor.grammar_failed:
            return self._output_ids, "length"
        return self._output_ids, self.stop_checker.finish_reason(self._output_ids) or "length"

    def partial_output(self) -> PartialOutput | None:
        """Returns the newest token and the likelihoods since the last call, or None if the request does not stream."""
        if not self._request.stream:
            return None
        likelihoods = tuple(self.likelihoods[self._num_streamed_likelihoods :])
        self._num_streamed_likelihoods = len(self.likelihoods)
        return PartialOutput((self._output_ids[-1],), likelihoods)

    def draw(self, logits: Array, draft_tokens: Sequence[int] = ()) -> int:
        """Returns the token that a step would sample from one row of logits, after `draft_tokens`. Changes nothing."""
        generation = self.generation
        position = len(self._output_ids)
        edits = {}
        if self.editor:
            edits[0] = self.editor.edits(position, draft_tokens)[-1]
        params = SamplingParams(
            temperatures=np.array([generation.temperature], np.float32),
            top_ks=np.array([self.top_k], np.int32),
            top_ps=np.array([generation.top_p], np.float32),
            min_ps=np.array([generation.min_p], np.float32),
            seeds=np.array([self.seed], np.int64),
            positions=np.array([position + len(draft_tokens)], np.int32),
            edits=edits,
        )
        return int(sample(logits[None], params)[0])

    def _add_likelihoods(self, logits: Array, token_ids: Sequence[int]) -> None:
        """Records each token's log probability under its row of logits, with the top alternatives."""
        num_alternatives = self._request.logprobs
        for logprobs, token in zip(log_softmax(logits), token_ids, strict=True):
            top_ids = top_k_indices(logprobs, num_alternatives).tolist() if num_alternatives else []
            alternatives = tuple((top_id, float(logprobs[top_id])) for top_id in top_ids)
            self.likelihoods.append(Likelihood(float(logprobs[token]), alternatives))


def _request_seed(seed: int, prompt: Sequence[int]) -> int:
    """Returns a 63-bit hash of a seed and a prompt, so that one seed gives different prompts different noise."""
    digest = blake2b(np.array([seed, *prompt], "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class ScoringGroup(SequenceGroup):
    """Scores given tokens. It stores one number for each, and their logits only if the request has `keep_logits`."""

    def __init__(self, request: ScoreRequest) -> None:
        self._request = request
        self.prompt = request.token_ids[: request.decode_from or -1]
        self.max_cached_tokens = len(request.token_ids) - 1
        self.can_overlap = len(self.prompt) == self.max_cached_tokens  # there is then no next step
        self._logprobs: list[float] = []
        self._kept_logits: list[Array] = []
        self._is_greedy = True

    @property
    def first_logits_position(self) -> int:
        """Returns the position before the next token to score, since the logits at p score token p + 1."""
        return min(self._request.start - 1 + len(self._logprobs), len(self.prompt) - 1)

    def score_prompt_tokens(self, logits: Array) -> None:
        """Records the log probability of the given token that follows each row of logits."""
        start = self._request.start + len(self._logprobs)
        targets = np.array(self._request.token_ids[start : start + len(logits)])
        self._logprobs += log_softmax(logits)[np.arange(len(logits)), targets].tolist()
        self._is_greedy &= bool((logits.argmax(axis=-1) == targets).all())
        if self._request.keep_logits:
            self._kept_logits.append(logits.copy())

    def advance(self, token: int | None, logits: Array | None, elapsed_s: float) -> list[Continuation]:
        """Scores one token. Returns that token as the continuation, or [] if it was the last."""
        assert logits is not None
        self.score_prompt_tokens(logits)
        token_ids = self._request.token_ids
        next_to_score = self._request.start + len(self._logprobs)
        if next_to_score >= len(token_ids):
            return []
        return [Continuation(0, token_ids[next_to_score - 1])]

    def answer(self) -> ScoreOutput:
        """Returns the scores, with the logits if the request keeps them."""
        logits = np.concatenate(self._kept_logits) if self._kept_logits else None
        return ScoreOutput(tuple(self._logprobs), self._is_greedy, logits)
