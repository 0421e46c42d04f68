"""The run that an endpoint is held to, and the settings that a verification may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from pipeline.api.chosen import chosen_run
from pipeline.config import Config
from pipeline.config.compose import Base, compose
from pipeline.config.overrides import split
from pipeline.errors import Refused
from pipeline.report.rows import read_row
from pipeline.serve.export import RESULTS
from pipeline.serve.served import EXPORT
from pipeline.spec.plan import PLAN_VERSION, Plan
from pipeline.spec.record import Completion
from pipeline.store.files import absolute, read_versioned
from pipeline.store.records import FINISHED
from pipeline.verify.drift import DRIFT

_SCENARIO = ("speed", "repeats", "input_len", "output_len", "concurrency", "arrival_rate", "requests", "warmup")
_MOST_PROMPTS = "evaluate.max_prompts"
_TAKEN = (*(f"evaluate.{name}" for name in _SCENARIO), _MOST_PROMPTS, "serve.model_name", "launch.stall_timeout_s")
_TAKEN += ("dtype", "select", "name", "tags", "output_dir")
_NOT_THE_RUNS = ("output_dir", "cache_dir", "name", "serve.", "track.")


@dataclass(frozen=True)
class Recorded:
    name: str
    plan: Plan
    config: Config
    rows: list[Completion]
    notes: tuple[str, ...]

    @property
    def precision(self) -> str:
        """The widest drift that the engine's types have, or the dtype that was given for the endpoint."""
        engine, given = self.plan.engine, self.config.settings.dtype
        types = {engine.precision, engine.checkpoint.dtype, engine.kv_cache, given.compute, given.weights} - {"auto"}
        return max((name if name in DRIFT else "quantized" for name in types), key=list(DRIFT).index)


def read_recorded(given: str, overrides: Sequence[str], config_dirs: Sequence[str]) -> Recorded:
    """`given` is a run, a sweep, or an export that has a run's results."""
    keys = [split(word)[0] for word in overrides]
    if others := [key for key in keys if key not in _TAKEN and key.partition(".")[0] not in _TAKEN]:
        raise Refused(
            *(f"{key} cannot change what the run recorded. `verify` takes {', '.join(_TAKEN)}." for key in others)
        )
    folder, name, notes = chosen_run(given, overrides, config_dirs)
    if (folder / EXPORT).is_file():
        folder /= RESULTS
        if not (folder / "plan.json").is_file():
            raise Refused(
                f"The export {given} has no run's plan in {RESULTS}/. Give the run itself, or export it anew."
            )
    if not all((folder / file).is_file() for file in ("plan.json", FINISHED)):
        cause = "holds no run's plan and answers" if absolute(given).exists() else "does not exist"
        raise Refused(f"{given} {cause}. Give a run that answered its prompts, a sweep of such, or the export of one.")
    plan = read_versioned(folder / "plan.json", Plan, PLAN_VERSION)
    own = {key: value for key, value in plan.settings.items() if not key.startswith(_NOT_THE_RUNS)}
    base = Base({**compose((), config_dirs).values, **own}, (), f"the run {name}")
    config, run = compose(overrides, config_dirs, base), read_row(folder)
    rows = list(islice(run.generations(), config.values[_MOST_PROMPTS] if _MOST_PROMPTS in keys else None))
    if not rows:
        raise Refused(f"{given} has no answers. Give a run that answered some prompts.")
    if run.status != "ok":
        notes += (f"Warning: the run {name} ended with the status {run.status}.",)
    return Recorded(name, plan, config, rows, notes)
