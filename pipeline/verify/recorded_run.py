"""The run that an endpoint is held to, and the settings that a verification may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from pipeline.api.run_lookup import resolve_run
from pipeline.config import Config, settings_of
from pipeline.config.compose import compose
from pipeline.config.loading import BaseSettings
from pipeline.config.overrides import split_override
from pipeline.config.schema import PromptSettings
from pipeline.errors import Problem, Refused
from pipeline.report.rows import read_row
from pipeline.serve.export.results import RESULTS_DIR, read_results_plan
from pipeline.serve.target import EXPORT_FILE
from pipeline.spec.identity import EngineIdentity
from pipeline.spec.plan import PLAN_VERSION, Plan
from pipeline.spec.probes import PROBES, PROBES_VERSION, Probe, Probes
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.stages.identity import engine_identity_on
from pipeline.store.files import absolute, read_versioned
from pipeline.store.records import FINISHED, RunFolder
from pipeline.verify.drift import widest

_SCENARIO = ("repeats", "input_len", "output_len", "concurrency", "arrival_rate", "requests", "warmup")
_TIMING = ("evaluate.speed", *(f"evaluate.{name}" for name in _SCENARIO))
_MOST_PROMPTS = "evaluate.max_prompts"
# They say what the endpoint's defaults are meant to be. The run's prompts are still asked as the run asked them.
_DEFAULTS = ("prompts.system", "prompts.template_args", "generation")
_NO_DEFAULTS = ("generation.seed", "generation.ignore_eos")
_TAKEN = (*_TIMING, _MOST_PROMPTS, *_DEFAULTS, "serve.model_name", "launch.stall_timeout_s")
_TAKEN += ("dtype", "select", "name", "tags", "output_dir")
_NOT_THE_RUNS = ("output_dir", "cache_dir", "name", "serve.", "track.")


@dataclass(frozen=True)
class RecordedRun:
    name: str
    plan: Plan
    config: Config  # the run's settings, with the overrides
    typed: Sequence[str]  # the keys of the overrides
    engine: EngineIdentity
    probes: Sequence[Probe]  # a run of an earlier release has none
    rows: Sequence[Completion]  # an export has none, unless it was made with serve.export_answers=true
    stated_dtype: str | None  # what the overrides say that the endpoint is meant to have
    notes: tuple[str, ...]

    @property
    def precision(self) -> str:
        """The name of the drift that is allowed to an endpoint that is not the very same engine."""
        if self.stated_dtype:
            return widest([self.stated_dtype])
        engine = self.plan.engine
        return widest([engine.precision, engine.checkpoint.dtype, engine.kv_cache])

    @property
    def prompt_settings(self) -> PromptSettings:
        """The run's own, without the overrides."""
        return settings_of(self.plan).prompts

    @property
    def default_generation(self) -> Generation:
        """What the endpoint is meant to use for a client that states nothing."""
        names = {key.split(".")[1] for key in self.typed if key.startswith("generation.")}
        changes = {name: getattr(self.config.settings.generation, name) for name in names}
        return replace(self.plan.generation, ignore_eos=False, **changes)

    @property
    def wants_timing(self) -> bool:
        return self.config.settings.evaluate.speed and any(key in _TIMING for key in self.typed)

    @property
    def all_rows(self) -> list[Completion]:
        return [*(probe.row for probe in self.probes), *self.rows]


def read_recorded(given: str, overrides: Sequence[str], config_dirs: Sequence[str]) -> RecordedRun:
    """`given` is a run, a sweep, or an export that has a run's results."""
    keys = [split_override(word)[0] for word in overrides]
    if others := [key for key in keys if key in _NO_DEFAULTS or not _is_under(key, _TAKEN)]:
        advice = f"`verify` takes {', '.join(_TAKEN)}"
        raise Refused(*(Problem("cannot change what the run recorded", (), advice, key, subject=key) for key in others))
    chosen, name, notes = resolve_run(given, overrides, config_dirs)
    folder = _results_in(chosen, given)
    plan = read_versioned(folder / "plan.json", Plan, PLAN_VERSION) if folder == chosen else read_results_plan(chosen)
    own = {key: value for key, value in plan.settings.items() if not key.startswith(_NOT_THE_RUNS)}
    if any(key in _TIMING for key in keys):
        own["evaluate.speed"] = True  # even if the run itself was not timed
    base = BaseSettings({**compose((), config_dirs).values, **own}, (), f"the run {name}")
    config, run = compose(overrides, config_dirs, base), read_row(folder)
    rows = list(islice(run.generations(), config.values[_MOST_PROMPTS] if _MOST_PROMPTS in keys else None))

    if (folder / PROBES).is_file():
        recorded = read_versioned(folder / PROBES, Probes, PROBES_VERSION)
        engine, probes = recorded.engine, recorded.probes
    else:
        engine, probes = _identity_without_probes(plan, folder), ()
        notes += (f"The run {name} has no probes, so it is verified on its own answers alone.",)
    if not rows and not probes:
        raise Refused(f"{given} has no answers. Give a run that answered some prompts.")
    if not rows:
        notes += (f"{given} holds none of the run's answers, so it is verified on the probes alone.",)
    if run.status != "ok":
        notes += (f"Warning: the run {name} ended with the status {run.status}.",)
    if meant := [key for key in keys if _is_under(key, (*_DEFAULTS, "dtype"))]:
        notes += (f"The endpoint is held to the {', '.join(meant)} given here, in place of the run's.",)
    return RecordedRun(name, plan, config, keys, engine, probes, rows, _stated_dtype(overrides, config_dirs), notes)


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _results_in(folder: Path, given: str) -> Path:
    """Returns the folder that holds the plan, and the probes or the answers."""
    is_export = (folder / EXPORT_FILE).is_file()
    results = folder / RESULTS_DIR if is_export else folder
    has_plan = (results / "plan.json").is_file()
    if has_plan and any((results / name).is_file() for name in (PROBES, FINISHED)):
        return results
    if is_export and has_plan:
        fix = "Give the run itself, or export it with serve.export_answers=true"
        raise Refused(f"The export {given} has neither probes nor answers in {RESULTS_DIR}/. {fix}.")
    if is_export:
        raise Refused(
            f"The export {given} has no run's plan in {RESULTS_DIR}/. Give the run itself, or export it anew."
        )
    cause = "holds no run's plan and answers" if absolute(given).exists() else "does not exist"
    raise Refused(f"{given} {cause}. Give a run that answered its prompts, a sweep of such, or the export of one.")


def _identity_without_probes(plan: Plan, folder: Path) -> EngineIdentity:
    if not RunFolder(folder).result_file.is_file():
        return engine_identity_on(plan, "unknown", {}, None)
    result = RunFolder(folder).read_result()
    return engine_identity_on(plan, result.hardware.get("cpu", "unknown"), result.versions, None)


def _stated_dtype(overrides: Sequence[str], config_dirs: Sequence[str]) -> str | None:
    """Returns the narrowest type that the `dtype` overrides name."""
    words = [word for word in overrides if _is_under(split_override(word)[0], ["dtype"])]
    if not words:
        return None
    dtype = compose(words, config_dirs).settings.dtype
    return next((name for name in (dtype.kv_cache, dtype.weights, dtype.compute) if name != "auto"), None)
