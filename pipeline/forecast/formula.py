"""A step takes the sum of four times: bytes over bandwidth, FLOPs over the peak, all-reduces, and a fixed cost."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, get_args

from pipeline.models.parts import parameters
from pipeline.spec.forecast import Bottleneck, Load
from pipeline.spec.model import Layout, ModelSpec
from pipeline.text import GIB

_USABLE, _RESERVED = 0.9, 2 * GIB  # of the memory that the weights leave, what a paged KV cache gets


class Constants(NamedTuple):
    """Fitted to published measurements by benchmarks/forecast.py."""

    bandwidth_share: float = 0.78
    peak_share: float = 0.71
    passes: float = 31.0  # over a token's hidden vector in each layer, which tp does not divide
    all_reduce_s: float = 4.0e-6  # for each doubling of the ranks
    pcie_share: float = 0.49
    layer_s: float = 48e-6  # to start a layer's kernels
    request_s: float = 6.5e-6  # to schedule and sample for one request
    prompts_ahead: float = 0.96  # of a new one, for each doubling of the batch


class Rates(NamedTuple):
    """One GPU's, by its specifications, in bytes and FLOPs a second."""

    bandwidth: float
    peak: float  # in 16 bits
    product_peak: float  # in the type that the layers' weights are multiplied in
    link: float
    nvlink: bool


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
    running: int
    ttft_s: float
    tpot_s: float
    tokens_per_s: float
    prefill: Step
    decode: Step


@dataclass(frozen=True)
class Deployment:
    model: ModelSpec
    layout: Layout
    rates: Rates
    weight_bytes: float  # of one of the layers' weights, with its share of a scale
    kv_bytes: float  # of one number in the KV cache
    batch: int
    memory: float = math.inf  # of a GPU, where the KV cache takes what the weights leave of it
    beams: int = 1
    constants: Constants = Constants()  # noqa: RUF009 - a tuple

    @cached_property
    def _kv_per_token(self) -> float:
        model = self.model
        return 2 * model.num_layers * -(-model.num_kv_heads // self.layout.tp) * model.head_size * self.kv_bytes

    def step(self, tokens: float, requests: float, cached: float, pairs: float) -> Step:
        """It reads `cached` tokens' keys and values, and scores `pairs` of prompt tokens."""
        model, rates, k, tp = self.model, self.rates, self.constants, self.layout.tp
        shared, expert, count, chosen = _weights(self.model)
        touched = count * (1 - (1 - chosen / count) ** tokens)
        head, hidden = model.vocab_size * model.hidden_size, tokens * 2 * model.hidden_size
        moved = (self.weight_bytes * (shared + touched * expert) + 2 * head) / tp
        moved += cached * self._kv_per_token + k.passes * model.num_layers * hidden
        products = 2 * tokens * (shared + chosen * expert) / rates.product_peak
        others = (2 * requests * head + 4 * pairs * model.num_layers * model.num_heads * model.head_size) / rates.peak
        link = rates.link * (1 if rates.nvlink else k.pcie_share)
        return Step(
            moved / (k.bandwidth_share * rates.bandwidth),
            (products + others) / (tp * k.peak_share),
            2 * model.num_layers * (k.all_reduce_s * math.log2(tp) + 2 * (tp - 1) / tp * hidden / link),
            model.num_layers * k.layer_s + requests * k.request_s,
        )

    def most_running(self, load: Load) -> int:
        shared, expert, count, _ = _weights(self.model)
        layers = self.weight_bytes * (shared + count * expert)
        weights = (layers + 4 * self.model.vocab_size * self.model.hidden_size) / self.layout.world_size
        request = self._kv_per_token / self.layout.pp * (load.input_len + self.beams * load.output_len)
        return max(1, int(min(self.batch, _USABLE * (self.memory - weights - _RESERVED) / request)))

    def at(self, load: Load, concurrency: int) -> Speeds:
        length, answer = load.input_len, load.output_len
        running = min(concurrency, self.most_running(load))
        requests = max(running / self.layout.pp, 1)  # in one stage
        rows, pairs = requests * self.beams, length**2 / 2
        cached = rows * (length + answer / 2)
        alone, decode = self.step(length, 1, 0, pairs), self.step(rows, rows, cached, 0)
        # With long prompts, those of other requests are most of the time between two tokens.
        joining = self.step(rows + length, rows, cached, pairs).seconds - decode.seconds
        tpot = decode.seconds + (requests - 1) / answer * joining
        latency = alone.seconds + (answer - 1) * tpot
        ttft = alone.seconds + (concurrency / running - 1) * latency
        if running > 1:
            ttft += decode.seconds + self.constants.prompts_ahead * math.log2(running) * alone.seconds
        return Speeds(running, ttft, tpot, running * answer / latency, alone, decode)

    def at_rate(self, load: Load, requests_per_s: float) -> Speeds | None:
        """By Little's law, at the least concurrency that keeps up. None if none does."""
        levels = range(1, self.most_running(load) + 1)
        found = bisect_left(levels, requests_per_s * load.output_len, key=lambda n: self.at(load, n).tokens_per_s)
        return self.at(load, levels[found]) if found < len(levels) else None


@lru_cache(maxsize=64)
def _weights(model: ModelSpec) -> tuple[float, float, int, int]:
    """The layers' weights that every token meets; one expert's, over all layers; the experts; those chosen."""
    total = parameters(model)
    count, chosen = (model.experts.count, model.experts.chosen) if model.experts else (1, 1)
    expert = (total - parameters(model, active=True)) / max(count - chosen, 1)
    tables = model.vocab_size * model.hidden_size * (2 - model.tied_head)
    return total - tables - count * expert, expert, count, chosen
