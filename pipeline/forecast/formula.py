"""From the time of one step to the speeds of one replica under a load. `gpu` and `cpu` give the time of a step."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from pipeline.forecast.model_costs import ByWindow, ModelCosts, model_costs
from pipeline.spec.forecast import Bottleneck, Calibration, Load
from pipeline.spec.model import Layout
from pipeline.spec.sizes import ModelSizes
from pipeline.spec.step_profile import TENSORRT_LLM, StepProfile

# The prompts that are ahead of a new request, for each doubling of the batch. It is fitted with the GPU's constants.
PROMPTS_AHEAD = 0.96
_TAIL_SHARES = (0.1, 0.01)  # the shares of requests that take longer than p90 and than p99
_STEPS_PER_REQUEST = 16  # the mean number of running requests is found to within 1/16
_MAX_PREFILL_UTILIZATION = 0.95  # keeps the queue of prompts finite
# A request arrives, on average, halfway through a decode step. The running requests then decode once more, in the step
# that has its prompt or in turn with that step.
_DECODE_STEPS_BEFORE_FIRST_TOKEN = 0.5 + 1


class StepTime(NamedTuple):
    """The seconds that one forward step takes, by cause."""

    memory: float
    compute: float
    link: float
    fixed: float
    host: float = 0.0
    overlapped: bool = False  # the host and the device work at once

    @property
    def device(self) -> float:
        """Returns the seconds that the device takes, without the host's work."""
        return self.memory + self.compute + self.link + self.fixed

    @property
    def seconds(self) -> float:
        """Returns the whole time of the step."""
        return max(self.device, self.host) if self.overlapped else self.device + self.host

    @property
    def bottleneck(self) -> Bottleneck:
        """Returns the cause of the largest share of the step's time."""
        if self.host > self.device:
            return "the host"
        seconds: dict[Bottleneck, float] = {
            "memory bandwidth": self.memory,
            "compute": self.compute,
            "interconnect": self.link,
        }
        return max(seconds, key=lambda cause: seconds[cause])


class _BatchSteps(NamedTuple):
    """The times of the steps that a batch of some size takes."""

    prefill: StepTime  # the step of one prompt by itself
    decode: StepTime
    stall_s: float  # what a new request's prompt adds to the time of the requests that are decoding


class ReplicaSpeeds(NamedTuple):
    """The latency and throughput of one replica."""

    running: float  # the number of requests that run at once
    ttft_s: float
    tpot_s: float
    latency_s: float  # the time of a whole request, once it is running
    tokens_per_s: float
    prefill: StepTime
    decode: StepTime
    ttft_tails_s: tuple[float, ...] = ()  # the p90 and the p99 of the time to the first token


