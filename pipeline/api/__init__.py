"""The Python interface: `plan`, `run` and `load`. The command calls the same functions."""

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
from pipeline.errors import Failed, Problem, Refused
from pipeline.planning.generation import MAX_NEW_TOKENS_KEY
from pipeline.planning.planner import make_plan
from pipeline.report.choice import is_choice_requested
from pipeline.spec.plan import STAGES, Plan, Stage
from pipeline.spec.record import Completion, RunResult, StageResult, Status
from pipeline.stages import submit
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.stages.runner import check_hosts_early, loaded_ranks, run_stages
from pipeline.store.records import RunFolder, create_record_folder, mark_latest
from pipeline.store.runs import StoredRun
from pipeline.tracking import tracking_run

__all__ = ["Observer", "Run", "load", "plan", "run"]

Overrides = Sequence[str] | Mapping[str, Any]  # a list of `key=value` words, or a dict or DictConfig of settings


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
        """Returns the rows of generations.jsonl, which is read on every call."""
        return list(StoredRun(self.path).generations())

    def __repr__(self) -> str:
        return f"Run({self.status!r}, {str(self.path)!r})"


def plan(overrides: Overrides = (), *, config_dirs: Sequence[str] = ()) -> Plan:
    """Returns the plan for these settings, without fetching weights. Raises Refused if they cannot work."""
    config = _compose_config(overrides, config_dirs)
    with job_environment(config.job):
        return _with_notes(make_plan(config, until=None), _unused_sweep_setting_notes(config))


def run(
    overrides: Overrides = (),
    *,
    until: Stage = "evaluate",
    config_dirs: Sequence[str] = (),
    observer: Observer | None = None,
    command: Sequence[str] | None = None,
) -> Run:
    """Runs the stages up to `until`, and returns the run. Raises Refused before any work, and Failed if a stage fails.

    A missed threshold is no error: it gives the status "below_threshold". A default check that cannot run gives
    "unchecked". `command` is the command line that the record shows.
    """
    check_stage(until)
    config = _compose_config(overrides, config_dirs)
    command = command or ["pipeline", until, *config.overrides]
    return run_config(config, until, command, observer, notes=_unused_sweep_setting_notes(config))


def run_config(
    config: Config,
    until: Stage,
    command: Sequence[str],
    observer: Observer | None,
    folder: Path | None = None,
    notes: Sequence[str] = (),
) -> Run:
    """Plans and runs a composed config, and returns the run. Every run goes through here.

    `folder` is an existing record that already holds the request, as a sweep's point or a run to resume does. Without
    one, a new record is created. `notes` are added to the plan's.
    """
    observer = observer or Observer()
    is_new = folder is None
    with job_environment(config.job):
        planned = _with_notes(make_plan(config, until), notes)
        if folder is not None:
            planned = _with_sampler_of_stored_answers(planned, StoredRun(folder))
            _check_stored_answers_could_reason(planned, StoredRun(folder))
        check_hosts_early(planned)

        hooks = HydraHooks(config.job)
        if folder is None:
            folder = _create_run_folder(planned, config)
            save_request(folder, config, planned, until, command)
        try:
            result = hooks.run(folder, lambda: _run_or_submit(planned, RunFolder(folder), command, observer))
        except (Failed, KeyboardInterrupt):
            if is_new:
                observer.stopped(folder)
            raise
        return Run(planned, result)


@contextmanager
def load(
    overrides: Overrides = (), *, config_dirs: Sequence[str] = (), observer: Observer | None = None
) -> Iterator[Engine]:
    """Builds what is missing, and yields an engine whose ranks stay up until the `with` block ends.

    Writes a run's record, as `run` does. Raises Refused before any work, and Failed if a stage fails.
    """
    config = _compose_config(overrides, config_dirs)
    prompts = config.settings.prompts
    with job_environment(config.job):
        planned = _with_notes(make_plan(config, "run", with_prompts=prompts.given), unused_callback_notes(config.job))
        submit.check_loadable(planned)
        check_hosts_early(planned)

        folder = RunFolder(_create_run_folder(planned, config))
        command = ["pipeline.load", *config.overrides]
        with _open_journal(planned, folder, command, observer or Observer()) as journal, loaded_ranks(journal) as ranks:
            yield Engine(planned, prompts, ranks, max_new_tokens_stated=MAX_NEW_TOKENS_KEY in config.chosen)


