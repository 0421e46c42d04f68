"""The speed of a Plan, before anything is built."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.errors import Failed
from pipeline.forecast import cpu, gpu
from pipeline.forecast.calibration import CalibrationSample, calibrate, read_calibration_samples
from pipeline.forecast.formula import SpeedModel
from pipeline.forecast.prices import device_price
from pipeline.forecast.ranges import (
    EXTRAPOLATED_SPREAD,
    GUESSED_SPREAD,
    USUAL_SPREAD,
    Traffic,
    rounded_ms,
    speed_ranges,
    three_digits,
    uncalibrated_speeds,
)
from pipeline.models.sizes import model_sizes
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.forecast import Estimate, Forecast, Load, Overheads, Probed, Range, Subject
from pipeline.spec.hardware import Device
from pipeline.spec.step_profile import TENSORRT_LLM
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.system.host import cpu_model_name, host_cores
from pipeline.text import first_line, pluralize

_MAX_BATCH_SIZE = 1024
_SATURATION = 0.95  # once a batch gives this share of the highest throughput, a larger one is not worth its memory
_SECONDS_PER_HOUR = 3600

_shape_digest = lru_cache(maxsize=8)(digest_of)


class Deployment(NamedTuple):
    """Replicas of an engine on a kind of device."""

    engine: EngineSpec
    device: Device
    replicas: int
    threads: int  # the threads of each rank
    kv_cache_tokens: int | None = None  # the size of a replica's paged KV pool; None if we size no pool


class _ForecastBasis(NamedTuple):
    """The formula for a deployment, and how far it can be trusted."""

    model: SpeedModel
    subject: Subject
    source: str  # a sentence that says where the device's rates are from
    extrapolations: list[str]  # what sets the deployment apart from all that the formula was checked on


class Forecaster:
    """Forecasts the speed of the deployments that one plan considers.

    A CPU is probed only if the forecast decides what is built, or if it `is_wanted` and the speed check runs on this
    machine. Otherwise only an earlier probe is used.
    """

    def __init__(self, config: Config, *, is_wanted: bool) -> None:
        settings = config.settings
        self._config = config
        self._settings = settings
        self._beams = settings.generation.num_beams
        self._sampled = settings.generation.temperature > 0
        self._speculates = settings.speculate.name != "off"
        self.notes: list[str] = []

        decides_engine = settings.parallel.is_auto or bool(settings.evaluate.arrival_rate)
        is_timed_here = settings.evaluate.speed and settings.launch.name == "local"
        self._may_probe = decides_engine or (is_wanted and is_timed_here)

        # A bound on a tail needs a replica that keeps up at the slow end of the range, so the batch allows for that.
        has_tail_bound = any(metric.endswith(("_p90_ms", "_p99_ms")) for metric in settings.select.max or ())
        self._headroom = EXTRAPOLATED_SPREAD if has_tail_bound else USUAL_SPREAD

    def max_running(self, deployment: Deployment, load: Load, batch: int | None = None) -> int:
        """Returns how many requests run at once in a replica: its batch size, or fewer if the KV pool holds fewer.

        `batch` replaces the engine's own batch size.
        """
        batch = batch or deployment.engine.limits.max_batch_size
        runner = get_backend(deployment.engine.backend).runner
        length = self._tokens_per_request(load)
        sequences = runner.sequences_in_cache(deployment.engine, deployment.device, deployment.kv_cache_tokens, length)
        if sequences is not None:
            return _whole_requests(sequences, batch)
        if deployment.kv_cache_tokens:
            return _whole_requests(deployment.kv_cache_tokens / length, batch)
        if runner.is_paged:  # the backend sizes its own pool
            return self._max_running_in_free_memory(deployment, load, batch)
        return batch

    def _max_running_in_free_memory(self, deployment: Deployment, load: Load, batch: int) -> int:
        """Returns how many requests, from 1 to `batch`, fit in a KV pool of the size that TensorRT-LLM would take.

        Returns `batch` if the device's memory is not known.
        """
        memory = deployment.device.memory
        if not memory:
            return batch
        requests = gpu.requests_in_paged_cache(deployment.engine, memory, self._tokens_per_request(load), self._beams)
        return _whole_requests(requests, batch)

    def _tokens_per_request(self, load: Load) -> int:
        """Returns the tokens that a finished request has in a paged KV cache, where beams share their prompt."""
        return load.input_len + self._beams * load.output_len

    def batch_size_for(self, deployment: Deployment, load: Load) -> int:
        """Returns the batch size that a replica needs for its share of the load.

        At an arrival rate, the size allows for the forecast's error and for bursts.
        """
        basis = self._basis(deployment, load) if load.arrival_rate else None
        if not (load.arrival_rate and basis):
            return math.ceil((load.concurrency or 1) / deployment.replicas)

        def throughput(running: int) -> float:
            return basis.model.at_batch_size(load, running).tokens_per_s

        largest = self.max_running(deployment, load, batch=_MAX_BATCH_SIZE)
        offered = load.arrival_rate / deployment.replicas * load.output_len
        target = min(self._headroom * offered, _SATURATION * throughput(largest))
        mean_running = 1 + bisect_left(range(1, largest), target, key=throughput)
        with_bursts = mean_running + 2 * math.sqrt(mean_running)
        # A power of two, so that a new calibration seldom asks for another engine.
        return min(largest, 1 << math.ceil(math.log2(with_bursts)))

    def forecast(self, deployment: Deployment, load: Load, *, is_scenario: bool) -> Forecast | None:
        """Returns the forecast under a load, or None for a device whose rates are not known.

        `is_scenario` says that the load is the very one that `evaluate` will time.
        """
        basis = self._basis(deployment, load)
        if not basis:
            return None
        calibration = basis.model.calibration

        extrapolations = [] if calibration.same_engine else list(basis.extrapolations)
        if load.arrival_rate:  # no run calibrates a queue
            extrapolations.append("an arrival rate")
        spread = EXTRAPOLATED_SPREAD if extrapolations else USUAL_SPREAD
        if deployment.engine.model.has_guessed_sizes and not calibration.same_engine:
            extrapolations.append("a model whose sizes are a guess")
            spread = GUESSED_SPREAD

        is_one_batch = load.concurrency is not None and self._settings.evaluate.requests == load.concurrency
        max_running = self.max_running(deployment, load)
        traffic = Traffic(load, deployment.replicas, max_running, one_burst=is_scenario and is_one_batch)
        limit_max_running = self._max_running_in_free_memory(deployment, load, traffic.max_running)
        ranges = speed_ranges(basis.model, traffic, spread, limit_max_running)

        estimate = None
        if not _may_be_narrower(deployment.engine):  # a wrong guess at the weights is no error of the formula's
            estimate = self._uncalibrated_estimate(basis, traffic, is_scenario=is_scenario)

        return Forecast(
            load=load,
            running=round(ranges.speeds.running),
            ttft_ms=ranges.ttft_ms,
            tpot_ms=ranges.tpot_ms,
            output_tokens_per_s=ranges.output_tokens_per_s,
            prefill_bound=ranges.speeds.prefill.bottleneck,
            decode_bound=ranges.speeds.decode.bottleneck,
            basis=" ".join(self._basis_sentences(basis, extrapolations)),
            capacity_used=ranges.capacity_used,
            price_per_million_tokens=self._price_per_million_tokens(deployment, ranges.output_tokens_per_s),
            calibration=calibration if calibration.runs else None,
            uncalibrated=estimate,
            ttft_p90_ms=ranges.ttft_p90_ms,
            ttft_p99_ms=ranges.ttft_p99_ms,
        )

    def _uncalibrated_estimate(self, basis: _ForecastBasis, traffic: Traffic, *, is_scenario: bool) -> Estimate | None:
        """Returns the figures by which this run can calibrate later plans, or None if it cannot."""
        # A queue would magnify the formula's error. What speculation and reuse save is no error of the formula's.
        if traffic.load.arrival_rate or self._speculates or self._settings.evaluate.prefix_reuse:
            return None
        speeds = uncalibrated_speeds(basis.model, traffic)
        times_a_lone_prompt = is_scenario and traffic.requests_per_replica == 1
        prefill_ms = rounded_ms(speeds.ttft_s) if times_a_lone_prompt else None
        return Estimate(basis.subject, rounded_ms(speeds.tpot_s), prefill_ms)

    def _price_per_million_tokens(self, deployment: Deployment, tokens_per_s: Range) -> Range | None:
        """Returns the price of a million output tokens, or None if the hardware has no price."""
        price_per_hour = (device_price(deployment.device, self._settings.hardware) or 0) * count_devices(deployment)
        if not price_per_hour:
            return None
        fastest_first = (tokens_per_s.high, tokens_per_s.expected, tokens_per_s.low)
        return Range(*(three_digits(price_per_hour / _SECONDS_PER_HOUR / speed * 1e6) for speed in fastest_first))

    def _basis_sentences(self, basis: _ForecastBasis, extrapolations: list[str]) -> Iterator[str]:
        """Yields the sentences that tell the user what the forecast rests on."""
        yield basis.source
        calibration = basis.model.calibration
        if calibration.runs:
            runs = pluralize(calibration.runs, "earlier run")
            yield f"It is calibrated by {runs} on this device, whose tokens took {calibration.decode:g} times as long."
        if extrapolations:
            yield f"The ranges are wider, since it is extrapolated to {', and to '.join(extrapolations)}."
        if basis.model.no_faster_than and not calibration.runs:
            yield "Until a run measures it, no range goes beyond TensorRT-LLM's expected speed."
        if self._speculates:
            yield "It leaves speculation out."

    def _basis(self, deployment: Deployment, load: Load) -> _ForecastBasis | None:
        """Returns the deployment's formula, calibrated by earlier runs, or None if the device's rates are unknown."""
        basis = self._gpu_basis(deployment) if deployment.device.is_gpu else self._cpu_basis(deployment)
        if not basis:
            return None
        calibration = calibrate(self._calibration_samples(), basis.subject, load)
        return basis._replace(model=replace(basis.model, calibration=calibration))

    def _calibration_samples(self) -> list[CalibrationSample]:
        """Returns the samples of the runs in the output folder, which are read once for a whole sweep."""
        folder = absolute(self._settings.output_dir)
        return self._config.cached(("calibration", folder), lambda: read_calibration_samples(folder))

    def _gpu_basis(self, deployment: Deployment) -> _ForecastBasis | None:
        """Returns the uncalibrated formula from the GPU's specifications, or None if those are not known."""
        engine = deployment.engine
        card = gpu.gpu_specifications(deployment.device, self._settings.hardware)
        if not card:
            return None
        gpus_per_host = gpu.count_gpus_per_host(engine, deployment.device, deployment.replicas)
        rates = gpu.gpu_rates(engine, card, gpus_per_host)
        model = gpu.gpu_speed_model(engine, rates, beams=self._beams, sampled=self._sampled)

        extrapolations = _gpu_extrapolations(deployment, model, card.name, gpus_per_host)
        uses_our_scheduler = get_backend(engine.backend).runner.uses_our_scheduler
        if extrapolations and uses_our_scheduler:
            model = replace(model, no_faster_than=replace(model, profile=TENSORRT_LLM))

        whose_rates = "that you stated" if card.name == "auto" else f"of hardware={card.name}"
        figures = "published figures of TensorRT-LLM"
        measured_gpus = model.profile.measured.gpus
        if uses_our_scheduler and measured_gpus:
            figures = f"measurements of backend={engine.backend} on the {' and '.join(measured_gpus).upper()}"
        source = f"It rests on the rates {whose_rates}, and on {figures}."

        device_name = f"{card.name} at {card.bandwidth_gb_s:g} GB/s and {card.float16_tflops:g} TFLOPS"
        return _ForecastBasis(model, _subject(deployment, model, device_name), source, extrapolations)

    def _cpu_basis(self, deployment: Deployment) -> _ForecastBasis | None:
        """Returns the uncalibrated formula from a probe of this machine, or None if there is no probe to go by."""
        engine = deployment.engine
        concurrent_ranks = max(1, (deployment.device.ranks or 1) // engine.parallel.pp)  # a replica's stages take turns
        threads = min(host_cores(), concurrent_ranks * deployment.threads)
        results = self._probe_results(engine, threads)
        if not results:
            return None

        overheads, layer_kernel, head_kernel = results
        model = cpu.CpuSpeedModel(
            sizes=model_sizes(engine.model),
            layout=engine.parallel,
            beams=self._beams,
            sampled=self._sampled,
            profile=get_backend(engine.backend).runner.step_profile(engine),
            overheads=Overheads(*overheads.seconds),
            layer_kernel_s=layer_kernel.seconds,
            head_kernel_s=head_kernel.seconds,
            concurrent_ranks=concurrent_ranks,
        )

        disturbed_at = max((result.when for result in results if result.busy), default=None)
        device_name = f"{host_cores()} cores of {cpu_model_name()}"
        if disturbed_at:  # the runs that calibrate a disturbed probe must not calibrate the probe that replaces it
            device_name += f", busy at {disturbed_at:.0f}"

        applies = {
            "idle cores (other work ran during the probe)": bool(disturbed_at),
            "other hosts": self._settings.launch.name != "local",
            "a split model": engine.parallel.world_size > 1,
            "a mixture": bool(model.costs.experts),
            "fp8": engine.precision == "fp8",
            "float32 weights (they may have 16 bits once they are downloaded)": _may_be_narrower(engine),
            "a model that fits the processor's caches": model.costs.active_layer_weights < cpu.CACHED_WEIGHTS,
        }
        extrapolations = [reason for reason in applies if applies[reason]]
        source = f"It rests on a probe of this machine with {pluralize(threads, 'thread')}."
        return _ForecastBasis(model, _subject(deployment, model, device_name), source, extrapolations)

    def _probe_results(self, engine: EngineSpec, threads: int) -> list[Probed] | None:
        """Returns the times of the overheads, the layers' kernel and the head's, or None if they cannot be had.

        A probe that fails adds a note, and is not tried again. This may run the probe in a child process.
        """
        runner = get_backend(engine.backend).runner
        probe = runner.cpu_probe
        if not probe:
            return None
        kernels = cpu.layer_and_head_kernels(engine)
        try:
            if self._may_probe:
                runner.prepare_probe()
            return cpu.probe_results(probe, engine.versions, kernels, threads, may_probe=self._may_probe)
        except (Failed, OSError) as error:
            self._may_probe = False
            self.notes.append(f"There is no forecast of speed. {first_line(error).rstrip('.')}.")
            return None


def count_devices(deployment: Deployment) -> int:
    """Returns how many devices a deployment takes. A rank has a GPU to itself, but a host's ranks share its CPU."""
    ranks = deployment.engine.parallel.world_size * deployment.replicas
    if deployment.device.is_gpu:
        return ranks
    return math.ceil(ranks / (deployment.device.ranks or ranks))


def _may_be_narrower(engine: EngineSpec) -> bool:
    """Returns whether weights that are counted as float32 may be built in 16 bits, since their type is not known."""
    builder = get_backend(engine.backend).builder
    return bool(builder and builder.narrows_floats and engine.precision == "float32" and not engine.lossless_dtype)


def _whole_requests(requests: float, batch: int) -> int:
    """Returns a number of requests, rounded down and kept between 1 and the batch size."""
    return max(1, min(batch, int(requests)))


def _gpu_extrapolations(deployment: Deployment, model: SpeedModel, gpu_name: str, gpus_per_host: int) -> list[str]:
    """Returns a phrase for each way in which this deployment differs from all that its backend was timed on."""
    measured = model.profile.measured
    if not measured.gpus:
        return ["this backend, which nobody has measured"]

    layout = model.layout
    weight_dtype = get_backend(deployment.engine.backend).weight_dtype(deployment.engine)
    applies = {
        "this GPU": gpu_name not in measured.gpus,
        weight_dtype: weight_dtype not in measured.precisions,
        "a mixture": bool(model.costs.experts) and not measured.mixtures,
        "a split model": layout.world_size > 1 and not measured.split_models,
        "several stages that are each split": layout.tp > 1 and layout.pp > 1 and measured.split_models,
        "several hosts": gpus_per_host < layout.world_size,
    }
    return [reason for reason in applies if applies[reason]]


def _subject(deployment: Deployment, model: SpeedModel, device_name: str) -> Subject:
    """Returns the description of a deployment by which earlier runs are matched to a plan for calibration."""
    engine = deployment.engine
    placement = f"tp {engine.parallel.tp} × pp {engine.parallel.pp}"
    if engine.parallel.ep > 1:
        placement += f" with ep {engine.parallel.ep}"
    precision = engine.precision
    if precision == "float32":
        precision = get_backend(engine.backend).weight_dtype(engine)
    if not deployment.device.is_gpu:
        placement += f" × dp {deployment.replicas} × {pluralize(deployment.threads, 'thread')}"
    return Subject(
        device=device_name,
        backend=engine.backend,
        parameters=model.costs.active_layer_weights + model.costs.head_weights,
        precision=precision,
        model=_shape_digest(engine.model),
        placement=placement,
        revision=model.profile.revision,
        sampled=model.sampled,
    )
