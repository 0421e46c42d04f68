"""Which engine is served or exported: the one that the settings describe, or the very one of a run or a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.api.chosen import chosen_run
from pipeline.backends import backend
from pipeline.config import Config
from pipeline.config.compose import Base, compose
from pipeline.config.keys import DEFAULTS
from pipeline.config.plugins import idle_hooks
from pipeline.errors import Problem, Refused, cite
from pipeline.planning.planner import make_plan
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import Result
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.store.cache import MANIFEST
from pipeline.store.records import RunFolder, new_folder, read_request
from pipeline.text import short_path

# What an engine does not fix, and so goes from a run to its server, and into an export's serve.yaml.
CARRIED: tuple[str, ...] = ("generation.", "prompts.chat", "prompts.system", "prompts.template_args")
CARRIED += ("parallel.dp", "speculate.", "prefix_reuse")
# What a draft is made from. One that is built is named by DRAFT alone, since its model may be out of reach by then.
DRAFT, DRAFT_MAKINGS = "speculate.engine", ("speculate.model", "speculate.dtype")
# A run does not pass on where it ran, nor to whom a server would have been open.
_PASSED_ON = (*CARRIED, "backend.", "serve.name")
DESCRIPTION = ("model.", "parallel.", "dtype.", "limits.")
# A run's suits a test. It is passed on so that the run's limits hold it, but a server heeds only a stated one.
LENGTH = "generation.max_new_tokens"
EXPORT = "export.json"


@dataclass(frozen=True)
class Served:
    config: Config
    command: Sequence[str]
    run: RunFolder | None = None
    result: Result | None = None
    run_name: str | None = None
    notes: Sequence[str] = ()

    def plan(self, until: Stage, *, with_prompts: bool = False) -> Plan:
        """Prompts that were given are not run, but the `auto` limits make room for them."""
        plan = make_plan(self.config, until, with_prompts=with_prompts or self.config.settings.prompts.given)
        plan = replace(plan, notes=(*self.notes, *plan.notes, *idle_hooks(self.config.job)))
        if not (self.run and self.result):
            return plan
        if plan.engine != self.run.read_plan().engine:
            raise Refused(
                f"These settings do not give the engine of the run {self.run_name}. Drop the overrides that "
                "change it, or drop the run."
            )
        if self.result.status != "ok":
            warning = f"Warning: the run {self.run_name} ended with the status {self.result.status}."
            return replace(plan, notes=(*plan.notes, warning))
        return plan

    def journal(self, plan: Plan, observer: Observer) -> Journal:
        """outputs/latest stays with the last run, which is what the next `serve` or `export` will be given."""
        observer.planned(plan)
        return Journal(
            plan, RunFolder(new_folder(Path(plan.output_dir), "runs", self.config.job.folder)), self.command, observer
        )


def find_served(
    run: str | None, overrides: Sequence[str], config_dirs: Sequence[str], command: Sequence[str]
) -> Served:
    config = compose(overrides, config_dirs)
    if run is None:
        return Served(config, command)
    folder, name, notes = chosen_run(run, overrides, config_dirs)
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
            raise Refused(
                f"The engine of the run {run} is gone from {engine}. `pipeline replay {run}` builds it again."
            )
    # Without a manifest, only the settings can say which model it is.
    described = () if engine and (Path(engine) / MANIFEST).exists() else DESCRIPTION
    passed = {key: value for key, value in request.settings.items() if key.startswith(_PASSED_ON + described)}
    stated = {*request.stated, *(key for key in passed if key.startswith(described))} & (passed.keys() - {LENGTH})
    values = {**config.values, **passed, "engine": engine}

    def composed(changes: Mapping[str, Any]) -> Config:
        return compose(overrides, config_dirs, Base({**values, **changes}, stated, f"the run {name}"))

    config, plan = composed({}), RunFolder(folder).read_plan()
    if plan.draft and all(config.values[key] == passed[key] for key in ("speculate.name", DRAFT, *DRAFT_MAKINGS)):
        draft = str(plan.draft.stages["build"].path)
        if not Path(draft).is_dir():
            cause = f"The draft of the run {run} is gone from {draft}"
            raise Refused(Problem(cause, [{"speculate": "off"}], f"`pipeline replay {run}` builds it again"))
        config = composed({key: DEFAULTS[key] for key in DRAFT_MAKINGS} | {DRAFT: draft})
    if LENGTH in request.stated and not config.stated(LENGTH):
        notes += (
            f"The run's {cite(LENGTH, passed[LENGTH])} does not cap a server's answers. Give it again to keep it.",
        )
    return Served(config, command, RunFolder(folder), result, name, notes)