def check_string_lists(**arguments: object) -> None:
    """Raises TypeError if an argument that should be a list of strings is one string, a path or a dict."""
    for name, given in arguments.items():
        if isinstance(given, str | os.PathLike):
            raise TypeError(f"{name} is a list of strings, as in [{os.fspath(given)!r}]")
        if isinstance(given, dict):
            example = [f"{key}={value}" for key, value in given.items()]
            raise TypeError(f"{name} is a list of strings, as in {example!r}")


def check_stage(until: str) -> None:
    """Raises ValueError unless `until` names a stage."""
    if until not in STAGES:
        raise ValueError(f"until is one of {', '.join(STAGES)}, not {until!r}")


def _compose_config(overrides: Overrides, config_dirs: Sequence[str]) -> Config:
    """Returns the config for overrides in either form."""
    words = as_overrides(overrides) if isinstance(overrides, Mapping) else overrides
    check_string_lists(overrides=words, config_dirs=config_dirs)
    return compose(words, config_dirs)


def _unused_sweep_setting_notes(config: Config) -> list[str]:
    """Returns notes on the settings that only a sweep applies, so that an unchecked bound does not seem to hold."""
    unused = []
    if is_choice_requested(config.settings.select):
        unused.append("select settings")
    if has_plugins(config.job):
        unused.append("launcher and sweeper")
    advice = "Add -m, or call `sweep` from Python, to apply them."
    return [f"The {settings} have no effect on a single run. {advice}" for settings in unused]


def _with_notes(planned: Plan, notes: Sequence[str]) -> Plan:
    """Returns the plan with these notes after its own."""
    return msgspec.structs.replace(planned, notes=(*planned.notes, *notes))


def _check_stored_answers_could_reason(planned: Plan, stored: StoredRun) -> None:
    """Raises Refused if the stored answers had to begin with their JSON, while the rest would reason first."""
    if planned.reasons_before_schema and stored.has_generations() and not stored.read_plan().reasons_before_schema:
        cause = "The answers that were kept come from a release that did not let the model reason before its JSON"
        raise Refused(Problem(cause, advice=f"Start afresh with `pipeline replay {stored.path}`"))


def _with_sampler_of_stored_answers(planned: Plan, stored: StoredRun) -> Plan:
    """Returns the plan with the version of the sampler that drew the stored answers, and a note if that differs.

    Otherwise a later check would expect today's sampler to give those answers from the same seed.
    """
    if not (planned.generation.temperature and stored.has_generations()):
        return planned
    stored_version = stored.read_plan().sampler_version
    if stored_version == planned.sampler_version:
        return planned
    note = "The answers that were kept come from another release's sampler, so their seed will not give them again."
    return _with_notes(msgspec.structs.replace(planned, sampler_version=stored_version), [note])


def _create_run_folder(planned: Plan, config: Config) -> Path:
    """Returns a new, empty folder for the run's record, which the link `latest` now points to."""
    output_dir = Path(planned.output_dir)
    folder = create_record_folder(output_dir, "runs", config.job.folder)
    mark_latest(output_dir, folder)
    return folder


def _run_or_submit(planned: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> RunResult:
    """Runs the stages in this process or as a Slurm job, logs the run to any tracker, and returns its result."""
    job = planned.launch.job
    with tracking_run(planned, folder.path):
        with _open_journal(planned, folder, command, observer) as journal:
            if not (job and submit.has_work_to_do(planned)):
                return run_stages(journal)
        return submit.submit(journal, job)  # the folder's lock has been released, so that the job can take it


@contextmanager
def _open_journal(planned: Plan, folder: RunFolder, command: Sequence[str], observer: Observer) -> Iterator[Journal]:
    """Locks the run's folder, shows the plan to the observer, and yields the run's journal.

    Raises Refused if the folder is busy or cannot be resumed.
    """
    with folder.lock():
        submit.check_not_queued(folder)
        folder.check_resumable(planned)
        observer.planned(planned)
        yield Journal(planned, folder, command, submit.with_progress_file(folder, observer))
