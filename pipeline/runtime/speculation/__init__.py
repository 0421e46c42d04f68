"""Speculative decoding: cheap draft tokens are proposed for a sequence, and the target verifies them in one step.

Each token is sampled from the target's logits as it always is, and a draft token is accepted only if it equals that
token. So nothing here changes an answer, only how soon it comes. Draft tokens are added for as long as each is expected
to gain more tokens than its time would otherwise have generated.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pipeline.runtime.sequences import SamplingGroup
from pipeline.runtime.speculation.drafter import Drafter
from pipeline.runtime.speculation.estimates import AcceptanceRates, StepTimes
from pipeline.runtime.speculation.ngrams import NgramProposer, to_token_string
from pipeline.runtime.state import RequestState

_DRAFT_ACCEPTANCE_PRIOR = 0.7  # the draft model's assumed acceptance rate, until some of its tokens are verified
# A draft token's confidence is how many of these its logit leads the next best by. That predicts acceptance better
# than its probability does.
_CONFIDENCE_MARGINS = (0.25, 0.5, 1, 2)
# Exploration runs a draft model that is not expected to pay, to learn whether it now would. Its budget is counted in
# plain steps: those without draft tokens.
_EXPLORATION_BUDGET_PER_STEP = 0.01
_INITIAL_EXPLORATION_BUDGET = 2.0
_MAX_EXPLORATION_BUDGET = 50.0
_MIN_REMAINING_TOKENS = 8  # an answer is expected to go on for as many tokens as it has, and at least this many
_THROUGHPUT_DECAY = 0.9  # the weight that earlier steps keep in the throughput as each new one is added


@dataclass
class _RecentSteps:
    """Statistics of the recent steps that had one particular number of requests."""

    step_times: StepTimes = field(default_factory=StepTimes)
    # Decayed sums, whose ratio is the throughput.
    num_tokens: float = 0.0
    duration_s: float = 0.0


@dataclass
class _Proposal:
    """One request's draft tokens for one step."""

    group: SamplingGroup
    token_string: str  # the request's tokens before the draft tokens
    draft_tokens: list[int] = field(default_factory=list)
    # By offset among the draft tokens: the draft model's token there, and its confidence.
    draft_model_outputs: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def is_sampled(self) -> bool:
        """Returns whether the request has a temperature above 0."""
        return self.group.generation.temperature > 0

    @property
    def expected_remaining_tokens(self) -> int:
        """Returns how many more tokens the answer is expected to have."""
        num_generated = len(self.token_string) - len(self.group.prompt)
        max_remaining = self.group.generation.max_new_tokens - num_generated
        return min(max_remaining, max(_MIN_REMAINING_TOKENS, num_generated))


