"""Finds the root config. A project's conf/config.yaml may belong to another Hydra program, and is then skipped."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.config import documents
from pipeline.config.keys import KEYS, SECTIONS, setting_of
from pipeline.config.locations import PACKAGED_DIR, Locations
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused
from pipeline.text import short_path

RootContents = tuple[Collection[str], Mapping[str, str | None]]  # the keys that a root sets, and each group's preset


@dataclass(frozen=True)
class RootConfig:
    """The config file that composition starts from."""

    name: str
    file: Path
    skipped_files: tuple[Path, ...] = ()  # files of the same name that belong to another program
    missing_groups: tuple[str, ...] = ()  # pipeline's groups that this file's defaults list leaves out
    choices: Mapping[str, str | None] = field(default_factory=dict)  # each group's preset, in a user's file only

    @property
    def notes(self) -> list[str]:
        """Returns a note for each file that was skipped."""
        return [
            f"{short_path(file)} has none of pipeline's groups or sections, so it is left alone. "
            "--config-name config reads it anyway."
            for file in self.skipped_files
        ]


def find_root_config(
    locations: Locations, config_name: str | None, inspect: Callable[[RootConfig], RootContents]
) -> RootConfig:
    """Returns the first root config that is meant for pipeline. Raises Refused if `config_name` names no file.

    A file that the user names is always taken. `inspect` composes a candidate, to see what it sets.
    """
    name = (config_name or "config").removesuffix(".yaml")
    skipped: list[Path] = []
    for file in locations.find_configs(name):
        root = RootConfig(name, file, tuple(skipped))
        if file.parent == PACKAGED_DIR / "conf":
            return root
        try:
            keys, choices = inspect(root)
        except Refused:  # an override may yet mend the file, or the file belongs to another program
            keys, choices = _read_without_composing(file)
        if config_name or _is_for_pipeline(keys, choices):
            missing_groups = tuple(group for group in GROUPS if group not in choices)
            return replace(root, missing_groups=missing_groups, choices=choices)
        skipped.append(file)

    known = ", ".join(sorted({file.stem for folder in locations.conf for file in folder.glob("*.yaml")}))
    raise Refused(f"--config-name {config_name} is not a root config. There are {known}; --config-path adds a folder.")


def _read_without_composing(file: Path) -> RootContents:
    """Returns the keys and the presets in the root file alone, without the files that it includes."""
    with documents.open_yaml(file, "Config") as (_, node):
        nodes = documents.nodes_by_key(node)
        _, choices = documents.read_defaults_list(nodes.get("defaults"))
        return list(nodes), choices


def _is_for_pipeline(keys: Collection[str], groups: Collection[str]) -> bool:
    """Returns whether a root config has no key that pipeline lacks, or has a key or group that only pipeline has."""
    if all(setting_of(key) in KEYS or key.partition(".")[0] in ("hydra", "vars") for key in keys):
        return True
    if any(key.startswith("model.") and key in KEYS for key in keys):
        return True
    sections = {key.partition(".")[0] for key in keys if "." in key}
    distinctive = SECTIONS - {"model"}  # nearly every program has a `model`
    return bool(distinctive & {*sections, *groups})
