"""The Python interface. The command calls the same functions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pipeline.api.engine import Engine
from pipeline.api.recorded import save_request
from pipeline.config import Config
from pipeline.config.compose import compose
from pipeline.config.overrides import as_overrides
from pipeline.config.plugins import HydraHooks, has_plugins, job_environment, unused_callback_notes
from pipeline.errors import Failed
from pipeline.launch import processes
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.planning.planner import make_plan
from pipeline.report.choice import is_choice_requested
from pipeline.spec.plan import PLAN_VERSION, STAGES, Plan, Stage
from pipeline.spec.record import Completion, RunResult, StageResult, Status
from pipeline.stages import submit
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.stages.runner import check_hosts_early, loaded_ranks, run_stages
from pipeline.store.files import read_versioned
from pipeline.store.records import FINISHED, PARTIAL, RunFolder, create_record_folder, mark_latest
from pipeline.tracking import tracking_run

__all__ = ["Engine", "Observer", "Plan", "Run", "load", "plan", "run"]


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run. `result` is its result.json."""

    plan: Plan
    result: RunResult

    @property
    def status(self) -> Status:
        return self.result.status

    @property
    def metrics(self) -> dict[str, float]:
        return self.result.metrics

    @property
    def stages(self) -> dict[Stage, StageResult]:
        return self.result.stages

    @property
    def path(self) -> Path:
        return Path(self.result.run_dir)

    @property
    def generations(self) -> list[Completion]:
        return list(RunFolder(self.path).generations())

    def __repr__(self) -> str:
        return f"Run({self.status!r}, {str(self.path)!r})"


Overrides = Sequence[str] | Mapping[str, Any]  # as they are typed, or as settings: a dict or a DictConfig


def plan(overrides: Overrides = (), *, config_dirs: Sequence[str] = ()) -> Plan:
    """Resolves and checks the settings without fetching weights. Raises Refused."""
    config = _config(overrides, config_dirs)
    with job_environment(config.job):
        return _with_notes(make_plan(config, None), _idle_sweeping(config))


def run(
    overrides: Overrides = (),
    *,
    until: Stage = "evaluate",
    config_dirs: Sequence[str] = (),
    observer: Observer | None = None,
    command: Sequence[str] | None = None,
) -> Run:
    """Runs the stages up to `until`. Raises Refused before any work, and Failed if a stage fails.

    A missed threshold is no error: it gives the status "below_threshold". A default check that cannot run gives
    "unchecked". `command` is for the record.
    """
    check_stage(until)
    config = _config(overrides, config_dirs)
    return run_config(
        config, until, command or ["pipeline", until, *config.overrides], observer, notes=_idle_sweeping(config)
    )


def run_config(
    config: Config,
    until: Stage,
    command: Sequence[str],
    observer: Observer | None,
    folder: Path | None = None,
    notes: Sequence[str] = (),
) -> Run:
    """Every run goes through here. `folder` already holds the request: a sweep's point, or a run being resumed."""
    observer, is_new = observer or Observer(), folder is None
    with job_environment(config.job):
        planned = _with_notes(make_plan(config, until), notes)
        if is_new:
            processes.reconcile_preload(planned)
        if folder:
            planned = _with_kept_answers(planned, folder)
        check_hosts_early(planned)
        hooks = HydraHooks(config.job)
        if folder is None:
            save_request(folder := _new_run(planned, config), config, planned, until, command)
        try:
            return Run(planned, hooks.run(folder, lambda: _carry_out(planned, RunFolder(folder), command, observer)))
        except (Failed, KeyboardInterrupt):
            if is_new:
                observer.stopped(folder)
            raise


@contextmanager
def load(
    overrides: Overrides = (), *, config_dirs: Sequence[str] = (), observer: Observer | None = None
) -> Iterator[Engine]:
    """Builds what is missing and keeps the ranks up for the length of the `with` block."""
    config = _config(overrides, config_dirs)
    prompts = config.settings.prompts
    with job_environment(config.job):
        planned = _with_notes(make_plan(config, "run", with_prompts=prompts.given), unused_callback_notes(config.job))
        submit.check_loadable(planned)
        check_hosts_early(planned)
        folder, command = RunFolder(_new_run(planned, config)), ["pipeline.load", *config.overrides]
        with _journal(planned, folder, command, observer or Observer()) as journal, loaded_ranks(journal) as ranks:
            yield Engine(planned, prompts, ranks, length_stated=MAX_NEW_TOKENS_KEY in config.chosen)


def _config(overrides: Overrides, config_dirs: Sequence[str]) -> Config:
    words = as_overrides(overrides) if isinstance(overrides, Mapping) else overrides
    check_string_lists(overrides=words, config_dirs=config_dirs)
    return compose(words, config_dirs)


def _idle_sweeping(config: Config) -> list[str]:
    """Only a sweep or a report holds runs to `select`, and a bound that nothing checks must not look as if it held."""
    idle = {
        "select settings": is_choice_requested(config.settings.select),
        "launcher and sweeper": has_plugins(config.job),
    }
    told = "have no effect on a single run. Add -m, or call `sweep` from Python, to apply them."
    return [f"The {what} {told}" for what, stated in idle.items() if stated]


def _with_notes(planned: Plan, notes: Sequence[str]) -> Plan:
    return msgspec.structs.replace(planned, notes=(*planned.notes, *notes))


def _with_kept_answers(planned: Plan, folder: Path) -> Plan:
    """Returns the plan with the sampler that drew the folder's answers, so that no later check holds a seed to them."""
    if not (planned.generation.temperature and any((folder / name).exists() for name in (PARTIAL, FINISHED))):
        return planned
    earlier = read_versioned(folder / "plan.json", Plan, PLAN_VERSION).sampler_version
    if earlier == planned.sampler_version:
        return planned
    note = "The answers that were kept come from another release's sampler, so their seed will not give them again."
    return _with_notes(msgspec.structs.replace(planned, sampler_version=earlier), [note])


def _new_run(planned: Plan, config: Config) -> Path:
    output_dir = Path(planned.output_dir)
    folder = create_record_folder(output_dir, "runs", config.job.folder)
    mark_latest(output_dir, folder)
    return folder


def _carry_out(planned: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> RunResult:
    with tracking_run(planned, folder.path):
        with _journal(planned, folder, command, observer) as journal:
            if not (planned.launch.job and submit.is_worth_a_job(planned)):
                return run_stages(journal)
        return submit.submit(journal, planned.launch.job)  # the folder is now the job's to claim


@contextmanager
def _journal(planned: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> Iterator[Journal]:
    with folder.lock():
        submit.check_not_queued(folder)
        folder.check_resumable(planned)
        observer.planned(planned)
        yield Journal(planned, folder, command, submit.relayed(folder, observer))


def check_string_lists(**lists: object) -> None:
    """A string would otherwise be read a character at a time."""
    for name, given in lists.items():
        if isinstance(given, str | os.PathLike):
            raise TypeError(f"{name} is a list of strings, as in [{os.fspath(given)!r}]")
        if isinstance(given, dict):
            example = [f"{key}={value}" for key, value in given.items()]
            raise TypeError(f"{name} is a list of strings, as in {example!r}")


def check_stage(until: str) -> None:
    if until not in STAGES:
        raise ValueError(f"until is one of {', '.join(STAGES)}, not {until!r}")
