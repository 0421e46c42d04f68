"""Finding an earlier run, and reading its figures and the conditions that they were measured under."""

from pathlib import Path

import msgspec

from pipeline.errors import Refused
from pipeline.evaluation.metrics import ENGINE_SIZE
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import Conditions
from pipeline.spec.record import RECORD_VERSION
from pipeline.store.files import absolute


# Only the fields that a comparison needs, so that a baseline outlives changes to the others.
class _Result(Frozen, frozen=True):
    format_version: int
    status: str
    metrics: dict[str, float | None]


class _Evaluation(Frozen, frozen=True):
    conditions: dict[str, dict[str, str]]


class _Plan(Frozen, frozen=True):
    evaluation: _Evaluation


def find_run(name: str, output_dir: str) -> Path:
    """A run's folder, its result.json, or its name under the output folder."""
    places = (absolute(name), absolute(output_dir) / name, absolute(output_dir) / "runs" / name)
    path = next(filter(Path.exists, places), places[0]).resolve()
    return path.parent if path.name == "result.json" else path


def read_run(folder: Path, cited: str) -> tuple[dict[str, float], Conditions]:
    try:
        result = msgspec.json.decode((folder / "result.json").read_bytes(), type=_Result)
        if result.format_version > RECORD_VERSION:
            raise Refused(f"{cited} was written by a later release, in format {result.format_version}. Upgrade.")
        if result.status not in ("ok", "below_threshold") or result.metrics.keys() <= {ENGINE_SIZE.name}:
            raise Refused(f"{cited} was not evaluated (its status is {result.status}). Give a run that was.")
        plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=_Plan)
    except OSError as error:
        raise Refused(
            f"{cited} is not a run: {error.filename} cannot be read ({error.strerror}). "
            "Give a run's folder, or a copy of its result.json and plan.json."
        ) from None
    except msgspec.DecodeError as error:
        raise Refused(f"{cited} has a damaged record: {error}. Give another run.") from None
    metrics = {name: value for name, value in result.metrics.items() if value is not None}
    if broken := sorted(result.metrics.keys() - metrics.keys()):
        raise Refused(f"{cited} has no finite {broken[0]} to compare with. Give the run of a working engine.")
    return metrics, plan.evaluation.conditions
