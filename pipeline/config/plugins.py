"""Hydra's callbacks, launchers and sweepers, put to work on jobs that we have planned."""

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

from pipeline.config import Job
from pipeline.config.interpolation import escaped
from pipeline.errors import Failed, Refused
from pipeline.redaction import redact_message
from pipeline.system.host import installed
from pipeline.system.processes import end_with_parent
from pipeline.text import first_line

T = TypeVar("T")
Describe = Callable[[Path], tuple[Mapping[str, Any], Sequence[str]]]  # a point's settings and overrides, by its folder
_ON_THIS_MACHINE = ("BasicLauncher", "JoblibLauncher", "LocalLauncher")


def environment(job: Job) -> AbstractContextManager[None]:
    return env_override(dict(job.env))


def launcher_name(job: Job) -> str:
    return "BasicLauncher" if job.hydra is None else job.hydra.hydra.launcher._target_.rpartition(".")[2]


def launches_elsewhere(job: Job) -> bool:
    return launcher_name(job) not in _ON_THIS_MACHINE


def has_plugins(job: Job) -> bool:
    return launcher_name(job) != "BasicLauncher" or bool(job.hydra and "Basic" not in job.hydra.hydra.sweeper._target_)


def idle_hooks(job: Job) -> list[str]:
    """For a command that keeps an engine up, which is no job with an end."""
    return ["hydra.callbacks are called for runs and sweeps only."] * bool(job.hydra and job.hydra.hydra.callbacks)


def asks_for_gpus(job: Job) -> bool:
    return any(job.hydra.hydra.launcher.get(key) for key in ("gres", "gpus_per_node", "gpus_per_task"))


class Hooks:
    """A command's callbacks and logging. Making one refuses a callback that cannot be loaded."""

    def __init__(self, job: Job, points: Mapping[Path, Job] | None = None) -> None:
        """`points` has the job of each point of a sweep, by its folder, once that is planned."""
        self._points = {} if points is None else points
        self._config: DictConfig = deepcopy(job.hydra)
        if self._config is None:
            return
        self._config.hydra.job.env_set = escaped(job.env)
        self._config.hydra.output_subdir = None  # we write it ourselves, without secrets
        if self._config.hydra.callbacks and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # where a script's own folder would be
        with _as_refusal("hydra.callbacks"), _current(self._config):
            self._callbacks = Callbacks(self._config)

    def run(self, folder: Path, task: Callable[[], T]) -> T:
        if (config := self._config) is None:
            return task()
        config.hydra.mode, config.hydra.run.dir = RunMode.RUN, escaped(str(folder))
        self._callbacks.on_run_start(config=config, config_name=config.hydra.job.config_name)
        context = HydraContext(cast(Any, None), self._callbacks)
        with _as_failure("logging"):  # what the task raises is kept in its return
            ended = run_job(lambda _: task(), config, "hydra.run.dir", None, context)
        self._callbacks.on_run_end(config=config, config_name=config.hydra.job.config_name, job_return=ended)
        return cast(T, _outcome(ended))

    @contextmanager
    def multirun(self, folder: Path) -> Iterator[None]:
        if (config := self._config) is None:
            yield
            return
        config.hydra.mode, config.hydra.sweep.dir = RunMode.MULTIRUN, escaped(str(folder))
        self._callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
        try:
            yield
        finally:
            self._callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)

    def launch(self, folders: Sequence[Path], first: int, describe: Describe, task: Callable[[Path], float]) -> None:
        """Within `multirun`. Unless the launcher is the basic one, `describe` and `task` are pickled."""
        points = {folder: self._points[folder] for folder in folders if folder in self._points}
        if (config := self._config) is None:
            for folder in folders:
                with environment(points.get(folder, Job())):
                    task(folder)
            return
        context = HydraContext(cast(Any, _Loader(describe, points)), self._callbacks)
        subdirs = [[str(folder.relative_to(config.hydra.sweep.dir))] for folder in folders]
        with _as_refusal("hydra.launcher"), _current(config):
            launcher = Plugins.instance().instantiate_launcher(context, _Task(task), config)
        is_joblib = config.hydra.launcher._target_.endswith(".JoblibLauncher")
        with (
            _as_failure("launcher"),
            _private(config.hydra.launcher.get("submitit_folder")),
            _workers_end_with_driver() if is_joblib else nullcontext(),
        ):
            returns = launcher.launch(subdirs, initial_job_idx=first)
        for ended in returns:
            _outcome(ended)

    def search(
        self, space: Mapping[str, str], highest: bool, run: Callable[[list[Sequence[str]]], list[float]]
    ) -> None:
        """Within `multirun`. The sweeper proposes batches of overrides, and `run` gives the objective of each."""
        config, plugins = self._config, Plugins.instance()
        if "direction" in config.hydra.sweeper:
            config.hydra.sweeper.direction = "maximize" if highest else "minimize"
        if config.hydra.sweeper.get("storage") and _is_older("optuna", 3) and not _is_older("sqlalchemy", 2):
            fix = "Remove it, or run `pip install 'sqlalchemy<2' 'alembic<1.14'`"
            raise Refused(f"hydra.sweeper.storage cannot work: Optuna 2 fails beside SQLAlchemy 2. {fix}.")
        context = HydraContext(cast(Any, None), self._callbacks)
        # A sweeper asks for its own launcher. Ours stands between them, so that each point is planned here first.
        plugins.instantiate_launcher = lambda **_: _Proposals(run)  # type: ignore[method-assign,assignment]
        try:
            with _as_refusal("hydra.sweeper"), _current(config):
                sweeper = plugins.instantiate_sweeper(hydra_context=context, task_function=print, config=config)
        finally:
            del plugins.instantiate_launcher
        with _as_failure("sweeper"):
            sweeper.sweep([f"{key}={values}" for key, values in space.items()])


