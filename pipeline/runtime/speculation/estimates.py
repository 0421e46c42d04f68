"""What guessing costs and earns, learnt from this engine's own steps."""

from collections import defaultdict, deque
from collections.abc import Hashable

_SAMPLES = 9
_TRUSTED = 3  # one or two slow steps are more likely noise
_FRESH = 400  # rounds that a time counts for, since steps slow as a sequence grows
_ANOTHER_TOKEN = 0.03  # of a step: what one more token is taken to add until that is measured
_MEMORY = 0.97  # the weight that an outcome keeps as the next one comes
_PRIOR_WEIGHT = 3


class StepTimes:
    """Seconds that a step takes, by the tokens in it: the least of the last few, since noise only ever slows one."""

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._round = 0

    def add(self, tokens: int, seconds: float) -> None:
        self._round += 1
        self._samples[tokens].append((self._round, seconds))

    def measured(self, tokens: int) -> float | None:
        return min(fresh) if len(fresh := self._fresh(tokens)) >= _TRUSTED else None

    def up_to(self, most: int, plain: float) -> list[float]:
        """For 1 to `most` tokens. Where it is not measured, one more adds the least that one has been seen to."""
        added = [
            (seconds - plain) / (count - 1) for count in self._samples.keys() - {1} for seconds in self._fresh(count)
        ]
        each = max(0.0, min(added)) if len(added) > 1 else _ANOTHER_TOKEN * plain
        times = [plain]
        for tokens in range(2, most + 1):
            times.append(max(times[-1], self.measured(tokens) or times[-1] + each))
        return times

    def _fresh(self, tokens: int) -> list[float]:
        return [seconds for when, seconds in self._samples.get(tokens, ()) if self._round - when < _FRESH]


class Odds:
    """How often each kind of guess has lately been right."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0, 0))
        return (right + prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)

    def add(self, kind: Hashable, *, right: bool) -> None:
        earlier, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = (earlier * _MEMORY + right, tried * _MEMORY + 1)
