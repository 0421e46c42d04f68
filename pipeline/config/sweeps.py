"""Hydra's sweep syntax, a recipe's `sweep` and `hydra.sweeper.params`, expanded into the overrides of each point."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString, RangeSweep

from pipeline.config.compose import drafted, scope_of
from pipeline.config.draft import Draft, Invocation
from pipeline.config.keys import flatten
from pipeline.config.overrides import SEARCH_SPACE, hydra_parse, is_as_typed, quoted, split
from pipeline.config.recipes import Axis, locate
from pipeline.config.schema import INPUT_KEYS, PATH_KEYS
from pipeline.errors import Problems, Refused, set_in

MAX_POINTS = 10_000
_HYDRA_FORM = re.compile(r"""(glob|choice|range|sort|shuffle|interval)\(.*\)|(['"]).*\2""", re.DOTALL)
_MOST_CORNERS = 64


@dataclass(frozen=True)
class Grid:
    fixed: list[str]  # the overrides that every point has
    axes: dict[str, list[str]]  # for each key that varies, its values as they would be typed
    # For a sweeper plugin, which picks the points itself: the same keys in Hydra's syntax. A range's axis is its ends.
    space: dict[str, str] = field(default_factory=dict)
    added: frozenset[str] = frozenset()  # the keys that need their +
    names: frozenset[str] = frozenset()  # the keys whose values name a file or a preset
    direction: str | None = None  # hydra.sweeper.direction, if it was stated

    @property
    def points(self) -> list[dict[str, str]]:
        every = (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))
        return list(islice(every, _MOST_CORNERS if self.space else None))

    def overrides(self, point: dict[str, str]) -> list[str]:
        return [*self.fixed, *(f"{'+' * (key in self.added)}{key}={value}" for key, value in point.items())]

    def suggested(self, overrides: Sequence[str]) -> dict[str, str]:
        """The point that a sweeper plugin's overrides stand for."""
        pairs = ((key, str(typed)) for key, typed in map(split, overrides))
        quoted_names = {(key, quoted(name)): name for key in self.names for name in self.axes[key]}
        return {key: quoted_names.get((key, typed), typed) for key, typed in pairs}


def holds_sweep(arguments: Sequence[str], config_dirs: Sequence[str] = ()) -> bool:
    """Whether the arguments leave a recipe's sweep open, or set `hydra.mode` to MULTIRUN."""
    with suppress(Refused):  # composing them will report every problem
        draft, _ = drafted(arguments, config_dirs, None, Invocation())
        return any(recipe.sweep for recipe in draft.recipes) or _is_multirun(draft)
    return False


def expand(arguments: Sequence[str], config_dirs: Sequence[str] = (), *, multirun: bool = True) -> Grid:
    """Without `multirun`, only a recipe's own sweep is expanded."""
    (draft, _), problems = drafted(arguments, config_dirs, None, Invocation()), Problems()
    multirun = multirun or _is_multirun(draft)
    searching = multirun and any(group == "hydra/sweeper" for group in draft.listing.changed) and _has_plugin(draft)
    axes, space, words = dict[str, list[str]](), dict[str, str](), dict[str, str]()
    for argument in arguments:
        with problems.gather():
            words[split(argument)[0]] = argument
    added = {key for key, word in words.items() if word.startswith("+")}
    for head, listed, where in _sources(draft, multirun, problems):
        with problems.gather():
            draft.check_key(key := head.lstrip("+"), where)
            added |= {key} if head.startswith("+") else set()
            numeric = searching and not (_is_name(key, draft) or is_as_typed(key))
            bounds = _ends(key, listed) if numeric and isinstance(listed, str) else []
            values = bounds or (_values(key, listed, draft) if isinstance(listed, str) else listed)
            if where or len(values) > 1:
                axes[key] = values
                space[key] = str(listed) if bounds else _choice(values, _is_name(key, draft))
            else:
                words[key] = f"{words[key].partition('=')[0]}={values[0]}"
    problems.add(*(f"{key} is the same for a whole sweep. Give it one value." for key in axes if _is_shared(key)))
    if not searching and (total := math.prod(map(len, axes.values()))) > MAX_POINTS:
        problems.add(f"The sweep has {total:,} points, and the limit is {MAX_POINTS:,}. Split it into several.")
    if searching and not axes:
        problems.add(f"The sweeper has nothing to search. Give a key several values, or set {SEARCH_SPACE}.")
    problems.check()
    if "recipe" not in axes and "recipe" in words and split(words["recipe"])[1] != draft.typed["recipe"]:
        return expand([*arguments, words["recipe"]], config_dirs)  # a glob that gave one, whose own sweep counts
    fixed = [word for key, word in words.items() if key not in axes]
    names = frozenset(key for key in axes if _is_name(key, draft))
    direction = flatten(draft.stack.values).get("hydra.sweeper.direction")
    return Grid(fixed, axes, space if searching else {}, frozenset(added), names, direction and str(direction))


def _is_multirun(draft: Draft) -> bool:
    hydra = draft.stack.values.get("hydra")
    return isinstance(hydra, dict) and str(hydra.get("mode")).upper().endswith("MULTIRUN")


def _has_plugin(draft: Draft) -> bool:
    return "BasicSweeper" not in draft.presets.hydra_config(draft.picks).hydra.sweeper._target_


def _is_shared(key: str) -> bool:
    return key in ("output_dir", "track") or key.startswith(("select.", "track.", "hydra"))


def _is_name(key: str, draft: Draft) -> bool:
    return key in PATH_KEYS or key == "recipe" or draft.is_group(key)


def _sources(draft: Draft, multirun: bool, problems: Problems) -> Iterator[tuple[str, Axis, str]]:
    """Each key that may vary, what it was given, and where unless on the command line."""
    for recipe in draft.recipes:
        for key, axis in recipe.sweep.items():
            with problems.gather():
                if key in INPUT_KEYS:
                    names = _values(key, axis, draft) if isinstance(axis, str) else axis
                    axis = [locate(name, recipe.layer) for name in names]
                yield key, axis, set_in(f"the sweep of {recipe.layer.origin}")
    for head, value in draft.search_space.items() if multirun else ():
        if head.lstrip("+") not in draft.typed:
            with problems.gather():
                text = scope_of(draft, Problems(), 0, {"axis": value}).value("axis") if "${" in str(value) else value
                yield head, list(map(str, text)) if isinstance(text, list) else str(text), set_in(SEARCH_SPACE)
    for key, typed in draft.typed.items():
        if typed is not None:
            yield key, typed if multirun and not key.startswith("hydra.") else [typed], ""


def _ends(key: str, typed: str) -> list[str]:
    match hydra_parse(key, typed).value():
        case IntervalSweep(start=start, end=end):
            return [str(start), str(end)]
        case RangeSweep(start=start, stop=stop, step=step) if step:
            return [str(start), str(stop)]  # Optuna's range includes its stop
    return []


def _choice(values: Sequence[str], are_names: bool) -> str:
    words = (quoted(value) if are_names and not re.fullmatch(r"[A-Za-z][\w./-]*", value) else value for value in values)
    return f"choice({','.join(words)})"


def _values(key: str, typed: str, draft: Draft) -> list[str]:
    is_name = _is_name(key, draft)
    if is_as_typed(key) or (is_name and _exists(typed)):
        return [typed]
    if is_name and not _HYDRA_FORM.fullmatch(typed):
        commas = "," if key in PATH_KEYS else r",(?![^\[]*\])"  # recipe=[a,b],c is two values
        names = [name.strip() for name in re.split(commas, typed)]
        if not all(names):
            raise Refused(f"{key}={typed} has an empty value. Put commas only between values.")
        return names
    values = _hydra_values(key, typed, draft, is_name)
    if not values:
        raise Refused(f"{key}={typed} gives no values. Widen it.")
    return values


def _hydra_values(key: str, typed: str, draft: Draft, is_name: bool) -> list[str]:
    parsed = hydra_parse(key, typed)
    value = parsed.value()
    match value:
        case Glob() if key == "recipe":
            return value.filter(list(draft.presets.locations.options(key)))
        case Glob() if draft.is_group(key):
            return value.filter(draft.presets.options(key.partition("@")[0]))
        case Glob():
            raise Refused(f"glob() picks presets, and {key} has none. List its values with commas.")
        case IntervalSweep():
            raise Refused(f"{key}={typed} has no steps to run. Use range(start,stop,step), or hydra/sweeper=optuna.")
        case RangeSweep(step=0):
            raise Refused(f"{key}={typed} has a step of 0. Give another.")
        case RangeSweep():
            numbers = list(islice(value.range(), MAX_POINTS + 1))
            if len(numbers) > MAX_POINTS:
                raise Refused(f"{key}={typed} has more than the limit of {MAX_POINTS:,} points. Take larger steps.")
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
