"""The `hydra.*` settings: which are supported, their defaults here, and what they ask of a run."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pipeline.config import HydraJob
from pipeline.config.interpolation import Interpolator, escape
from pipeline.config.keys import flatten
from pipeline.config.overrides import split_override, without_secrets
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.text import first_line

_SUPPORTED = (
    *("run", "sweep", "mode", "searchpath", "launcher", "sweeper", "callbacks", "output_subdir"),
    *("job.name", "job.env_set", "job.env_copy", "job.config", "job.config_name"),
    *("job_logging", "hydra_logging", "verbose"),
)
_WHY_UNSUPPORTED = {
    "job.chdir": "paths in settings are relative to the working folder, which never changes",
    **dict.fromkeys(("help", "hydra_help"), "the command has its own --help"),
    **dict.fromkeys(("runtime", "overrides", "job.num", "job.id", "job.override_dirname"), "it is filled in for you"),
}
_HOW_TO_LIST = "`pipeline --cfg hydra` lists Hydra's settings"


def unsupported_hydra_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[Problem]:
    """Yields a problem for each key under `hydra` that is unknown, has the wrong form, or cannot be honoured."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        full_key = f"hydra.{key}"
        if key == "job" and isinstance(value, Mapping):
            yield from unsupported_hydra_settings(value, "job.")
        elif key in ("launcher", "sweeper") and isinstance(value, str):
            cause = "sets a whole section. A plugin is picked with a slash"
            yield Problem(cause, [{f"hydra/{key}": value}], key=full_key, value=value)
        elif key == "verbose" and not isinstance(value, bool | str | list):
            yield Problem("is not valid", advice="It takes true, false, or the names of loggers", subject=full_key)
        elif key not in _SUPPORTED and key not in _WHY_UNSUPPORTED:
            yield Problem("is not a setting", advice=_HOW_TO_LIST, subject=full_key)
        elif key in _WHY_UNSUPPORTED and (value or key != "job.chdir"):  # chdir=false is how pipeline runs anyway
            if isinstance(value, Mapping) and value:
                full_key += f".{next(iter(value))}"
            yield Problem(f"is not supported: {_WHY_UNSUPPORTED[key]}", advice="Remove it", subject=full_key)


def build_hydra_config(
    composed: DictConfig,
    user_settings: Mapping[str, Any],
    picked_groups: Collection[str],
    arguments: Sequence[str],
    folder_name: str,
    point: int | None,
) -> DictConfig:
    """Returns a copy of Hydra's composed config, with pipeline's defaults and then the user's settings merged in.

    `folder_name` names the default output folder. `point` is the index of a sweep's point, or None outside a sweep.
    Raises Refused if Hydra's schema rejects one of the user's settings.
    """
    config = deepcopy(composed)
    OmegaConf.set_struct(config, False)

    defaults = _default_folders(folder_name, point)
    for log in ("hydra_logging", "job_logging"):
        if not (log in user_settings or f"hydra/{log}" in picked_groups or user_settings.get("verbose")):
            defaults[log] = {"root": None}  # the command prints its own progress

    sweeper = user_settings.get("sweeper")
    if isinstance(sweeper, Mapping):  # `config.sweeps` reads the parameters itself
        user_settings = {**user_settings, "sweeper": {key: value for key, value in sweeper.items() if key != "params"}}

    _merge_hydra_settings(config, defaults, user_settings, {"job": {"chdir": False}})
    _record_task_overrides(config, arguments)
    return config


def _default_folders(folder_name: str, point: int | None) -> dict[str, Any]:
    """Returns the Hydra settings that number a job and put its folder under `output_dir`."""
    index = point or 0
    output_dir = "${hydra.run.dir}" if point is None else "${hydra.sweep.dir}/${hydra.sweep.subdir}"
    return {
        "run": {"dir": f"${{output_dir}}/runs/{folder_name}"},
        "sweep": {"dir": f"${{output_dir}}/sweeps/{folder_name}", "subdir": f"{index + 1:03}"},
        "job": {"num": index, "id": str(index)},
        "runtime": {"output_dir": output_dir},
    }


