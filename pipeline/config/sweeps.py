"""Expands Hydra's sweep syntax, a recipe's `sweep` and `hydra.sweeper.params` into the overrides of each point."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString, RangeSweep

from pipeline.config.compose import load_layers, make_interpolator
from pipeline.config.keys import flatten
from pipeline.config.loading import ConfigLayers, Invocation
from pipeline.config.overrides import SEARCH_SPACE_KEY, is_literal_key, parse_with_hydra, quote, split_override
from pipeline.config.recipes import SweepAxis, resolve_recipe_path
from pipeline.config.schema import INPUT_KEYS, PATH_KEYS
from pipeline.errors import Problem, ProblemCollector, Refused

MAX_POINTS = 10_000
_MAX_SEARCH_CORNERS = 64  # the most points of a search space that are planned in advance, to check it
_HYDRA_SWEEP_OR_QUOTED = re.compile(r"""(glob|choice|range|sort|shuffle|interval)\(.*\)|(['"]).*\2""", re.DOTALL)


@dataclass(frozen=True)
class SweepGrid:
    """The points of a sweep, as the overrides that they share and the values of each key that varies."""

    fixed: list[str]  # the overrides that every point has
    axes: dict[str, list[str]]  # the values of each key that varies, as they would be typed
    # The search space of a sweeper plugin, which picks the points itself: each axis in Hydra's syntax. It is empty for
    # a plain grid. For a range that is searched, `axes` holds only the two ends.
    space: dict[str, str] = field(default_factory=dict)
    plus_keys: frozenset[str] = frozenset()  # the keys that must be written with a +
    name_keys: frozenset[str] = frozenset()  # the keys whose values name a file or a preset
    direction: str | None = None  # hydra.sweeper.direction, if the user set it

    @property
    def points(self) -> list[dict[str, str]]:
        """Returns every combination of the axes' values. For a sweeper plugin, returns only the first few."""
        combinations = product(*self.axes.values())
        limit = _MAX_SEARCH_CORNERS if self.space else None
        return [dict(zip(self.axes, values, strict=True)) for values in islice(combinations, limit)]

    def overrides(self, point: dict[str, str]) -> list[str]:
        """Returns all the overrides of one point."""
        overrides = list(self.fixed)
        for key, value in point.items():
            prefix = "+" if key in self.plus_keys else ""
            overrides.append(f"{prefix}{key}={value}")
        return overrides

    def point_from_overrides(self, overrides: Sequence[str]) -> dict[str, str]:
        """Returns the point that a sweeper plugin's overrides stand for, with the names of files unquoted."""
        unquoted = {(key, quote(name)): name for key in self.name_keys for name in self.axes[key]}
        point = {}
        for key, text in map(split_override, overrides):
            point[key] = unquoted.get((key, str(text)), str(text))
        return point


class _AxisSource(NamedTuple):
    """A key that may vary, with the values that it was given."""

    written_key: str  # the key as it was written, perhaps with a +
    values: SweepAxis
    origin: str | None  # where the values were given; None for the command line


def implies_sweep(arguments: Sequence[str], config_dirs: Sequence[str] = ()) -> bool:
    """Returns whether the arguments are a sweep even without -m, through a recipe's `sweep` or `hydra.mode`."""
    with suppress(Refused):  # composing the arguments will report every problem
        layers, _ = load_layers(arguments, config_dirs, base=None, invocation=Invocation())
        return any(recipe.sweep for recipe in layers.recipes) or _is_multirun(layers)
    return False


def expand_sweep(arguments: Sequence[str], config_dirs: Sequence[str] = (), *, multirun: bool = True) -> SweepGrid:
    """Returns the grid that the arguments describe. Raises Refused for a faulty axis, or too many points.

    A recipe's own sweep is always expanded. The command line's lists and `hydra.sweeper.params` are expanded only if
    `multirun` is true or `hydra.mode` is MULTIRUN.
    """
    layers, _ = load_layers(arguments, config_dirs, base=None, invocation=Invocation())
    multirun = multirun or _is_multirun(layers)
    is_search = multirun and _has_sweeper_plugin(layers)
    problems = ProblemCollector()

    overrides: dict[str, str] = {}  # by key
    for argument in arguments:
        with problems.gather():
            overrides[split_override(argument)[0]] = argument
    plus_keys = {key for key, override in overrides.items() if override.startswith("+")}

    axes: dict[str, list[str]] = {}
    space: dict[str, str] = {}
    for source in _axis_sources(layers, multirun, problems):
        key = source.written_key.lstrip("+")
        if source.written_key.startswith("+"):
            plus_keys.add(key)
        with problems.gather():
            layers.check_key(key, source.origin)
            values, hydra_syntax = _expand_axis(key, source.values, layers, is_search)
            is_from_command_line = source.origin is None
            is_plain_override = is_from_command_line and len(values) <= 1
            if is_plain_override:  # rewritten, since the one value may have come from a glob or from quotes
                written_key = overrides[key].partition("=")[0]
                overrides[key] = f"{written_key}={values[0]}"
            else:
                axes[key] = values
                space[key] = hydra_syntax
    problems.add(*_grid_problems(axes, is_search))
    problems.check()

    recipe_override = overrides.get("recipe")
    if recipe_override and "recipe" not in axes:
        _, recipe_name = split_override(recipe_override)
        if recipe_name != layers.overrides["recipe"]:
            # A glob matched one recipe, whose own sweep is not loaded yet. Only a multirun expands a glob.
            return expand_sweep([*arguments, recipe_override], config_dirs, multirun=True)

    direction = flatten(layers.merged.values).get("hydra.sweeper.direction")
    if direction:
        direction = str(direction)
    return SweepGrid(
        fixed=[override for key, override in overrides.items() if key not in axes],
        axes=axes,
        space=space if is_search else {},
        plus_keys=frozenset(plus_keys),
        name_keys=frozenset(key for key in axes if _takes_names(key, layers)),
        direction=direction,
    )


def _grid_problems(axes: dict[str, list[str]], is_search: bool) -> Iterator[Problem]:
    """Yields a problem for each axis that may not vary, and for a grid that is too large or a search that is empty."""
    for key in axes:
        if key in ("output_dir", "track") or key.startswith(("select.", "track.", "hydra")):
            yield Problem("is the same for a whole sweep", advice="Give it one value", subject=key)

    num_points = math.prod(map(len, axes.values()))
    if not is_search and num_points > MAX_POINTS:
        cause = f"The sweep has {num_points:,} points, and the limit is {MAX_POINTS:,}"
        yield Problem(cause, advice="Split it into several", value=num_points, limit=MAX_POINTS)
    if is_search and not axes:
        yield Problem(
            "The sweeper has nothing to search", advice=f"Give a key several values, or set {SEARCH_SPACE_KEY}"
        )


def _is_multirun(layers: ConfigLayers) -> bool:
    """Returns whether `hydra.mode` asks for a sweep."""
    hydra = layers.merged.values.get("hydra")
    return isinstance(hydra, dict) and str(hydra.get("mode")).upper().endswith("MULTIRUN")


def _has_sweeper_plugin(layers: ConfigLayers) -> bool:
    """Returns whether a sweeper other than Hydra's basic one was picked."""
    if "hydra/sweeper" not in layers.defaults_list.overridden_groups:
        return False
    return "BasicSweeper" not in layers.presets.compose_hydra_config(layers.group_overrides).hydra.sweeper._target_


def _takes_names(key: str, layers: ConfigLayers) -> bool:
    """Returns whether the key's values name files or presets."""
    return key in PATH_KEYS or key == "recipe" or layers.is_group(key)


def _axis_sources(layers: ConfigLayers, multirun: bool, problems: ProblemCollector) -> Iterator[_AxisSource]:
    """Yields the recipes' swept keys, then the sweeper's parameters, then every key given a value on the command line.

    Without `multirun`, the sweeper's parameters are left out, and each value on the command line is a list of one, so
    that it is not expanded. The value of a `hydra.*` key is always such a list.
    """
    yield from _recipe_axes(layers, problems)
    if multirun:
        yield from _search_space_axes(layers, problems)
    for key, text in layers.overrides.items():
        if text is None:
            continue
        may_vary = multirun and not key.startswith("hydra.")
        yield _AxisSource(key, text if may_vary else [text], origin=None)


def _recipe_axes(layers: ConfigLayers, problems: ProblemCollector) -> Iterator[_AxisSource]:
    """Yields the keys in each recipe's `sweep`, with paths looked up beside the recipe."""
    for recipe in layers.recipes:
        for key, axis in recipe.sweep.items():
            with problems.gather():
                if key in INPUT_KEYS:
                    paths = _parse_values(key, axis, layers) if isinstance(axis, str) else axis
                    axis = [resolve_recipe_path(path, recipe.layer) for path in paths]
                yield _AxisSource(key, axis, f"the sweep of {recipe.layer.origin}")


def _search_space_axes(layers: ConfigLayers, problems: ProblemCollector) -> Iterator[_AxisSource]:
    """Yields the keys in `hydra.sweeper.params` that the command line does not override."""
    for written_key, value in layers.search_space.items():
        if written_key.lstrip("+") in layers.overrides:
            continue
        with problems.gather():
            if "${" in str(value):
                interpolator = make_interpolator(layers, ProblemCollector(), point=0, extra_values={"axis": value})
                value = interpolator.resolve("axis")
            axis = list(map(str, value)) if isinstance(value, list) else str(value)
            yield _AxisSource(written_key, axis, SEARCH_SPACE_KEY)


def _expand_axis(key: str, axis: SweepAxis, layers: ConfigLayers, is_search: bool) -> tuple[list[str], str]:
    """Returns an axis's values, and the axis in Hydra's syntax. In a search, a range's values are its two ends."""
    takes_names = _takes_names(key, layers)
    if not isinstance(axis, str):
        return axis, _format_choice(axis, takes_names)
    if is_search and not takes_names and not is_literal_key(key):
        ends = _range_ends(key, axis)
        if ends:
            return ends, axis
    values = _parse_values(key, axis, layers)
    return values, _format_choice(values, takes_names)


def _range_ends(key: str, text: str) -> list[str]:
    """Returns both ends of an `interval()` or a `range()`, or an empty list for any other value."""
    match parse_with_hydra(key, text).value():
        case IntervalSweep(start=start, end=end):
            return [str(start), str(end)]
        case RangeSweep(start=start, stop=stop, step=step) if step:
            return [str(start), str(stop)]  # Optuna's range includes its stop
    return []


def _format_choice(values: Sequence[str], are_names: bool) -> str:
    """Returns Hydra's `choice(...)` of the values, quoting names that its grammar would misread."""
    if are_names:
        values = [value if re.fullmatch(r"[A-Za-z][\w./-]*", value) else quote(value) for value in values]
    return f"choice({','.join(values)})"


def _parse_values(key: str, text: str, layers: ConfigLayers) -> list[str]:
    """Returns the values that the text of an override sweeps over, each as it would be typed alone.

    A literal key's text, or the name of an existing path, is one value. Raises Refused if the text is a faulty sweep.
    """
    takes_names = _takes_names(key, layers)
    if is_literal_key(key) or (takes_names and _path_exists(text)):
        return [text]

    if takes_names and not _HYDRA_SWEEP_OR_QUOTED.fullmatch(text):
        separator = "," if key in PATH_KEYS else r",(?![^\[]*\])"  # recipe=[a,b],c is two values
        names = [name.strip() for name in re.split(separator, text)]
        if not all(names):
            raise _invalid_axis(key, text, "has an empty value", "Put commas only between values")
        return names

    values = _parse_hydra_sweep(key, text, layers, takes_names)
    if not values:
        raise _invalid_axis(key, text, "gives no values", "Widen it")
    return values


def _parse_hydra_sweep(key: str, text: str, layers: ConfigLayers, takes_names: bool) -> list[str]:
    """Returns the values of a sweep that is written in Hydra's grammar. Text that is no sweep gives one value."""
    parsed = parse_with_hydra(key, text)
    value = parsed.value()
    match value:
        case Glob() if key == "recipe":
            return value.filter(list(layers.presets.locations.options(key)))
        case Glob() if layers.is_group(key):
            return value.filter(layers.presets.options(key.partition("@")[0]))
        case Glob():
            raise _invalid_axis(key, text, "picks presets, and this key has none", "List its values with commas")
        case IntervalSweep():
            raise _invalid_axis(key, text, "has no steps to run", "Use range(start,stop,step), or hydra/sweeper=optuna")
        case RangeSweep():
            return _range_values(key, text, value)

    if not takes_names:
        return list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
    elements = parsed.sweep_iterator() if parsed.is_sweep_override() else [value]
    return [element.text if isinstance(element, QuotedString) else str(element) for element in elements]


def _range_values(key: str, text: str, sweep: RangeSweep) -> list[str]:
    """Returns the numbers of a `range()`, as text. Raises Refused if there are too many."""
    if sweep.step == 0:
        raise _invalid_axis(key, text, "has a step of 0", "Give another step")
    numbers = list(islice(sweep.range(), MAX_POINTS + 1))
    if len(numbers) > MAX_POINTS:
        cause = f"has more than the limit of {MAX_POINTS:,} points"
        raise Refused(Problem(cause, advice="Take larger steps", key=key, value=text, limit=MAX_POINTS))

    # Hydra adds up binary fractions, so range(0.1,0.4,0.1) would hold 0.30000000000000004, or its own stop.
    rounded = [number if isinstance(number, int) else float(f"{number:.12g}") for number in numbers]
    return [str(number) for number in rounded if number != sweep.stop]


def _invalid_axis(key: str, text: str, cause: str, advice: str) -> Refused:
    return Refused(Problem(cause, advice=advice, key=key, value=text))


def _path_exists(path: str) -> bool:
    """Returns whether the text names an existing file or folder."""
    with suppress(OSError, RuntimeError):  # too long for a file's name, or an unknown ~user
        return bool(path) and Path(path).expanduser().exists()
    return False
