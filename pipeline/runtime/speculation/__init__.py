"""Speculation: cheap guesses at a sequence's next tokens, which the engine checks in one step.

The scheduler chooses each token from the engine's logits as it always does, and keeps a guess only where that is the
same. So nothing here decides an answer, only how soon it comes. A guess is made while the tokens that it is expected
to add are worth more than its time.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pipeline.runtime.sequences import Sampling
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.speculation.ngrams import Ngrams, spelt
from pipeline.runtime.speculation.odds import Odds, StepTimes
from pipeline.spec.base import Array

_DRAFT_PRIOR = 0.7
_LEADS = (0.25, 0.5, 1, 2)  # of a guess's logit over the next best, which foretells more than its probability does
_PROBING = 0.01  # the share of the time that is spent on asking whether a draft that did not pay now would
_FIRST_PROBING, _MOST_PROBING = 2.0, 50.0
_SHORTEST_HORIZON = 8  # tokens that an answer is expected to go on for; a longer one, for as long again
_SMOOTHING = 0.9


@dataclass
class _Round:
    started: float
    guesses: list[int] = field(default_factory=list)
    drafted: dict[int, tuple[int, int]] = field(default_factory=dict)  # by place: the token and its confidence
    choose: Callable[[Array], int] | None = None
    reading: float = 0.0  # seconds that the draft spent on catching up


class Speculator:
    def __init__(
        self, most: int, drafter: Drafter | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._most, self._drafter, self.clock = most, drafter, clock
        self._ngrams, self._odds, self._times = Ngrams(), Odds(), StepTimes()
        self._tokens = self._seconds = 0.0  # of recent rounds
        self._probing = _FIRST_PROBING  # time that may be spent on it, in plain steps
        self._group: Sampling | None = None
        self._text = ""
        self._round = _Round(0.0)

    def guess(self, group: Sampling, decoded: Sequence[int], room: int, cached: int) -> list[int]:
        """Returns at most `room` tokens to follow the last that was decoded. `learn` must hear what came of them.

        The engine reused `cached` tokens of the prompt. The draft reuses no more, so it shares nothing between clients.
        """
        if group is not self._group:
            self._group, self._text = group, spelt(group.prompt)
            if self._drafter:
                self._drafter.keep_only(cached)
        self._text += spelt(decoded[len(self._text) - len(group.prompt) :])
        self._round = _Round(self.clock())
        if plain := self._times.measured(1):
            left = group.generation.max_new_tokens - len(decoded)
            self._fill(group, min(room, self._most, left - 1), plain, min(left, max(_SHORTEST_HORIZON, len(decoded))))
        return self._round.guesses

    def _fill(self, group: Sampling, room: int, plain: float, horizon: int) -> None:
        drafter, text, now = self._drafter, self._text, self._round
        rate = max(1 / plain, self._tokens / self._seconds)  # tokens a second: what time is worth
        usual = self._odds.of(self._sampled, _DRAFT_PRIOR)
        reach = 1.0  # the chance that all the guesses so far are right
        if drafter:
            drafter.begin(text)
        for shorter, longer in pairwise(self._times.up_to(room + 1, plain)):
            checking = rate * (longer - shorter)
            token, chance = self._ngrams.guess(text)
            if drafter and drafter.takes(text):
                step = drafter.step_seconds(plain)
                behind = drafter.seconds_behind(text, step)
                pays = reach * usual - rate * step > max(checking, reach * chance)
                repaid = behind <= max(0, horizon * (plain - (longer + step) / (1 + usual)))
                if (pays and repaid) or (not now.guesses and self._probe(plain, step + behind)):
                    now.reading += behind
                    own, sure = self._draft(drafter, group, text)
                    token, chance = own, 1 - (1 - sure) * (1 - chance * (own == token))
            if not chance or reach * chance < checking or token in group.ending.end_ids:
                return
            now.guesses.append(token)
            text, reach = text + chr(token), reach * chance

    def _draft(self, drafter: Drafter, group: Sampling, text: str) -> tuple[int, float]:
        """Its guess, and the chance that it is right."""
        now, place = self._round, len(self._round.guesses)
        if not place and not group.greedy:
            now.choose = group.rehearsal()
        logits = drafter.logits(text, group.candidates())
        # A rehearsal cannot go on after a guess that it did not make.
        token = now.choose(logits) if now.choose and len(now.drafted) == place else int(logits.argmax())
        rival = max(logits[:token].max(initial=-np.inf), logits[token + 1 :].max(initial=-np.inf))
        confidence = sum(float(logits[token]) > float(rival) + lead for lead in _LEADS)
        now.drafted[place] = token, confidence
        return token, self._odds.of((self._sampled, confidence), (confidence + 2) / (len(_LEADS) + 2.2))

    def _probe(self, plain: float, seconds: float) -> bool:
        if due := self._probing * plain >= seconds:
            self._probing -= seconds / plain
        return due

    @property
    def _sampled(self) -> bool:
        return bool(self._group and self._group.generation.temperature)

    def learn(self, chosen: Sequence[int], step_seconds: float) -> None:
        """`chosen` are the guesses that were kept, and the token after them."""
        now, sampled = self._round, self._sampled
        for place, token in enumerate(chosen):
            self._ngrams.learn(self._text, token)
            self._text += chr(token)
            if place in now.drafted:
                own, confidence = now.drafted[place]
                for kind in (sampled, (sampled, confidence)):
                    self._odds.add(kind, right=own == token)
        self._times.add(len(now.guesses) + 1, step_seconds)
        self._tokens = _SMOOTHING * self._tokens + len(chosen)
        self._seconds = _SMOOTHING * self._seconds + max(step_seconds, self.clock() - now.started - now.reading)
        self._probing = min(self._probing + _PROBING * (not now.drafted), _MOST_PROBING)
