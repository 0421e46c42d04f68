"""Layers defaults, a recipe and the command line into checked settings that know their origins."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import COMMAND_LINE, Config, citable
from pipeline.config.keys import DEFAULTS, checked, nest, setting_of
from pipeline.config.locations import Locations
from pipeline.config.overrides import CHOICES, RESET, Override, parse
from pipeline.config.presets import check_preset, compose_presets
from pipeline.config.recipes import Recipe, load_recipe
from pipeline.config.schema import BACKEND_NAMES, GROUPS, INPUT_KEYS, PATH_KEYS, TEXT_KEYS, Settings
from pipeline.errors import Problem, Problems, set_in
from pipeline.text import first_line

# Setting a key clears these, where a lower layer gave them.
_SUPERSEDES = {
    "prompts.text": ("prompts.file", "prompts.format", "prompts.column"),
    "prompts.file": ("prompts.text",),
    "model.source": ("model.shape", "model.revision", "model.variant"),
}


@dataclass(frozen=True)
class Base:
    """Values that take the place of conf/'s defaults."""

    values: Mapping[str, Any]
    stated: Collection[str] = ()
    origin: str = ""


@dataclass(frozen=True)
class _Value:
    raw: Any
    origin: str | None = None  # None for a default
    literal: bool = False  # never interpolated


def compose(arguments: Sequence[str], config_dirs: Sequence[str] = (), base: Base | None = None) -> Config:
    locations = Locations(config_dirs)
    problems = Problems()
    overrides: list[Override] = []
    for argument in arguments:
        with problems.gather():
            overrides.append(parse(argument))
    picked = {o.key: o.value for o in overrides if o.key in CHOICES}
    picked = {group: name for group, name in picked.items() if name is not RESET}
    recipe = Recipe()
    if "recipe" in picked:
        with problems.gather():
            recipe = load_recipe(picked.pop("recipe"), locations)
    in_recipe = f'recipe "{recipe.name}"'
    if axes := recipe.open_axes([override.key for override in overrides]):
        problems.add(f"The {in_recipe} is a sweep over {', '.join(axes)}. Give each of them one value here.")

    presets = {group: _Value(name, in_recipe) for group, name in recipe.presets.items()}
    presets |= {group: _Value(name, COMMAND_LINE, literal=True) for group, name in picked.items()}
    values = _over(base, presets, locations, problems) if base else _preset_values(presets, locations, problems)

    kept = {key: raw for key, raw in recipe.values.items() if not recipe.is_replaced(key, picked)}
    _apply(values, {key: _Value(raw, in_recipe) for key, raw in kept.items()})
    typed = {o.key: o.value for o in overrides if o.key not in CHOICES}
    _apply(values, {key: _typed(key, raw) for key, raw in typed.items()})

    resolved = _resolve(values, problems)
    problems.check()
    for key in INPUT_KEYS:
        if values[key].origin == in_recipe and resolved[key]:
            resolved[key] = recipe.locate(resolved[key])
    origins = {key: value.origin for key, value in values.items() if value.origin}
    return Config(
        msgspec.convert(nest(resolved), Settings), origins, lambda more: compose([*arguments, *more], config_dirs, base)
    )


def to_yaml(values: Mapping[str, Any]) -> str:
    """Settings as a file that gives the same settings when read as a recipe."""
    escaped = {key: _escape(value) if key in PATH_KEYS else value for key, value in values.items()}
    return yaml.safe_dump(nest(msgspec.to_builtins(escaped)), sort_keys=False, allow_unicode=True)


def _typed(key: str, raw: Any) -> _Value:
    if raw is RESET:
        return _Value(DEFAULTS.get(key))
    return _Value(raw, COMMAND_LINE, literal=key in PATH_KEYS)


def _over(base: Base, presets: dict[str, _Value], locations: Locations, problems: Problems) -> dict[str, _Value]:
    values = {key: _Value(default) for key, default in DEFAULTS.items()}
    for key, raw in base.values.items():
        values[key] = _Value(raw, base.origin if key in base.stated else None, literal=True)
    if presets:
        picked = _preset_values(dict(presets), locations, problems)
        values |= {key: value for key, value in picked.items() if key.partition(".")[0] in presets}
    return values


def _preset_values(presets: dict[str, _Value], locations: Locations, problems: Problems) -> dict[str, _Value]:
    source = presets.pop("model") if "model" in presets and "/" in presets["model"].raw else None
    bare = "backend" in presets and presets["backend"].raw in set(BACKEND_NAMES) - locations.options("backend").keys()
    named = {"backend.name": presets.pop("backend")} if bare else {}  # a backend needs no preset
    choices = {}
    for group, preset in presets.items():
        with problems.gather():
            check_preset(group, preset.raw, set_in(citable(preset.origin)), locations)
            choices[group] = preset.raw

    values = {key: _Value(default) for key, default in DEFAULTS.items()}
    with problems.gather():
        for key, raw in compose_presets(choices, locations).items():
            group = key.partition(".")[0]
            if not (source and group == "model"):
                values[key] = _Value(raw, f"preset {group}={choices[group]}" if group in choices else None)
    if source:
        values["model.source"] = source
    return values | named


def _apply(values: dict[str, _Value], layer: Mapping[str, _Value]) -> None:
    for key, value in layer.items():
        if value.raw is not None:
            values |= {other: _Value(DEFAULTS[other]) for other in _SUPERSEDES.get(key, ())}
    values |= {key: value for key, value in layer.items() if setting_of(key) == key}
    for key, value in layer.items():
        if (mapping := setting_of(key)) != key and isinstance(entries := values[mapping].raw or {}, Mapping):
            merged = {**entries, key.removeprefix(f"{mapping}."): value.raw}
            kept = {name: entry for name, entry in merged.items() if entry is not None}  # `~key` or null drops one
            values[mapping] = _Value(kept, value.origin or values[mapping].origin)


def _resolve(values: Mapping[str, _Value], problems: Problems) -> dict[str, Any]:
    """Each value interpolated and then checked against the schema."""
    scope = OmegaConf.create()
    templates = {}
    for key, value in values.items():
        if key in DEFAULTS and key not in TEXT_KEYS:
            if not value.literal and isinstance(value.raw, str) and "${" in value.raw:
                templates[key] = value.raw
            OmegaConf.update(scope, key, None if key in templates else _escape(value.raw))

    def interpolate(key: str) -> Any:
        for other, template in templates.items():
            OmegaConf.update(scope, other, template)
        return OmegaConf.select(scope, key)

    resolved = {}
    for key, value in values.items():
        origin = citable(value.origin or _default_origin(key))
        with problems.gather():
            try:
                resolved[key] = checked(key, interpolate(key) if key in templates else value.raw, origin)
            except OmegaConfBaseException as error:
                fix = r"Write \${ for the characters themselves"
                problems.add(
                    Problem(f"cannot be interpolated: {first_line(error)}", (), fix, key, value.raw, origin=origin)
                )
    return resolved


def _escape(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)


def _default_origin(key: str) -> str:
    group = key.partition(".")[0]
    return f"the default preset of conf/{group}" if group in GROUPS else "conf/config.yaml"
