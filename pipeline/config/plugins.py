"""Runs Hydra's callbacks, launchers and sweepers on jobs that pipeline has planned."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from packaging.version import Version

from pipeline.config import HydraJob
from pipeline.config.interpolation import escape
from pipeline.errors import Failed, Problem, Refused
from pipeline.redaction import redact_message
from pipeline.system.host import installed_version
from pipeline.system.processes import end_with_parent
from pipeline.text import first_line

T = TypeVar("T")
ReadPoint = Callable[[Path], tuple[Mapping[str, Any], Sequence[str]]]  # a point's folder -> its settings and overrides
RunBatch = Callable[[list[Sequence[str]]], list[float]]  # the overrides of several points -> the objective of each
_LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher", "LocalLauncher")


def job_environment(job: HydraJob) -> AbstractContextManager[None]:
    """Returns a context in which the job's environment variables are set."""
    return env_override(dict(job.env))


def launcher_name(job: HydraJob) -> str:
    """Returns the class name of the job's Hydra launcher."""
    if job.hydra is None:
        return "BasicLauncher"
    return str(job.hydra.hydra.launcher._target_.rpartition(".")[2])


def launches_elsewhere(job: HydraJob) -> bool:
    """Returns whether the job's Hydra launcher runs points on other machines."""
    return launcher_name(job) not in _LOCAL_LAUNCHERS


def has_plugins(job: HydraJob) -> bool:
    """Returns whether the job has a launcher or a sweeper other than Hydra's basic ones."""
    if launcher_name(job) != "BasicLauncher":
        return True
    return bool(job.hydra and "Basic" not in job.hydra.hydra.sweeper._target_)


def unused_callback_notes(job: HydraJob) -> list[str]:
    """Returns a note if the job has callbacks, for a command that keeps an engine up and so never calls them."""
    if job.hydra and job.hydra.hydra.callbacks:
        return ["hydra.callbacks are called for runs and sweeps only."]
    return []


def asks_for_gpus(job: HydraJob) -> bool:
    """Returns whether the job's Hydra launcher asks its cluster for GPUs. The job must have a Hydra config."""
    return any(job.hydra.hydra.launcher.get(key) for key in ("gres", "gpus_per_node", "gpus_per_task"))


