"""The root config and its presets. Hydra finds them and works out its defaults list; each file is then a layer."""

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
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.roots import Root, find_root
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused
from pipeline.text import nearest, short_path

_PLUGINS = {"joblib": "joblib-launcher", "submitit": "submitit-launcher", "optuna": "optuna-sweeper"}


class _Files(FileConfigSource):
    """Shows Hydra only what steers its composition. OmegaConf would misread text, and expand any alias."""

    def __init__(self, provider: str, path: str, root: Root) -> None:
        super().__init__(provider, path)
        self._root = root

    def file(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def is_config(self, config_path: str) -> bool:
        return super().is_config(config_path) and self.file(config_path) not in self._root.passed_over

    def load_config(self, config_path: str) -> ConfigResult:
        with documents.reading(file := self.file(config_path), "Config") as (text, node):
            found = documents.entries(node)
            shown = {key: documents.value_of(key, found[key]) for key in found.keys() & {"defaults", "hydra"}}
            header = self._get_header_dict(text)
        if isinstance(block := shown.pop("hydra", None), dict) and "searchpath" in block:
            shown["hydra"] = {"searchpath": block["searchpath"]}
        if file == self._root.file and self._root.lacking:  # so that they can be picked
            shown["defaults"] = [*({group: None} for group in self._root.lacking), *(shown.get("defaults") or ())]
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(shown), header)


class _Repository(ConfigRepository):
    def __init__(self, search_path: ConfigSearchPath, root: Root) -> None:
        self._root = root
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        sources = [_Files(s.provider, s.path, self._root) if s.scheme() == "file" else s for s in self.sources]
        # Hydra puts hydra.searchpath last, where the packaged presets would shadow the user's.
        self.sources = sorted(sources, key=lambda source: (source.provider == "schema", source.provider == "pipeline"))


@dataclass(frozen=True)
class Listing:
    layers: list[Layer] = field(default_factory=list)  # in Hydra's order
    changed: Collection[str] = ()  # the groups that are not at their default
    packages: Collection[str] = ()  # the top-level keys that groups of the user's own fill
    choices: Mapping[str, str | None] = field(default_factory=dict)