def _merge_hydra_settings(config: DictConfig, *settings: Mapping[str, Any]) -> None:
    """Merges settings into `config.hydra`. Raises Refused for a key or a value that Hydra's schema rejects."""
    try:
        config.hydra.merge_with(*settings)
    except (ConfigKeyError, ConfigAttributeError) as error:
        key = str(error.full_key)
        advice = _HOW_TO_LIST
        if key.startswith(("hydra.launcher", "hydra.sweeper")):
            advice = f"Pick the plugin that has it, as in hydra/launcher=joblib or hydra/sweeper=optuna. {advice}"
        raise Refused(Problem("is not a setting", advice=advice, subject=key)) from None
    except OmegaConfBaseException as error:
        cause = f"is not valid: {first_line(error)}"
        raise Refused(Problem(cause, advice="Correct the value", subject=error.full_key or "hydra")) from None


def _record_task_overrides(config: DictConfig, arguments: Sequence[str]) -> None:
    """Sets `hydra.overrides.task` and `hydra.job.override_dirname` as Hydra would, but without secrets."""
    overrides = [word for word in without_secrets(arguments) if not word.lstrip("+~").startswith("hydra")]
    style = config.hydra.job.config.override_dirname
    included = [word for word in overrides if split_override(word)[0] not in style.exclude_keys]
    parts = sorted(word.replace("=", style.kv_sep) for word in included)
    config.hydra.job.override_dirname = escape(style.item_sep.join(parts))
    config.hydra.overrides.task = escape(overrides)


def sweep_wide_settings(hydra_settings: Any, choices: Mapping[str, str | None]) -> dict[str, Any]:
    """Returns the Hydra settings and presets that must be the same for all the points of a sweep."""
    values = flatten({"hydra": hydra_settings or {}})
    values |= {group: name for group, name in choices.items() if group.startswith("hydra/")}
    return {key: value for key, value in values.items() if not key.startswith(("hydra.job.env_", "hydra.run"))}


def unused_run_dir_notes(hydra_settings: Any, in_sweep: bool) -> list[str]:
    """Returns a note if a sweep sets `hydra.run.dir` where it needs `hydra.sweep.dir`."""
    keys = flatten({"hydra": hydra_settings or {}})
    if in_sweep and "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys:
        return ["hydra.run.dir has no effect on a sweep. Name its folder with hydra.sweep.dir."]
    return []


def resolve_job(interpolator: Interpolator, in_sweep: bool, problems: ProblemCollector) -> HydraJob:
    """Returns the folders and the environment that Hydra's settings ask for.

    Also writes the output folder into the interpolator's tree, so that Hydra's plugins use the same folder. A fault is
    added to `problems`, and the result is then an empty HydraJob.
    """
    hydra = interpolator.tree.hydra
    with problems.gather():
        env = _resolve_env(interpolator)
        folder_key = "hydra.sweep.dir" if in_sweep else "hydra.run.dir"
        folder = Path(os.path.expanduser(interpolator.resolve(folder_key))).absolute()  # noqa: PTH111
        subdir = str(interpolator.resolve("hydra.sweep.subdir")) if in_sweep else None
        hydra.runtime.output_dir = escape(os.path.normpath(folder / (subdir or "")))
        return HydraJob(
            hydra=interpolator.tree,
            folder=Path(os.path.normpath(folder)),
            subdir=subdir,
            env=env,
            output_subdir=interpolator.resolve("hydra.output_subdir"),
            is_multirun=hydra.mode == RunMode.MULTIRUN,
            choices=dict(hydra.runtime.choices),
        )
    return HydraJob()


def _resolve_env(interpolator: Interpolator) -> dict[str, str]:
    """Returns the variables of `hydra.job.env_set` and `env_copy`. Raises Refused if one is invalid or not set."""
    env: dict[str, str] = interpolator.resolve("hydra.job.env_set")
    for name, value in env.items():
        if not isinstance(value, str) or "=" in name or not name:
            advice = "Give a name, and one piece of text"
            raise Refused(Problem("is not a valid variable", advice=advice, subject=f"hydra.job.env_set.{name}"))

    copied = interpolator.tree.hydra.job.env_copy
    unset = [name for name in copied if name not in os.environ]
    if unset:
        cause = f"names {', '.join(unset)}, which is not set here"
        raise Refused(Problem(cause, advice="Export it", subject="hydra.job.env_copy"))
    return env | {name: os.environ[name] for name in copied}
