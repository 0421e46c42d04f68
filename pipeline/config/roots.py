"""Which file is the root config. A project's conf/config.yaml may belong to another Hydra program."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.config import documents
from pipeline.config.keys import KEYS, SECTIONS, setting_of
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused
from pipeline.text import short_path


@dataclass(frozen=True)
class Root:
    name: str
    file: Path
    passed_over: tuple[Path, ...] = ()
    lacking: tuple[str, ...] = ()  # our groups that its defaults list leaves out
    choices: Mapping[str, str | None] = field(default_factory=dict)  # a root of the user's, with no override

    @property
    def notes(self) -> list[str]:
        told = "has none of pipeline's groups or sections, so it is left alone. --config-name config reads it anyway"
        return [f"{short_path(file)} {told}." for file in self.passed_over]


Survey = Callable[[Root], tuple[Collection[str], Mapping[str, str | None]]]  # the keys that it sets, and its choices


def find_root(locations: Locations, asked: str | None, survey: Survey) -> Root:
    name, passed_over = (asked or "config").removesuffix(".yaml"), list[Path]()
    for file in locations.files(name):
        root = Root(name, file, tuple(passed_over))
        if file.parent == PACKAGED / "conf":
            return root
        try:
            keys, choices = survey(root)
        except Refused:  # an override may mend it, or it needs what only the other program has
            with documents.reading(file, "Config") as (_, node):
                found = documents.entries(node)
                keys, choices = list(found), documents.defaults_of(found.pop("defaults", None))[1]
        if asked or _is_ours(keys, choices):
            return replace(root, lacking=tuple(group for group in GROUPS if group not in choices), choices=choices)
        passed_over.append(file)
    there = ", ".join(sorted({file.stem for folder in locations.conf for file in folder.glob("*.yaml")}))
    raise Refused(f"--config-name {asked} is not a root config. There are {there}; --config-path adds a folder.")


def _is_ours(keys: Collection[str], groups: Collection[str]) -> bool:
    """It has nothing that we lack, or something that only we have. Nearly every program has a `model`."""
    strays = [key for key in keys if setting_of(key) not in KEYS and key.partition(".")[0] not in ("hydra", "vars")]
    sections = {key.partition(".")[0] for key in keys if "." in key}
    ours = any(key.startswith("model.") and key in KEYS for key in keys) or {*sections, *groups} & SECTIONS - {"model"}
    return not strays or bool(ours)
