"""The speed of a Plan, before anything is built."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from pipeline.backends import backend
from pipeline.config import Config
from pipeline.errors import Failed
from pipeline.forecast import cpu, gpu
from pipeline.forecast.calibration import Lesson, calibration, read_lessons
from pipeline.forecast.formula import Replica, Speeds, weights_of
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import Calibration, Estimate, Forecast, Load, OpenRange, Overheads, Range, Subject
from pipeline.spec.hardware import Device
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.system.host import host_cores, processor
from pipeline.text import count, first_line

# The measured figure is within such a factor of the forecast for at least three published figures in four.
USUAL, UNDER_LOAD = 1.35, 2.2
_EXTRAPOLATED = 2.0  # a judgement, since nothing was there to fit it to
_LARGEST_BATCH = 1024
_SATURATED = 0.95  # of the most that any batch gives, beyond which a larger one is not worth its memory


class Deployment(NamedTuple):
    engine: EngineSpec
    device: Device
    replicas: int
    threads: int  # of each rank
    kv_cache_tokens: int | None = None  # in a replica's pool, where our scheduler pages the cache


class _Footing(NamedTuple):
    """A replica's formula, and how far it can be trusted."""

    replica: Replica
    device: str
    basis: str
    unknowns: list[str]  # what sets it apart from all that the formula was checked on


