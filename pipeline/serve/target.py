"""Decides which engine is served or exported: the one that the settings describe, or exactly that of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.api.run_lookup import resolve_run
from pipeline.backends import backend_server, get_backend, has_fixed_limits
from pipeline.config import COMMAND_LINE, Config
from pipeline.config.compose import compose
from pipeline.config.keys import DEFAULTS
from pipeline.config.loading import BaseSettings
from pipeline.config.plugins import unused_callback_notes
from pipeline.errors import Problem, Refused, cite
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.planning.planner import make_plan
from pipeline.planning.rebuilding import why_not_rebuildable
from pipeline.planning.server_length import SEQ_LEN_KEY, ServerPurpose
from pipeline.serve.limits import check_built_settings, check_same_answers, fixed_length_notes, inherited_limits
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import RunRequest, RunResult
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.store.cache import MANIFEST
from pipeline.store.records import RunFolder, create_record_folder
from pipeline.store.runs import StoredRun
from pipeline.text import join_first, short_path

EXPORT_FILE = "export.json"

# The prefixes of the settings that an engine does not fix. They go from a run to its server, and into serve.yaml.
RUNTIME_KEYS = (
    "generation.",
    "prompts.chat",
    "prompts.system",
    "prompts.template_args",
    "parallel.dp",
    "speculate.",
    "prefix_reuse",
    "generation_config",
    "limits.kv_cache_tokens",
)
# The prefixes of the settings that describe an engine. They are needed where there is no manifest.
ENGINE_KEYS = ("model.", "parallel.", "dtype.", "limits.")
_KEYS_THAT_NO_FOLDER_FIXES = ("model.trust_remote_code", "parallel.", "limits.", "dtype.compute", "dtype.kv_cache")
# The prefixes of the settings that a server inherits from a run: not where the run ran, nor who may connect.
_INHERITED_KEYS = (*RUNTIME_KEYS, "backend.", "serve.name")

# A draft that has been built is named by its engine alone, since its model may be out of reach by then.
DRAFT_ENGINE_KEY = "speculate.engine"
DRAFT_SOURCE_KEYS = ("speculate.model", "speculate.dtype")
_IGNORE_EOS_KEY = "generation.ignore_eos"


@dataclass(frozen=True)
class ServeTarget:
    """The settings to serve or export with, and the run that they come from, if one was given."""

    config: Config
    command: Sequence[str]
    run: StoredRun | None = None
    result: RunResult | None = None
    run_name: str | None = None
    notes: Sequence[str] = ()
    skipped_gate: bool = False  # the run did not pass, and serve.skip_gate=true let it through
    run_label: str | None = None  # how messages and suggested commands name the run

    def make_plan(self, until: Stage, *, with_prompts: bool = False, is_batch_job: bool = False) -> Plan:
        """Returns the plan up to a stage. Raises Refused if a run was given and the plan has another engine.

        A server does not run the prompts that it is given, but the `auto` limits make room for them. The plan is a
        server's, with `ignore_eos` off, unless `is_batch_job` asks for a plan that answers the prompts as a run does.
        """
        with_prompts = with_prompts or self.config.settings.prompts.given
        evaluated = self.run.read_plan() if self.run else None
        if is_batch_job:
            plan = make_plan(self.config, until, with_prompts=with_prompts)
        else:
            config = _without_ignore_eos(self.config)
            plan = make_plan(config, until, with_prompts=with_prompts, server=ServerPurpose(evaluated))

        if evaluated and backend_server(plan.engine):
            plan = self._with_evaluated_release(plan, evaluated.engine, until)
        if evaluated and not _is_same_engine(plan.engine, evaluated.engine):
            raise Refused(
                f"These settings give another engine than that of the run {self.run_name}. "
                "Drop the overrides that change the engine, or drop the run."
            )
        if evaluated:
            check_same_answers(self.config, plan.engine, evaluated.engine)
            self._check_reasoning_is_served(plan, evaluated)

        request = self.run.read_request() if self.run else None
        length_notes = fixed_length_notes(plan, self.config, self.command, self.run_label, request)
        return replace(plan, notes=(*self.notes, *plan.notes, *length_notes, *unused_callback_notes(self.config.job)))

    def _check_reasoning_is_served(self, plan: Plan, evaluated: Plan) -> None:
        """Raises Refused if the run let the model reason before its JSON, and the server is Triton, which does not."""
        if (
            evaluated.reasons_before_schema
            and plan.generation.json_schema
            and self.config.settings.serve.name == "triton"
        ):
            cause = f"applies a schema from the first token, and the run {self.run_name} let the model reason first"
            advice = "Run again with reasoning off, as with prompts.template_args.enable_thinking=false"
            raise Refused(self.config.problem("serve.name", cause, {"serve": "openai"}, advice=advice))

    def config_to_export(self, plan: Plan) -> Config:
        """Returns the config whose stated settings an export keeps. The rest are resolved again where it starts.

        The run's length counts as stated if no more fits, since the margin of memory could give a shorter one there.
        """
        seq_len = plan.engine.limits.max_seq_len
        is_short = plan.device.memory and seq_len < plan.engine.model.max_positions
        if self.run and is_short and seq_len == self.run.read_plan().engine.limits.max_seq_len:
            return self.config.with_values({SEQ_LEN_KEY: seq_len}, origin=f"the run {self.run_name}")
        return self.config

    def _with_evaluated_release(self, plan: Plan, recorded: EngineSpec, until: Stage) -> Plan:
        """Returns the plan with the run's release of the backend's server, which an export need not have installed.

        Raises Refused if another release would be started here.
        """
        if until == "run" and plan.engine.versions != recorded.versions:
            installed = _describe_versions(plan.engine)
            evaluated = _describe_versions(recorded)
            cause = f"is {installed}, but the run {self.run_name} was evaluated on {evaluated}"
            advice = "Give the program of that release, or evaluate this one in a new run"
            raise Refused(self.config.problem("backend.command", cause, advice=advice))
        return replace(plan, engine=replace(plan.engine, versions=recorded.versions))

    def open_journal(self, plan: Plan, observer: Observer) -> Journal:
        """Shows the plan, creates this command's record folder, and returns the journal that writes to it.

        outputs/latest keeps pointing at the last run, which is what the next `serve` or `export` will be given.
        """
        observer.planned(plan)
        path = create_record_folder(Path(plan.output_dir), "runs", self.config.job.folder)
        return Journal(plan, RunFolder(path), self.command, observer)


def resolve_target(
    run: str | None, overrides: Sequence[str], config_dirs: Sequence[str], command: Sequence[str]
) -> ServeTarget:
    """Returns what to serve or export. `run` is the folder of a run, or of a sweep, whose best point is then used.

    With `run=None`, the settings alone describe the engine. Raises Refused if the run has not finished, did not pass,
    or has lost its engine.
    """
    config = compose(overrides, config_dirs)
    if run is None:
        return ServeTarget(config, command)

    folder, run_name, notes = resolve_run(run, overrides, config_dirs)
    is_sweep_point = bool(notes)
    label = short_path(folder) if is_sweep_point else run  # how messages name the run
    if (folder / EXPORT_FILE).is_file():
        raise Refused(f"{label} is an export. Start the `script` that its {EXPORT_FILE} names, or give a run.")
    stored = StoredRun(folder)
    request = stored.read_request()
    if not stored.result_file.exists():
        raise Refused(f"The run {label} has not finished. Wait for it, or try `pipeline resume {label}`.")

    result = stored.read_result()
    engine_path = result.stages["build"].path
    if get_backend(request.settings["backend.name"]).builder is not None:
        _check_engine_exists(engine_path, stored, label)
    gate_notes = _check_gate(label, result, config, has_baseline=bool(request.settings.get("evaluate.baseline")))
    notes += gate_notes

    plan = stored.read_plan()
    inherited, stated = _inherited_settings(request, engine_path, plan.engine)
    values = {**config.values, **inherited, "engine": engine_path}
    origin = f"the run {run_name}"
    config = compose(overrides, config_dirs, BaseSettings(values, stated, origin))
    if engine_path and config.settings.engine == engine_path:
        check_built_settings(config, plan.engine, label, request)

    draft_keys = ("speculate.name", DRAFT_ENGINE_KEY, *DRAFT_SOURCE_KEYS)
    keeps_run_draft = plan.draft and all(config.values[key] == inherited[key] for key in draft_keys)
    if keeps_run_draft:
        values = values | _built_draft_settings(plan, label)
        config = compose(overrides, config_dirs, BaseSettings(values, stated, origin))

    if MAX_NEW_TOKENS_KEY in request.stated and not config.stated(MAX_NEW_TOKENS_KEY):
        run_length = cite(MAX_NEW_TOKENS_KEY, inherited[MAX_NEW_TOKENS_KEY])
        notes += (f"The run's {run_length} does not cap a server's answers. Give it again to keep it.",)
    return ServeTarget(config, command, stored, result, run_name, notes, skipped_gate=bool(gate_notes), run_label=label)


def _inherited_settings(
    request: RunRequest, engine_path: str | None, engine: EngineSpec
) -> tuple[dict[str, Any], set[str]]:
    """Returns the run's settings that pass to its server, and the keys among them that count as stated by the user."""
    has_manifest = engine_path and (Path(engine_path) / MANIFEST).exists()
    engine_keys: tuple[str, ...] = ()
    if not has_manifest:  # only the settings identify the model
        engine_keys = ENGINE_KEYS
    elif engine.folder:
        engine_keys = _KEYS_THAT_NO_FOLDER_FIXES
    inherited = {key: value for key, value in request.settings.items() if key.startswith(_INHERITED_KEYS + engine_keys)}
    if not has_fixed_limits(engine):
        inherited |= inherited_limits(request)
    if request.settings["hardware.name"] == CPU:  # or a backend that runs on both kinds of device would take a GPU
        inherited["hardware.name"] = CPU

    stated = {key for key in inherited if key in request.stated or key.startswith(engine_keys)}
    # The run's length is inherited so that it fits the run's limits, but only a stated length caps a server's answers.
    stated.discard(MAX_NEW_TOKENS_KEY)
    return inherited, stated


