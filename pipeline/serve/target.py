"""Which engine is served or exported: the one that the settings describe, or the very one of a run or a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.api.run_lookup import resolve_run
from pipeline.backends import backend
from pipeline.config import COMMAND_LINE, Config
from pipeline.config.compose import compose
from pipeline.config.keys import DEFAULTS
from pipeline.config.loading import BaseSettings
from pipeline.config.plugins import unused_callback_notes
from pipeline.errors import Problem, Refused, cite
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.planning.planner import make_plan
from pipeline.planning.rebuilding import why_not_rebuildable
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import CPU
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import RunResult
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.store.cache import MANIFEST
from pipeline.store.records import RunFolder, create_record_folder, read_request
from pipeline.text import join_first, short_path

# What an engine does not fix, and so goes from a run to its server, and into an export's serve.yaml.
CARRIED: tuple[str, ...] = ("generation.", "prompts.chat", "prompts.system", "prompts.template_args")
CARRIED += ("parallel.dp", "speculate.", "prefix_reuse", "generation_config", "limits.kv_cache_tokens")
# What a draft is made from. One that is built is named by DRAFT alone, since its model may be out of reach by then.
DRAFT, DRAFT_MAKINGS = "speculate.engine", ("speculate.model", "speculate.dtype")
# A run does not pass on where it ran, nor to whom a server would have been open.
_PASSED_ON = (*CARRIED, "backend.", "serve.name")
DESCRIPTION = ("model.", "parallel.", "dtype.", "limits.")
# It is for timing. As a server's default it would make every answer run to the limit.
IGNORE_EOS = "generation.ignore_eos"
EXPORT = "export.json"


@dataclass(frozen=True)
class ServeTarget:
    config: Config
    command: Sequence[str]
    run: RunFolder | None = None
    result: RunResult | None = None
    run_name: str | None = None
    notes: Sequence[str] = ()
    skipped_gate: bool = False

    def plan(self, until: Stage, *, with_prompts: bool = False, is_batch_job: bool = False) -> Plan:
        """Prompts that were given are not run, but the `auto` limits make room for them."""
        with_prompts = with_prompts or self.config.settings.prompts.given
        if is_batch_job:
            plan = make_plan(self.config, until, with_prompts=with_prompts)
        else:
            plan = make_plan(_stopping_at_end_tokens(self.config), until, with_prompts=with_prompts, for_server=True)
        if self.run and not _is_same_engine(plan.engine, self.run.read_plan().engine):
            raise Refused(
                f"These settings do not give the engine of the run {self.run_name}. Drop the overrides that "
                "change it, or drop the run."
            )
        return replace(plan, notes=(*self.notes, *plan.notes, *unused_callback_notes(self.config.job)))

    def journal(self, plan: Plan, observer: Observer) -> Journal:
        """outputs/latest stays with the last run, which is what the next `serve` or `export` will be given."""
        observer.planned(plan)
        return Journal(
            plan,
            RunFolder(create_record_folder(Path(plan.output_dir), "runs", self.config.job.folder)),
            self.command,
            observer,
        )


def _is_same_engine(planned: EngineSpec, recorded: EngineSpec) -> bool:
    """No setting changes the end tokens, but planning adds the template's to a stored engine that lacks it."""
    return planned == replace(recorded, end_token_ids=planned.end_token_ids)


def _stopping_at_end_tokens(config: Config) -> Config:
    """Returns the config without the `ignore_eos` of a run, a recipe or an export."""
    if config.settings.generation.ignore_eos and config.origins.get(IGNORE_EOS) == COMMAND_LINE:
        cause = "is for timing, and would make every answer of a server run to its limit"
        raise Refused(config.problem(IGNORE_EOS, cause, advice="Drop it, and send ignore_eos in a timed request"))
    return config.with_values({IGNORE_EOS: False})