class HydraHooks:
    """Runs a command's work under Hydra's callbacks, logging, launcher and sweeper, if the job has a Hydra config.

    `points` holds the job of each planned point of a sweep, by its folder. The constructor raises Refused if a
    callback cannot be loaded.
    """

    def __init__(self, job: HydraJob, points: Mapping[Path, HydraJob] | None = None) -> None:
        self._points = {} if points is None else points
        self._config: DictConfig = deepcopy(job.hydra)
        if self._config is None:
            return
        self._config.hydra.job.env_set = escape(job.env)
        self._config.hydra.output_subdir = None  # the record writes that folder itself, without secrets
        if self._config.hydra.callbacks and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # a Hydra script would find callbacks in its own folder
        with _refuse_load_errors("hydra.callbacks"), _global_hydra_config(self._config):
            self._callbacks = Callbacks(self._config)

    def run(self, folder: Path, task: Callable[[], T]) -> T:
        """Runs a task as a single Hydra job in `folder`, and returns its result."""
        config = self._config
        if config is None:
            return task()
        config.hydra.mode = RunMode.RUN
        config.hydra.run.dir = escape(str(folder))

        self._callbacks.on_run_start(config=config, config_name=config.hydra.job.config_name)
        context = HydraContext(cast(Any, None), self._callbacks)
        with _fail_on_plugin_errors("logging"):  # run_job keeps the task's own exception in what it returns
            job_return = run_job(
                lambda _: task(), config, job_dir_key="hydra.run.dir", job_subdir_key=None, hydra_context=context
            )
        self._callbacks.on_run_end(config=config, config_name=config.hydra.job.config_name, job_return=job_return)
        return cast(T, _result_or_raise(job_return))

    @contextmanager
    def multirun(self, folder: Path) -> Iterator[None]:
        """Makes `folder` the sweep's folder, and calls the callbacks for a sweep's start and end around the block."""
        config = self._config
        if config is None:
            yield
            return
        config.hydra.mode = RunMode.MULTIRUN
        config.hydra.sweep.dir = escape(str(folder))

        self._callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
        try:
            yield
        finally:
            self._callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)

    def launch(
        self, folders: Sequence[Path], first_index: int, read_point: ReadPoint, task: Callable[[Path], float]
    ) -> None:
        """Runs `task` on each point's folder through the launcher. Call this inside `multirun`.

        `first_index` is Hydra's job number for the first folder. A task's exception is raised here, and its result is
        discarded. Any launcher but the basic one pickles `read_point` and `task`.
        """
        points = {folder: self._points[folder] for folder in folders if folder in self._points}
        config = self._config
        if config is None:
            for folder in folders:
                with job_environment(points.get(folder, HydraJob())):
                    task(folder)
            return

        context = HydraContext(cast(Any, _PointConfigLoader(read_point, points)), self._callbacks)
        job_overrides = [[str(folder.relative_to(config.hydra.sweep.dir))] for folder in folders]
        with _refuse_load_errors("hydra.launcher"), _global_hydra_config(config):
            launcher = Plugins.instance().instantiate_launcher(context, _PointTask(task), config)

        is_joblib = config.hydra.launcher._target_.endswith(".JoblibLauncher")
        with (
            _fail_on_plugin_errors("launcher"),
            _remove_submitit_pickles(config.hydra.launcher.get("submitit_folder")),
            _end_joblib_workers_with_driver() if is_joblib else nullcontext(),
        ):
            job_returns = launcher.launch(job_overrides, initial_job_idx=first_index)
        for job_return in job_returns:
            _result_or_raise(job_return)

    def search(self, space: Mapping[str, str], maximize: bool, run_batch: RunBatch) -> None:
        """Lets the sweeper search `space`, passing each proposed batch to `run_batch`. Call this inside `multirun`."""
        config = self._config
        if "direction" in config.hydra.sweeper:
            config.hydra.sweeper.direction = "maximize" if maximize else "minimize"
        if config.hydra.sweeper.get("storage") and _optuna_conflicts_with_sqlalchemy():
            cause = "cannot be used: Optuna 2 does not work with SQLAlchemy 2"
            advice = "Remove it, or run `pip install 'sqlalchemy<2' 'alembic<1.14'`"
            raise Refused(Problem(cause, advice=advice, subject="hydra.sweeper.storage"))

        # A sweeper creates its own launcher. It is handed a substitute, so that each point is planned here first.
        plugins = Plugins.instance()
        context = HydraContext(cast(Any, None), self._callbacks)
        plugins.instantiate_launcher = lambda **_: _BatchLauncher(run_batch)  # type: ignore[method-assign,assignment]
        try:
            with _refuse_load_errors("hydra.sweeper"), _global_hydra_config(config):
                sweeper = plugins.instantiate_sweeper(hydra_context=context, task_function=print, config=config)
        finally:
            del plugins.instantiate_launcher

        with _fail_on_plugin_errors("sweeper"):
            sweeper.sweep([f"{key}={values}" for key, values in space.items()])


