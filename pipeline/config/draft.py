"""Puts the layers in order: conf/, recipes, the command line. Nothing is resolved or checked yet."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from pipeline.config import COMMAND_LINE, citable
from pipeline.config.interpolation import SharedTree, escaped, templates
from pipeline.config.keys import KEYS, SECTIONS, flatten, is_ours, setting_of, unknown_key
from pipeline.config.layers import Layer, Stack
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.overrides import ROOT_NAME, SEARCH_SPACE, listed_names, quoted, split, typed_value
from pipeline.config.presets import Listing, Presets
from pipeline.config.recipes import Recipe, load_recipes
from pipeline.config.schema import BACKEND_NAMES, GROUPS, TEXT_KEYS
from pipeline.errors import Problems, Refused, set_in
from pipeline.text import timestamped_name


@dataclass(frozen=True)
class Base:
    """Values that take the place of conf/'s defaults."""

    values: Mapping[str, Any]
    stated: Collection[str] = ()
    origin: str = ""


@dataclass(frozen=True)
class Invocation:
    """What the points of one command share: the name of its folder, its time, and what it has read."""

    name: str = field(default_factory=timestamped_name)
    clock: dict[str, Any] = field(default_factory=dict)
    tree: SharedTree = field(default_factory=SharedTree)
    shared: dict[Hashable, Any] = field(default_factory=dict)  # for `Config.once`
    _read: dict[Hashable, Presets] = field(default_factory=dict)

    def presets(self, config_dirs: Sequence[str], root: str | None, searchpath: tuple[str, ...]) -> Presets:
        if (key := (tuple(config_dirs), root, searchpath)) not in self._read:
            locations = Locations(config_dirs)
            # The user's presets are never kept for longer: they may include any file, or read the environment.
            if locations.conf == [packaged := PACKAGED / "conf"] and not (root or searchpath):
                contents = frozenset((file, file.read_bytes()) for file in packaged.rglob("*.yaml"))
                self._read[key] = _packaged_presets(contents, tuple(locations.recipes))
            else:
                self._read[key] = Presets(locations, root, searchpath)
        return self._read[key]


@lru_cache(maxsize=8)
def _packaged_presets(*_: Hashable) -> Presets:
    return Presets(Locations(), None, ())


@dataclass(frozen=True)
class _Pick:
    name: str | None  # None for `~group`
    origin: str
    layer: Layer


