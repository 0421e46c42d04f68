"""Hydra's sweep syntax, and a recipe's `sweep`, expanded into the overrides of each point."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString, RangeSweep

from pipeline.config.locations import Locations
from pipeline.config.overrides import CHOICES, hydra_parse, split
from pipeline.config.recipes import Recipe, load_recipe
from pipeline.config.schema import INPUT_KEYS, PATH_KEYS, TAGS, TEXT_KEYS
from pipeline.errors import Problems, Refused

MAX_POINTS = 256
_HYDRA_FORM = re.compile(r"""(glob|choice|range|sort|shuffle|interval)\(.*\)|(['"]).*\2""", re.DOTALL)


@dataclass(frozen=True)
class Grid:
    fixed: list[str]  # the overrides that every point has
    axes: dict[str, list[str]]  # for each key that varies, its values as they would be typed

    @property
    def points(self) -> list[dict[str, str]]:
        return [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]

    def overrides(self, point: dict[str, str]) -> list[str]:
        return [*self.fixed, *(f"{key}={value}" for key, value in point.items())]


def holds_sweep(arguments: Sequence[str], config_dirs: Sequence[str] = ()) -> bool:
    """Whether the arguments pick a recipe whose sweep they leave open."""
    with suppress(Refused):  # composing them will report every problem
        typed = dict(map(split, arguments))
        if name := typed.get("recipe"):
            return bool(load_recipe(name, Locations(config_dirs)).open_axes(typed))
    return False


def expand(arguments: Sequence[str], config_dirs: Sequence[str] = (), *, multirun: bool = True) -> Grid:
    """Without `multirun`, only a recipe's own sweep is expanded."""
    locations, problems = Locations(config_dirs), Problems()
    given: dict[str, list[str] | None] = {}  # None for `~key`
    for argument in arguments:
        with problems.gather():
            key, typed = split(argument)
            given[key] = None if typed is None else _values(key, typed, locations) if multirun else [typed]
    axes: dict[str, list[str]] = {}
    if len(recipes := given.get("recipe") or []) == 1:
        with problems.gather():
            axes = _recipe_axes(load_recipe(recipes[0], locations), given, locations)
    axes |= {key: values for key, values in given.items() if values and len(values) > 1}
    problems.add(*(f"{key} is the same for a whole sweep. Give it one value." for key in axes if _is_shared(key)))
    if (total := math.prod(map(len, axes.values()))) > MAX_POINTS:
        problems.add(f"The sweep has {total:,} points, and the limit is {MAX_POINTS}. Split it into several.")
    problems.check()
    return Grid(
        [f"{key}={values[0]}" if values else f"~{key}" for key, values in given.items() if key not in axes], axes
    )


def _is_shared(key: str) -> bool:
    return key in ("output_dir", "track") or key.startswith(("select.", "track."))


def _recipe_axes(recipe: Recipe, given: dict[str, list[str] | None], locations: Locations) -> dict[str, list[str]]:
    axes = {}
    for key, listed in recipe.open_axes(given).items():
        split(f"{key}=", f' (in the sweep of recipe "{recipe.name}")')
        values = _values(key, listed, locations) if isinstance(listed, str) else listed
        axes[key] = [recipe.locate(value) for value in values] if key in INPUT_KEYS else values
    return axes


def _values(key: str, typed: str, locations: Locations) -> list[str]:
    if key in TEXT_KEYS or key.startswith(TAGS):
        return [typed]
    is_name = key in PATH_KEYS or key in CHOICES
    if is_name and _exists(typed):
        return [typed]
    if is_name and not _HYDRA_FORM.fullmatch(typed):
        names = [name.strip() for name in typed.split(",")]
        if not all(names):
            raise Refused(f"{key}={typed} has an empty value. Put commas only between values.")
        return names
    values = _hydra_values(key, typed, locations, is_name)
    if not values:
        raise Refused(f"{key}={typed} gives no values. Widen it.")
    return values


def _hydra_values(key: str, typed: str, locations: Locations, is_name: bool) -> list[str]:
    parsed = hydra_parse(key, typed)
    value = parsed.value()
    match value:
        case Glob() if key in CHOICES:
            return value.filter(list(locations.options(key)))
        case Glob():
            raise Refused(f"glob() picks presets, and {key} has none. List its values with commas.")
        case IntervalSweep():
            raise Refused(f"{key}={typed} has no steps to run. Use range(start,stop,step).")
        case RangeSweep(step=0):
            raise Refused(f"{key}={typed} has a step of 0. Give another.")
        case RangeSweep():
            numbers = list(islice(value.range(), MAX_POINTS + 1))
            if len(numbers) > MAX_POINTS:
                raise Refused(f"{key}={typed} has more than the limit of {MAX_POINTS} points. Take larger steps.")
            # Hydra adds binary fractions up, so range(0.1,0.4,0.1) would hold 0.30000000000000004, or its own stop.
            rounded = [number if isinstance(number, int) else float(f"{number:.12g}") for number in numbers]
            return [str(number) for number in rounded if number != value.stop]
    if not is_name:
        return list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [typed]
    elements = parsed.sweep_iterator() if parsed.is_sweep_override() else [value]
    return [element.text if isinstance(element, QuotedString) else str(element) for element in elements]


def _exists(name: str) -> bool:
    with suppress(OSError, RuntimeError):  # too long for a file's name, or an unknown ~user
        return bool(name) and Path(name).expanduser().exists()
    return False
