"""The `hydra` settings: which of them are honoured, what they default to here, and what they ask of a run."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pipeline.config import Job
from pipeline.config.interpolation import Scope, escaped
from pipeline.config.keys import flatten
from pipeline.config.overrides import recordable, split
from pipeline.errors import Problems, Refused
from pipeline.text import first_line

_HONOURED = (
    *("run", "sweep", "mode", "searchpath", "launcher", "sweeper", "callbacks", "output_subdir"),
    *("job.name", "job.env_set", "job.env_copy", "job.config", "job.config_name"),
    *("job_logging", "hydra_logging", "verbose"),
)
_WHY_NOT = {
    "job.chdir": "Paths in settings are read from the working folder, which stays as it is",
    **dict.fromkeys(("help", "hydra_help"), "`pipeline --help` is the command's own"),
    **dict.fromkeys(("runtime", "overrides", "job.num", "job.id", "job.override_dirname"), "It is filled in for you"),
}


def unhonoured(stated: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in stated.items():
        if (key := f"{prefix}{name}") == "job" and isinstance(value, Mapping):
            yield from unhonoured(value, "job.")
        elif key in ("launcher", "sweeper") and isinstance(value, str):
            yield f"hydra.{key}={value} is a section. A plugin is picked with a slash: try hydra/{key}={value}."
        elif key == "verbose" and not isinstance(value, bool | str | list):
            yield "hydra.verbose is not valid. It takes true, false, or the names of loggers."
        elif key not in (*_HONOURED, *_WHY_NOT):
            yield f"There is no setting hydra.{key}. `pipeline --cfg hydra` lists Hydra's."
        elif key in _WHY_NOT and (value or key != "job.chdir"):
            inner = f".{next(iter(value))}" if isinstance(value, Mapping) and value else ""
            yield f"hydra.{key}{inner} cannot be honoured. {_WHY_NOT[key]}. Remove it."


def hydra_config(
    composed: DictConfig,
    stated: Mapping[str, Any],
    picked: Collection[str],
    arguments: Sequence[str],
    name: str,
    point: int | None,
) -> DictConfig:
    """Hydra's own node with our defaults, and then the user's values. `name` is the folder's; `point` is from 0."""
    config = deepcopy(composed)
    OmegaConf.set_struct(config, False)
    ours: dict[str, Any] = {
        "run": {"dir": f"${{output_dir}}/runs/{name}"},
        "sweep": {"dir": f"${{output_dir}}/sweeps/{name}", "subdir": f"{(point or 0) + 1:03}"},
        "job": {"num": point or 0, "id": str(point or 0)},
        "runtime": {"output_dir": "${hydra.run.dir}" if point is None else "${hydra.sweep.dir}/${hydra.sweep.subdir}"},
    }
    for log in ("hydra_logging", "job_logging"):  # the command prints its own progress
        if not (log in stated or f"hydra/{log}" in picked or stated.get("verbose")):
            ours[log] = {"root": None}
    if isinstance(sweeper := stated.get("sweeper"), Mapping):  # `sweeps` reads the parameters
        stated = {**stated, "sweeper": {key: value for key, value in sweeper.items() if key != "params"}}
    try:
        config.hydra.merge_with(ours, stated, {"job": {"chdir": False}})
    except (ConfigKeyError, ConfigAttributeError) as error:
        plugin = " Pick the plugin that has it, as in hydra/launcher=joblib or hydra/sweeper=optuna."
        fix = plugin if str(error.full_key).startswith(("hydra.launcher", "hydra.sweeper")) else ""
        raise Refused(f"There is no setting {error.full_key}.{fix} `pipeline --cfg hydra` lists Hydra's.") from None
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key or 'hydra'} is not valid: {first_line(error)}. Mend it.") from None
    task = [word for word in recordable(arguments) if not word.lstrip("+~").startswith("hydra")]
    form = config.hydra.job.config.override_dirname
    named = sorted(word.replace("=", form.kv_sep) for word in task if split(word)[0] not in form.exclude_keys)
    config.hydra.job.override_dirname = escaped(form.item_sep.join(named))
    config.hydra.overrides.task = escaped(task)
    return config


def for_sweep(stated: Any, choices: Mapping[str, str | None]) -> dict[str, Any]:
    values = flatten({"hydra": stated or {}}) | {key: name for key, name in choices.items() if key.startswith("hydra/")}
    return {key: value for key, value in values.items() if not key.startswith(("hydra.job.env_", "hydra.run"))}


def idle_folder(stated: Any, in_sweep: bool) -> list[str]:
    keys = flatten({"hydra": stated or {}})
    idle = in_sweep and "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys
    return ["hydra.run.dir has no effect on a sweep. Name its folder with hydra.sweep.dir."] * idle


def job_of(scope: Scope, in_sweep: bool, problems: Problems) -> Job:
    """Fixes the folders in `scope` too, so that Hydra's plugins find the same ones."""
    hydra = scope.tree.hydra
    with problems.gather():
        env = scope.value("hydra.job.env_set")
        if others := [name for name, value in env.items() if not isinstance(value, str) or "=" in name or not name]:
            raise Refused(f"hydra.job.env_set.{others[0]} is not a variable. Give a name, and one piece of text.")
        if unset := [name for name in hydra.job.env_copy if name not in os.environ]:
            raise Refused(f"hydra.job.env_copy names {', '.join(unset)}, which is not set here. Export it.")
        env |= {name: os.environ[name] for name in hydra.job.env_copy}
        folder = Path(os.path.expanduser(scope.value(f"hydra.{'sweep' if in_sweep else 'run'}.dir"))).absolute()  # noqa: PTH111
        subdir = str(scope.value("hydra.sweep.subdir")) if in_sweep else None
        hydra.runtime.output_dir = escaped(os.path.normpath(folder / (subdir or "")))
        place, notes = Path(os.path.normpath(folder)), scope.value("hydra.output_subdir")
        return Job(scope.tree, place, subdir, env, notes, hydra.mode == RunMode.MULTIRUN, dict(hydra.runtime.choices))
    return Job()
