"""From YAML and overrides to typed settings. Hydra and OmegaConf go no further than this package."""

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
class Job:
    """What the `hydra` settings ask of a run. With none of them, `hydra` is None and Hydra has no part in it."""

    hydra: Any = None  # its whole config, for `plugins`
    folder: Path | None = None  # the run's, or the sweep's
    subdir: str | None = None  # a point's, within that
    env: Mapping[str, str] = field(default_factory=dict)
    output_subdir: str | None = ".hydra"
    is_multirun: bool = False  # by hydra.mode
    choices: Mapping[str, Any] = field(default_factory=dict)  # the preset of each group
    for_sweep: Mapping[str, Any] = field(default_factory=dict)  # as written, what a sweep's points must agree on


@dataclass(frozen=True)
class Config:
    settings: Settings
    origins: Mapping[str, str]  # for each key that the user stated, where
    amended: Callable[[Sequence[str]], "Config"]  # as it would be with more overrides on the command line
    overrides: Sequence[str] = ()
    own: Mapping[str, Any] = field(default_factory=dict)  # `vars` and the user's groups, as written
    job: Job = Job()
    notes: Sequence[str] = ()
    prompts: GivenPrompts | None = None  # already read
    now: datetime | None = None  # the one moment that a chat template prints in all the points of a sweep
    shared: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)  # by one command's points
    config_dirs: Sequence[str] = ()
    chosen: frozenset[str] = frozenset()  # the keys that were stated, or that the user's own root config gives
    is_recorded: bool = False  # it starts from a run's settings, not from conf/

    def with_values(self, values: Mapping[str, Any], origin: str | None = None) -> "Config":
        """Returns a copy in which the planner has filled in some settings. Problems with them cite `origin`."""
        if not values:
            return self
        settings = msgspec.convert(nest({**self.values, **msgspec.to_builtins(values)}), Settings)
        origins = dict.fromkeys(values, origin) if origin else {}
        return replace(self, settings=settings, origins={**self.origins, **origins})

    def once(self, question: Hashable, work: Callable[[], T]) -> T:
        """What is slow to find out is asked once for all the points of a sweep, and all amendments of a config."""
        if (key := (question, *self.job.env.items())) not in self.shared:
            self.shared[key] = work()
        found: T = self.shared[key]
        return found

    @cached_property
    def values(self) -> Mapping[str, Any]:
        return flatten(msgspec.to_builtins(self.settings))

    def stated(self, key: str) -> bool:
        return key in self.origins and self.values[key] != "auto"

    def cite(self, key: str) -> str:
        return cite(key, self.values[key], citable(self.origins.get(key)))

    def problem(self, key: str, cause: str, *fixes: Fix, advice: str = "", limit: float | None = None) -> Problem:
        """A problem with the value of `key`."""
        return Problem(cause, fixes, advice, key, self.values[key], limit, citable(self.origins.get(key)))

    def changed(self, *keys: str) -> list[str]:
        return [key for key in keys if self.values[key] != DEFAULTS[key]]

    def idle(self, why: str, *keys: str) -> list[str]:
        """A note for each of these keys that was changed to no purpose."""
        return [f"{self.cite(key)} has no effect {why}." for key in self.changed(*keys)]


def citable(origin: str | None) -> str | None:
    return None if origin == COMMAND_LINE else origin


def settings_of(plan: Plan) -> Settings:
    """`plan.settings`, typed."""
    return msgspec.convert(nest(plan.settings), Settings)