@dataclass(frozen=True, kw_only=True)
class SpeedModel(ABC):
    """The formula for the speed of one replica. A subclass gives the time of a step on its kind of device."""

    sizes: ModelSizes
    layout: Layout
    beams: int = 1
    sampled: bool = False  # whether requests have a temperature
    profile: StepProfile = TENSORRT_LLM
    no_faster_than: "SpeedModel | None" = None  # another formula, whose step times are a floor for this one's
    prompts_ahead: float = PROMPTS_AHEAD
    calibration: Calibration = Calibration()  # noqa: RUF009 - it is frozen

    @abstractmethod
    def device_time(self, tokens: float, rows: float, cached: float, pairs: float) -> StepTime:
        """Returns the device's time for a step of so many tokens, which gives logits for `rows` sequences.

        The step reads `cached` positions of the KV cache, and scores `pairs` pairs of positions within prompts.
        """

    @cached_property
    def costs(self) -> ModelCosts:
        return model_costs(self.sizes, self.layout.tp)

    @property
    def coupled_replicas(self) -> int:
        """Returns how many replicas share their experts, and so take every step together."""
        return max(1, self.layout.ep // self.layout.tp)

    def sum_over_layers(self, per_position: ByWindow, positions: float, queries: float) -> float:
        """Returns the sum over the layers of each one's cost per position, times the positions that it attends to.

        `positions` is the total for all `queries`. Where the backend evicts what lies beyond a layer's window, a query
        attends to no more than the window.
        """
        total = 0.0
        for window, cost in per_position.items():
            if window and self.profile.evicts_beyond_window:
                total += cost * min(positions, queries * window)
            else:
                total += cost * positions
        return total

    def slowed_by(self, factor: float) -> Self:
        """Returns the formula with every step taking `factor` times as long."""
        slower = Calibration(prefill=factor * self.calibration.prefill, decode=factor * self.calibration.decode)
        return replace(self, calibration=slower)

    def at_batch_size(self, load: Load, running: float) -> ReplicaSpeeds:
        """Returns the speeds with so many requests running, each replaced as it finishes."""
        requests_per_step = max(running / self._busy_stages, 1)
        steps = self._batch_steps(load, requests_per_step)

        # With long prompts, other requests' prompts are most of the time between two tokens.
        stalls_per_token = (self.coupled_replicas * requests_per_step - 1) / load.output_len
        tpot_s = self.calibration.decode * (steps.decode.seconds + stalls_per_token * steps.stall_s)

        prefill_s = self.calibration.prefill * steps.prefill.seconds
        ttft_s = prefill_s
        if running > 1:
            step_in_progress_s = self.calibration.decode * steps.decode.seconds
            ttft_s += step_in_progress_s + self.prompts_ahead * math.log2(running) * prefill_s

        latency_s = prefill_s + (load.output_len - 1) * tpot_s
        tokens_per_s = running * load.output_len / latency_s
        return ReplicaSpeeds(running, ttft_s, tpot_s, latency_s, tokens_per_s, steps.prefill, steps.decode)

    def at_concurrency(self, load: Load, concurrency: int, max_running: int) -> ReplicaSpeeds:
        """Returns the speeds with so many clients, of which those beyond `max_running` wait in a queue."""
        speeds = self.at_batch_size(load, min(concurrency, max_running))
        queue_s = (concurrency / speeds.running - 1) * speeds.latency_s

        # The clients start together, so the last client waits for the prompts of a whole batch.
        all_prompts_s = speeds.running * self.calibration.prefill * speeds.prefill.seconds
        tails = tuple(max(speeds.ttft_s, (1 - share) * all_prompts_s) + queue_s for share in _TAIL_SHARES)
        return speeds._replace(ttft_s=speeds.ttft_s + queue_s, ttft_tails_s=tails)

    def in_one_burst(self, load: Load, requests: int) -> ReplicaSpeeds:
        """Returns the speeds of requests that start together, all run at once, and are not replaced."""
        speeds = self.at_concurrency(load, requests, requests)
        decode_s = self.calibration.decode * speeds.decode.seconds
        own_prompt_s = self.calibration.prefill * speeds.prefill.seconds

        other_prompts_s = (speeds.tpot_s - decode_s) * load.output_len
        other_requests = requests / self._busy_stages - 1
        if self.profile.mixes_prompts and other_requests > 0:
            # The prompts fill whole steps, so no decode step's reading of the weights hides their arithmetic.
            pairs = other_requests * self._prompt_pairs(load)
            together = self._step_time(other_requests * load.input_len, rows=1, cached=0, pairs=pairs)
            other_prompts_s = max(other_prompts_s, self.calibration.prefill * together.seconds)

        latency_s = own_prompt_s + other_prompts_s + (load.output_len - 1) * decode_s
        # The median request waits for half of the other prompts, and the other half slow its decoding.
        return speeds._replace(
            ttft_s=own_prompt_s + other_prompts_s / 2,
            tpot_s=decode_s + other_prompts_s / 2 / load.output_len,
            tokens_per_s=min(speeds.tokens_per_s, requests * load.output_len / latency_s),
        )

    def at_arrival_rate(self, load: Load, rate: float, max_running: int) -> ReplicaSpeeds | None:
        """Returns the speeds under Poisson arrivals of `rate` a second, or None if a full batch cannot keep up."""
        full = self.at_batch_size(load, max_running)
        utilization = rate * load.output_len / full.tokens_per_s
        if utilization >= 1:
            return None
        speeds = self.at_batch_size(load, self._mean_running(load, rate, max_running))

        # Sakasegawa's approximation for a queue with one server for each place in the batch. It gives the chance of
        # finding no place free, and the mean wait of those who do. Their waits are taken to be exponential.
        chance_full = utilization ** (math.sqrt(2 * max_running + 2) - 1)
        wait_in_latencies = 1 / (2 * max_running * (1 - utilization))

        median_queue_s = _wait_exceeded_by(0.5, chance_full, wait_in_latencies * speeds.latency_s)
        median_s = self._first_token_s(speeds, rate) + median_queue_s
        tails = []
        for share in _TAIL_SHARES:  # the unluckiest requests meet a full batch, whose steps are the slowest
            queue_s = _wait_exceeded_by(share, chance_full, wait_in_latencies * full.latency_s)
            tails.append(self._first_token_s(full, rate, share) + queue_s)
        return speeds._replace(ttft_s=median_s, ttft_tails_s=tuple(tails))

    def _mean_running(self, load: Load, rate: float, max_running: int) -> float:
        """Returns the mean batch size that a request runs in: itself, and by Little's law rate × latency others."""

        def is_enough(steps: int) -> bool:
            others = steps / _STEPS_PER_REQUEST
            return others >= rate * self.at_batch_size(load, 1 + others).latency_s

        steps = bisect_left(range(_STEPS_PER_REQUEST * (max_running - 1)), True, key=is_enough)
        return 1 + steps / _STEPS_PER_REQUEST

    @property
    def _busy_stages(self) -> int:
        """Returns how many pipeline stages work at once."""
        return self.layout.pp if self.profile.overlaps_stages else 1

    def _batch_steps(self, load: Load, requests: float) -> _BatchSteps:
        """Returns the times of the steps of a batch of so many requests, none shorter than in `no_faster_than`."""
        rows = requests * self.beams
        cached = self._cached_positions(load, requests)
        pairs = self._prompt_pairs(load)

        # A lone prompt has no earlier step that could hide the host's work.
        prefill = self._step_time(load.input_len, rows=1, cached=0, pairs=pairs)._replace(overlapped=False)
        decode = self._step_time(tokens=rows, rows=rows, cached=cached, pairs=0)
        if self.profile.mixes_prompts:
            stall_s = self._step_time(rows + load.input_len, rows, cached, pairs).seconds - decode.seconds
        else:
            stall_s = prefill.seconds

        if not self.no_faster_than:
            return _BatchSteps(prefill, decode, stall_s)
        limit = self.no_faster_than._batch_steps(load, requests)
        return _BatchSteps(_slower(prefill, limit.prefill), _slower(decode, limit.decode), max(stall_s, limit.stall_s))

    def _cached_positions(self, load: Load, requests: float) -> float:
        """Returns the positions of the KV cache that a decode step of so many requests reads."""
        rows = requests * self.beams
        if not self.profile.attended_positions:
            return rows * (load.input_len + load.output_len / 2)
        # The requests are spread evenly over their answers, and the furthest request sets the span.
        longest = math.ceil(load.input_len + load.output_len * requests / (requests + 1))
        return rows * self.profile.attended_positions(longest) * self.profile.cache_passes

    def _prompt_pairs(self, load: Load) -> float:
        """Returns the pairs of positions that attention scores for one prompt."""
        if not self.profile.attended_positions:
            return load.input_len**2 / 2
        return load.input_len * self.profile.attended_positions(load.input_len)

    def _step_time(self, tokens: float, rows: float, cached: float, pairs: float) -> StepTime:
        """Returns `device_time` with the host's work added."""
        host = self.profile.host
        host_s = host.step_s + rows * host.row_s
        if self.sampled:
            host_s += rows * self.sizes.vocab_size * host.sampled_logit_s
        device = self.device_time(tokens, rows, cached, pairs)
        return StepTime(device.memory, device.compute, device.link, device.fixed, host_s, host.overlapped)

    def _first_token_s(self, speeds: ReplicaSpeeds, rate: float, tail_share: float | None = None) -> float:
        """Returns the seconds from getting a place in the batch to the first token, under arrivals of `rate` a second.

        That is the mean, or with `tail_share` the time that this share of requests exceeds. Prompts queue for one
        another, and for the decode steps of any requests that are running.
        """
        prefill_s = self.calibration.prefill * speeds.prefill.seconds
        chance_busy = min(rate * prefill_s / self._busy_stages, _MAX_PREFILL_UTILIZATION)
        wait_if_busy_s = prefill_s / (2 * (1 - chance_busy))
        if tail_share is None:
            wait_s = chance_busy * wait_if_busy_s
        else:
            wait_s = _wait_exceeded_by(tail_share, chance_busy, wait_if_busy_s)

        chance_decoding = 1 - math.exp(1 - speeds.running)
        decoding_s = chance_decoding * self.calibration.decode * speeds.decode.seconds
        return prefill_s + wait_s + _DECODE_STEPS_BEFORE_FIRST_TOKEN * decoding_s


def _slower(first: StepTime, second: StepTime) -> StepTime:
    return first if first.seconds >= second.seconds else second


def _wait_exceeded_by(share: float, chance_of_waiting: float, mean_wait_s: float) -> float:
    """Returns the wait that `share` of all requests exceed, where those that wait do so for an exponential time."""
    return mean_wait_s * math.log(max(chance_of_waiting / share, 1))
