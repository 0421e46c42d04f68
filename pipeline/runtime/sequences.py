"""A request in progress: what it does with each step's logits."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import NamedTuple

import numpy as np

from pipeline.runtime.constraints import Constraint
from pipeline.runtime.ending import Ending
from pipeline.runtime.sampling import choose, largest, log_softmax, penalised, shifted
from pipeline.spec.base import Array
from pipeline.spec.work import (
    Answer,
    FinishReason,
    Generated,
    GenerateRequest,
    Likelihood,
    Partial,
    Scored,
    ScoreRequest,
)


class Branch(NamedTuple):
    """One of a request's sequences goes on with this token. Several may continue the same parent."""

    parent: int
    token: int


class SequenceGroup(ABC):
    """The sequences of one request: one, or a beam each."""

    prompt: Sequence[int]  # prefilled before any token is decoded
    width = 1  # the most sequences that it has at once
    greedy = False  # whether `advance` can make do with the best token in place of a row of logits

    def candidates(self) -> float:
        """How many of a row's best logits decide what `advance` does with it, now and at every later position."""
        return np.inf

    def wanted(self, start: int, stop: int) -> int:
        """For how many tokens at the end of prompt[start:stop], short of the prompt's last, it wants logits."""
        return 0

    def read_prompt(self, logits: Array) -> None:
        """Takes the logits that `wanted` asked for."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, logits: Array) -> list[Branch]:
        """Takes a row of logits for each of its sequences. Returns the next ones, or none when it is done."""

    def news(self) -> Partial | None:
        """What a streaming client should hear after a step that did not finish it."""
        return None

    @abstractmethod
    def answer(self) -> Answer: ...


class Generating(SequenceGroup):
    def __init__(self, request: GenerateRequest, ending: Ending) -> None:
        self.prompt = request.token_ids
        self.generation = request.generation
        self.ending = ending
        self._joined = time.perf_counter()
        self._times: list[float] = []
        self.likelihoods: list[Likelihood] = []

    def advance(self, logits: Array) -> list[Branch]:
        branches = self.extend(logits)
        self._times.append(time.perf_counter() - self._joined)
        return branches

    def answer(self) -> Generated:
        tokens, reason = self.outcome()
        return Generated(tuple(tokens), self.ending.text(tokens), reason, tuple(self._times), tuple(self.likelihoods))

    @abstractmethod
    def extend(self, logits: Array) -> list[Branch]: ...

    @abstractmethod
    def outcome(self) -> tuple[Sequence[int], FinishReason]: ...


class Sampling(Generating):
    """Greedy or sampled. Its random numbers come from the seed and the prompt, never from its neighbours."""

    def __init__(self, request: GenerateRequest, ending: Ending, constraint: Constraint | None = None) -> None:
        super().__init__(request, ending)
        how = self.generation
        self._request, self._constraint = request, constraint
        self._rng = np.random.default_rng([how.seed, *self.prompt])
        self._seen = set(self.prompt)
        self._biases = {int(token): bias for token, bias in (how.logit_bias or {}).items() if bias}
        self._penalties: dict[int, float] = {}  # for frequency and presence, by the answer's tokens
        self._counts_tokens = bool(how.frequency_penalty or how.presence_penalty)
        self._early = request.stop_rules.min_tokens  # tokens still to come before one may end the answer
        plain = how.repetition_penalty == 1 and not (constraint or self._biases or self._counts_tokens or self._early)
        self.greedy = plain and how.temperature == 0 and request.logprobs is None
        # Whether a token from far down the row may be the one that is chosen.
        self._lifts = bool(constraint) or max(self._biases.values(), default=0) > 0
        self._lifts |= how.repetition_penalty < 1 or min(how.frequency_penalty, how.presence_penalty) < 0
        self._tokens: list[int] = []
        self._told = 0  # likelihoods that have been streamed

    def candidates(self) -> float:
        how = self.generation
        kept = how.top_k if how.temperature else 1
        if not kept or self._lifts or self._request.logprobs is not None or self._request.score_prompt:
            return np.inf
        if self._early:
            kept += len(self.ending.early_ids)
        # Each token that is marked down may lose its place, and so may each that the answer is still to have.
        to_come = how.max_new_tokens - len(self._tokens) - 1
        if how.repetition_penalty > 1:
            return kept + len(self._biases) + len(self._seen) + to_come
        return kept + len(self._biases) + (len(self._penalties) + to_come) * self._counts_tokens

    def wanted(self, start: int, stop: int) -> int:
        return min(stop, len(self.prompt) - 1) - start if self._request.score_prompt else 0

    def read_prompt(self, logits: Array) -> None:
        first = 1 + len(self.likelihoods)
        self._weigh(logits, self.prompt[first : first + len(logits)])

    def extend(self, logits: Array) -> list[Branch]:
        if logits.ndim == 1:
            token = int(logits[0])
        else:
            token = self._choose(logits[0])
            if self._request.logprobs is not None:
                self._weigh(logits, [token])
        self._tokens.append(token)
        self._seen.add(token)
        return [] if self.ending.reason(self._tokens) else [Branch(0, token)]

    def outcome(self) -> tuple[Sequence[int], FinishReason]:
        broken = self._constraint and self._constraint.broken
        return self._tokens, "length" if broken else self.ending.reason(self._tokens) or "length"

    def news(self) -> Partial | None:
        if not self._request.stream:
            return None
        told, self._told = self._told, len(self.likelihoods)
        return Partial((self._tokens[-1],), tuple(self.likelihoods[told:]))

    def rehearsal(self) -> Callable[[Array], int]:
        """Chooses its next tokens from other logits, with the random numbers that it will use, and leaves no trace."""
        other = copy(self)
        other._rng, other._constraint = deepcopy(self._rng), copy(self._constraint)
        other._seen, other._penalties = set(self._seen), dict(self._penalties)

        def choose_next(logits: Array) -> int:
            other._seen.add(token := other._choose(logits))
            return token

        return choose_next

    def _choose(self, logits: Array) -> int:
        how, constraint = self.generation, self._constraint
        scores = shifted(penalised(shifted(logits, self._biases), self._seen, how.repetition_penalty), self._penalties)
        if self._early:
            self._early -= 1
            scores = shifted(scores, {token: -np.inf for token in self.ending.early_ids if token < len(scores)})
        token = choose(constraint.masked(scores) if constraint else scores, how, self._rng)
        if self._counts_tokens:
            self._penalties[token] = self._penalties.get(token, -how.presence_penalty) - how.frequency_penalty
        return constraint.take(token) if constraint else token

    def _weigh(self, logits: Array, tokens: Sequence[int]) -> None:
        alternatives = self._request.logprobs
        for row, token in zip(log_softmax(logits), tokens, strict=True):
            top = largest(row, alternatives).tolist() if alternatives else []
            self.likelihoods.append(Likelihood(float(row[token]), tuple((best, float(row[best])) for best in top)))


class Scoring(SequenceGroup):
    """Keeps one number a token, so a long text never has all its logits in memory unless they are asked for."""

    def __init__(self, request: ScoreRequest) -> None:
        self._request = request
        self.prompt = request.token_ids[: request.decode_from or -1]
        self._logprobs: list[float] = []
        self._logits: list[Array] = []
        self._greedy = True

    def wanted(self, start: int, stop: int) -> int:
        # The logits at position p score token p + 1.
        return max(0, min(stop, len(self.prompt) - 1) - max(start, self._request.start - 1))

    def read_prompt(self, logits: Array) -> None:
        first = self._request.start + len(self._logprobs)
        targets = np.array(self._request.token_ids[first : first + len(logits)])
        self._logprobs += log_softmax(logits)[np.arange(len(logits)), targets].tolist()
        self._greedy &= bool((logits.argmax(axis=-1) == targets).all())
        if self._request.keep_logits:
            self._logits.append(logits.copy())

    def advance(self, logits: Array) -> list[Branch]:
        self.read_prompt(logits)
        scored, tokens = self._request.start + len(self._logprobs), self._request.token_ids
        return [Branch(0, tokens[scored - 1])] if scored < len(tokens) else []

    def answer(self) -> Scored:
        return Scored(tuple(self._logprobs), self._greedy, np.concatenate(self._logits) if self._logits else None)