@dataclass(frozen=True)
class _Proposals:
    run: Callable[[list[Sequence[str]]], list[float]]

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        pairs = zip(job_overrides, self.run(list(job_overrides)), strict=True)
        return [JobReturn(words, status=JobStatus.COMPLETED, _return_value=value) for words, value in pairs]


@dataclass(frozen=True)
class _Loader:
    """What a launcher composes each job with. A point is already composed, and its one override is its folder."""

    describe: Describe
    points: Mapping[Path, Job]

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config, (subdir,) = deepcopy(master_config), sweep_overrides
        settings, overrides = self.describe(folder := Path(config.hydra.sweep.dir, subdir))
        if job := self.points.get(folder):
            config.hydra.job.env_set, config.hydra.runtime.choices = escaped(job.env), dict(job.choices)
        config.hydra.sweep.subdir, config.hydra.overrides.task = escaped(subdir), escaped(overrides)
        for key, value in settings.items():
            OmegaConf.update(config, key, escaped(value), merge=False)
        return config


@dataclass(frozen=True)
class _Task:
    task: Callable[[Path], float]

    def __call__(self, _: DictConfig) -> float:
        return self.task(Path(HydraConfig.get().runtime.output_dir))


@contextmanager
def _workers_end_with_driver() -> Iterator[None]:
    """joblib's workers outlive a driver that is killed, and Hydra's launcher cannot give them an initializer."""
    from joblib.parallel import BACKENDS, register_parallel_backend  # type: ignore[import-untyped]

    usual = BACKENDS["loky"]
    register_parallel_backend("loky", partial(usual, initializer=end_with_parent, initargs=(os.getpid(),)))
    try:
        yield
    finally:
        register_parallel_backend("loky", usual)


def _is_older(distribution: str, major: int) -> bool:
    return Version(installed(distribution) or str(major)).major < major


def _outcome(ended: JobReturn) -> Any:
    if ended.status == JobStatus.FAILED:
        raise ended._return_value  # `return_value` would print a line of its own first
    return ended.return_value


@contextmanager
def _current(config: DictConfig) -> Iterator[None]:
    before, HydraConfig.instance().cfg = HydraConfig.instance().cfg, cast(Any, config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@contextmanager
def _private(submitit_folder: str | None) -> Iterator[None]:
    """submitit pickles each job's config, with its environment, and would leave that in the record."""
    if not submitit_folder:
        yield
        return
    (folder := Path(submitit_folder.partition("%")[0])).mkdir(0o700, parents=True, exist_ok=True)
    before = set(folder.rglob("*.pkl"))
    yield  # after an error, jobs that are still queued need theirs
    for file in set(folder.rglob("*.pkl")) - before:
        file.unlink()


@contextmanager
def _as_refusal(key: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, ImportError, RuntimeError, AssertionError) as error:
        raise Refused(f"{key} cannot be loaded: {redact_message(' '.join(str(error).split()))}. Mend it.") from None


@contextmanager
def _as_failure(plugin: str) -> Iterator[None]:
    try:
        yield
    except (Refused, Failed):
        raise
    except Exception as error:
        raise Failed(
            f"Hydra's {plugin} stopped: {type(error).__name__}: {redact_message(first_line(error))}"
        ) from error