class Presets:
    def __init__(self, locations: Locations, root: Root | str | None, searchpath: Sequence[str]) -> None:
        """`root` may be only a name. `searchpath` is that override, if it was typed."""
        self.locations, self._root, self.searchpath = locations, root, list(searchpath)
        self._listings: dict[tuple[str, ...], Listing] = {}
        self.options, self._read = cache(self._options), cache(self._read_config)
        self._hydras: dict[tuple[str, ...], DictConfig] = {}

    @cached_property
    def root(self) -> Root:
        return self._root if isinstance(self._root, Root) else find_root(self.locations, self._root, self._survey)

    def _survey(self, root: Root) -> tuple[list[str], Mapping[str, str | None]]:
        listing = Presets(self.locations, root, self.searchpath)._listing([], RunMode.MULTIRUN)  # which passes over ???
        return [key for layer in listing.layers for key in layer.values], listing.choices

    @cached_property
    def loader(self) -> ConfigLoaderImpl:
        # The public hydra.compose() keeps its search path in a global, and would clash with a caller's own Hydra.
        # tests/config/test_presets.py holds these private classes to its results.
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        for folder in self.locations.conf:
            search_path.append("pipeline" if folder == PACKAGED / "conf" else "user", f"file://{folder}")
        for plugin in Plugins.instance().discover(SearchPathPlugin):
            plugin().manipulate_search_path(search_path)  # type: ignore[attr-defined]
        search_path.append("schema", "structured://")
        loader = ConfigLoaderImpl(search_path)
        loader.repository = _Repository(search_path, self.root)
        return loader

    @cached_property
    def _repository(self) -> IConfigRepository:
        with self.composing():
            found = self.loader._parse_overrides_and_create_caching_repo(self.root.name, self.searchpath)[1]
        for source in found.get_sources():
            if source.provider.startswith("hydra.searchpath") and not source.available():
                raise Refused(f"hydra.searchpath has {source.full_path()}, which does not exist. Check the path.")
        return found

    def _options(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def is_own_group(self, name: str) -> bool:
        """Whether it is a folder of presets that the user made."""
        named = re.fullmatch(r"[\w-]+(/[\w-]+)*", name) and name.partition("/")[0] not in (*GROUPS, "hydra", "recipes")
        return bool(named) and self._repository.group_exists(name)

    def check(self, group: str, name: str, where: str) -> None:
        if name in (known := self.options(group)) or (
            "/" in name and self._repository.config_exists(f"{group}/{name}")
        ):
            return
        if "," in name:
            raise Refused(f"{group}={name}{where} gives several values. Add -m to run each of them.")
        meant = " or ".join(f"{group}={match}" for match in _meant_presets(group, name.lower(), known))
        fix = f" Did you mean {meant}?" * bool(meant) + _other_way(group, name)
        if group == "dtype" and any(scheme in name.lower() for scheme in ("fp4", "awq", "gptq")):
            fix = " AWQ, GPTQ and FP4 are not made here: give a model that is published so, and no dtype."
        raise Refused(f"{group}={name}{where} is not a preset. There are {', '.join(known) or 'none'}.{fix}")

    def lists(self, group: str, picks: Sequence[str]) -> bool:
        """Whether a defaults list has the group, after these picks. Hydra wants a + exactly where none has."""
        return group in self._listing(picks, RunMode.MULTIRUN).choices

    def listing(self, picks: Sequence[str]) -> Listing:
        """`picks` are Hydra's overrides of groups."""
        if (key := tuple(picks)) not in self._listings:
            self._listings[key] = self._listing(picks)
        return self._listings[key]

    def _listing(self, picks: Sequence[str], mode: RunMode = RunMode.RUN) -> Listing:
        with self.composing():
            # As `compute_defaults_list`, but from one repository, which reads each file once.
            parsed = OverridesParser.create().parse_overrides([*self.searchpath, *picks])
            listed = create_defaults_list(self._repository, self.root.name, parsed, True, mode == RunMode.MULTIRUN)
        asked, parents = listed.overrides, {default.config_path: default.parent for default in listed.defaults}
        changed = {*asked.override_choices, *(each.get_override_key() for each in asked.append_group_defaults)}
        layers, packages = list[Layer](), set[str]()
        for default in listed.defaults:
            path, choice = default.config_path, None
            while path and not choice:  # an included file counts as part of the one that was picked
                choice, path = _choice(path, asked.known_choices), parents.get(path)
            for layer in self._layer(str(default.config_path), default.package, choice, changed):
                layers.append(layer)
                if layer.is_own and default.package:
                    packages.add(default.package.partition(".")[0])
        several = {group for path in parents if (group := str(path).partition("/")[0]) in GROUPS}  # as `dtype: [a, b]`
        return Listing(layers, changed, packages - SECTIONS, dict.fromkeys(several) | asked.known_choices)

    def _layer(
        self, config_path: str, package: str | None, choice: tuple[str, str] | None, changed: Collection[str]
    ) -> Iterator[Layer]:
        values, file = self._read(config_path, f"{package}." if package else "")
        if values is None:
            return
        group = choice[0] if choice else None
        origin = f"preset {'='.join(choice)}" if choice and group in changed else None
        yield Layer(values, "experiment" if origin and group not in GROUPS else "preset", origin, file, group)

    def _read_config(self, config_path: str, prefix: str) -> tuple[dict[str, Any] | None, Path | None]:
        """Its values by dotted key, and its file if it has one."""
        source = next(each for each in self._repository.get_sources() if each.is_config(config_path))
        if isinstance(source, _Files):
            with documents.reading(file := source.file(config_path), "Config") as (_, node):
                return _values(node, prefix), file
        if config_path.startswith("hydra/"):  # Hydra's own, or a plugin's
            return None, None
        return _values(documents.parse(OmegaConf.to_yaml(source.load_config(config_path).config)), prefix), None

    def hydra_config(self, picks: Sequence[str]) -> DictConfig:
        """Hydra's own node, as its presets make it. The caller must not change it."""
        if (key := tuple(picks)) not in self._hydras:
            with self.composing():
                overrides = [*self.searchpath, *picks, "hydra.job.name=pipeline"]
                self._hydras[key] = self.loader.load_configuration(self.root.name, overrides, RunMode.RUN)
        return self._hydras[key]

    @contextmanager
    def composing(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
            said = "a defaults list includes itself" if isinstance(error, RecursionError) else str(error)
            cause = " ".join((said or str(error.__context__)).split()).partition(" Config search path:")[0]
            if lacking := re.search(r"Could not find 'hydra/(?:launcher|sweeper)/(\w+)'", cause):
                cause += f".{_other_way('hydra/', lacking[1])}"
            where = short_path(self.locations.conf[0])
            raise Refused(f"The presets in {where} cannot be composed. Mend this: {cause}") from None


def _values(node: yaml.Node | None, prefix: str) -> dict[str, Any]:
    found = documents.entries(node, prefix)
    return {key: documents.value_of(key, each) for key, each in found.items() if key != f"{prefix}defaults"}


def _choice(config_path: str, choices: Mapping[str, str | None]) -> tuple[str, str] | None:
    """The group that this file is picked in, and its name there."""
    for key, name in choices.items():
        if config_path.removesuffix(".yaml") == f"{key.partition('@')[0]}/{name}".removesuffix(".yaml"):
            return key, str(name)
    group, _, name = config_path.rpartition("/")  # one of a list
    return (group, name) if group and group.partition("/")[0] not in (*GROUPS, *SECTIONS) else None


def _other_way(group: str, name: str) -> str:
    if group.startswith("hydra/") and (plugin := _PLUGINS.get(name.partition("_")[0])):
        return f" Install its plugin with `pip install hydra-{plugin}`."
    return {
        "model": f" A hub id or a folder has a slash in it, as in model=./{name}.",
        "parallel": " Set any other layout with parallel.tp, parallel.pp and parallel.dp.",
        "hardware": " Describe any other GPU with hardware.sm and hardware.memory_gib.",
    }.get(group, "")


def _meant_presets(group: str, name: str, known: Collection[str]) -> list[str]:
    """A name's beginning counts for more than its spelling: a100 is no slip for a10."""
    if synonym := synonyms.PRESETS.get(group, {}).get(name.replace("-", "_")):
        return [synonym]
    if name in known:
        return [name]
    begun = [each for each in known if name and each.startswith(name)]
    return begun or list(filter(None, [nearest(name, known)]))
