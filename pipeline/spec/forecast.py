"""How fast a Plan is expected to be. None of it is measured, and none of it enters a run's metrics."""

from typing import Literal

from pipeline.spec.base import Frozen

Bottleneck = Literal["memory bandwidth", "compute", "interconnect"]


class Range(Frozen, frozen=True):
    low: float
    expected: float
    high: float


class Load(Frozen, frozen=True):
    """It has either a concurrency or an arrival rate."""

    input_len: int
    output_len: int
    concurrency: int | None = None
    arrival_rate: float | None = None  # requests a second


class Forecast(Frozen, frozen=True):
    load: Load
    running: int  # requests at once; the rest wait
    ttft_ms: Range | None  # None where requests arrive faster than they finish, so that the queue has no end
    tpot_ms: Range
    output_tokens_per_s: Range
    prefill_bound: Bottleneck
    decode_bound: Bottleneck
    basis: str  # what it rests on
    capacity_used: float | None = None  # at an arrival rate, its share of the most that can be served
    price_per_million_tokens: Range | None = None  # of output, where the hardware has a price
