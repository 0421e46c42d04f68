"""Turns YAML files and overrides into typed settings. Only this package imports Hydra and OmegaConf."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pipeline.config.keys import DEFAULTS, flatten, nest
from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem, cite
from pipeline.spec.plan import Plan
from pipeline.spec.work import GivenPrompts

COMMAND_LINE = "the command line"
T = TypeVar("T")


@dataclass(frozen=True)
class HydraJob:
    """What the `hydra.*` settings ask of a run. If none is set, `hydra` is None and Hydra takes no part in the run."""

    hydra: Any = None  # Hydra's whole config, which only `config.plugins` reads
    folder: Path | None = None  # the run's folder, or the sweep's
    subdir: str | None = None  # a sweep point's folder, inside `folder`
    env: Mapping[str, str] = field(default_factory=dict)  # the variables of hydra.job.env_set and env_copy
    output_subdir: str | None = ".hydra"  # the folder, inside a run's, for config.yaml and overrides.yaml
    is_multirun: bool = False  # hydra.mode is MULTIRUN
    choices: Mapping[str, Any] = field(default_factory=dict)  # the preset of each group
    # The `hydra.*` settings that all the points of a sweep must share, as written.
    sweep_wide_settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """Validated settings, and the place where the user set each one."""

    settings: Settings
    origins: Mapping[str, str]  # where the user set each key, for the keys that the user set
    with_overrides: Callable[[Sequence[str]], "Config"]  # composes this config again, with more overrides at the end
    overrides: Sequence[str] = ()
    user_values: Mapping[str, Any] = field(default_factory=dict)  # `vars` and the user's own groups, as written
    job: HydraJob = HydraJob()
    notes: Sequence[str] = ()
    prompts: GivenPrompts | None = None  # prompts already read, which are used in place of the settings' source
    now: datetime | None = None  # the time that chat templates print, which is the same for all points of a sweep
    shared: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)  # one command's cached results
    config_dirs: Sequence[str] = ()
    chosen: frozenset[str] = frozenset()  # the keys in `origins`, and the keys that the user's own root config sets
    is_recorded: bool = False  # the base is a recorded run's settings, not conf/

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """Returns the settings by dotted key."""
        return flatten(msgspec.to_builtins(self.settings))

    def with_values(self, values: Mapping[str, Any], origin: str | None = None) -> "Config":
        """Returns a copy with some settings replaced. If `origin` is given, they count as set by the user there."""
        if not values:
            return self
        merged = {**self.values, **msgspec.to_builtins(values)}
        origins = dict(self.origins)
        if origin:
            origins |= dict.fromkeys(values, origin)
        return replace(self, settings=msgspec.convert(nest(merged), Settings), origins=origins)

    def cached(self, cache_key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the result of `compute`, cached by `cache_key` and the job's environment variables.

        The cache lasts for the whole command, so the points of a sweep share it.
        """
        key = (cache_key, *self.job.env.items())
        if key not in self.shared:
            self.shared[key] = compute()
        result: T = self.shared[key]
        return result

    def stated(self, key: str) -> bool:
        """Returns whether the user set the key to a value other than `auto`."""
        return key in self.origins and self.values[key] != "auto"

    def changed(self, *keys: str) -> list[str]:
        """Returns the keys, among those given, whose values differ from the schema's defaults."""
        return [key for key in keys if self.values[key] != DEFAULTS[key]]

    def cite(self, key: str) -> str:
        """Returns `key=value` for a message, with the file or preset that set the value."""
        return cite(key, self.values[key], citable_origin(self.origins.get(key)))

    def problem(self, key: str, cause: str, *fixes: Fix, advice: str = "", limit: float | None = None) -> Problem:
        """Returns a Problem about one setting, with the setting's value and origin filled in."""
        origin = citable_origin(self.origins.get(key))
        return Problem(cause, fixes, advice, key=key, value=self.values[key], limit=limit, origin=origin)

    def unused_setting_notes(self, condition: str, *keys: str) -> list[str]:
        """Returns the note "key=value has no effect CONDITION" for each of the keys that is not at its default."""
        return [f"{self.cite(key)} has no effect {condition}." for key in self.changed(*keys)]


def citable_origin(origin: str | None) -> str | None:
    """Returns the origin to name in a message. That is None for the command line, which the user has just typed."""
    return None if origin == COMMAND_LINE else origin


def settings_of(plan: Plan) -> Settings:
    """Returns a plan's resolved settings as a typed object."""
    return msgspec.convert(nest(plan.settings), Settings)
