"""Reading the run that is the baseline. Only the fields in use are read, so it outlives changes to the others."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.config.schema import Settings
from pipeline.errors import Refused
from pipeline.evaluation.answer_faults import CUT_ANSWERS
from pipeline.evaluation.checks.baseline.answers import CHANGED, COMPARED, MOST_ANSWERS, kept_answers
from pipeline.evaluation.metrics import OF_STAGES
from pipeline.spec.artifacts import Quantization
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import Conditions, KeptAnswer
from pipeline.spec.model import ModelSpec
from pipeline.spec.record import FINISHED_STATUSES, RECORD_VERSION, Verdict
from pipeline.spec.work import Generation
from pipeline.store.files import absolute
from pipeline.store.records import FINISHED, RunFolder
from pipeline.text import short_path, some


class _Result(Frozen, frozen=True):
    format_version: int
    status: str
    metrics: dict[str, float | None]
    answers: tuple[KeptAnswer, ...] = ()
    checks: tuple[Verdict, ...] = ()
    skipped_checks: dict[str, str] = msgspec.field(default_factory=dict)


class _Baseline(Frozen, frozen=True):
    path: str


class _Evaluation(Frozen, frozen=True):
    conditions: Conditions
    baseline: _Baseline | None = None


class _Checkpoint(Frozen, frozen=True):
    weights: str
    adapter: str | None
    model: ModelSpec
    dtype: str


class _Engine(Frozen, frozen=True):
    checkpoint: _Checkpoint
    quantization: Quantization | None
    tokenizer: str | None
    end_token_ids: tuple[int, ...]
    kv_cache: str = "auto"


class _Workload(Frozen, frozen=True):
    count: int


class _Plan(Frozen, frozen=True):
    evaluation: _Evaluation
    engine: _Engine
    workload: _Workload
    generation: Generation
    sampler_version: int = 1


@dataclass(frozen=True)
class Earlier:
    metrics: dict[str, float]
    conditions: Conditions
    engine: _Engine
    generation: Generation
    answers: tuple[KeptAnswer, ...]
    sampler_version: int


def find_baseline(settings: Settings) -> Path | None:
    """It is given as a run's folder, its result.json, or its name under the output folder."""
    if not (name := settings.evaluate.baseline):
        return None
    output_dir = absolute(settings.output_dir)
    places = (absolute(name), output_dir / name, output_dir / "runs" / name)
    path = next(filter(os.path.exists, places), places[0]).resolve()
    return path.parent if path.name == "result.json" else path


def read_run(folder: Path, cited: str) -> Earlier:
    try:
        result = msgspec.json.decode((folder / "result.json").read_bytes(), type=_Result)
        if result.format_version > RECORD_VERSION:
            raise Refused(f"{cited} was written by a later release, in format {result.format_version}. Upgrade.")
        has_figures = bool(result.metrics.keys() - {metric.name for metric in OF_STAGES} - {CUT_ANSWERS})
        if result.status not in FINISHED_STATUSES or (result.status == "ok" and not has_figures):
            raise Refused(f"{cited} was not evaluated (its status is {result.status}). Give a run that was.")
        plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=_Plan)
        # The first release kept no answers in result.json.
        answers = result.answers or kept_answers(RunFolder(folder).generations())
    except OSError as error:
        raise Refused(
            f"{cited} is not a run: {error.filename} cannot be read ({error.strerror}). "
            "Give a run's folder, or a copy of its result.json and plan.json."
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refused(f"{cited} has a damaged record: {error}. Give another run.") from None
    _check_passed(result, plan, cited)
    if (answers or (folder / FINISHED).exists()) and len(answers) != (due := min(plan.workload.count, MOST_ANSWERS)):
        raise Refused(f"{cited} has a damaged record: it holds {len(answers):,} of {due:,} answers. Give another run.")
    if broken := sorted(name for name, value in result.metrics.items() if value is None):
        raise Refused(f"{cited} has no finite {broken[0]} to compare with. Give the run of a working engine.")
    against_its_own = (CHANGED.name, COMPARED.name)
    metrics = {
        name: value for name, value in result.metrics.items() if value is not None and name not in against_its_own
    }
    return Earlier(metrics, plan.evaluation.conditions, plan.engine, plan.generation, answers, plan.sampler_version)


def _check_passed(result: _Result, plan: _Plan, cited: str) -> None:
    """Otherwise a command that fails against outputs/latest would pass when it is run again."""
    failed = [check.metric for check in result.checks if not check.passed]
    if result.status == "ok" and not failed:
        return
    if result.status == "unchecked":
        cause = " ".join(["is unchecked, so it is no baseline.", *result.skipped_checks.values()])
    else:
        cause = f"did not pass its own checks ({some(failed) or result.status}), so it is no baseline."
    if plan.evaluation.baseline:
        advice = f"Try evaluate.baseline={short_path(plan.evaluation.baseline.path)}, which that run was held to."
    elif "parity" in result.skipped_checks:
        advice = "To gate without agreement, record the baseline again with evaluate.parity=false."
    else:
        advice = "Give a run whose status is ok."
    raise Refused(f"{cited} {cause} {advice}")
