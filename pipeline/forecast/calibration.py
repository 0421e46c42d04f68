"""What the records of earlier runs say of the formula: each has its forecast beside what it measured."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from pipeline.backends import backend
from pipeline.spec.base import Frozen
from pipeline.spec.forecast import Calibration, Forecast, Load, Subject
from pipeline.spec.record import FINISHED_STATUSES, RECORD_VERSION
from pipeline.spec.work import Generation
from pipeline.store.records import SIDE_BY_SIDE

_MOST_READ, _MOST_USED = 100, 5
_SIZES_APART = 10  # a model that is so many times larger or smaller is bound by other things
_MOST_WRONG = 1000  # a record that is so many times off the formula is damaged
_LIKENESS = ("precision", "model", "placement", "sampled")  # the weightiest first


class Lesson(NamedTuple):
    """One run's measured times over the formula's."""

    subject: Subject
    load: Load
    decode: float
    prefill: float | None
    old_sampler: bool = False  # it sampled, in a release that did so row by row and left that out of the forecast


class _Result(Frozen, frozen=True):
    format_version: int
    status: str
    metrics: dict[str, float | None]
    forecast: Forecast


class _Plan(Frozen, frozen=True):
    generation: Generation


def read_lessons(output_dir: Path) -> list[Lesson]:
    """The newest first. A record that cannot be read teaches nothing."""
    lessons = []
    for file in islice(_results(output_dir), _MOST_READ):
        with suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            result = msgspec.json.decode(file.read_bytes(), type=_Result)
            if not (file.parent / SIDE_BY_SIDE).exists() and (lesson := _lesson(result)):
                lessons.append(_with_sampling(lesson, file.parent))
    return lessons


def _with_sampling(lesson: Lesson, folder: Path) -> Lesson:
    """Returns the lesson with whether its run sampled, which an older release recorded only in the plan."""
    if lesson.subject.sampled is not None:
        return lesson
    plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=_Plan)
    sampled = plan.generation.temperature > 0
    return lesson._replace(subject=msgspec.structs.replace(lesson.subject, sampled=sampled), old_sampler=sampled)


def _results(output_dir: Path) -> Iterator[Path]:
    folders = [*output_dir.glob("runs/*"), *output_dir.glob("sweeps/*")]
    for folder in sorted(folders, key=lambda folder: folder.name, reverse=True):  # their names begin with the time
        yield from [folder / "result.json"] if folder.parent.name == "runs" else sorted(folder.glob("*/result.json"))


def _lesson(result: _Result) -> Lesson | None:
    estimate, finished = result.forecast.uncalibrated, result.status in FINISHED_STATUSES
    if not (estimate and finished and result.format_version <= RECORD_VERSION):
        return None

    def ratio(metric: str, expected: float | None) -> float | None:
        found = (result.metrics.get(metric) or 0) / expected if expected else 0
        return found if 1 / _MOST_WRONG < found < _MOST_WRONG else None

    decode, prefill = ratio("tpot_ms", estimate.tpot_ms), ratio("ttft_ms", estimate.prefill_ms)
    return Lesson(estimate.subject, result.forecast.load, decode, prefill) if decode else None


def calibration(lessons: Sequence[Lesson], subject: Subject, load: Load) -> Calibration:
    """The median of the latest runs on this device and backend, among those that are most like this one."""

    def likeness(lesson: Lesson) -> tuple[bool, ...]:
        same = (getattr(lesson.subject, name) == getattr(subject, name) for name in _LIKENESS)
        return (*same, lesson.load.concurrency == load.concurrency, lesson.load == load)

    def closest(some: Sequence[Lesson]) -> list[Lesson]:
        best = max(map(likeness, some), default=())
        return [lesson for lesson in some if likeness(lesson) == best][:_MOST_USED]

    usable = [lesson for lesson in lessons if _applies(lesson, subject)]
    if not (alike := closest(usable)):
        return Calibration()
    decode = _middle([lesson.decode for lesson in alike])
    alone = closest([lesson for lesson in usable if lesson.prefill and lesson.subject.precision == subject.precision])
    prefill = _middle([lesson.prefill for lesson in alone if lesson.prefill]) if alone else decode
    return Calibration(len(alike), prefill, decode, alike[0].subject == subject)


def _applies(lesson: Lesson, subject: Subject) -> bool:
    """Returns whether the run's error says anything of the formula's error for this subject."""
    run = lesson.subject
    if (run.device, run.backend, run.revision) != (subject.device, subject.backend, subject.revision):
        return False
    if lesson.old_sampler and backend(subject.backend).stepped:  # the others sample by themselves
        return False
    return subject.parameters / _SIZES_APART < run.parameters < subject.parameters * _SIZES_APART


def _middle(ratios: Sequence[float]) -> float:
    return float(f"{math.exp(median(map(math.log, ratios))):.3g}")