def _check_gate(run: str, result: RunResult, config: Config, *, has_baseline: bool) -> tuple[str, ...]:
    """Refuses a run that did not pass, unless the gate is skipped. Returns the note that then says so."""
    if result.status != "ok":
        outcome = f"The run {run} ended {result.status}"
    elif has_baseline and result.stages["evaluate"].status != "done":
        outcome = f"The run {run} stopped before it was compared with its evaluate.baseline"
    else:
        return ()
    if config.settings.serve.skip_gate:
        return (f"{outcome}, and is deployed with serve.skip_gate=true.",)
    if failed := [check.metric for check in result.checks if not check.passed]:
        outcome += f": it failed on {join_first(failed)}"
    elif result.status == "unchecked":
        outcome += ": " + " ".join(result.skipped_checks.values()).removesuffix(".")
    raise Refused(Problem(outcome, [{"serve.skip_gate": True}], "Deploy a run that passed"))


def _how_to_rebuild(run: str, plan: Plan, *, draft: bool = False) -> str:
    if obstacle := why_not_rebuildable(plan, draft=draft):
        return f"It cannot be built again: {obstacle}. Restore those files, or evaluate the new model in a new run"
    return f"`pipeline replay {run}` builds it again"


def resolve_target(
    run: str | None, overrides: Sequence[str], config_dirs: Sequence[str], command: Sequence[str]
) -> ServeTarget:
    config = compose(overrides, config_dirs)
    if run is None:
        return ServeTarget(config, command)
    folder, name, notes = resolve_run(run, overrides, config_dirs)
    run = short_path(folder) if notes else run
    if (folder / EXPORT).is_file():
        raise Refused(f"{run} is an export, which its own script starts. See `script` in its {EXPORT}, or give a run.")
    request = read_request(folder)
    if not RunFolder(folder).result_file.exists():
        raise Refused(f"The run {run} has not finished. Wait for it, or try `pipeline resume {run}`.")
    result = RunFolder(folder).read_result()
    engine = result.stages["build"].path
    if backend(request.settings["backend.name"]).builds:
        if not engine:
            raise Refused(f"The run {run} made no engine. Give one that got as far as the build.")
        if not Path(engine).is_dir():
            advice = _how_to_rebuild(run, RunFolder(folder).read_plan())
            raise Refused(f"The engine of the run {run} is gone from {engine}. {advice}.")
    gate_notes = _check_gate(run, result, config, has_baseline=bool(request.settings.get("evaluate.baseline")))
    notes += gate_notes
    # Without a manifest, only the settings can say which model it is.
    described = () if engine and (Path(engine) / MANIFEST).exists() else DESCRIPTION
    passed = {key: value for key, value in request.settings.items() if key.startswith(_PASSED_ON + described)}
    if request.settings["hardware.name"] == CPU:  # or a backend that runs on both kinds of device would take a GPU
        passed["hardware.name"] = CPU
    # A run's length is passed on so that the run's limits hold it, but a server heeds only a stated one.
    stated = {*request.stated, *(key for key in passed if key.startswith(described))} & (
        passed.keys() - {MAX_NEW_TOKENS_KEY}
    )
    values = {**config.values, **passed, "engine": engine}

    def composed(changes: Mapping[str, Any]) -> Config:
        return compose(overrides, config_dirs, BaseSettings({**values, **changes}, stated, f"the run {name}"))

    config, plan = composed({}), RunFolder(folder).read_plan()
    if plan.draft and all(config.values[key] == passed[key] for key in ("speculate.name", DRAFT, *DRAFT_MAKINGS)):
        draft = str(plan.draft.stages["build"].path)
        if not Path(draft).is_dir():
            cause = f"The draft of the run {run} is gone from {draft}"
            raise Refused(Problem(cause, [{"speculate": "off"}], _how_to_rebuild(run, plan, draft=True)))
        config = composed({key: DEFAULTS[key] for key in DRAFT_MAKINGS} | {DRAFT: draft})
    if MAX_NEW_TOKENS_KEY in request.stated and not config.stated(MAX_NEW_TOKENS_KEY):
        notes += (
            f"The run's {cite(MAX_NEW_TOKENS_KEY, passed[MAX_NEW_TOKENS_KEY])} does not cap a server's answers. Give it again to keep it.",
        )
    return ServeTarget(config, command, RunFolder(folder), result, name, notes, skipped_gate=bool(gate_notes))
