"""The speed of a Plan, before anything is built."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pipeline.backends import backend
from pipeline.config import Config
from pipeline.errors import Failed
from pipeline.forecast import cpu, gpu
from pipeline.forecast.calibration import Lesson, calibration, read_lessons
from pipeline.forecast.formula import Replica, weights_of
from pipeline.forecast.ranges import EXTRAPOLATED, USUAL, Traffic, milliseconds, ranges, rounded, uncalibrated
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import Estimate, Forecast, Load, Overheads, Range, Subject
from pipeline.spec.hardware import Device
from pipeline.spec.step_profile import TENSORRT_LLM, Coverage
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.text import first_line, pluralize

_LARGEST_BATCH = 1024
_SATURATED = 0.95  # of the most that any batch gives, beyond which a larger one is not worth its memory


class Deployment(NamedTuple):
    engine: EngineSpec
    device: Device
    replicas: int
    threads: int  # of each rank
    kv_cache_tokens: int | None = None  # in a replica's pool, where the KV cache is paged


class _Footing(NamedTuple):
    """A replica's formula, and how far it can be trusted."""

    replica: Replica
    subject: Subject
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
        self._headroom = EXTRAPOLATED if bounds_a_tail else USUAL
        self._sampled = settings.generation.temperature > 0
        self.notes: list[str] = []

    @property
    def _lessons(self) -> list[Lesson]:
        folder = absolute(self._settings.output_dir)
        return self._config.cached(("lessons", folder), lambda: read_lessons(folder))

    def places(self, deployment: Deployment, load: Load, batch: int | None = None) -> int:
        """Returns how many requests run at once in a replica: its batch, or as many as a paged KV cache holds."""
        tokens: float | None = deployment.kv_cache_tokens
        if not tokens and backend(deployment.engine.backend).paged:  # it sizes its own pool
            tokens = _tensorrt_llm_pool(deployment)
        return self._requests_in(tokens, load, batch or deployment.engine.limits.max_batch_size)

    def _requests_in(self, tokens: float | None, load: Load, batch: int) -> int:
        if tokens is None:
            return batch
        per_request = load.input_len + self._settings.generation.num_beams * load.output_len
        return max(1, min(batch, int(tokens / per_request)))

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
        replica, learned = footing.replica, footing.replica.calibration
        one_burst = (
            is_scenario and load.concurrency is not None and self._settings.evaluate.requests == load.concurrency
        )
        traffic = Traffic(load, deployment.replicas, self.places(deployment, load), one_burst)
        unknowns = [] if learned.same_engine else list(footing.unknowns)
        if load.arrival_rate:  # of which no run teaches anything
            unknowns.append("an arrival rate")
        limit_places = self._requests_in(_tensorrt_llm_pool(deployment), load, traffic.places)
        found = ranges(replica, traffic, EXTRAPOLATED if unknowns else USUAL, limit_places)

        estimate = None
        # A queue would magnify the error that is to be learned, and the others are no error of the formula's.
        if not (load.arrival_rate or self._speculates or self._settings.evaluate.prefix_reuse):
            raw = uncalibrated(replica, traffic)
            prefill_ms = milliseconds(raw.ttft_s) if is_scenario and traffic.share == 1 else None
            estimate = Estimate(footing.subject, milliseconds(raw.tpot_s), prefill_ms)
        hourly_price = (self._settings.hardware.price_per_hour or 0) * devices_of(deployment)
        return Forecast(
            load=load,
            running=round(found.speeds.running),
            ttft_ms=found.ttft_ms,
            tpot_ms=found.tpot_ms,
            output_tokens_per_s=found.output_tokens_per_s,
            prefill_bound=found.speeds.prefill.bound,
            decode_bound=found.speeds.decode.bound,
            basis=" ".join(self._basis(footing, unknowns)),
            capacity_used=found.capacity_used,
            price_per_million_tokens=_price(hourly_price, found.output_tokens_per_s) if hourly_price else None,
            calibration=learned if learned.runs else None,
            uncalibrated=estimate,
            ttft_p90_ms=found.ttft_p90_ms,
            ttft_p99_ms=found.ttft_p99_ms,
        )

    def _basis(self, footing: _Footing, unknowns: list[str]) -> Iterator[str]:
        yield footing.basis
        learned = footing.replica.calibration
        if learned.runs:
            runs = pluralize(learned.runs, "earlier run")
            yield f"It is calibrated by {runs} on this device, whose tokens took {learned.decode:g} times as long."
        if unknowns:
            yield f"The ranges are wider, since it is extrapolated to {', and to '.join(unknowns)}."
        if footing.replica.no_faster_than and not learned.runs:
            yield "Until a run measures it, no range goes beyond TensorRT-LLM's expected speed."
        if self._speculates:
            yield "It leaves speculation out."

    def _footing(self, deployment: Deployment, load: Load) -> _Footing | None:
        if not (footing := self._on_gpus(deployment) if deployment.device.is_gpu else self._on_cpu(deployment)):
            return None
        learned = calibration(self._lessons, footing.subject, load)
        return footing._replace(replica=replace(footing.replica, calibration=learned))

    def _on_gpus(self, deployment: Deployment) -> _Footing | None:
        engine, device, chosen = deployment.engine, deployment.device, backend(deployment.engine.backend)
        if not (card := gpu.specifications(device, self._settings.hardware)):
            return None
        profile = chosen.step_profile(engine)
        replica = gpu.OnGpus(
            model=engine.model,
            layout=engine.parallel,
            beams=self._settings.generation.num_beams,
            sampled=self._sampled,
            profile=profile,
            rates=gpu.rates_of(engine, device, card),
            widths=gpu.Widths.of(engine),
        )
        unknowns = _unmeasured(deployment, card.name, profile.measured)
        if unknowns and chosen.stepped:
            replica = replace(replica, no_faster_than=replace(replica, profile=TENSORRT_LLM))
        rates = "that you stated" if card.name == "auto" else f"of hardware={card.name}"
        figures = "published figures of TensorRT-LLM"
        if chosen.stepped and profile.measured.gpus:
            figures = f"measurements of backend={chosen.name} on the {' and '.join(profile.measured.gpus).upper()}"
        name = f"{card.name} at {card.bandwidth_gb_s:g} GB/s and {card.float16_tflops:g} TFLOPS"
        basis = f"It rests on the rates {rates}, and on {figures}."
        return _Footing(replica, _subject(deployment, replica, name), basis, unknowns)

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
            sampled=self._sampled,
            profile=backend(engine.backend).step_profile(engine),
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
        name = f"{host_cores()} cores of {cpu_model_name()}" + (f", busy at {disturbed:.0f}" if disturbed else "")
        basis = f"It rests on a probe of this machine with {pluralize(threads, 'thread')}."
        subject = _subject(deployment, replica, name)
        return _Footing(replica, subject, basis, [what for what, applies in unknowns.items() if applies])


