"""Correcting the formula by earlier runs, whose records hold their forecast beside what they measured."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pipeline.errors import Refused
from pipeline.forecast.ranges import three_digits
from pipeline.spec.forecast import Calibration, Load, Subject
from pipeline.spec.record import FINISHED_STATUSES, RunResult
from pipeline.store.runs import newest_runs

_MAX_RUNS_READ = 100
_MAX_RUNS_USED = 5
_MAX_SIZE_RATIO = 10  # a model that is so many times larger or smaller has other bottlenecks
_MAX_TIME_RATIO = 1000  # a record that is so many times off the formula is damaged


class CalibrationSample(NamedTuple):
    """The ratios of one run's measured times to the formula's times."""

    subject: Subject
    load: Load
    decode: float
    prefill: float | None


def read_calibration_samples(output_dir: Path) -> list[CalibrationSample]:
    """Returns a sample for each recent run that gives one, the newest first.

    Unreadable records are skipped, and so are sweep points that shared their cores with another.
    """
    samples = []
    for run in islice(newest_runs(output_dir), _MAX_RUNS_READ):
        with suppress(Refused, OSError):
            sample = _sample_of(run.read_result(with_answers=False))
            if sample and not run.ran_side_by_side():
                samples.append(sample)
    return samples


def _sample_of(result: RunResult) -> CalibrationSample | None:
    """Returns a run's sample, or None unless the run finished and has both an estimate and a measurement."""
    # The reader of stored runs drops the estimate of a run that used an earlier release's slower sampler.
    forecast = result.forecast
    if not (forecast and forecast.uncalibrated and result.status in FINISHED_STATUSES):
        return None

    estimate = forecast.uncalibrated
    decode = _plausible_ratio(result.metrics.get("tpot_ms"), estimate.tpot_ms)
    prefill = _plausible_ratio(result.metrics.get("ttft_ms"), estimate.prefill_ms)
    if decode is None:
        return None
    return CalibrationSample(estimate.subject, forecast.load, decode, prefill)


def _plausible_ratio(measured: float | None, expected: float | None) -> float | None:
    """Returns measured / expected, or None if either is missing or the ratio shows that the record is damaged."""
    if not (measured and expected):
        return None
    ratio = measured / expected
    return ratio if 1 / _MAX_TIME_RATIO < ratio < _MAX_TIME_RATIO else None


def calibrate(samples: Sequence[CalibrationSample], subject: Subject, load: Load) -> Calibration:
    """Returns the median ratios of the latest runs on this device and backend that are most like this plan.

    With no comparable run, the ratios are 1 and `runs` is 0.
    """
    comparable = [sample for sample in samples if _is_comparable(sample.subject, subject)]
    closest = _most_similar(comparable, subject, load)
    if not closest:
        return Calibration()
    decode = _median_ratio([sample.decode for sample in closest])

    with_prefill = [sample for sample in comparable if sample.prefill and sample.subject.precision == subject.precision]
    prefill_ratios = [sample.prefill for sample in _most_similar(with_prefill, subject, load) if sample.prefill]
    prefill = _median_ratio(prefill_ratios) if prefill_ratios else decode
    return Calibration(len(closest), prefill, decode, same_engine=closest[0].subject == subject)


def _is_comparable(run: Subject, plan: Subject) -> bool:
    """Returns whether the formula's error for a run says anything about its error for a plan."""
    # Another revision is another formula, so an earlier release's tensorrt runs are left out.
    if (run.device, run.backend, run.revision) != (plan.device, plan.backend, plan.revision):
        return False
    return plan.parameters / _MAX_SIZE_RATIO < run.parameters < plan.parameters * _MAX_SIZE_RATIO


def _most_similar(samples: Sequence[CalibrationSample], subject: Subject, load: Load) -> list[CalibrationSample]:
    """Returns the first few of the samples that tie for being most like this subject and load."""

    def similarity(sample: CalibrationSample) -> tuple[bool, ...]:
        """Returns what the sample has in common with the plan, the most important thing first."""
        return (
            sample.subject.precision == subject.precision,
            sample.subject.model == subject.model,
            sample.subject.placement == subject.placement,
            sample.subject.sampled == subject.sampled,
            sample.load.concurrency == load.concurrency,
            sample.load == load,
        )

    best = max(map(similarity, samples), default=())
    return [sample for sample in samples if similarity(sample) == best][:_MAX_RUNS_USED]


def _median_ratio(ratios: Sequence[float]) -> float:
    """Returns the median on a logarithmic scale, to three significant digits."""
    return three_digits(math.exp(median(map(math.log, ratios))))
