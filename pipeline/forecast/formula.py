"""From the time of one step to the speeds of one replica under a load. `gpu` and `cpu` give that time."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self, get_args

from pipeline.models.parts import parameters
from pipeline.spec.forecast import Bottleneck, Calibration, Load
from pipeline.spec.model import Layout, ModelSpec

PROMPTS_AHEAD = 0.96  # of a new one, for each doubling of the batch. It is fitted with the GPU's constants
_TAILS = (0.1, 0.01)  # the shares of requests that take longer than p90 and p99
_FINENESS = 16  # a mean number of requests is found to within its inverse


class Step(NamedTuple):
    memory: float
    compute: float
    link: float
    fixed: float

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def bound(self) -> Bottleneck:
        bound: Bottleneck = get_args(Bottleneck)[self.index(max(self[:3]))]
        return bound


class Speeds(NamedTuple):
    running: float
    ttft_s: float
    tpot_s: float
    latency_s: float  # of a request that has its place in the batch
    tokens_per_s: float
    prefill: Step
    decode: Step
    ttft_tails_s: tuple[float, ...] = ()  # p90 and p99


class Weights(NamedTuple):
    """Counts of a model's weights."""

    shared: float  # in the layers, that every token meets
    expert: float  # one expert's, over all layers
    experts: int
    chosen: int
    head: int

    @property
    def active(self) -> float:
        return self.shared + self.chosen * self.expert

    def touched(self, tokens: float) -> float:
        """How many experts so many tokens choose between them."""
        return float(self.experts * (1 - (1 - self.chosen / self.experts) ** tokens))


@lru_cache(maxsize=64)
def weights_of(model: ModelSpec) -> Weights:
    total, head = parameters(model), model.vocab_size * model.hidden_size
    count, chosen = (model.experts.count, model.experts.chosen) if model.experts else (1, 1)
    expert = (total - parameters(model, active=True)) / max(count - chosen, 1)
    return Weights(total - head * (2 - model.tied_head) - count * expert, expert, count, chosen, head)


@dataclass(frozen=True, kw_only=True)
class Replica(ABC):
    model: ModelSpec
    layout: Layout
    beams: int = 1
    # This package's runner takes one step at a time through all stages, and gives a prompt a step of its own.
    lockstep: bool = False
    prompts_ahead: float = PROMPTS_AHEAD
    calibration: Calibration = Calibration()  # noqa: RUF009 - it is frozen

    @abstractmethod
    def step(self, tokens: float, requests: float, cached: float, pairs: float) -> Step:
        """It reads `cached` tokens' keys and values, and scores `pairs` of prompt tokens."""

    def slowed(self, factor: float) -> Self:
        """Returns the replica with every step taking `factor` times as long."""
        learned = self.calibration
        return replace(self, calibration=Calibration(prefill=factor * learned.prefill, decode=factor * learned.decode))

    def running(self, load: Load, running: float) -> Speeds:
        """With so many requests in the batch, each replaced as it finishes."""
        length, answer = load.input_len, load.output_len
        requests = running if self.lockstep else max(running / self.layout.pp, 1)  # in one step
        rows, pairs = requests * self.beams, length**2 / 2
        cached = rows * (length + answer / 2)
        alone, decode = self.step(length, 1, 0, pairs), self.step(rows, rows, cached, 0)
        # With long prompts, those of other requests are most of the time between two tokens.
        joining = (
            alone.seconds if self.lockstep else self.step(rows + length, rows, cached, pairs).seconds - decode.seconds
        )
        tpot = self.calibration.decode * (decode.seconds + (requests - 1) / answer * joining)
        ttft = prefill = self.calibration.prefill * alone.seconds
        if running > 1:
            ttft += self.calibration.decode * decode.seconds + self.prompts_ahead * math.log2(running) * prefill
        latency = prefill + (answer - 1) * tpot
        return Speeds(running, ttft, tpot, latency, running * answer / latency, alone, decode)

    def at(self, load: Load, concurrency: int, places: int) -> Speeds:
        """Those that have no place in the batch wait for one."""
        speeds = self.running(load, min(concurrency, places))
        wait = (concurrency / speeds.running - 1) * speeds.latency_s
        # The clients start together, so the last of them waits for the prompts of a whole batch.
        burst = speeds.running * self.calibration.prefill * speeds.prefill.seconds
        tails = tuple(max(speeds.ttft_s, (1 - longer) * burst) + wait for longer in _TAILS)
        return speeds._replace(ttft_s=speeds.ttft_s + wait, ttft_tails_s=tails)

    def at_rate(self, load: Load, rate: float, places: int) -> Speeds | None:
        """Under Poisson arrivals of `rate` a second. None if they come faster than a full batch finishes them."""
        full = self.running(load, places)
        if (used := rate * load.output_len / full.tokens_per_s) >= 1:
            return None

        def is_enough(parts: int) -> bool:
            """By Little's law, a request shares the batch with rate × latency others."""
            return parts / _FINENESS >= rate * self.running(load, 1 + parts / _FINENESS).latency_s

        speeds = self.running(load, 1 + bisect_left(range(_FINENESS * (places - 1)), True, key=is_enough) / _FINENESS)
        # Sakasegawa's approximation for several servers, which are the batch's places: the chance of finding none
        # free, and the mean wait of those who do. Their waits are taken to be exponential.
        chance, latencies = used ** (math.sqrt(2 * places + 2) - 1), 1 / (2 * places * (1 - used))
        median = self._first_token(speeds, rate) + _wait(chance, latencies * speeds.latency_s, 0.5)
        # The unluckiest requests meet a full batch, whose steps are the slowest.
        tails = tuple(
            self._first_token(full, rate, longer) + _wait(chance, latencies * full.latency_s, longer)
            for longer in _TAILS
        )
        return speeds._replace(ttft_s=median, ttft_tails_s=tails)

    def _first_token(self, speeds: Speeds, rate: float, longer: float | None = None) -> float:
        """Returns the mean time from a place in the batch to the first token, or the one that a share `longer` pass.

        Prompts queue for one another, and for the step in progress if there is one.
        """
        prefill = self.calibration.prefill * speeds.prefill.seconds
        busy = min(rate * prefill / (1 if self.lockstep else self.layout.pp), 0.95)
        decoding = (1 - math.exp(1 - speeds.running)) * self.calibration.decode * speeds.decode.seconds
        queued = prefill / (2 * (1 - busy))  # the mean wait of a prompt that finds another ahead of it
        wait = busy * queued if longer is None else _wait(busy, queued, longer)
        return prefill + wait + 1.5 * decoding


def _wait(chance: float, mean: float, longer: float) -> float:
    """Returns the wait that a share `longer` of requests pass, if a share `chance` wait an exponential time."""
    return mean * math.log(max(chance / longer, 1))
