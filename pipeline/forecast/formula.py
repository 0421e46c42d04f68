"""From the time of one step to the speeds of one replica under a load. `gpu` and `cpu` give that time."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

from pipeline.models.parts import parameters
from pipeline.spec.forecast import Bottleneck, Calibration, Load
from pipeline.spec.model import Layout, ModelSpec
from pipeline.spec.step_profile import TENSORRT_LLM, StepProfile

PROMPTS_AHEAD = 0.96  # of a new one, for each doubling of the batch. It is fitted with the GPU's constants
_TAILS = (0.1, 0.01)  # the shares of requests that take longer than p90 and p99
_FINENESS = 16  # a mean number of requests is found to within its inverse


class Step(NamedTuple):
    """The seconds that one forward step takes."""

    memory: float
    compute: float
    link: float
    fixed: float
    host: float = 0.0
    overlapped: bool = False  # the host and the device work at once

    @property
    def device(self) -> float:
        return self.memory + self.compute + self.link + self.fixed

    @property
    def seconds(self) -> float:
        return max(self.device, self.host) if self.overlapped else self.device + self.host

    @property
    def bound(self) -> Bottleneck:
        if self.host > self.device:
            return "the host"
        times: dict[Bottleneck, float] = {
            "memory bandwidth": self.memory,
            "compute": self.compute,
            "interconnect": self.link,
        }
        return max(times, key=times.__getitem__)


class _Steps(NamedTuple):
    prefill: Step  # of a prompt by itself
    decode: Step
    joining_s: float  # what a new request's prompt adds to the time of the requests that are decoding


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
    sampled: bool = False  # requests have a temperature
    profile: StepProfile = TENSORRT_LLM
    no_faster_than: "Replica | None" = None  # whose steps are taken where they are slower
    prompts_ahead: float = PROMPTS_AHEAD
    calibration: Calibration = Calibration()  # noqa: RUF009 - it is frozen

    @abstractmethod
    def step(self, tokens: float, requests: float, cached: float, pairs: float) -> Step:
        """Returns the device's time for a step that reads `cached` KV positions and scores `pairs` in prompts."""

    def slowed(self, factor: float) -> Self:
        """Returns the replica with every step taking `factor` times as long."""
        learned = self.calibration
        return replace(self, calibration=Calibration(prefill=factor * learned.prefill, decode=factor * learned.decode))

    def running(self, load: Load, running: float) -> Speeds:
        """With so many requests in the batch, each replaced as it finishes."""
        answer = load.output_len
        requests = max(running / self._busy_stages, 1)  # in one step
        alone, decode, joining = self._steps(load, requests)
        # With long prompts, those of other requests are most of the time between two tokens.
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

    def in_one_burst(self, load: Load, requests: int) -> Speeds:
        """Returns the speeds of requests that start together, all have a place, and are not replaced."""
        speeds = self.at(load, requests, requests)
        decode = self.calibration.decode * speeds.decode.seconds
        other_prompts = (speeds.tpot_s - decode) * load.output_len
        others = requests / self._busy_stages - 1
        if self.profile.mixes_prompts and others > 0:
            # They fill whole steps, so no decode step's reading of the weights hides their arithmetic.
            pairs = others * self._attention(load, 1)[1]
            together = self._with_host(others * load.input_len, 1, 0, pairs)
            other_prompts = max(other_prompts, self.calibration.prefill * together.seconds)
        own_prompt = self.calibration.prefill * speeds.prefill.seconds
        latency = own_prompt + other_prompts + (load.output_len - 1) * decode
        # The median request waits for half of the other prompts, and the other half slow its decoding.
        return speeds._replace(
            ttft_s=own_prompt + other_prompts / 2,
            tpot_s=decode + other_prompts / 2 / load.output_len,
            tokens_per_s=min(speeds.tokens_per_s, requests * load.output_len / latency),
        )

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

    @property
    def _busy_stages(self) -> int:
        return self.layout.pp if self.profile.overlaps_stages else 1

    def _steps(self, load: Load, requests: float) -> _Steps:
        """Returns the steps of a batch of so many requests."""
        rows, length = requests * self.beams, load.input_len
        cached, pairs = self._attention(load, requests)
        # A lone prompt has no earlier step that could hide the host's work.
        prefill = self._with_host(length, 1, 0, pairs)._replace(overlapped=False)
        decode = self._with_host(rows, rows, cached, 0)
        joining = prefill.seconds
        if self.profile.mixes_prompts:
            joining = self._with_host(rows + length, rows, cached, pairs).seconds - decode.seconds
        if not self.no_faster_than:
            return _Steps(prefill, decode, joining)
        limit = self.no_faster_than._steps(load, requests)
        return _Steps(_slower(prefill, limit.prefill), _slower(decode, limit.decode), max(joining, limit.joining_s))

    def _attention(self, load: Load, requests: float) -> tuple[float, float]:
        """Returns the KV positions that a decode step reads, and the pairs of positions that one prompt scores."""
        rows, length, attended = requests * self.beams, load.input_len, self.profile.attended_positions
        if not attended:
            return rows * (length + load.output_len / 2), length**2 / 2
        # The requests are spread evenly over their answers, and the furthest one sets the span.
        longest = math.ceil(length + load.output_len * requests / (requests + 1))
        return rows * attended(longest) * self.profile.cache_passes, length * attended(length)

    def _with_host(self, tokens: float, rows: float, cached: float, pairs: float) -> Step:
        host = self.profile.host
        seconds = host.step_s + rows * host.row_s
        if self.sampled:
            seconds += rows * self.model.vocab_size * host.sampled_logit_s
        memory, compute, link, fixed, *_ = self.step(tokens, rows, cached, pairs)
        return Step(memory, compute, link, fixed, seconds, host.overlapped)

    def _first_token(self, speeds: Speeds, rate: float, longer: float | None = None) -> float:
        """Returns the mean time from a place in the batch to the first token, or the one that a share `longer` pass.

        Prompts queue for one another, and for the step in progress if there is one.
        """
        prefill = self.calibration.prefill * speeds.prefill.seconds
        busy = min(rate * prefill / self._busy_stages, 0.95)
        decoding = (1 - math.exp(1 - speeds.running)) * self.calibration.decode * speeds.decode.seconds
        queued = prefill / (2 * (1 - busy))  # the mean wait of a prompt that finds another ahead of it
        wait = busy * queued if longer is None else _wait(busy, queued, longer)
        return prefill + wait + 1.5 * decoding


def _slower(one: Step, other: Step) -> Step:
    return one if one.seconds >= other.seconds else other


def _wait(chance: float, mean: float, longer: float) -> float:
    """Returns the wait that a share `longer` of requests pass, if a share `chance` wait an exponential time."""
    return mean * math.log(max(chance / longer, 1))
