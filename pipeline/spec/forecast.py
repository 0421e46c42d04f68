"""How fast a Plan is expected to be. A forecast is not a measurement, and never enters a run's metrics."""

from typing import Literal, NamedTuple

from pipeline.spec.base import Frozen
from pipeline.text import pluralize

Bottleneck = Literal["memory bandwidth", "compute", "interconnect", "the host"]


class Range(Frozen, frozen=True):
    """An expected figure, and the bounds that the forecast's error gives it."""

    low: float
    expected: float
    high: float


class OpenRange(Frozen, frozen=True):
    """The range of a latency that includes a queue."""

    low: float
    expected: float
    high: float | None  # None where, at the slow end of the forecast, requests arrive faster than they finish


class Load(Frozen, frozen=True):
    """The requests to serve: their lengths in tokens, and either a concurrency or an arrival rate."""

    input_len: int
    output_len: int
    concurrency: int | None = None
    arrival_rate: float | None = None  # requests a second

    def __str__(self) -> str:
        if self.arrival_rate:
            requests = f"{self.arrival_rate:g} requests a second"
        else:
            requests = pluralize(self.concurrency or 1, "request")
        return f"{requests}, {self.input_len:,} tokens in and {self.output_len:,} out"


class Subject(Frozen, frozen=True):
    """The device, engine and placement that a forecast is for. It decides which runs can calibrate which plans."""

    device: str
    backend: str
    parameters: int
    precision: str  # the engine's, or the 16-bit type in which it keeps float32 weights
    model: str  # a digest of the model's shape
    placement: str  # ranks and threads
    revision: int = 0  # the revision of the backend's StepProfile
    sampled: bool | None = None  # whether tokens are sampled; None in records whose forecast left sampling out


class Estimate(Frozen, frozen=True):
    """The formula's figures before calibration. A later plan compares them with what the run measured."""

    subject: Subject
    tpot_ms: float
    prefill_ms: float | None  # None unless the run's time to the first token will be one prompt's prefill


class Calibration(Frozen, frozen=True):
    """The ratios of measured times to the formula's times in earlier runs."""

    runs: int = 0  # how many runs the decode ratio comes from
    prefill: float = 1.0
    decode: float = 1.0
    same_engine: bool = False  # the runs had this model, precision and placement


class Forecast(Frozen, frozen=True):
    """The expected latency and throughput of a Plan under a load."""

    load: Load
    running: int  # requests at once in a replica; the rest wait
    ttft_ms: OpenRange | None  # None where requests arrive faster than they finish, so that the queue has no end
    tpot_ms: Range
    output_tokens_per_s: Range
    prefill_bound: Bottleneck
    decode_bound: Bottleneck
    basis: str  # sentences that say what the forecast rests on
    capacity_used: float | None = None  # the arrival rate, as a share of the highest rate that can be served
    price_per_million_tokens: Range | None = None  # the price of output tokens; None if the hardware has no price
    calibration: Calibration | None = None
    uncalibrated: Estimate | None = None  # None where a run would say nothing about the formula's error
    # Percentiles of the time to the first token at the expected speed, but at least `ttft_ms.high`.
    # They are None where `ttft_ms.high` is.
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None


class Candidate(Frozen, frozen=True):
    """A layout that `parallel=auto` considered."""

    tp: int
    pp: int
    dp: int
    devices: int
    lost: str = ""  # why the layout was not chosen, or what the chosen one misses
    close: bool = False  # the layout lost by less than the forecast's range
    ep: int = 1  # as in Layout

    def __str__(self) -> str:
        degrees = f"tp {self.tp} × pp {self.pp} × dp {self.dp}"
        return f"{degrees} with ep {self.ep}" if self.ep > 1 else degrees


class Sizing(Frozen, frozen=True):
    """The layout that `parallel=auto` chose, and those that came closest."""

    chosen: Candidate
    runners_up: tuple[Candidate, ...]
    command: tuple[str, ...]  # the command that builds the chosen layout and measures it under the load


PROBED_ROWS = (1, 2, 4, 8, 32, 128)  # the numbers of rows at which a CPU's probe times each kernel


class CpuKernel(Frozen, frozen=True):
    """A kind of matrix product that a CPU's probe can time."""

    bits: int = 32  # 32, 16 and 12 are floats, and 8 and 4 are integers
    group_size: int = 0
    zero_points: bool = False


class Overheads(NamedTuple):
    """The seconds that a step on a CPU spends outside its matrix products."""

    layer: float  # the time for each layer
    token: float  # the time for each token in a layer
    cached: float  # the time, for each channel of a head, to attend to one cached token while decoding
    pair: float  # the time, for each channel of a head, to score one pair of a prompt's tokens


class Probed(Frozen, frozen=True):
    """What a CPU's probe measured of one kernel, or of the overheads."""

    seconds: tuple[float, ...]  # a kernel's time per weight at each of PROBED_ROWS, or the fields of Overheads
    busy: bool  # other work took a share of the cores
    when: float  # when the probe ran, as time.time() gives it
