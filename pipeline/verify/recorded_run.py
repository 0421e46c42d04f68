"""Reads the run that an endpoint is compared with, and applies the overrides that `verify` takes."""

import dataclasses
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
from pipeline.redaction import is_under_settings
from pipeline.serve.export.results import RESULTS_DIR, read_results_plan
from pipeline.serve.target import EXPORT_FILE
from pipeline.spec.identity import EngineIdentity
from pipeline.spec.plan import Plan
from pipeline.spec.probes import Probe
from pipeline.spec.record import Completion, RunResult
from pipeline.spec.work import Generation
from pipeline.stages.identity import engine_identity_on
from pipeline.store.files import absolute
from pipeline.store.runs import StoredRun
from pipeline.verify.drift import least_exact_precision
from pipeline.verify.labels import SCORING_KEYS, EndpointScoring, plan_scoring

_SCENARIO_SETTINGS = ("repeats", "input_len", "output_len", "concurrency", "arrival_rate", "requests", "warmup")
_TIMING_KEYS = ("evaluate.speed", *(f"evaluate.{name}" for name in _SCENARIO_SETTINGS))
_MAX_PROMPTS_KEY = "evaluate.max_prompts"
# These say what the endpoint's defaults are meant to be. The run's prompts are still sent with the run's settings.
_DEFAULTS_KEYS = ("prompts.system", "prompts.template_args", "generation")
_ACCEPTED_KEYS = (
    *_TIMING_KEYS,
    _MAX_PROMPTS_KEY,
    *_DEFAULTS_KEYS,
    *SCORING_KEYS,
    "serve.model_name",
    "launch.stall_timeout_s",
    "dtype",
    "select",
    "name",
    "tags",
    "output_dir",
)
_REFUSED_GENERATION_KEYS = ("generation.seed", "generation.ignore_eos")  # these are not among a server's defaults
# The run's tolerances were for its baseline.
_UNINHERITED_KEYS = ("output_dir", "cache_dir", "name", "serve.", "track.", "evaluate.tolerance")


@dataclass(frozen=True)
class RecordedRun:
    """What a run recorded, together with the overrides that `verify` was given."""

    name: str
    plan: Plan
    config: Config  # the run's settings, with the overrides
    override_keys: Sequence[str]
    engine: EngineIdentity
    probes: Sequence[Probe]  # the built-in prompts with their answers. A run of an earlier release has none
    # The run's own prompts with their answers. An export has none, unless it was made with serve.export_answers=true.
    rows: Sequence[Completion]
    stated_dtype: str | None  # the dtype that the overrides say the endpoint is meant to have
    notes: tuple[str, ...]
    scoring: EndpointScoring

    @property
    def precision(self) -> str:
        """Returns the key in DRIFT of the drift that is allowed to an endpoint that is not the very same engine."""
        if self.stated_dtype:
            return least_exact_precision([self.stated_dtype])
        engine = self.plan.engine
        return least_exact_precision([engine.precision, engine.checkpoint.dtype, engine.kv_cache])

    @property
    def prompt_settings(self) -> PromptSettings:
        """Returns the run's own prompt settings, without the overrides."""
        return settings_of(self.plan).prompts

    @property
    def expected_defaults(self) -> Generation:
        """Returns the settings that the endpoint is meant to use for a client that sends none."""
        names = {key.split(".")[1] for key in self.override_keys if key.startswith("generation.")}
        overridden = {name: getattr(self.config.settings.generation, name) for name in names}
        return replace(self.plan.generation, ignore_eos=False, **overridden)

    @property
    def is_timing_requested(self) -> bool:
        """Returns whether the overrides ask for the endpoint to be timed."""
        return self.config.settings.evaluate.speed and _has_timing_key(self.override_keys)

    @property
    def all_rows(self) -> list[Completion]:
        """Returns the probes' answers, followed by the run's own."""
        return [*(probe.row for probe in self.probes), *self.rows]

    def max_token_id(self) -> int:
        """Returns the largest token id in any recorded prompt or answer."""
        return max(max((*row.prompt_token_ids, *row.token_ids)) for row in self.all_rows)


