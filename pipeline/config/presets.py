"""The root config and its presets. Hydra finds the files and orders them, and each file then becomes a Layer."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import documents, synonyms
from pipeline.config.keys import SECTIONS
from pipeline.config.layers import Layer
from pipeline.config.locations import PACKAGED_DIR, Locations
from pipeline.config.overrides import needs_multirun_problem
from pipeline.config.roots import RootConfig, find_root_config
from pipeline.config.schema import GROUPS
from pipeline.errors import Problem, Refused, closest_match
from pipeline.text import short_path

_PLUGIN_PACKAGES = {
    "joblib": "hydra-joblib-launcher",
    "submitit": "hydra-submitit-launcher",
    "optuna": "hydra-optuna-sweeper",
}
_MIN_SUBSTRING_LEN = 4  # a name this long may match anywhere in a preset's name, as 4090 does in rtx4090


class _DefaultsOnlySource(FileConfigSource):
    """A folder of configs that shows Hydra only each file's defaults list and search path.

    OmegaConf would misread text values, and would expand any alias, however large.
    """

    def __init__(self, provider: str, path: str, root: RootConfig) -> None:
        super().__init__(provider, path)
        self._root = root

    def file(self, config_path: str) -> Path:
        """Returns the path that a config would have in this folder."""
        return Path(self.path, self._normalize_file_name(config_path))

    def is_config(self, config_path: str) -> bool:
        """Returns whether the folder has this config. Another program's root config does not count."""
        return super().is_config(config_path) and self.file(config_path) not in self._root.skipped_files

    def load_config(self, config_path: str) -> ConfigResult:
        """Returns a file's header, defaults list and `hydra.searchpath`, which steer Hydra's composition.

        The root config's defaults list gains a null entry for each of pipeline's groups that it leaves out.
        """
        file = self.file(config_path)
        with documents.open_yaml(file, "Config") as (text, node):
            nodes = documents.nodes_by_key(node)
            content = {key: documents.read_value(key, nodes[key]) for key in nodes.keys() & {"defaults", "hydra"}}
            header = self._get_header_dict(text)

        hydra_settings = content.pop("hydra", None)
        if isinstance(hydra_settings, dict) and "searchpath" in hydra_settings:
            content["hydra"] = {"searchpath": hydra_settings["searchpath"]}
        if file == self._root.file and self._root.missing_groups:  # listed as null, so that they can be picked
            placeholders = [{group: None} for group in self._root.missing_groups]
            content["defaults"] = [*placeholders, *(content.get("defaults") or ())]
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)


class _PresetRepository(ConfigRepository):
    """Hydra's repository, with each folder read through _DefaultsOnlySource."""

    def __init__(self, search_path: ConfigSearchPath, root: RootConfig) -> None:
        self._root = root
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        """Wraps the folders, and moves the packaged presets behind all of the user's."""
        super().initialize_sources(config_search_path)
        sources = [
            _DefaultsOnlySource(source.provider, source.path, self._root) if source.scheme() == "file" else source
            for source in self.sources
        ]
        # Hydra puts hydra.searchpath last, where the packaged presets would shadow the user's.
        self.sources = sorted(sources, key=lambda source: (source.provider == "schema", source.provider == "pipeline"))


@dataclass(frozen=True)
class DefaultsList:
    """Hydra's final defaults list, with each file read as a Layer."""

    layers: list[Layer] = field(default_factory=list)  # a layer for each file, in Hydra's order
    overridden_groups: Collection[str] = ()  # the groups whose preset an override picked or added
    user_sections: Collection[str] = ()  # the top-level keys that the user's own groups fill
    choices: Mapping[str, str | None] = field(default_factory=dict)  # the preset of each group


