"""Loads the layers of a config in order: conf/, recipes, the command line. No value is resolved or validated yet."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from pipeline.config import COMMAND_LINE, citable_origin
from pipeline.config.interpolation import ReusableTree, escape, has_interpolation
from pipeline.config.keys import KEYS, SECTIONS, flatten, is_pipeline_key, setting_of, unknown_key_problem
from pipeline.config.layers import MISSING, Layer, MergedLayers
from pipeline.config.locations import PACKAGED_DIR, Locations
from pipeline.config.overrides import CONFIG_NAME_KEY, SEARCH_SPACE_KEY, parse_names, parse_value, quote, split_override
from pipeline.config.presets import DefaultsList, Presets
from pipeline.config.recipes import Recipe, load_recipes
from pipeline.config.schema import BACKEND_NAMES, GROUPS, TEXT_KEYS
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.text import timestamped_name


@dataclass(frozen=True)
class BaseSettings:
    """Settings that take the place of the defaults in conf/, such as the settings of a recorded run."""

    values: Mapping[str, Any]
    stated: Collection[str] = ()  # the keys that count as set by the user
    origin: str = ""  # where messages say that those keys were set


@dataclass(frozen=True)
class Invocation:
    """The state that all the configs of one command share, such as the points of a sweep."""

    name: str = field(default_factory=timestamped_name)  # the name of the command's output folder
    clock: dict[str, Any] = field(default_factory=dict)  # OmegaConf's cache of `${now:...}`
    tree: ReusableTree = field(default_factory=ReusableTree)
    shared: dict[Hashable, Any] = field(default_factory=dict)  # the cache of `Config.cached`
    _presets: dict[Hashable, Presets] = field(default_factory=dict)

    def get_presets(self, config_dirs: Sequence[str], root_name: str | None, searchpath: tuple[str, ...]) -> Presets:
        """Returns the presets of these folders, which are read once for the command."""
        key = (tuple(config_dirs), root_name, searchpath)
        if key not in self._presets:
            self._presets[key] = _open_presets(Locations(config_dirs), root_name, searchpath)
        return self._presets[key]


def _open_presets(locations: Locations, root_name: str | None, searchpath: tuple[str, ...]) -> Presets:
    """Returns the presets of these folders. The packaged presets alone are cached across commands."""
    packaged_conf = PACKAGED_DIR / "conf"
    if locations.conf != [packaged_conf] or root_name or searchpath:
        # The user's presets are never cached across commands: they may include any file, or read the environment.
        return Presets(locations, root_name, searchpath)
    contents = frozenset((file, file.read_bytes()) for file in packaged_conf.rglob("*.yaml"))
    return _packaged_presets(contents, tuple(locations.recipes))


@lru_cache(maxsize=8)
def _packaged_presets(*_cache_key: Hashable) -> Presets:
    """Returns the packaged presets. The arguments serve only to tell when the cached result is stale."""
    return Presets(Locations(), None, ())


@dataclass(frozen=True)
class _GroupChoice:
    """The preset that a recipe or the command line picks for a group."""

    name: str | None  # the preset's name, or None for `~group`
    layer: Layer  # the recipe or command line that picked the preset


class ConfigLayers:
    """The presets, recipes and overrides of one config, merged in order into `merged`.

    Faults are added to `problems`, except that an unusable config folder or root config raises Refused. A preset's name
    or a whole section may be an interpolation: a first pass lists those in `unresolved`, and a second pass is given
    their values as `resolved`.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        config_dirs: Sequence[str],
        base: BaseSettings | None,
        invocation: Invocation,
        problems: ProblemCollector,
        resolved: Mapping[str, Any] | None = None,
    ) -> None:
        self.arguments = arguments
        self.invocation = invocation
        self.unresolved: list[str] = []
        self._problems = problems
        self._resolved = resolved

        self.overrides: dict[str, str | None] = {}  # each key's last value on the command line; None for `~key`
        self._previous_overrides: dict[str, str | None] = {}  # the value before that, for a key that was typed twice
        self._has_plus: dict[str, bool] = {}  # whether each key was last typed as `+key`
        for argument in arguments:
            with problems.gather():
                self._add_override(argument)

        searchpaths = tuple(word for word in arguments if word.lstrip("+").startswith("hydra.searchpath="))
        root_name = self.overrides.pop(CONFIG_NAME_KEY, None)
        self.presets = invocation.get_presets(config_dirs, root_name, searchpaths[-1:])
        self.notes = list(self._repeated_override_notes())

        self.recipes: list[Recipe] = []
        with problems.gather():
            self.recipes = self._load_recipes()

        self.group_overrides: list[str] = []  # the overrides that pick presets, in Hydra's syntax
        self.defaults_list = DefaultsList()
        self.merged = MergedLayers()
        self._merge_layers(base)

    @property
    def search_space(self) -> dict[str, Any]:
        """Returns the entries of `hydra.sweeper.params`."""
        prefix = f"{SEARCH_SPACE_KEY}."
        hydra_settings = flatten({"hydra": self.merged.values.get("hydra")})
        return {key.removeprefix(prefix): value for key, value in hydra_settings.items() if key.startswith(prefix)}

    def is_group(self, key: str) -> bool:
        """Returns whether the key names a config group: pipeline's, Hydra's or the user's."""
        if key in KEYS:
            return False
        group = key.partition("@")[0]
        return group in (*GROUPS, "hydra") or group.startswith("hydra/") or self.presets.is_user_group(group)

    def is_user_section(self, name: str) -> bool:
        """Returns whether a top-level key is `vars`, `hydra`, a group, or filled by one of the user's own groups.

        The schema's own sections do not count. Any other key outside the schema is likely a typo.
        """
        if name in SECTIONS:
            return False
        return name in ("vars", "hydra", *self.defaults_list.user_sections) or self.is_group(name)

    def check_key(self, key: str, origin: str | None = None) -> None:
        """Raises Refused unless the key is a setting, a group, `recipe`, or in a section of the user's own."""
        if setting_of(key) in KEYS or key == "recipe" or self.is_group(key):
            return
        if not self.is_user_section(key.partition(".")[0]):
            raise Refused(unknown_key_problem(key, origin))

    def _add_override(self, argument: str) -> None:
        """Records one word of the command line. Raises Refused if the word is not an override."""
        key, value = split_override(argument)
        self._previous_overrides[key] = self.overrides.get(key)
        self.overrides[key] = value
        self._has_plus[key] = argument.startswith("+")

    def _repeated_override_notes(self) -> Iterator[str]:
        """Yields a note for each recipe or user's group that was typed twice, since only the last value counts."""
        for key, previous in self._previous_overrides.items():
            last = self.overrides.get(key)
            if previous and last and last != previous and (key == "recipe" or self.presets.is_user_group(key)):
                both = ",".join([*parse_names(previous), *parse_names(last)])
                yield f"{key}={last} replaces {key}={previous}. To layer them, try {key}=[{both}]."

    def _load_recipes(self) -> list[Recipe]:
        """Returns the recipes that `recipe=` names, from the lowest priority to the highest."""
        names = self.overrides.get("recipe")
        if not names:
            return []
        overridden = [key for key, value in self.overrides.items() if value is not None or key not in GROUPS]
        recipes = load_recipes(parse_names(names), overridden, self.presets.locations)
        return [self._with_group_choices(recipe) for recipe in recipes]

    def _with_group_choices(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with `experiment: fast` read as picking a preset, as `parallel: tp2` is.

        Also drops from the recipe's sweep any key that the command line sets.
        """
        values = recipe.layer.values
        choices = {key: name for key, name in values.items() if isinstance(name, str) and self.is_group(key)}
        sweep = {key: axis for key, axis in recipe.sweep.items() if key not in self.overrides}
        return Recipe(recipe.layer.filtered(lambda key: key not in choices), recipe.presets | choices, sweep)

    def _merge_layers(self, base: BaseSettings | None) -> None:
        """Merges all the layers, from the lowest priority to the highest."""
        choices = self._group_choices()
        direct_layers: list[Layer] = []
        for group, choice in choices.items():
            with self._problems.gather():
                if layer := self._apply_choice(group, choice):
                    direct_layers.append(layer)

        if choices or not base:  # a base needs conf/ only for the presets that are picked
            with self._problems.gather():
                self.defaults_list = self.presets.get_defaults_list(self.group_overrides)
                self.notes += self.presets.root.notes

        picked_groups = {*self.defaults_list.overridden_groups, *choices}
        preset_layers = self._preset_layers(direct_layers, only_groups=picked_groups if base else None)
        if base:
            self._merge(*_base_layers(base, picked_groups))
        self._merge(*preset_layers)
        self._merge(*self._reassert_picked_presets(preset_layers, choices))
        self._merge(*direct_layers)
        self._merge(*(recipe.layer for recipe in self.recipes))

        command_line = self._command_line_layer()  # made last, since it checks its keys against the lower layers
        self._merge(command_line)
        if base:
            self.notes += _unused_override_notes(command_line, preset_layers)

    def _merge(self, *layers: Layer) -> None:
        """Merges the layers, in order, over the values so far."""
        for layer in layers:
            self.merged.apply(self._expand_interpolated_sections(layer))

    def _group_choices(self) -> dict[str, _GroupChoice]:
        """Returns the preset that is picked for each group. The command line beats the recipes."""
        choices = {}
        for recipe in self.recipes:
            for group, name in recipe.presets.items():
                choices[group] = _GroupChoice(name, recipe.layer)
        for key, name in self.overrides.items():
            if self.is_group(key) and (name is not None or key not in GROUPS):
                choices[key] = _GroupChoice(name, Layer({}, "command_line", COMMAND_LINE))
        return choices

    def _apply_choice(self, group: str, choice: _GroupChoice) -> Layer | None:
        """Adds a choice of presets to `group_overrides`, and returns None. Raises Refused if a preset is unknown.

        A choice that gives values, such as `model=org/name`, is returned as a Layer instead. An interpolated name that
        is not resolved yet is skipped.
        """
        name: Any = choice.name
        from_command_line = choice.layer.origin == COMMAND_LINE
        if name and "${" in name and not from_command_line and not _is_model_source(group, name):
            name = self._resolve(name)
            if name is None:
                return None
            name = escape(name)
        if str(name).lower() == "false" and "off" in self.presets.options(group):  # YAML reads `off` as false
            name = "off"

        if isinstance(name, Mapping):
            return replace(choice.layer, values=flatten(name, f"{group}."))
        if _is_model_source(group, name):
            if self.presets.root.choices.get("model") == MISSING:
                self.group_overrides.append("~model")
            return replace(choice.layer, values={"model.source": escape(name) if from_command_line else name})
        if group == "backend" and name in BACKEND_NAMES and name not in self.presets.options(group):
            return replace(choice.layer, values={"backend.name": name})
        self._add_group_override(group, name, citable_origin(choice.layer.origin))
        return None

    def _add_group_override(self, group: str, name: Any, origin: str | None) -> None:
        """Adds the override with which Hydra picks a group's presets, or removes the group if `name` is null."""
        if name is None or (name == "null" and group not in GROUPS):
            if self.presets.is_in_defaults_list(group, self.group_overrides):
                self.group_overrides.append(f"~{group}")
            return

        names = [str(name)] if group in GROUPS else parse_names(name)
        for preset in names:
            self.presets.check_preset(group.partition("@")[0], preset, origin)

        value = ",".join(map(quote, names))
        if names != [str(name)]:
            value = f"[{value}]"
        is_listed = group in GROUPS or self.presets.is_in_defaults_list(group, self.group_overrides)
        prefix = "" if is_listed else "+"
        self.group_overrides.append(f"{prefix}{group}={value}")

    def _preset_layers(self, direct_layers: Sequence[Layer], only_groups: Collection[str] | None) -> list[Layer]:
        """Returns the layers of the defaults list, with only the sections in `only_groups` unless that is None.

        If `model=SOURCE` was given, the `model` section is dropped too. An experiment's layer is always left whole.
        """
        has_model_source = any(layer.values.keys() == {"model.source"} for layer in direct_layers)

        def applies(key: str) -> bool:
            section = key.partition(".")[0]
            if has_model_source and section == "model":
                return False
            return only_groups is None or section in only_groups

        return [layer if layer.kind == "experiment" else layer.filtered(applies) for layer in self.defaults_list.layers]

    def _reassert_picked_presets(self, layers: Sequence[Layer], picked_groups: Collection[str]) -> Iterator[Layer]:
        """Yields each picked preset again, with the values that an experiment or the root config would override.

        In stock Hydra, an experiment's `parallel.tp` would beat `parallel=tp4` on the command line. Values that are
        null or `auto` are not repeated.
        """
        experiments = [layer for layer in layers if layer.kind == "experiment"]
        contested = {key for layer in experiments for key in (*layer.values, *layer.cleared_keys)}
        for layer in layers:
            if layer.group not in picked_groups or layer.group not in GROUPS:
                continue
            values = {key: value for key, value in layer.values.items() if value not in (None, "auto")}
            if layer.group not in self.presets.root.missing_groups:
                values = {key: value for key, value in values.items() if key in contested}
            yield replace(layer, values=values)

    def _command_line_layer(self) -> Layer:
        """Returns the layer of the overrides that set values, and adds a problem for each unknown key."""
        values = {}
        for key, text in self.overrides.items():
            with self._problems.gather():
                self.check_key(key)
                if key != "recipe" and not self.is_group(key):
                    self._check_user_key_exists(key)
                    values[key] = parse_value(key, text)
        return Layer(values, "command_line", COMMAND_LINE)

    def _check_user_key_exists(self, key: str) -> None:
        """Raises Refused for a new key in a group of the user's own, unless it has a +, as Hydra does."""
        section = key.partition(".")[0]
        if section in (*SECTIONS, *KEYS, "vars", "hydra") or self._has_plus[key] or not self.defaults_list.layers:
            return
        existing = flatten({section: self.merged.values.get(section) or {}})
        if not any(f"{existing_key}.".startswith(f"{key}.") for existing_key in existing):
            cause = f"does not exist: {section} has {', '.join(existing) or 'no keys'}"
            raise Refused(Problem(cause, advice=f"To add the key, write +{key}=VALUE", subject=key))

    def _expand_interpolated_sections(self, layer: Layer) -> Layer:
        """Returns the layer with a whole section such as `generation: ${vars.sampling}` replaced by its keys."""
        values = dict(layer.values)
        for key, value in layer.values.items():
            if key in SECTIONS and isinstance(value, str) and "${" in value:
                section = self._resolve(values.pop(key))
                if section is not None:
                    values = flatten({key: escape(section)}) | values
        return replace(layer, values=values)

    def _resolve(self, interpolation: str) -> Any:
        """Returns an interpolation's value. The first pass only notes the interpolation, and returns None."""
        if self._resolved is None:
            self.unresolved.append(interpolation)
            return None
        return self._resolved.get(interpolation)


def _is_model_source(group: str, name: Any) -> bool:
    """Returns whether `group=name` gives a hub id or a folder, and not a preset."""
    return group == "model" and isinstance(name, str) and "/" in name


def _base_layers(base: BaseSettings, picked_groups: Collection[str]) -> list[Layer]:
    """Returns two layers: the base's values that the user did not state, then those that the user did.

    A group for which a preset was picked is left out, since a preset replaces its whole group.
    """
    defaults: dict[str, Any] = {}
    stated: dict[str, Any] = {}
    for key, value in base.values.items():
        if key.partition(".")[0] not in picked_groups:
            destination = stated if key in base.stated else defaults
            destination[key] = value if key in TEXT_KEYS else escape(value)
    return [Layer(defaults, "record"), Layer(stated, "record", base.origin)]


def _unused_override_notes(command_line: Layer, preset_layers: Sequence[Layer]) -> list[str]:
    """Returns a note for each override of the user's own, such as `vars.x`, that has no effect over a record.

    Returns no notes if an override or a picked preset has an interpolation, which might read such a value.
    """
    picked_values = [layer.values for layer in preset_layers if layer.origin]
    if has_interpolation([command_line.values, *picked_values]):
        return []
    unused = [key for key in command_line.values if not is_pipeline_key(key) and not key.startswith("hydra")]
    return [f"{key} has no effect: a record holds its settings already resolved." for key in unused]