def read_recorded_run(given: str, overrides: Sequence[str], config_dirs: Sequence[str]) -> RecordedRun:
    """Returns the record of a run, of a sweep's best point, or of the run that an export was made from.

    Raises Refused if it has nothing to compare, or if an override would change what it recorded.
    """
    keys = [split_override(override)[0] for override in overrides]
    _check_override_keys(keys)
    folder, name, notes = resolve_run(given, overrides, config_dirs)
    stored, plan = _open_record(folder, given)
    config = _compose_config(plan, name, overrides, config_dirs, is_timed=_has_timing_key(keys))
    result = stored.read_result(with_answers=False) if stored.result_file.is_file() else None

    max_prompts = config.values[_MAX_PROMPTS_KEY] if _MAX_PROMPTS_KEY in keys else None
    rows = list(islice(stored.generations(), max_prompts))
    is_original = result is not None and Path(result.run_dir) == stored.path
    scoring = plan_scoring(stored, plan, config, keys, is_original=is_original)
    scoring = dataclasses.replace(scoring, prompts=scoring.prompts[:max_prompts])
    notes += scoring.notes

    probes_file = stored.read_probes()
    if probes_file:
        engine = probes_file.engine
        probes = probes_file.probes
    else:
        engine = _identity_without_probes(plan, result)
        probes = ()
        notes += (f"The run {name} has no probes, so it is verified on its own answers alone.",)

    if not rows and not probes:
        raise Refused(f"{given} has no answers. Give a run that answered some prompts.")
    if not rows and not scoring.plan:
        notes += (f"{given} holds none of the run's answers, so it is verified on the probes alone.",)
    status = result.status if result else "unfinished"
    if status != "ok":
        notes += (f"Warning: the run {name} ended with the status {status}.",)
    expectation_keys = [key for key in keys if is_under_settings(key, (*_DEFAULTS_KEYS, "dtype"))]
    if expectation_keys:
        notes += (f"The endpoint is held to the {', '.join(expectation_keys)} given here, in place of the run's.",)
    return RecordedRun(
        name=name,
        plan=plan,
        config=config,
        override_keys=keys,
        engine=engine,
        probes=probes,
        rows=rows,
        stated_dtype=_stated_dtype(overrides, config_dirs),
        notes=notes,
        scoring=scoring,
    )


def _check_override_keys(keys: Sequence[str]) -> None:
    """Raises Refused for each override that `verify` does not take."""
    advice = f"`verify` takes {', '.join(_ACCEPTED_KEYS)}"
    problems = []
    for key in keys:
        if key in _REFUSED_GENERATION_KEYS or not is_under_settings(key, _ACCEPTED_KEYS):
            problems.append(Problem("cannot change what the run recorded", advice=advice, key=key, subject=key))
    if problems:
        raise Refused(*problems)


def _has_timing_key(keys: Sequence[str]) -> bool:
    return any(key in _TIMING_KEYS for key in keys)


def _open_record(folder: Path, given: str) -> tuple[StoredRun, Plan]:
    """Returns the record in a run's or an export's folder, and its plan.

    Raises Refused if the record has no plan, or has neither answers nor probes.
    """
    if not (folder / EXPORT_FILE).is_file():
        run = StoredRun(folder)
        if run.plan_file.is_file() and _has_answers_or_probes(run):
            return run, run.read_plan()
        cause = "holds no run's plan and answers" if absolute(given).exists() else "does not exist"
        raise Refused(f"{given} {cause}. Give a run that answered its prompts, a sweep of such runs, or an export.")

    results = StoredRun(folder / RESULTS_DIR)
    if not results.plan_file.is_file():
        raise Refused(
            f"The export {given} has no run's plan in {RESULTS_DIR}/. Give the run itself, or export the run again."
        )
    if not _has_answers_or_probes(results):
        raise Refused(
            f"The export {given} has neither probes nor answers in {RESULTS_DIR}/. "
            "Give the run itself, or export it with serve.export_answers=true."
        )
    return results, read_results_plan(folder)


def _has_answers_or_probes(run: StoredRun) -> bool:
    return run.probes_file.is_file() or run.generations_file.is_file()


def _compose_config(
    plan: Plan, run_name: str, overrides: Sequence[str], config_dirs: Sequence[str], *, is_timed: bool
) -> Config:
    """Returns the run's settings, except the `_UNINHERITED_KEYS`, with the overrides applied.

    `is_timed` turns `evaluate.speed` on before the overrides are applied.
    """
    inherited = {key: value for key, value in plan.settings.items() if not key.startswith(_UNINHERITED_KEYS)}
    if is_timed:
        inherited["evaluate.speed"] = True  # even if the run itself was not timed
    values = {**compose((), config_dirs).values, **inherited}
    return compose(overrides, config_dirs, BaseSettings(values, (), f"the run {run_name}"))


def _identity_without_probes(plan: Plan, result: RunResult | None) -> EngineIdentity:
    """Returns the engine's identity for a run that stored none, as far as its plan and its result tell."""
    if result is None:
        return engine_identity_on(plan, cpu="unknown", installed={}, gpu_build=None)
    return engine_identity_on(plan, result.hardware.get("cpu", "unknown"), result.versions, gpu_build=None)


def _stated_dtype(overrides: Sequence[str], config_dirs: Sequence[str]) -> str | None:
    """Returns the dtype that the `dtype` overrides give the KV cache, or else the weights, or else the computation.

    Returns None if there are no such overrides, or if they leave all three at "auto".
    """
    dtype_overrides = [override for override in overrides if is_under_settings(split_override(override)[0], ["dtype"])]
    if not dtype_overrides:
        return None

    dtypes = compose(dtype_overrides, config_dirs).settings.dtype
    for name in (dtypes.kv_cache, dtypes.weights, dtypes.compute):
        if name != "auto":
            return name
    return None