def devices_of(deployment: Deployment) -> int:
    """A rank has a GPU to itself, but the ranks on a host share its CPU."""
    ranks = deployment.engine.parallel.world_size * deployment.replicas
    return ranks if deployment.device.is_gpu else math.ceil(ranks / (deployment.device.ranks or ranks))


def _tensorrt_llm_pool(deployment: Deployment) -> float | None:
    """Returns the tokens that TensorRT-LLM's KV cache would hold, or None if the device's memory is unknown."""
    engine, memory = deployment.engine, deployment.device.memory
    return gpu.paged_tokens(engine.model, engine.parallel, gpu.Widths.of(engine), memory) if memory else None


def _unmeasured(deployment: Deployment, gpu_name: str, measured: Coverage) -> list[str]:
    """Returns what sets this deployment apart from all that its backend was timed on."""
    if not measured.gpus:
        return ["this backend, which nobody has measured"]
    engine, layout = deployment.engine, deployment.engine.parallel
    precision = backend(engine.backend).held_precision(engine)
    unknowns = {
        "this GPU": gpu_name not in measured.gpus,
        precision: precision not in measured.precisions,
        "a mixture": engine.model.experts and not measured.mixtures,
        "a split model": layout.world_size > 1 and not measured.split_models,
        "several stages that are each split": layout.tp > 1 and layout.pp > 1 and measured.split_models,
        "several hosts": (deployment.device.ranks or math.inf) < layout.world_size,
    }
    return [what for what, applies in unknowns.items() if applies]


def _subject(deployment: Deployment, replica: Replica, device: str) -> Subject:
    engine, weights = deployment.engine, weights_of(deployment.engine.model)
    placement = f"tp {engine.parallel.tp} × pp {engine.parallel.pp}"
    if not deployment.device.is_gpu:
        placement += f" × dp {deployment.replicas} × {pluralize(deployment.threads, 'thread')}"
    size = int(weights.active + weights.head)
    shape, revision = _shape_digest(engine.model), replica.profile.revision
    return Subject(device, engine.backend, size, engine.precision, shape, placement, revision, replica.sampled)


_shape_digest = lru_cache(maxsize=8)(digest_of)


def _price(an_hour: float, tokens_per_s: Range) -> Range:
    speeds = (tokens_per_s.high, tokens_per_s.expected, tokens_per_s.low)
    return Range(*(rounded(an_hour / 3600 / speed * 1e6) for speed in speeds))