@dataclass(frozen=True)
class _BatchLauncher:
    """The launcher that a sweeper is given. It hands each batch of proposed overrides to `run_batch`."""

    run_batch: RunBatch

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Runs one batch, and returns each point's objective as Hydra's result of a job."""
        objectives = self.run_batch(list(job_overrides))
        return [
            JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=objective)
            for overrides, objective in zip(job_overrides, objectives, strict=True)
        ]


@dataclass(frozen=True)
class _PointConfigLoader:
    """The config loader that a launcher is given. A point is already composed, so its one override is its folder."""

    read_point: ReadPoint
    points: Mapping[Path, HydraJob]

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Returns the sweep's Hydra config with one point's settings, folder and environment filled in."""
        (subdir,) = sweep_overrides
        config = deepcopy(master_config)
        folder = Path(config.hydra.sweep.dir, subdir)
        settings, overrides = self.read_point(folder)

        job = self.points.get(folder)
        if job:
            config.hydra.job.env_set = escape(job.env)
            config.hydra.runtime.choices = dict(job.choices)
        config.hydra.sweep.subdir = escape(subdir)
        config.hydra.overrides.task = escape(overrides)
        for key, value in settings.items():
            OmegaConf.update(config, key, escape(value), merge=False)
        return config


@dataclass(frozen=True)
class _PointTask:
    """The task function that a launcher is given. It calls `task` with the current job's folder."""

    task: Callable[[Path], float]

    def __call__(self, _: DictConfig) -> float:
        return self.task(Path(HydraConfig.get().runtime.output_dir))


@contextmanager
def _end_joblib_workers_with_driver() -> Iterator[None]:
    """Makes joblib's workers end when the driver is killed. Hydra's launcher cannot give them an initializer."""
    from joblib.parallel import BACKENDS, register_parallel_backend  # type: ignore[import-untyped]

    loky = BACKENDS["loky"]
    register_parallel_backend("loky", partial(loky, initializer=end_with_parent, initargs=(os.getpid(),)))
    try:
        yield
    finally:
        register_parallel_backend("loky", loky)


def _optuna_conflicts_with_sqlalchemy() -> bool:
    """Returns whether Optuna 2 is installed without the SQLAlchemy 1 that its storage needs."""
    return _is_older_than("optuna", 3) and not _is_older_than("sqlalchemy", 2)


def _is_older_than(distribution: str, major_version: int) -> bool:
    """Returns whether a distribution is installed, at a major version below this one."""
    version = installed_version(distribution)
    return bool(version and Version(version).major < major_version)


def _result_or_raise(job_return: JobReturn) -> Any:
    """Returns what a Hydra job's task returned, or raises what the task raised."""
    if job_return.status == JobStatus.FAILED:
        raise job_return._return_value  # `return_value` would print a line of its own first
    return job_return.return_value


@contextmanager
def _global_hydra_config(config: DictConfig) -> Iterator[None]:
    """Makes `config` the one that `HydraConfig.get()` reads, during the block."""
    previous = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = cast(Any, config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous


@contextmanager
def _remove_submitit_pickles(submitit_folder: str | None) -> Iterator[None]:
    """Creates submitit's folder as private, and afterwards deletes the pickles that the block wrote there.

    submitit pickles each job's config, with its environment, and would leave that in the record.
    """
    if not submitit_folder:
        yield
        return
    folder = Path(submitit_folder.partition("%")[0])
    folder.mkdir(0o700, parents=True, exist_ok=True)
    existing = set(folder.rglob("*.pkl"))
    yield  # no `finally`: after an error, jobs that are still queued need their pickles
    for file in set(folder.rglob("*.pkl")) - existing:
        file.unlink()


@contextmanager
def _refuse_load_errors(key: str) -> Iterator[None]:
    """Turns an error in loading a plugin into a refusal that names the plugin's key."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, ImportError, RuntimeError, AssertionError) as error:
        reason = redact_message(" ".join(str(error).split()))
        raise Refused(Problem(f"cannot be loaded: {reason}", advice="Correct its settings", subject=key)) from None


@contextmanager
def _fail_on_plugin_errors(plugin: str) -> Iterator[None]:
    """Turns an unexpected error from a running plugin into Failed, with secrets redacted."""
    try:
        yield
    except (Refused, Failed):
        raise
    except Exception as error:
        raise Failed(
            f"Hydra's {plugin} stopped: {type(error).__name__}: {redact_message(first_line(error))}"
        ) from error