def _built_draft_settings(plan: Plan, label: str) -> dict[str, Any]:
    """Returns the settings that name the draft engine that the run built. Raises Refused if that engine is gone."""
    assert plan.draft
    draft_path = str(plan.draft.stages["build"].path)
    if not Path(draft_path).is_dir():
        cause = f"The draft of the run {label} is gone from {draft_path}"
        raise Refused(Problem(cause, [{"speculate": "off"}], _rebuild_advice(label, plan, draft=True)))
    return {key: DEFAULTS[key] for key in DRAFT_SOURCE_KEYS} | {DRAFT_ENGINE_KEY: draft_path}


def _check_engine_exists(engine_path: str | None, run: StoredRun, label: str) -> None:
    """Raises Refused if the run built no engine, or if the engine has been removed."""
    if not engine_path:
        raise Refused(f"The run {label} built no engine. Give a run that got as far as the build.")
    if not Path(engine_path).is_dir():
        advice = _rebuild_advice(label, run.read_plan())
        raise Refused(f"The engine of the run {label} is gone from {engine_path}. {advice}.")


def _rebuild_advice(label: str, plan: Plan, *, draft: bool = False) -> str:
    """Returns how to build a run's engine or draft again, or why that is not possible."""
    obstacle = why_not_rebuildable(plan, draft=draft)
    if obstacle:
        return f"It cannot be built again: {obstacle}. Restore those files, or evaluate the new model in a new run"
    return f"`pipeline replay {label}` builds it again"