class Presets:
    """The config files in a set of folders. Each file is read once, and each defaults list is computed once.

    `root` is the root config, or the name of one. `searchpath` holds the `hydra.searchpath` override, if any.
    """

    def __init__(self, locations: Locations, root: RootConfig | str | None, searchpath: Sequence[str]) -> None:
        self.locations = locations
        self.searchpath = list(searchpath)
        self.options = cache(self._list_presets)  # options(group) returns the names of the group's presets
        self._root = root
        self._read_cached = cache(self._read_config)
        self._defaults_lists: dict[tuple[str, ...], DefaultsList] = {}
        self._hydra_configs: dict[tuple[str, ...], DictConfig] = {}

    @cached_property
    def root(self) -> RootConfig:
        """Returns the root config, which is looked up on first use if only its name was given."""
        if isinstance(self._root, RootConfig):
            return self._root
        return find_root_config(self.locations, self._root, self._inspect_root)

    def _inspect_root(self, root: RootConfig) -> tuple[list[str], Mapping[str, str | None]]:
        """Returns the keys that a candidate root config sets, and the preset that it picks for each group."""
        presets = Presets(self.locations, root, self.searchpath)
        defaults_list = presets._compute_defaults_list([], skip_missing=True)
        return [key for layer in defaults_list.layers for key in layer.values], defaults_list.choices

    @cached_property
    def loader(self) -> ConfigLoaderImpl:
        """Returns a Hydra config loader that searches these folders."""
        # The public hydra.compose() keeps its search path in a global, and would clash with a caller's own Hydra.
        # tests/config/test_presets.py checks that these private classes give the same results.
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        for folder in self.locations.conf:
            provider = "pipeline" if folder == PACKAGED_DIR / "conf" else "user"
            search_path.append(provider, f"file://{folder}")
        for plugin in Plugins.instance().discover(SearchPathPlugin):
            plugin().manipulate_search_path(search_path)  # type: ignore[attr-defined]
        search_path.append("schema", "structured://")

        loader = ConfigLoaderImpl(search_path)
        loader.repository = _PresetRepository(search_path, self.root)
        return loader

    @cached_property
    def _repository(self) -> IConfigRepository:
        """Returns the loader's caching repository. Raises Refused if `hydra.searchpath` names a missing folder."""
        with self.refuse_hydra_errors():
            _, repository = self.loader._parse_overrides_and_create_caching_repo(self.root.name, self.searchpath)
        for source in repository.get_sources():
            if source.provider.startswith("hydra.searchpath") and not source.available():
                cause = f"has {source.full_path()}, which does not exist"
                raise Refused(Problem(cause, advice="Check the path", subject="hydra.searchpath"))
        return repository

    def _list_presets(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def is_user_group(self, name: str) -> bool:
        """Returns whether `name` is a folder of presets that the user added."""
        if not re.fullmatch(r"[\w-]+(/[\w-]+)*", name) or name.partition("/")[0] in (*GROUPS, "hydra", "recipes"):
            return False
        return self._repository.group_exists(name)

    def check_preset(self, group: str, name: str, origin: str | None) -> None:
        """Raises Refused if the group has no preset of this name. The fixes are the presets that may be meant."""
        known = self.options(group)
        if name in known or ("/" in name and self._repository.config_exists(f"{group}/{name}")):
            return
        if "," in name:
            raise Refused(needs_multirun_problem(group, name, origin))

        fixes = [{group: match} for match in _suggest_presets(group, name.lower(), known)]
        advice = _advice_without_preset(group, name)
        if group == "dtype" and any(scheme in name.lower() for scheme in ("fp4", "awq", "gptq")):
            fixes = []
            advice = "AWQ, GPTQ and FP4 are not made here: give a model that is published so, and no dtype"
        if not (fixes or advice):
            advice = f"Pick one of them, or add conf/{group}/{name}.yaml"
        cause = f"is not a preset. There are {', '.join(known) or 'none'}"
        raise Refused(Problem(cause, fixes, advice, key=group, value=name, origin=origin))

    def is_in_defaults_list(self, group: str, group_overrides: Sequence[str]) -> bool:
        """Returns whether the group is in the defaults list after these overrides. If not, adding it takes a +."""
        return group in self._compute_defaults_list(group_overrides, skip_missing=True).choices

    def get_defaults_list(self, group_overrides: Sequence[str]) -> DefaultsList:
        """Returns the defaults list after overrides such as `parallel=tp2`."""
        key = tuple(group_overrides)
        if key not in self._defaults_lists:
            self._defaults_lists[key] = self._compute_defaults_list(group_overrides, skip_missing=False)
        return self._defaults_lists[key]

    def _compute_defaults_list(self, group_overrides: Sequence[str], *, skip_missing: bool) -> DefaultsList:
        """Returns the defaults list after the overrides. `skip_missing` passes over groups that are still `???`."""
        with self.refuse_hydra_errors():
            # This is Hydra's `compute_defaults_list`, but on one repository, which reads each file once.
            parsed = OverridesParser.create().parse_overrides([*self.searchpath, *group_overrides])
            result = create_defaults_list(
                self._repository, self.root.name, parsed, prepend_hydra=True, skip_missing=skip_missing
            )

        choices = result.overrides.known_choices
        appended_groups = [default.get_override_key() for default in result.overrides.append_group_defaults]
        overridden_groups = {*result.overrides.override_choices, *appended_groups}
        parents = {default.config_path: default.parent for default in result.defaults}

        layers: list[Layer] = []
        user_sections: set[str] = set()
        for default in result.defaults:
            choice = _find_owning_choice(default.config_path, parents, choices)
            layer = self._read_layer(str(default.config_path), default.package, choice, overridden_groups)
            if layer is None:
                continue
            layers.append(layer)
            if layer.is_in_user_group and default.package:
                user_sections.add(default.package.partition(".")[0])

        # A group that lists several presets, as in `dtype: [a, b]`, is in the list but not among Hydra's choices.
        listed_groups = {str(path).partition("/")[0] for path in parents} & set(GROUPS)
        return DefaultsList(
            layers,
            overridden_groups,
            user_sections=user_sections - SECTIONS,
            choices=dict.fromkeys(listed_groups) | choices,
        )

    def _read_layer(
        self, config_path: str, package: str | None, choice: tuple[str, str] | None, overridden_groups: Collection[str]
    ) -> Layer | None:
        """Returns the layer for one entry of the defaults list, or None for a config of Hydra's own."""
        values, file = self._read_cached(config_path, f"{package}." if package else "")
        if values is None:
            return None
        if choice is None:
            return Layer(values, "preset", file=file)
        group, name = choice
        if group not in overridden_groups:
            return Layer(values, "preset", file=file, group=group)
        origin = f"preset {group}={name}"
        return Layer(values, "preset" if group in GROUPS else "experiment", origin, file=file, group=group)

    def _read_config(self, config_path: str, prefix: str) -> tuple[dict[str, Any] | None, Path | None]:
        """Returns a config's values by dotted key, and its file if any. Hydra's own configs give (None, None)."""
        source = next(source for source in self._repository.get_sources() if source.is_config(config_path))
        if isinstance(source, _DefaultsOnlySource):
            file = source.file(config_path)
            with documents.open_yaml(file, "Config") as (_, node):
                return _read_values(node, prefix), file
        if config_path.startswith("hydra/"):  # Hydra's own, or a plugin's
            return None, None
        text = OmegaConf.to_yaml(source.load_config(config_path).config)
        return _read_values(documents.parse(text), prefix), None

    def compose_hydra_config(self, group_overrides: Sequence[str]) -> DictConfig:
        """Returns the config that holds Hydra's own `hydra` node. It is cached, so the caller must not change it."""
        key = tuple(group_overrides)
        if key not in self._hydra_configs:
            with self.refuse_hydra_errors():
                overrides = [*self.searchpath, *group_overrides, "hydra.job.name=pipeline"]
                self._hydra_configs[key] = self.loader.load_configuration(self.root.name, overrides, RunMode.RUN)
        return self._hydra_configs[key]

    @contextmanager
    def refuse_hydra_errors(self) -> Iterator[None]:
        """Silences Hydra's warnings during the block, and turns its errors into a refusal."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
            folder = short_path(self.locations.conf[0])
            raise Refused(f"The presets in {folder} cannot be composed: {_explain_hydra_error(error)}") from None


def _explain_hydra_error(error: Exception) -> str:
    """Returns the cause of an error in composition, on one line and without Hydra's list of search paths."""
    if isinstance(error, RecursionError):
        return "a defaults list includes itself"
    message = str(error) or str(error.__context__)
    cause = " ".join(message.split()).partition(" Config search path:")[0]
    missing_plugin = re.search(r"Could not find 'hydra/(?:launcher|sweeper)/(\w+)'", cause)
    if missing_plugin and (advice := _plugin_install_advice(missing_plugin[1])):
        return f"{cause}. {advice}."
    return cause


def _read_values(node: yaml.Node | None, prefix: str) -> dict[str, Any]:
    """Returns a config's values by dotted key, without its defaults list."""
    nodes = documents.nodes_by_key(node, prefix)
    return {key: documents.read_value(key, child) for key, child in nodes.items() if key != f"{prefix}defaults"}


def _find_owning_choice(
    config_path: str | None, parents: Mapping[str | None, str | None], choices: Mapping[str, str | None]
) -> tuple[str, str] | None:
    """Returns the group and the name of the picked preset that is this file or includes it, or else None."""
    while config_path:
        for key, name in choices.items():
            picked_path = f"{key.partition('@')[0]}/{name}"
            if config_path.removesuffix(".yaml") == picked_path.removesuffix(".yaml"):
                return key, str(name)
        group, _, name = config_path.rpartition("/")
        if group and group.partition("/")[0] not in (*GROUPS, *SECTIONS):  # one of a list, as in experiment=[a,b]
            return group, name
        config_path = parents.get(config_path)
    return None


def _plugin_install_advice(preset: str) -> str:
    """Returns how to install the Hydra plugin that has this preset, or an empty string if none is known."""
    package = _PLUGIN_PACKAGES.get(preset.partition("_")[0])
    return f"Install its plugin with `pip install {package}`" if package else ""


def _advice_without_preset(group: str, name: str) -> str:
    """Returns how to get what a missing preset would give, or an empty string."""
    if group.startswith("hydra/"):
        return _plugin_install_advice(name)
    advice_by_group = {
        "model": f"Write a hub id or a folder with a slash, as in ./{name}",
        "parallel": "Set any other layout with parallel.tp, parallel.pp and parallel.dp",
        "hardware": "Describe any other GPU with hardware.sm and hardware.memory_gib",
    }
    return advice_by_group.get(group, "")


def _suggest_presets(group: str, name: str, known: Collection[str]) -> list[str]:
    """Returns the presets that an unknown name may mean: a synonym, the names that contain it, or a close spelling."""
    synonym = synonyms.PRESET_BY_SYNONYM.get(group, {}).get(name.replace("-", "_"))
    if synonym:
        return [synonym]
    if name in known:
        return [name]
    if not name:
        return []

    # A number must match whole: a100 may be a100_40gb, but h20 is not h200.
    pattern = re.escape(name)
    if name[-1].isdigit():
        pattern += r"(?!\d)"
    find = re.search if len(name) >= _MIN_SUBSTRING_LEN else re.match
    containing = [preset for preset in known if find(pattern, preset)]
    if containing:
        return containing
    match = closest_match(name, known)
    return [match] if match else []