class Draft:
    def __init__(
        self,
        arguments: Sequence[str],
        config_dirs: Sequence[str],
        base: Base | None,
        invocation: Invocation,
        problems: Problems,
        known: Mapping[str, Any] | None = None,
    ) -> None:
        """A preset's name, or a whole section, may be an interpolation. `known` has an earlier draft's."""
        self.arguments, self.invocation, self._problems, self._known = arguments, invocation, problems, known
        self.pending: list[str] = []
        self.typed: dict[str, str | None] = {}
        self._prefixes: dict[str, str] = {}
        self._replaced: dict[str, str | None] = {}
        for argument in arguments:
            with problems.gather():
                self._take(argument)
        searchpath = tuple(word for word in arguments if word.lstrip("+").startswith("hydra.searchpath="))[-1:]
        self.presets = invocation.presets(config_dirs, self.typed.pop(ROOT_NAME, None), searchpath)
        self.notes = list(self._typed_twice())

        self.recipes: list[Recipe] = []
        if names := self.typed.get("recipe"):
            with problems.gather():
                above = [key for key, value in self.typed.items() if value is not None or key not in GROUPS]
                self.recipes = list(
                    map(self._with_picks, load_recipes(listed_names(names), above, self.presets.locations))
                )
        self.picks: list[str] = []  # for Hydra
        self.listing = Listing()
        self.stack = Stack()
        for layer in self._layers(base):
            self.stack.apply(self._with_sections(layer))

    def _take(self, argument: str) -> None:
        key, value = split(argument)
        self._replaced[key] = self.typed.get(key)
        self.typed[key], self._prefixes[key] = value, "+" * argument.startswith("+")

    def _typed_twice(self) -> Iterator[str]:
        for key, earlier in self._replaced.items():
            last = self.typed.get(key)
            if earlier and last and last != earlier and (key == "recipe" or self.presets.is_own_group(key)):
                both = ",".join([*listed_names(earlier), *listed_names(last)])
                yield f"{key}={last} replaces {key}={earlier}. To layer them, try {key}=[{both}]."

    def _with_picks(self, recipe: Recipe) -> Recipe:
        """`experiment: fast` picks a preset, as `parallel: tp2` does."""
        values = recipe.layer.values
        picks = {key: name for key, name in values.items() if isinstance(name, str) and self.is_group(key)}
        sweep = {key: axis for key, axis in recipe.sweep.items() if key not in self.typed}
        return Recipe(_only(recipe.layer, lambda key: key not in picks), recipe.presets | picks, sweep)

    @property
    def search_space(self) -> dict[str, Any]:
        prefix, stated = f"{SEARCH_SPACE}.", flatten({"hydra": self.stack.values.get("hydra")})
        return {key.removeprefix(prefix): value for key, value in stated.items() if key.startswith(prefix)}

    def is_group(self, key: str) -> bool:
        group = key.partition("@")[0]
        return key not in KEYS and (
            group in (*GROUPS, "hydra") or group.startswith("hydra/") or self.presets.is_own_group(group)
        )

    def is_own(self, name: str) -> bool:
        """Whether a top-level key that is not ours is meant: anything else is a likely typing mistake."""
        return name not in SECTIONS and (name in ("vars", "hydra", *self.listing.packages) or self.is_group(name))

    def check_key(self, key: str, where: str = "") -> None:
        name = key.partition(".")[0]
        if not (setting_of(key) in KEYS or key == "recipe" or self.is_group(key) or self.is_own(name)):
            raise Refused(unknown_key(key, where))

    def _layers(self, base: Base | None) -> Iterator[Layer]:
        picks = {g: _Pick(name, str(r.layer.origin), r.layer) for r in self.recipes for g, name in r.presets.items()}
        for key, name in self.typed.items():
            if self.is_group(key) and (name is not None or key not in GROUPS):
                picks[key] = _Pick(name, COMMAND_LINE, Layer({}, "typed", COMMAND_LINE))
        direct: list[Layer] = []
        for group, pick in picks.items():
            with self._problems.gather():
                direct += self._pick(group, pick)
        if picks or not base:
            with self._problems.gather():
                self.listing = self.presets.listing(self.picks)
                self.notes += self.presets.root.notes
        wanted = {*self.listing.changed, *picks}
        gives_source = any(layer.values.keys() == {"model.source"} for layer in direct)

        def counts(key: str) -> bool:
            section = key.partition(".")[0]
            return not (gives_source and section == "model") and (not base or section in wanted)

        files = [layer if layer.kind == "experiment" else _only(layer, counts) for layer in self.listing.layers]
        if base:
            yield from _recorded(base, wanted)
        yield from files
        yield from self._again(files, picks)
        yield from direct
        yield from (recipe.layer for recipe in self.recipes)
        yield (typed := Layer(dict(self._typed_values()), "typed", COMMAND_LINE))
        if base and not any(templates([typed.values, *(layer.values for layer in files if layer.origin)])):
            own = [key for key in typed.values if not is_ours(key) and not key.startswith("hydra")]
            self.notes += [f"{key} has no effect: a record holds its settings already resolved." for key in own]

    def _pick(self, group: str, pick: _Pick) -> Iterator[Layer]:
        """Adds it to Hydra's overrides, or gives what it stands for where no preset has that name."""
        name = pick.name
        is_source = group == "model" and "/" in (name or "")
        if name and "${" in name and pick.origin != COMMAND_LINE and not is_source:
            if (name := self._resolved(name)) is None:
                return
            is_source, name = group == "model" and isinstance(name, str) and "/" in name, escaped(name)
        if str(name).lower() == "false" and "off" in self.presets.options(group):  # as YAML reads `off`
            name = "off"
        if isinstance(name, Mapping):
            yield replace(pick.layer, values=flatten(name, f"{group}."))
        elif name is None or (name == "null" and group not in GROUPS):
            self.picks += [f"~{group}"] * self.presets.lists(group, self.picks)
        elif is_source:
            self.picks += ["~model"] * (self.presets.root.choices.get("model") == "???")
            yield replace(pick.layer, values={"model.source": escaped(name) if pick.origin == COMMAND_LINE else name})
        elif group == "backend" and name in BACKEND_NAMES and name not in self.presets.options(group):
            yield replace(pick.layer, values={"backend.name": name})
        else:
            names = [str(name)] if group in GROUPS else listed_names(name)
            for each in names:
                self.presets.check(group.partition("@")[0], each, set_in(citable(pick.origin)))
            value = quoted(names[0]) if names == [str(name)] else f"[{','.join(map(quoted, names))}]"
            listed = group in GROUPS or self.presets.lists(group, self.picks)
            self.picks.append(f"{'+' * (not listed)}{group}={value}")

    def _again(self, files: Sequence[Layer], picks: Collection[str]) -> Iterator[Layer]:
        """In stock Hydra, an experiment's `parallel.tp` would beat `parallel=tp4` on the command line."""
        contested = {key for layer in files if layer.kind == "experiment" for key in (*layer.values, *layer.clears)}
        for layer in files:
            if layer.group in picks and layer.group in GROUPS:
                unlisted = layer.group in self.presets.root.lacking
                said = {key: value for key, value in layer.values.items() if value not in (None, "auto")}
                yield replace(layer, values={key: value for key, value in said.items() if unlisted or key in contested})

    def _typed_values(self) -> Iterator[tuple[str, Any]]:
        for key, typed in self.typed.items():
            with self._problems.gather():
                self.check_key(key)
                if key != "recipe" and not self.is_group(key):
                    self._check_exists(key)
                    yield key, typed_value(key, typed)

    def _check_exists(self, key: str) -> None:
        """As in Hydra, a new key in a group of the user's own needs a +."""
        name = key.partition(".")[0]
        if name not in (*SECTIONS, *KEYS, "vars", "hydra") and not self._prefixes[key] and self.listing.layers:
            there = flatten({name: self.stack.values.get(name) or {}})
            if not any(f"{each}.".startswith(f"{key}.") for each in there):
                raise Refused(
                    f"There is no {key}; {name} has {', '.join(there) or 'nothing'}. To add it, try +{key}=..."
                )

    def _with_sections(self, layer: Layer) -> Layer:
        values = dict(layer.values)
        for key, value in layer.values.items():
            if key in SECTIONS and isinstance(value, str) and "${" in value:
                found = self._resolved(values.pop(key))
                values = ({} if found is None else flatten({key: escaped(found)})) | values
        return replace(layer, values=values)

    def _resolved(self, template: str) -> Any:
        if self._known is None:
            self.pending.append(template)
        return (self._known or {}).get(template)


def _only(layer: Layer, wanted: Callable[[str], bool]) -> Layer:
    return replace(layer, values={key: value for key, value in layer.values.items() if wanted(key)})


def _recorded(base: Base, picked: Collection[str]) -> Iterator[Layer]:
    """A preset replaces its whole group."""
    kept = {key: value for key, value in base.values.items() if key.partition(".")[0] not in picked}
    values = {key: value if key in TEXT_KEYS else escaped(value) for key, value in kept.items()}
    yield Layer({key: value for key, value in values.items() if key not in base.stated}, "record")
    yield Layer({key: value for key, value in values.items() if key in base.stated}, "record", base.origin)
