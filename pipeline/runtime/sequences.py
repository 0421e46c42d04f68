"""What each kind of request needs from a step, and what it does with the result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from pipeline.runtime.edits import LogitEditor
from pipeline.runtime.sampling import largest, log_softmax, sample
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

_MAX_TOP_K = 2**31 - 1


class Branch(NamedTuple):
    """One of a request's sequences goes on with this token. Several may continue the same parent."""

    parent: int
    token: int


class SequenceGroup(ABC):
    """The sequences of one request: one, or a beam each."""

    prompt: Sequence[int]  # prefilled before any token is decoded
    max_cached_tokens: int  # a sequence never has more in the KV cache
    width = 1  # the most sequences that it has at once
    needs_logits = True  # on the host, at every step
    is_plain = False  # all it needs of a step is a token, drawn with no edits
    can_overlap = False  # its next step can be launched before `advance` has had the result of this one
    can_end_early = False  # before `max_cached_tokens`

    @property
    def first_unread(self) -> int:
        """Returns the first position of the prompt whose logits it still needs."""
        return len(self.prompt) - 1

    def read_prompt(self, logits: Array) -> None:
        """Takes the logits of the positions from `first_unread` on, short of the prompt's last."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, token: int | None, logits: Array | None, elapsed: float) -> list[Branch]:
        """Returns its next sequences, or none when it is done.

        It gets the token that was drawn for it, if it is a `Sampling`, and a row of logits for each of its sequences,
        if it needs them. `elapsed` is the seconds since it joined the batch.
        """

    def partial_output(self) -> PartialOutput | None:
        """Returns what a streaming client should hear after a step that did not finish it."""
        return None

    @abstractmethod
    def answer(self) -> FinalOutput: ...


class Generating(SequenceGroup):
    def __init__(self, request: GenerateRequest, ending: StopChecker) -> None:
        self.prompt = request.token_ids
        self.generation = request.generation
        self.ending = ending
        self.max_cached_tokens = len(self.prompt) + self.generation.max_new_tokens - 1
        self.can_end_early = bool(ending.end_ids or self.generation.stop)
        self.step_times: list[float] = []
        self.likelihoods: list[Likelihood] = []

    def answer(self) -> GenerateOutput:
        tokens, reason = self.outcome()
        text = self.ending.text(tokens)
        return GenerateOutput(tuple(tokens), text, reason, tuple(self.step_times), tuple(self.likelihoods))

    @abstractmethod
    def outcome(self) -> tuple[Sequence[int], FinishReason]: ...


class Sampling(Generating):
    """Greedy or sampled. Its random numbers come from the seed and the prompt, never from its neighbours."""

    def __init__(self, request: GenerateRequest, ending: StopChecker, editor: LogitEditor) -> None:
        super().__init__(request, ending)
        self._request = request
        self.editor = editor if editor.is_needed else None
        self.needs_logits = request.logprobs is not None
        self.is_plain = not (self.editor or self.needs_logits)
        self.can_overlap = not editor.depends_on_tokens
        self.top_k = min(self.generation.top_k, _MAX_TOP_K)
        self.seed = _seed(self.generation.seed, self.prompt) if self.generation.temperature else 0
        self._tokens: list[int] = []
        self._num_streamed_likelihoods = 0

    @property
    def first_unread(self) -> int:
        last = len(self.prompt) - 1
        return min(len(self.likelihoods), last) if self._request.score_prompt else last

    def read_prompt(self, logits: Array) -> None:
        first = 1 + len(self.likelihoods)
        self._add_likelihoods(logits, self.prompt[first : first + len(logits)])

    def advance(self, token: int | None, logits: Array | None, elapsed: float) -> list[Branch]:
        assert token is not None
        self.step_times.append(elapsed)
        if self.editor:
            token = self.editor.accept_token(token)
        if logits is not None:
            self._add_likelihoods(logits, [token])
        self._tokens.append(token)
        return [] if self.ending.finish_reason(self._tokens) else [Branch(0, token)]

    def outcome(self) -> tuple[Sequence[int], FinishReason]:
        if self.editor and self.editor.broken:
            return self._tokens, "length"
        return self._tokens, self.ending.finish_reason(self._tokens) or "length"

    def partial_output(self) -> PartialOutput | None:
        if not self._request.stream:
            return None
        likelihoods = tuple(self.likelihoods[self._num_streamed_likelihoods :])
        self._num_streamed_likelihoods = len(self.likelihoods)
        return PartialOutput((self._tokens[-1],), likelihoods)

    def draw(self, logits: Array, guesses: Sequence[int] = ()) -> int:
        """Returns the token that a step would draw from one row of logits, after these guesses. Changes nothing."""
        generation = self.generation
        position = len(self._tokens)
        params = SamplingParams(
            np.array([generation.temperature], np.float32),
            np.array([self.top_k], np.int32),
            np.array([generation.top_p], np.float32),
            np.array([generation.min_p], np.float32),
            np.array([self.seed], np.int64),
            np.array([position + len(guesses)], np.int32),
            {0: self.editor.edits(position, guesses)[-1]} if self.editor else {},
        )
        return int(sample(logits[None], params)[0])

    def _add_likelihoods(self, logits: Array, tokens: Sequence[int]) -> None:
        alternatives = self._request.logprobs
        for row, token in zip(log_softmax(logits), tokens, strict=True):
            top = largest(row, alternatives).tolist() if alternatives else []
            self.likelihoods.append(Likelihood(float(row[token]), tuple((best, float(row[best])) for best in top)))


def _seed(seed: int, prompt: Sequence[int]) -> int:
    """Returns 63 bits that depend on both, so that one seed gives different prompts different noise."""
    digest = blake2b(np.array([seed, *prompt], "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Scoring(SequenceGroup):
    """Keeps one number a token, so a long text never has all its logits in memory unless they are asked for."""

    def __init__(self, request: ScoreRequest) -> None:
        self._request = request
        self.prompt = request.token_ids[: request.decode_from or -1]
        self.max_cached_tokens = len(request.token_ids) - 1
        self.can_overlap = len(self.prompt) == self.max_cached_tokens  # it then has no next step
        self._logprobs: list[float] = []
        self._logits: list[Array] = []
        self._greedy = True

    @property
    def first_unread(self) -> int:
        # The logits at position p score token p + 1.
        return min(self._request.start - 1 + len(self._logprobs), len(self.prompt) - 1)

    def read_prompt(self, logits: Array) -> None:
        first = self._request.start + len(self._logprobs)
        targets = np.array(self._request.token_ids[first : first + len(logits)])
        self._logprobs += log_softmax(logits)[np.arange(len(logits)), targets].tolist()
        self._greedy &= bool((logits.argmax(axis=-1) == targets).all())
        if self._request.keep_logits:
            self._logits.append(logits.copy())

    def advance(self, token: int | None, logits: Array | None, elapsed: float) -> list[Branch]:
        assert logits is not None
        self.read_prompt(logits)
        scored, tokens = self._request.start + len(self._logprobs), self._request.token_ids
        return [Branch(0, tokens[scored - 1])] if scored < len(tokens) else []

    def answer(self) -> ScoreOutput:
        return ScoreOutput(tuple(self._logprobs), self._greedy, np.concatenate(self._logits) if self._logits else None)