def _check_gate(label: str, result: RunResult, config: Config, *, has_baseline: bool) -> tuple[str, ...]:
    """Returns no notes if the run passed. If it did not, raises Refused or, with serve.skip_gate, returns a note."""
    if result.status != "ok":
        outcome = f"The run {label} ended with the status {result.status}"
    elif has_baseline and result.stages["evaluate"].status != "done":
        outcome = f"The run {label} stopped before it was compared with its evaluate.baseline"
    else:
        return ()
    if config.settings.serve.skip_gate:
        return (f"{outcome}, and is deployed with serve.skip_gate=true.",)

    failed_metrics = [check.metric for check in result.checks if not check.passed]
    if failed_metrics:
        outcome += f": it failed on {join_first(failed_metrics)}"
    elif result.status == "unchecked":
        outcome += ": " + " ".join(result.skipped_checks.values()).removesuffix(".")
    raise Refused(Problem(outcome, [{"serve.skip_gate": True}], "Deploy a run that passed"))


def _describe_versions(engine: EngineSpec) -> str:
    return ", ".join(f"{name} {version}" for name, version in engine.versions.items())


def _is_same_engine(planned: EngineSpec, recorded: EngineSpec) -> bool:
    """Returns whether two engines are equal apart from their end tokens, and from limits that are not built in.

    No setting changes the end tokens, but planning adds the template's end token to a stored engine that lacks that
    token. `lossless_dtype` does not count either: a run forecasts it, and a server reads it from the built engine.
    """
    if not has_fixed_limits(recorded):
        recorded = replace(recorded, limits=planned.limits)
    return planned == replace(recorded, end_token_ids=planned.end_token_ids, lossless_dtype=planned.lossless_dtype)


def _without_ignore_eos(config: Config) -> Config:
    """Returns the config with `ignore_eos` off. Raises Refused if it was turned on at the command line.

    A run, a recipe or an export may turn it on for timing. In a server it would make every answer run to its limit.
    """
    if config.settings.generation.ignore_eos and config.origins.get(_IGNORE_EOS_KEY) == COMMAND_LINE:
        cause = "is for timing, and would make every answer of a server run to its limit"
        raise Refused(config.problem(_IGNORE_EOS_KEY, cause, advice="Drop it, and send ignore_eos in a timed request"))
    return config.with_values({_IGNORE_EOS_KEY: False})
