"""Which file is the root config. A project's conf/config.yaml may belong to another Hydra program."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.config import documents
from pipeline.config.keys import KEYS, SECTIONS
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.schema import GROUPS
from pipeline.errors import Refused
from pipeline.text import short_path

_DEEPEST = 8


@dataclass(frozen=True)
class Root:
    name: str
    file: Path
    lacking: tuple[str, ...] = ()  # our groups that its defaults list leaves out
    passed_over: tuple[Path, ...] = ()

    @property
    def is_users(self) -> bool:
        return self.file.parent != PACKAGED / "conf"

    @property
    def notes(self) -> list[str]:
        told = "has none of pipeline's groups or sections, so it is left alone. --config-name config reads it anyway"
        return [f"{short_path(file)} {told}." for file in self.passed_over]


def find_root(locations: Locations, asked: str | None) -> Root:
    name, passed_over = (asked or "config").removesuffix(".yaml"), list[Path]()
    for file in locations.files(name):
        if not (root := Root(name, file, (), tuple(passed_over))).is_users:
            return root
        keys, picks = _contents(file, locations)
        if asked or _is_ours(keys, picks, locations):
            return Root(name, file, tuple(group for group in GROUPS if group not in picks), root.passed_over)
        passed_over.append(file)
    there = ", ".join(sorted({file.stem for folder in locations.conf for file in folder.glob("*.yaml")}))
    raise Refused(f"--config-name {asked} is not a root config. There are {there}; --config-path adds a folder.")


def _is_ours(keys: set[str], picks: dict[str, str], locations: Locations) -> bool:
    """Nearly every program has a `model`, so that counts only if it has our `source`."""
    named = {key.partition(".")[0] for key in (*keys, *picks)}
    if named & SECTIONS - {"model"} or named <= {*KEYS, "hydra", "vars"}:
        return True
    models = locations.files(f"model/{picks['model']}") if "model" in picks else []
    return "model.source" in keys or any("source" in _contents(file, locations)[0] for file in models[:1])


def _contents(file: Path, locations: Locations, depth: int = 0) -> tuple[set[str], dict[str, str]]:
    """The keys that a file sets and the presets that it picks, with those of the files that it includes."""
    with documents.reading(file, "Config") as (_, node):
        found = documents.entries(node)
        defaults = documents.value_of("defaults", found.pop("defaults")) if "defaults" in found else []
    keys, picks = set(found), dict[str, str]()
    for entry in defaults if isinstance(defaults, list) else ():
        if isinstance(entry, dict):
            picks |= {str(group).split()[-1].lstrip("/"): str(name) for group, name in entry.items()}
        for included in _included(file, entry, locations) if depth < _DEEPEST else ():
            more_keys, more_picks = _contents(included, locations, depth + 1)
            keys, picks = keys | more_keys, picks | more_picks
    return keys, picks


def _included(file: Path, entry: object, locations: Locations) -> Iterator[Path]:
    if isinstance(entry, str):
        beside = entry if file.parent in locations.conf else f"{file.parent.name}/{entry}"
        yield from locations.files(entry[1:] if entry.startswith("/") else beside)[:1]
