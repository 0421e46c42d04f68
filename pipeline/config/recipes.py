"""Recipes: plain YAML that holds only its differences from the defaults, or from other recipes."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import yaml

from pipeline.config import documents
from pipeline.config.json_schema import is_inline
from pipeline.config.layers import Layer
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused
from pipeline.text import nearest

MAX_RECIPES = 100
Axis = list[str] | str  # its values, or Hydra's syntax for them


@dataclass(frozen=True)
class Recipe:
    layer: Layer
    presets: dict[str, str | None] = field(default_factory=dict)
    sweep: dict[str, Axis] = field(default_factory=dict)

    def under(self, keys: Collection[str]) -> "Recipe":
        """What is left of it once a higher layer has set these keys and picked these groups.

        A preset replaces its whole group, unless it picks a point of the recipe's own sweep.
        """

        def stays(key: str) -> bool:
            group = key.partition(".")[0]
            return group not in GROUPS or group not in keys or group in self.sweep

        values = {key: value for key, value in self.layer.values.items() if stays(key)}
        sweep = {key: axis for key, axis in self.sweep.items() if key not in keys and stays(key)}
        return Recipe(replace(self.layer, values=values), self.presets, sweep)


def locate(name: str, layer: Layer) -> str:
    """A recipe's path is looked for in the working folder, then beside the recipe."""
    if layer.kind != "recipe" or not layer.file or is_inline(name):
        return name
    candidate, packaged = layer.file.parent / name, layer.file.parent == PACKAGED / "recipes"
    return str(candidate) if candidate.exists() and (packaged or not Path(name).exists()) else name


def load_recipes(names: Sequence[str], typed: Collection[str], locations: Locations) -> list[Recipe]:
    """These and the ones that they build on, lowest first, less what a later one or the command line replaces."""
    found = (recipe for name in names for recipe in _load(name, _find(name, locations), locations, ()))
    if len(recipes := list(islice(found, MAX_RECIPES + 1))) > MAX_RECIPES:
        raise Refused(f"recipe={names[-1]} builds on more than the limit of {MAX_RECIPES} recipes. Include each once.")
    kept, above = [], set(typed)
    for recipe in reversed(recipes):
        kept.append(recipe.under(above))
        above |= {*recipe.presets, *recipe.layer.values}
    return kept[::-1]


def _find(name: str, locations: Locations, where: str = "") -> Path:
    known = locations.options("recipe")
    if name in known:
        return known[name]
    if (path := Path(os.path.expanduser(name))).is_file():  # noqa: PTH111 - a Path raises on an unknown ~user
        return path
    if by_file_name := [file for file in known.values() if file.name == name]:
        return by_file_name[0]
    guess = f" Did you mean recipe={match}?" if (match := nearest(name, known)) else ""
    if "," in name:
        guess = f" recipe=[{name}] layers them, and -m runs each."
    raise Refused(f"recipe={name}{where} is neither a file nor one of {', '.join(known)}.{guess}")


def _load(name: str, path: Path, locations: Locations, within: tuple[Path, ...]) -> Iterator[Recipe]:
    file, origin = path.resolve(), f'recipe "{name}"'
    if file in within:
        raise Refused(f"The {origin} builds on itself. Remove it from the defaults of {within[-1].name}.")
    with documents.reading(path, "Recipe") as (_, root):
        found = documents.entries(root)
        bases, presets = documents.defaults_of(found.pop("defaults", None))
        sweep = _sweep({key: found.pop(key) for key in list(found) if key.partition(".")[0] == "sweep"})
        presets |= {key: found.pop(key).value for key in GROUPS if isinstance(found.get(key), yaml.ScalarNode)}
        values = {key: documents.value_of(key, node) for key, node in found.items()}
    for base in bases + ["_self_"] * ("_self_" not in bases):
        if base == "_self_":
            yield Recipe(Layer(values, "recipe", origin, file), presets, sweep)
            continue
        # One that shadows another may build on it.
        beside = [each for end in ("", ".yaml", ".yml") if (each := file.parent / f"{base}{end}").is_file()]
        shadowed = [each for folder in locations.recipes if (each := folder / file.name).is_file() and each != file]
        nearby = shadowed or beside if base == file.stem else beside
        other = nearby[0] if nearby else _find(base, locations, f" (in the defaults of {origin})")
        yield from _load(base, other, locations, (*within, file))


def _sweep(found: dict[str, yaml.Node]) -> dict[str, Axis]:
    axes = {key.removeprefix("sweep."): node for key, node in found.items()}
    if (whole := axes.pop("sweep", None)) and not isinstance(whole, yaml.MappingNode):
        raise ValueError("its sweep is not a mapping. Under `sweep:`, write lines like `dtype: [float32, int8]`")
    return {key: _axis(key, node) for key, node in (documents.entries(whole) | axes).items()}


def _axis(key: str, node: yaml.Node) -> Axis:
    if isinstance(node, yaml.ScalarNode) and node.tag != documents.NULL:
        return str(node.value)
    if isinstance(node, yaml.SequenceNode) and {type(item) for item in node.value} == {yaml.ScalarNode}:
        return [item.value for item in node.value]
    raise ValueError(f"line {node.start_mark.line + 1}: sweep.{key} takes a list of values, each as it would be typed")
