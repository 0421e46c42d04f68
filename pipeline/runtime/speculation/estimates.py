"""What draft tokens cost and how often they are accepted, estimated from this engine's own recent steps."""

from collections import defaultdict, deque
from collections.abc import Hashable

_MAX_SAMPLES = 9  # this many durations are kept for each size of step
_MIN_SAMPLES = 3  # a size is measured only with this many, since one or two slow steps are more likely noise
_MAX_SAMPLE_AGE_STEPS = 400  # older samples are ignored, since steps slow down as a sequence grows
_DEFAULT_TOKEN_COST = 0.03  # the share of a step that one more token is taken to add, until that is measured
_ACCEPTANCE_DECAY = 0.97  # the weight that an outcome keeps as the next one comes
_PRIOR_WEIGHT = 3  # the prior counts as this many outcomes


class StepTimes:
    """A step's duration by its number of tokens: the least of the last few samples, since noise only slows a step."""

    def __init__(self) -> None:
        # By number of tokens: each sample's step number and duration.
        self._samples: defaultdict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._num_steps = 0

    def add(self, num_tokens: int, duration_s: float) -> None:
        """Records one step."""
        self._num_steps += 1
        self._samples[num_tokens].append((self._num_steps, duration_s))

    def measured_s(self, num_tokens: int) -> float | None:
        """Returns the duration of a step with `num_tokens`, or None if there are too few recent samples."""
        durations_s = self._recent_durations_s(num_tokens)
        return min(durations_s) if len(durations_s) >= _MIN_SAMPLES else None

    def estimates_s(self, max_tokens: int, plain_step_s: float) -> list[float]:
        """Returns the durations of steps with 1 to `max_tokens` tokens, given that of a step with one.

        Where a size is not measured, one more token is taken to add the least that a token has been seen to add.
        """
        token_costs_s = [
            (duration_s - plain_step_s) / (num_tokens - 1)
            for num_tokens in self._samples.keys() - {1}
            for duration_s in self._recent_durations_s(num_tokens)
        ]
        token_cost_s = max(0.0, min(token_costs_s)) if len(token_costs_s) > 1 else _DEFAULT_TOKEN_COST * plain_step_s

        estimates_s = [plain_step_s]
        for num_tokens in range(2, max_tokens + 1):
            previous_s = estimates_s[-1]
            estimate_s = self.measured_s(num_tokens) or previous_s + token_cost_s
            estimates_s.append(max(previous_s, estimate_s))
        return estimates_s

    def _recent_durations_s(self, num_tokens: int) -> list[float]:
        """Returns the durations of the steps with `num_tokens` that are recent enough to count."""
        samples = self._samples.get(num_tokens, ())
        return [duration_s for step, duration_s in samples if self._num_steps - step < _MAX_SAMPLE_AGE_STEPS]


class AcceptanceRates:
    """How often each kind of draft token has lately been accepted."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}  # by kind: accepted and proposed, both decayed

    def estimate(self, kind: Hashable, prior: float) -> float:
        """Returns the chance that a draft token of this kind is accepted, which is `prior` until some are seen."""
        num_accepted, num_proposed = self._counts.get(kind, (0, 0))
        return (num_accepted + prior * _PRIOR_WEIGHT) / (num_proposed + _PRIOR_WEIGHT)

    def add(self, kind: Hashable, *, accepted: bool) -> None:
        """Records the outcome of one draft token."""
        num_accepted, num_proposed = self._counts.get(kind, (0, 0))
        self._counts[kind] = (num_accepted * _ACCEPTANCE_DECAY + accepted, num_proposed * _ACCEPTANCE_DECAY + 1)