class Forecaster:
    """For the candidates of one plan. A CPU is probed only if the forecast `is_wanted`, or decides what is built."""

    def __init__(self, config: Config, *, is_wanted: bool) -> None:
        self._config, self._settings = config, (settings := config.settings)
        decides = settings.parallel.is_auto or bool(settings.evaluate.arrival_rate)
        self._may_probe = decides or (is_wanted and settings.evaluate.speed and settings.launch.name == "local")
        self._speculates = settings.speculate.name != "off"
        # A bound on a tail needs a replica that keeps up at the slow end of the range, so the batch allows for that.
        bounds_a_tail = any(name.endswith(("_p90_ms", "_p99_ms")) for name in settings.select.max or ())
        self._headroom = _EXTRAPOLATED if bounds_a_tail else USUAL
        self.notes: list[str] = []

    @property
    def _lessons(self) -> list[Lesson]:
        folder = absolute(self._settings.output_dir)
        return self._config.once(("lessons", folder), lambda: read_lessons(folder))

    def places(self, deployment: Deployment, load: Load, batch: int | None = None) -> int:
        """The requests that run at once in a replica: its batch, or as many as a paged KV cache holds."""
        engine, memory = deployment.engine, deployment.device.memory
        batch = batch or engine.limits.max_batch_size
        tokens: float | None = deployment.kv_cache_tokens
        if tokens is None:
            if not (backend(engine.backend).paged and memory):
                return batch
            tokens = gpu.paged_tokens(engine.model, engine.parallel, gpu.Widths.of(engine), memory)
        return max(
            1, min(batch, int(tokens / (load.input_len + self._settings.generation.num_beams * load.output_len)))
        )

    def batch_for(self, deployment: Deployment, load: Load) -> int:
        """What a replica needs for its share of the load. At a rate, that allows for error and for bursts."""
        if not (load.arrival_rate and (footing := self._footing(deployment, load))):
            return math.ceil((load.concurrency or 1) / deployment.replicas)
        most, replica = self.places(deployment, load, _LARGEST_BATCH), footing.replica
        offered = load.arrival_rate / deployment.replicas * load.output_len
        target = min(self._headroom * offered, _SATURATED * replica.running(load, most).tokens_per_s)
        mean = 1 + bisect_left(range(1, most), target, key=lambda running: replica.running(load, running).tokens_per_s)
        # In doublings, so that a calibration seldom asks for another engine.
        return min(most, 1 << math.ceil(math.log2(mean + 2 * math.sqrt(mean))))

    def forecast(self, deployment: Deployment, load: Load, *, is_scenario: bool) -> Forecast | None:
        """None for a device whose rates are not known."""
        if not (footing := self._footing(deployment, load)):
            return None
        replica, replicas, places = footing.replica, deployment.replicas, self.places(deployment, load)
        share = math.ceil((load.concurrency or places * replicas) / replicas)
        fullest = replica.at(load, share, places)
        most = fullest.tokens_per_s * min(replicas, (load.concurrency or math.inf) / fullest.running)

        def settled(replica: Replica) -> Speeds | None:
            """Returns its speeds under the load, or None if it falls behind."""
            if load.arrival_rate:
                return replica.at_rate(load, load.arrival_rate / replicas, places)
            return replica.at(load, share, places)

        steady = settled(replica)
        speeds, offered = steady or fullest, (load.arrival_rate or math.inf) * load.output_len

        learned, unknowns = replica.calibration, footing.unknowns * (not replica.calibration.same_engine)
        unknowns += ["an arrival rate"] * bool(load.arrival_rate)  # of which no run teaches anything
        spread = _EXTRAPOLATED if unknowns else USUAL
        throughput = Range(*(min(each, offered) for each in msgspec.structs.astuple(_range(most, spread))))
        # A queue magnifies an error in a step's time, so the slow end of each latency goes through the queue too.
        slow = settled(replica.slowed(spread))
        slowest_tpot_s = slow.tpot_s if slow else spread * fullest.tpot_s
        tpot_ms = msgspec.structs.replace(_range(1000 * speeds.tpot_s, spread), high=_rounded(1000 * slowest_tpot_s))
        ttft_ms = steady and _ttft_range(steady, slow, UNDER_LOAD if share > 1 else spread)
        ttft_p90_ms, ttft_p99_ms = _ttft_tails(speeds, ttft_ms)
        price, estimate = self._settings.hardware.price_per_hour, None
        # A queue would magnify the error that is to be learned, and the others are no error of the formula's.
        if not (load.arrival_rate or self._speculates or self._settings.evaluate.prefix_reuse):
            raw = replace(replica, calibration=Calibration()).at(load, share, places)
            prefill_ms = _rounded(1000 * raw.ttft_s) if is_scenario and share == 1 else None
            estimate = Estimate(_subject(deployment, footing.device), _rounded(1000 * raw.tpot_s), prefill_ms)
        return Forecast(
            load,
            round(speeds.running),
            ttft_ms,
            tpot_ms,
            throughput,
            speeds.prefill.bound,
            speeds.decode.bound,
            " ".join(self._basis(footing.basis, learned, unknowns)),
            round(offered / most, 3) if load.arrival_rate else None,
            _price(price * devices_of(deployment), throughput) if price else None,
            learned if learned.runs else None,
            estimate,
            ttft_p90_ms,
            ttft_p99_ms,
        )

    def _basis(self, basis: str, learned: Calibration, unknowns: list[str]) -> Iterator[str]:
        yield basis
        if learned.runs:
            runs = count(learned.runs, "earlier run")
            yield f"It is calibrated by {runs} on this device, whose tokens took {learned.decode:g} times as long."
        if unknowns:
            yield f"The ranges are wider, since it is extrapolated to {', and to '.join(unknowns)}."
        if self._speculates:
            yield "It leaves speculation out."

    def _footing(self, deployment: Deployment, load: Load) -> _Footing | None:
        if not (footing := self._on_gpus(deployment) if deployment.device.is_gpu else self._on_cpu(deployment)):
            return None
        learned = calibration(self._lessons, _subject(deployment, footing.device), load)
        return footing._replace(replica=replace(footing.replica, calibration=learned))

    def _on_gpus(self, deployment: Deployment) -> _Footing | None:
        engine, device, chosen = deployment.engine, deployment.device, backend(deployment.engine.backend)
        if not (card := gpu.specifications(device, self._settings.hardware)):
            return None
        replica = gpu.OnGpus(
            model=engine.model,
            layout=engine.parallel,
            beams=self._settings.generation.num_beams,
            lockstep=not chosen.has_published_speeds,
            rates=gpu.rates_of(engine, device, card),
            widths=gpu.Widths.of(engine),
        )
        unknowns = {
            "this GPU": card.name not in gpu.FITTED_GPUS,
            (held := chosen.held_precision(engine)): held in ("float32", "int8", "int4", "mxfp4"),
            "several stages that are each split": min(engine.parallel.tp, engine.parallel.pp) > 1,
            "several hosts": (device.ranks or math.inf) < engine.parallel.world_size,
            "this package's own runner, which nobody has measured": not chosen.has_published_speeds,
        }
        whose = "that you stated" if card.name == "auto" else f"of hardware={card.name}"
        basis = f"It rests on the rates {whose}, and on published figures of TensorRT-LLM."
        name = f"{card.name} at {card.bandwidth_gb_s:g} GB/s and {card.float16_tflops:g} TFLOPS"
        return _Footing(replica, name, basis, [what for what, applies in unknowns.items() if applies])

    def _on_cpu(self, deployment: Deployment) -> _Footing | None:
        engine, layout = deployment.engine, deployment.engine.parallel
        sharing = max(1, (deployment.device.ranks or 1) // layout.pp)  # a replica's stages take turns
        threads = min(host_cores(), sharing * deployment.threads)
        if not (probe := backend(engine.backend).probe):
            return None
        try:
            found = cpu.probed(probe, engine.versions, cpu.kernels_of(engine), threads, may_probe=self._may_probe)
        except (Failed, OSError) as error:
            found, self._may_probe = None, False
            self.notes.append(f"There is no forecast of speed. {first_line(error).rstrip('.')}.")
        if not found:
            return None
        overheads, layers, head = found
        replica = cpu.OnCpu(
            model=engine.model,
            layout=layout,
            beams=self._settings.generation.num_beams,
            lockstep=True,
            overheads=Overheads(*overheads.seconds),
            layers=layers.seconds,
            head=head.seconds,
            sharing=sharing,
        )
        disturbed = max((each.when for each in found if each.busy), default=None)
        unknowns = {
            "idle cores (other work ran during the probe)": disturbed,
            "other hosts": self._settings.launch.name != "local",
            "a split model": layout.world_size > 1,
            "a mixture": engine.model.experts,
            "fp8": engine.precision == "fp8",
            "a model that fits the processor's caches": weights_of(engine.model).active < cpu.CACHED_WEIGHTS,
        }
        # What runs say of a probe that was disturbed is not true of the one that replaces it.
        name = f"{host_cores()} cores of {processor()}" + (f", busy at {disturbed:.0f}" if disturbed else "")
        basis = f"It rests on a probe of this machine with {count(threads, 'thread')}."
        return _Footing(replica, name, basis, [what for what, applies in unknowns.items() if applies])


def devices_of(deployment: Deployment) -> int:
    """A rank has a GPU to itself, but the ranks on a host share its CPU."""
    ranks = deployment.engine.parallel.world_size * deployment.replicas
    return ranks if deployment.device.is_gpu else math.ceil(ranks / (deployment.device.ranks or ranks))


def _subject(deployment: Deployment, device: str) -> Subject:
    engine, weights = deployment.engine, weights_of(deployment.engine.model)
    placement = f"tp {engine.parallel.tp} × pp {engine.parallel.pp}"
    if not deployment.device.is_gpu:
        placement += f" × dp {deployment.replicas} × {count(deployment.threads, 'thread')}"
    size = int(weights.active + weights.head)
    return Subject(device, engine.backend, size, engine.precision, _shape_digest(engine.model), placement)


_shape_digest = lru_cache(maxsize=8)(digest_of)


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")


def _range(expected: float, spread: float) -> Range:
    return Range(*map(_rounded, (expected / spread, expected, expected * spread)))


def _ttft_range(expected: Speeds, slow: Speeds | None, spread: float) -> OpenRange:
    """Returns the range of the median, which has no upper end if the slow replica falls behind."""
    usual = _range(1000 * expected.ttft_s, spread)
    high = max(usual.high, _rounded(1000 * slow.ttft_s)) if slow else None
    return OpenRange(usual.low, usual.expected, high)


def _ttft_tails(expected: Speeds, median: OpenRange | None) -> tuple[float | None, ...]:
    """Returns p90 and p99 at the expected speed, and at least the high end of the median. None if that has no end.

    A percentile of the slowest replica would multiply two unlikely things, and ask for several times the GPUs.
    """
    if not (median and median.high):
        return None, None
    return tuple(max(median.high, _rounded(1000 * tail)) for tail in expected.ttft_tails_s)


def _price(an_hour: float, tokens_per_s: Range) -> Range:
    speeds = (tokens_per_s.high, tokens_per_s.expected, tokens_per_s.low)
    return Range(*(_rounded(an_hour / 3600 / speed * 1e6) for speed in speeds))
