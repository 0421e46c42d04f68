"""Speculation: cheap guesses at a sequence's next tokens, which the engine checks in one step.

Each token is drawn from the engine's logits as it always is, and a guess is kept only where that is the same. So
nothing here decides an answer, only how soon it comes. A guess is made while the tokens that it is expected to add are
worth more than its time.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pipeline.runtime.sequences import Sampling
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.speculation.estimates import Odds, StepTimes
from pipeline.runtime.speculation.ngrams import Ngrams, spelt
from pipeline.runtime.state import RequestState

_DRAFT_PRIOR = 0.7
_LEADS = (0.25, 0.5, 1, 2)  # of a guess's logit over the next best, which foretells more than its probability does
_PROBING = 0.01  # the share of the time that is spent on asking whether a draft that did not pay now would
_FIRST_PROBING, _MOST_PROBING = 2.0, 50.0
_SHORTEST_HORIZON = 8  # tokens that an answer is expected to go on for; a longer one, for as long again
_SMOOTHING = 0.9


@dataclass
class _Pace:
    """How recent rounds with some number of requests went."""

    step_times: StepTimes = field(default_factory=StepTimes)
    tokens: float = 0.0
    seconds: float = 0.0


@dataclass
class _Proposal:
    """One request's guesses in one round."""

    group: Sampling
    text: str  # its tokens before them
    guesses: list[int] = field(default_factory=list)
    drafted: dict[int, tuple[int, int]] = field(default_factory=dict)  # by place: the token and its confidence

    @property
    def sampled(self) -> bool:
        return self.group.generation.temperature > 0

    @property
    def horizon(self) -> int:
        """Returns how many more tokens the answer is expected to have."""
        generated = len(self.text) - len(self.group.prompt)
        return min(self.group.generation.max_new_tokens - generated, max(_SHORTEST_HORIZON, generated))


class Speculator:
    """N-grams guess for every request in the step. A draft guesses only for a request that runs alone."""

    def __init__(
        self, max_guesses: int, drafter: Drafter | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.max_guesses = max_guesses
        self.clock = clock
        self._drafter = drafter
        self._ngrams = Ngrams()
        self._odds = Odds()
        self._paces: defaultdict[int, _Pace] = defaultdict(_Pace)
        self._probing = _FIRST_PROBING  # time that may be spent on it, in plain steps
        # Of the present round.
        self._proposals: dict[RequestState, _Proposal] = {}
        self._started = 0.0
        self._reading = 0.0  # seconds that the draft spent on catching up

    def guess(self, rooms: Mapping[RequestState, int], total: int) -> dict[RequestState, list[int]]:
        """Returns the guesses for each request, within its room, and at most `total` in all. `learn` must follow."""
        self._proposals = {request: self._new_proposal(request) for request in rooms}
        self._started = self.clock()
        self._reading = 0.0
        pace = self._paces[len(rooms)]
        if plain := pace.step_times.measured(1):
            rate = max(len(rooms) / plain, pace.tokens / pace.seconds)  # tokens a second: what time is worth
            # What the step takes with no guess, with one, with two, and so on.
            times = pace.step_times.up_to(min(total, sum(rooms.values())) + 1, plain)
            drafter = self._drafter if len(rooms) == 1 else None
            made = 0
            for request, proposal in self._proposals.items():
                if drafter:
                    drafter.begin(request, proposal.text, rooms[request])
                self._fill(proposal, drafter, times[made : made + rooms[request] + 1], rate)
                made += len(proposal.guesses)
        return {request: proposal.guesses for request, proposal in self._proposals.items()}

    def learn(self, num_checked: int, step_seconds: float) -> None:
        """Learns from the tokens that the requests have gained, in a step that checked so many guesses."""
        num_gained = 0
        for request, proposal in self._proposals.items():
            gained = request.sequences[0].token_ids[len(proposal.text) :]
            num_gained += len(gained)
            for place, token in enumerate(gained):
                self._ngrams.learn(proposal.text, token)
                proposal.text += chr(token)
                if place in proposal.drafted:
                    drafted, confidence = proposal.drafted[place]
                    for kind in (proposal.sampled, (proposal.sampled, confidence)):
                        self._odds.add(kind, right=drafted == token)
        pace = self._paces[len(self._proposals)]
        pace.step_times.add(num_checked + 1, step_seconds)
        pace.tokens = _SMOOTHING * pace.tokens + num_gained
        pace.seconds = _SMOOTHING * pace.seconds + max(step_seconds, self.clock() - self._started - self._reading)
        if not any(proposal.drafted for proposal in self._proposals.values()):
            self._probing = min(self._probing + _PROBING, _MOST_PROBING)

    def _new_proposal(self, request: RequestState) -> _Proposal:
        assert isinstance(request.group, Sampling)
        text = self._proposals[request].text if request in self._proposals else ""
        return _Proposal(request.group, text + spelt(request.sequences[0].token_ids[len(text) :]))

    def _fill(self, proposal: _Proposal, drafter: Drafter | None, times: list[float], rate: float) -> None:
        """Adds guesses while each pays for the time that it adds to the step."""
        text, plain = proposal.text, times[0]
        usual = self._odds.of(proposal.sampled, _DRAFT_PRIOR)
        reach = 1.0  # the chance that all the guesses so far are right
        for shorter, longer in pairwise(times):
            checking = rate * (longer - shorter)
            token, chance = self._ngrams.guess(text)
            if drafter and drafter.takes(text):
                step = drafter.step_seconds(plain)
                behind = drafter.seconds_behind(text, step)
                pays = reach * usual - rate * step > max(checking, reach * chance)
                repaid = behind <= max(0, proposal.horizon * (plain - (longer + step) / (1 + usual)))
                if (pays and repaid) or (not proposal.guesses and self._probe(plain, step + behind)):
                    self._reading += behind
                    own, sure = self._draft(drafter, proposal, text)
                    chance = 1 - (1 - sure) * (1 - chance) if own == token else sure
                    token = own
            if not chance or reach * chance < checking or token in proposal.group.ending.end_ids:
                return
            proposal.guesses.append(token)
            text += chr(token)
            reach *= chance

    def _draft(self, drafter: Drafter, proposal: _Proposal, text: str) -> tuple[int, float]:
        """Returns the draft's guess, drawn with the noise that the engine will use, and the chance that it is right."""
        logits = drafter.logits(text)
        token = proposal.group.draw(logits, proposal.guesses)
        rival = max(logits[:token].max(initial=-np.inf), logits[token + 1 :].max(initial=-np.inf))
        confidence = sum(float(logits[token]) > float(rival) + lead for lead in _LEADS)
        proposal.drafted[len(proposal.guesses)] = token, confidence
        return token, self._odds.of((proposal.sampled, confidence), (confidence + 2) / (len(_LEADS) + 2.2))

    def _probe(self, plain: float, seconds: float) -> bool:
        """Returns whether a draft that is not expected to pay may be tried, and charges the time if so."""
        due = self._probing * plain >= seconds
        if due:
            self._probing -= seconds / plain
        return due