class Speculator:
    """Chooses each step's draft tokens: by n-grams for every request, and by a draft model for one that runs alone."""

    def __init__(
        self, max_draft_tokens: int, drafter: Drafter | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.max_draft_tokens = max_draft_tokens
        self.clock = clock
        self._drafter = drafter
        self._ngram_proposer = NgramProposer()
        self._draft_acceptance = AcceptanceRates()
        self._recent_steps: defaultdict[int, _RecentSteps] = defaultdict(_RecentSteps)  # by number of requests
        self._exploration_budget = _INITIAL_EXPLORATION_BUDGET
        # These describe the current step.
        self._proposals: dict[RequestState, _Proposal] = {}
        self._start_time = 0.0
        self._catch_up_s = 0.0  # the seconds that the draft model is estimated to spend on prefill

    def propose(self, request_budgets: Mapping[RequestState, int], token_budget: int) -> dict[RequestState, list[int]]:
        """Returns each request's draft tokens, within its own budget and `token_budget` in all.

        `observe_step` must be called once they are verified.
        """
        self._proposals = {request: self._new_proposal(request) for request in request_budgets}
        self._start_time = self.clock()
        self._catch_up_s = 0.0
        num_requests = len(request_budgets)
        recent = self._recent_steps[num_requests]
        plain_step_s = recent.step_times.measured_s(1)
        if plain_step_s:  # until that is measured, nothing is proposed
            tokens_per_s = max(num_requests / plain_step_s, recent.num_tokens / recent.duration_s)
            max_total = min(token_budget, sum(request_budgets.values()))
            step_times_s = recent.step_times.estimates_s(max_total + 1, plain_step_s)  # by number of draft tokens
            drafter = self._drafter if num_requests == 1 else None
            num_proposed = 0
            for request, proposal in self._proposals.items():
                budget = request_budgets[request]
                if drafter:
                    drafter.begin(request, proposal.token_string, budget)
                own_step_times_s = step_times_s[num_proposed : num_proposed + budget + 1]
                self._add_draft_tokens(proposal, drafter, own_step_times_s, tokens_per_s)
                num_proposed += len(proposal.draft_tokens)
        return {request: proposal.draft_tokens for request, proposal in self._proposals.items()}

    def observe_step(self, num_verified: int, step_s: float) -> None:
        """Updates the estimates after a step that verified `num_verified` draft tokens in `step_s` seconds."""
        num_new_tokens = 0
        for request, proposal in self._proposals.items():
            new_tokens = request.sequences[0].token_ids[len(proposal.token_string) :]
            num_new_tokens += len(new_tokens)
            for offset, token in enumerate(new_tokens):
                self._ngram_proposer.observe(proposal.token_string, token)
                proposal.token_string += chr(token)
                if offset in proposal.draft_model_outputs:
                    draft_token, confidence = proposal.draft_model_outputs[offset]
                    accepted = draft_token == token
                    self._draft_acceptance.add(proposal.is_sampled, accepted=accepted)
                    self._draft_acceptance.add((proposal.is_sampled, confidence), accepted=accepted)

        recent = self._recent_steps[len(self._proposals)]
        recent.step_times.add(num_verified + 1, step_s)
        step_with_drafting_s = max(step_s, self.clock() - self._start_time - self._catch_up_s)
        recent.num_tokens = _THROUGHPUT_DECAY * recent.num_tokens + num_new_tokens
        recent.duration_s = _THROUGHPUT_DECAY * recent.duration_s + step_with_drafting_s
        if not any(proposal.draft_model_outputs for proposal in self._proposals.values()):
            budget = self._exploration_budget + _EXPLORATION_BUDGET_PER_STEP
            self._exploration_budget = min(budget, _MAX_EXPLORATION_BUDGET)

    def _new_proposal(self, request: RequestState) -> _Proposal:
        """Returns an empty proposal for a request, extending the token string of its previous one if there is one."""
        assert isinstance(request.group, SamplingGroup)
        token_string = self._proposals[request].token_string if request in self._proposals else ""
        new_tokens = request.sequences[0].token_ids[len(token_string) :]
        return _Proposal(request.group, token_string + to_token_string(new_tokens))

    def _add_draft_tokens(
        self, proposal: _Proposal, drafter: Drafter | None, step_times_s: list[float], tokens_per_s: float
    ) -> None:
        """Adds draft tokens to a proposal for as long as each is worth the time that it adds to the step.

        `step_times_s[n]` is the step's duration with n of them. Costs and gains are counted in tokens.
        """
        token_string = proposal.token_string
        plain_step_s = step_times_s[0]
        draft_rate = self._draft_acceptance.estimate(proposal.is_sampled, _DRAFT_ACCEPTANCE_PRIOR)
        chance_so_far = 1.0  # that all the draft tokens so far are accepted
        for step_without_s, step_with_s in pairwise(step_times_s):
            verification_cost = tokens_per_s * (step_with_s - step_without_s)
            token, chance = self._ngram_proposer.propose(token_string)

            if drafter and drafter.fits(token_string):
                draft_step_s = drafter.step_time_s(plain_step_s)
                catch_up_s = drafter.catch_up_time_s(token_string, draft_step_s)
                draft_gain = chance_so_far * draft_rate - tokens_per_s * draft_step_s
                saving_per_token_s = plain_step_s - (step_with_s + draft_step_s) / (1 + draft_rate)
                repays_catch_up = catch_up_s <= max(0, proposal.expected_remaining_tokens * saving_per_token_s)
                use_draft_model = repays_catch_up and draft_gain > max(verification_cost, chance_so_far * chance)
                if not use_draft_model and not proposal.draft_tokens:
                    use_draft_model = self._spend_on_exploration(plain_step_s, draft_step_s + catch_up_s)
                if use_draft_model:
                    self._catch_up_s += catch_up_s
                    draft_token, draft_chance = self._run_draft_model(drafter, proposal, token_string)
                    # If the two proposers agree, the token is taken to be rejected only if both are wrong.
                    chance = 1 - (1 - draft_chance) * (1 - chance) if draft_token == token else draft_chance
                    token = draft_token

            if not chance or chance_so_far * chance < verification_cost or token in proposal.group.stop_checker.end_ids:
                return
            proposal.draft_tokens.append(token)
            token_string += chr(token)
            chance_so_far *= chance

    def _run_draft_model(self, drafter: Drafter, proposal: _Proposal, token_string: str) -> tuple[int, float]:
        """Returns the draft model's next token, sampled with the target's own noise, and its chance of acceptance.

        The token and its confidence are also recorded in the proposal, for `observe_step` to learn from.
        """
        logits = drafter.next_logits(token_string)
        token = proposal.group.draw(logits, proposal.draft_tokens)
        best_other_logit = max(logits[:token].max(initial=-np.inf), logits[token + 1 :].max(initial=-np.inf))
        confidence = sum(float(logits[token]) > float(best_other_logit) + margin for margin in _CONFIDENCE_MARGINS)
        proposal.draft_model_outputs[len(proposal.draft_tokens)] = (token, confidence)
        prior = (confidence + 2) / (len(_CONFIDENCE_MARGINS) + 2.2)
        return token, self._draft_acceptance.estimate((proposal.is_sampled, confidence), prior)

    def _spend_on_exploration(self, plain_step_s: float, cost_s: float) -> bool:
        """Takes `cost_s` from the exploration budget, if the budget has that much. Returns whether it did."""
        is_affordable = self._exploration_budget * plain_step_s >= cost_s
        if is_affordable:
            self._exploration_budget -= cost_s / plain_step_s
        return is_affordable
