"""Loads recipes: plain YAML files that hold only their differences from the defaults, or from other recipes."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import yaml

from pipeline.config import documents
from pipeline.config.json_schema import is_inline
from pipeline.config.layers import Layer
from pipeline.config.locations import PACKAGED_DIR, Locations
from pipeline.config.schema import GROUPS, PRICE_KEY
from pipeline.errors import Problem, Refused, closest_match

MAX_RECIPES = 100
SweepAxis = list[str] | str  # the values of a swept key, or Hydra's syntax for them


@dataclass(frozen=True)
class Recipe:
    """One recipe file: its values, the preset that it picks for each group, and the keys that it sweeps."""

    layer: Layer
    presets: dict[str, str | None] = field(default_factory=dict)
    sweep: dict[str, SweepAxis] = field(default_factory=dict)

    def without_overridden(self, overridden: Collection[str]) -> "Recipe":
        """Returns the recipe without the values and sweep axes that a higher layer's keys and groups replace.

        Picking a preset drops the recipe's values for that whole group, unless the recipe sweeps the group. Setting a
        single key drops only its axis. A mapping of prices is kept, since it is for whichever GPU is picked.
        """

        def survives(key: str) -> bool:
            group = key.partition(".")[0]
            return group not in GROUPS or group not in overridden or group in self.sweep

        def names_prices(key: str) -> bool:
            is_mapping = key == PRICE_KEY and isinstance(self.layer.values[key], dict)
            return is_mapping or key.startswith(f"{PRICE_KEY}.")

        layer = self.layer.filtered(lambda key: survives(key) or names_prices(key))
        sweep = {key: axis for key, axis in self.sweep.items() if key not in overridden and survives(key)}
        return Recipe(layer, self.presets, sweep)


def resolve_recipe_path(path: str, layer: Layer) -> str:
    """Returns where a path that a recipe gives is found: in the working folder, or else beside the recipe.

    A packaged recipe looks beside itself first. A path from any other kind of layer is returned unchanged.
    """
    if layer.kind != "recipe" or not layer.file or is_inline(path):
        return path
    beside_recipe = layer.file.parent / path
    is_packaged = layer.file.parent == PACKAGED_DIR / "recipes"
    if beside_recipe.exists() and (is_packaged or not Path(path).exists()):
        return str(beside_recipe)
    return path


def resolve_recipe_function(name: str, layer: Layer) -> str:
    """Returns `FILE.py:FUNCTION` with its file found as by `resolve_recipe_path`. Any other name is unchanged."""
    file, _, function = name.rpartition(":")
    if not file:
        return name
    return f"{resolve_recipe_path(file, layer)}:{function}"


def load_recipes(names: Sequence[str], overridden: Collection[str], locations: Locations) -> list[Recipe]:
    """Returns the named recipes and the recipes that they build on, from the lowest priority to the highest.

    Each is stripped of what a later recipe, or the keys in `overridden`, replace.
    """
    loaded = (recipe for name in names for recipe in _load_recipe(name, _find_recipe(name, locations), locations))
    recipes = list(islice(loaded, MAX_RECIPES + 1))
    if len(recipes) > MAX_RECIPES:
        cause = f"builds on more than the limit of {MAX_RECIPES} recipes"
        raise Refused(Problem(cause, advice="Include each once", key="recipe", value=names[-1], limit=MAX_RECIPES))

    highest_first = []
    set_above = set(overridden)
    for recipe in reversed(recipes):
        highest_first.append(recipe.without_overridden(set_above))
        set_above |= {*recipe.presets, *recipe.layer.values}
    return highest_first[::-1]


def _find_recipe(name: str, locations: Locations, origin: str | None = None) -> Path:
    """Returns the file of a recipe, given its name, its path or its file name. Raises Refused if there is none."""
    known = locations.options("recipe")
    if name in known:
        return known[name]
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown ~user
    if path.is_file():
        return path
    for file in known.values():
        if file.name == name:
            return file

    cause = f"is neither a file nor one of {', '.join(known)}"
    problem = Problem(cause, key="recipe", value=name, origin=origin)
    if "," in name:
        raise Refused(problem._replace(advice=f"recipe=[{name}] layers them, and -m runs each"))
    if match := closest_match(name, known):
        raise Refused(problem._replace(fixes=[{"recipe": match}]))
    raise Refused(problem._replace(advice="Check the name or the path"))


def _load_recipe(name: str, path: Path, locations: Locations, included_by: tuple[Path, ...] = ()) -> Iterator[Recipe]:
    """Yields a recipe and the recipes that it builds on, in the order of its defaults list.

    `included_by` is the chain of files that led here. Raises Refused if the recipe is already in that chain.
    """
    file = path.resolve()
    origin = f'recipe "{name}"'
    if file in included_by:
        advice = f"Remove it from the defaults of {included_by[-1].name}"
        raise Refused(Problem("builds on itself", advice=advice, key="recipe", value=name))

    recipe, defaults = _read_recipe(path, origin)
    if "_self_" not in defaults:
        defaults.append("_self_")
    for base in defaults:
        if base == "_self_":
            yield recipe
        else:
            base_file = _find_nearby(base, file, locations) or _find_recipe(base, locations, origin)
            yield from _load_recipe(base, base_file, locations, (*included_by, file))


def _read_recipe(path: Path, origin: str) -> tuple[Recipe, list[str]]:
    """Returns the recipe in one file, and the names of the recipes in its defaults list."""
    with documents.open_yaml(path, "Recipe") as (_, root):
        nodes = documents.nodes_by_key(root)
        defaults, presets = documents.read_defaults_list(nodes.pop("defaults", None))

        sweep_keys = [key for key in nodes if key.partition(".")[0] == "sweep"]
        sweep = _read_sweep({key: nodes.pop(key) for key in sweep_keys})

        for group in GROUPS:
            if isinstance(nodes.get(group), yaml.ScalarNode):
                presets[group] = nodes.pop(group).value
        values = {key: documents.read_value(key, node) for key, node in nodes.items()}
    return Recipe(Layer(values, "recipe", origin, file=path.resolve()), presets, sweep), defaults


def _find_nearby(name: str, including_file: Path, locations: Locations) -> Path | None:
    """Returns the file beside a recipe that its defaults list names, or None if there is no such file.

    A recipe that lists its own name means the recipe that it shadows in another folder.
    """
    candidates = [including_file.parent / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml")]
    if name == including_file.stem:
        same_name = [folder / including_file.name for folder in locations.recipes]
        candidates = [file for file in same_name if file != including_file] + candidates
    return next((file for file in candidates if file.is_file()), None)


def _read_sweep(nodes: dict[str, yaml.Node]) -> dict[str, SweepAxis]:
    """Returns a recipe's sweep, from its `sweep` mapping and its `sweep.KEY` entries."""
    axes = {key.removeprefix("sweep."): node for key, node in nodes.items()}
    mapping = axes.pop("sweep", None)
    if mapping and not isinstance(mapping, yaml.MappingNode):
        raise ValueError("its sweep is not a mapping. Under `sweep:`, write lines like `dtype: [float32, int8]`")
    return {key: _read_axis(key, node) for key, node in (documents.nodes_by_key(mapping) | axes).items()}


def _read_axis(key: str, node: yaml.Node) -> SweepAxis:
    """Returns the values that a recipe sweeps one key over."""
    if isinstance(node, yaml.ScalarNode) and node.tag != documents.NULL_TAG:
        return str(node.value)
    if isinstance(node, yaml.SequenceNode) and {type(item) for item in node.value} == {yaml.ScalarNode}:
        return [item.value for item in node.value]
    raise ValueError(f"line {node.start_mark.line + 1}: sweep.{key} takes a list of values, each as it would be typed")
