"""How fast a Plan is expected to be. None of it is measured, and none of it enters a run's metrics."""

from typing import Literal, NamedTuple

from pipeline.spec.base import Frozen

Bottleneck = Literal["memory bandwidth", "compute", "interconnect", "the host"]


class Range(Frozen, frozen=True):
    low: float
    expected: float
    high: float


class OpenRange(Frozen, frozen=True):
    """The range of a latency that includes a queue."""

    low: float
    expected: float
    high: float | None  # None where, at the slow end of the forecast, requests arrive faster than they finish


class Load(Frozen, frozen=True):
    """It has either a concurrency or an arrival rate."""

    input_len: int
    output_len: int
    concurrency: int | None = None
    arrival_rate: float | None = None  # requests a second


class Subject(Frozen, frozen=True):
    """What a forecast is of. It says which runs can calibrate which plans."""

    device: str
    backend: str
    parameters: int
    precision: str
    model: str  # a digest of its shape
    placement: str  # ranks and threads
    revision: int = 0  # of the backend's StepProfile
    sampled: bool | None = None  # None in the records of releases whose forecast left sampling out


class Estimate(Frozen, frozen=True):
    """The formula's own figures, before calibration. A later plan sets them against what the run measured."""

    subject: Subject
    tpot_ms: float
    prefill_ms: float | None  # where the run's first token will take just that


class Calibration(Frozen, frozen=True):
    """Measured times over the formula's, in earlier runs."""

    runs: int = 0
    prefill: float = 1.0
    decode: float = 1.0
    same_engine: bool = False  # they had this model, precision and placement


class Forecast(Frozen, frozen=True):
    load: Load
    running: int  # requests at once in a replica; the rest wait
    ttft_ms: OpenRange | None  # None where requests arrive faster than they finish, so that the queue has no end
    tpot_ms: Range
    output_tokens_per_s: Range
    prefill_bound: Bottleneck
    decode_bound: Bottleneck
    basis: str  # what it rests on
    capacity_used: float | None = None  # at an arrival rate, its share of the most that can be served
    price_per_million_tokens: Range | None = None  # of output, where the hardware has a price
    calibration: Calibration | None = None
    uncalibrated: Estimate | None = None  # None where a run would say nothing of the formula
    # Percentiles of the first token's time at the expected speed, and at least `ttft_ms.high`. None where that is.
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None


class Candidate(Frozen, frozen=True):
    """A layout that `parallel=auto` weighed."""

    tp: int
    pp: int
    dp: int
    devices: int
    lost: str = ""  # why
    close: bool = False  # it lost by less than the forecast's range

    def __str__(self) -> str:
        return f"tp {self.tp} × pp {self.pp} × dp {self.dp}"


class Sizing(Frozen, frozen=True):
    """What `parallel=auto` chose."""

    chosen: Candidate
    runners_up: tuple[Candidate, ...]
    command: tuple[str, ...]  # builds that layout and measures it under the load


# What a probe of this machine's processor times, and what it finds.
PROBED_ROWS = (1, 2, 4, 8, 32, 128)


class Kernel(Frozen, frozen=True):
    """A matrix product. It has one time for each of PROBED_ROWS, in seconds a weight."""

    bits: int = 32
    group_size: int = 0
    zero_points: bool = False


class Overheads(NamedTuple):
    """All of a step but its products, in seconds."""

    layer: float
    token: float  # for each token in a layer
    cached: float  # for each channel of a head, to attend to one cached token while decoding
    pair: float  # likewise, for a pair of prompt tokens


class Probed(Frozen, frozen=True):
    seconds: tuple[float, ...]  # a kernel's times, or the overheads
    busy: bool  # other work took a share of the cores
    when: float
