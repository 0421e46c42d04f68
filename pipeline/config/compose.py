"""From a draft to checked settings that know their origins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import yaml
from hydra.core.utils import env_override

from pipeline.config import Config, Job, citable, json_schema
from pipeline.config.draft import Base, Draft, Invocation
from pipeline.config.interpolation import Scope, escaped, templates
from pipeline.config.jobs import for_sweep, hydra_config, idle_folder, job_of, unhonoured
from pipeline.config.keys import DEFAULTS, MAPPINGS, checked, flatten, is_ours, nest, unknown_key
from pipeline.config.layers import Layer
from pipeline.config.locations import PACKAGED
from pipeline.config.recipes import locate
from pipeline.config.schema import INPUT_KEYS, TEXT_KEYS, Settings
from pipeline.errors import Problem, Problems, Refused, set_in
from pipeline.redaction import is_secret_name, redact_settings, redact_value
from pipeline.text import short_path

__all__ = ["Base", "compose", "drafted", "dumped", "scope_of", "to_tree", "to_yaml"]


def compose(
    arguments: Sequence[str],
    config_dirs: Sequence[str] = (),
    base: Base | None = None,
    *,
    invocation: Invocation | None = None,
    point: int | None = None,
) -> Config:
    """`point` is the number of a sweep's point, from 0."""
    draft, problems = drafted(arguments, config_dirs, base, invocation or Invocation())
    values, layers = draft.stack.values, draft.stack.layers
    for recipe in draft.recipes:
        if axes := ", ".join(recipe.sweep):
            problems.add(f"The {recipe.layer.origin} is a sweep over {axes}. Give each of them one value here.")
    problems.add(*_stray_keys(draft))
    scope = scope_of(draft, problems, point)
    job = job_of(scope, point is not None, problems) if "hydra" in scope.tree else Job()
    job = replace(job, for_sweep=for_sweep(values.get("hydra"), draft.listing.choices))
    resolved = {}
    with env_override(dict(job.env)):
        for key in DEFAULTS:
            with problems.gather():
                resolved[key] = _setting(key, values[key], layers[key], scope)
    resolved |= {key: locate(resolved[key], layers[key]) for key in INPUT_KEYS if resolved.get(key)}
    if schema := resolved.get(json_schema.KEY):
        with problems.gather():
            resolved[json_schema.KEY] = json_schema.read_schema(schema, set_in(_where(layers[json_schema.KEY])))
    problems.check()
    own = {key: values[key] for key in draft.stack.foreign() if key != "hydra"}
    return Config(
        msgspec.convert(nest(redact_settings(resolved, own)), Settings),
        dict(_origins(draft)),
        lambda more: compose([*arguments, *more], config_dirs, base, invocation=draft.invocation, point=point),
        arguments,
        own,
        job,
        [*draft.notes, *idle_folder(values.get("hydra"), point is not None)],
        shared=draft.invocation.shared,
        config_dirs=config_dirs,
        chosen=frozenset(key for key in DEFAULTS if _is_chosen(key, resolved[key], layers[key])),
        is_recorded=base is not None,
    )


def _is_chosen(key: str, value: Any, layer: Layer) -> bool:
    is_users_file = layer.file is not None and not layer.file.is_relative_to(PACKAGED / "conf")
    return bool(layer.origin) or is_users_file or msgspec.to_builtins(value) != DEFAULTS[key]


def _origins(draft: Draft) -> Iterator[tuple[str, str]]:
    """Whoever picks a preset has stated what any file says of its group."""
    picked = {layer.group: layer.origin for layer in draft.listing.layers if layer.origin}
    for key in DEFAULTS:
        layer = draft.stack.layers[key]
        if origin := layer.origin or (layer.file and picked.get(key.partition(".")[0])):
            yield key, origin


def _setting(key: str, written: Any, layer: Layer, scope: Scope) -> Any:
    if written == "???" and key not in TEXT_KEYS and layer.file:
        raise Refused(Problem("is left for you to give", [{key: "VALUE"}], "", key, written, origin=_where(layer)))
    for name, template in templates(written) if key in MAPPINGS else ():
        if any(map(is_secret_name, re.findall(r"oc\.env:\s*(\w+)", template))):
            raise Refused(
                f"{key}.{name}{set_in(_where(layer))} would put a secret in the record, which holds every setting. "
                "Leave it in the environment, which the ranks inherit."
            )
    if not any(templates(written)):
        with suppress(Refused):  # only a refusal needs the layer's name, which is slow to work out
            return checked(key, written)
    value = scope.value(key, _where(layer))
    if key == "tags" and isinstance(written, Mapping):  # text, even where an interpolation gives a number
        value = value | {name: str(value[name]) for name, _ in templates(written) if name in value}
    return checked(key, value, _where(layer))


def drafted(
    arguments: Sequence[str], config_dirs: Sequence[str], base: Base | None, invocation: Invocation
) -> tuple[Draft, Problems]:
    first = Draft(arguments, config_dirs, base, invocation, problems := Problems())
    if not first.pending:
        return first, problems
    known, problems = {}, Problems()
    for template in first.pending:
        with problems.gather():
            known[template] = scope_of(first, Problems(), None, {"group": template}).value("group")
    return Draft(arguments, config_dirs, base, invocation, problems, known), problems


def scope_of(
    draft: Draft, problems: Problems, point: int | None, more: Mapping[str, Any] | None = None, *, hydra: bool = False
) -> Scope:
    """Hydra's own config takes 0.2 s to compose, so it is left out unless something sets or reads it."""
    values = draft.stack.values | dict(more or {})
    stated, tree = values.pop("hydra", None) or {}, None
    picked = [group for group in draft.listing.changed if group.startswith("hydra/")]
    read = any("hydra" in text for key in values.keys() - TEXT_KEYS for _, text in templates(values[key]))
    if not isinstance(stated, Mapping):
        problems.add("hydra is a section, not a setting. Set one of its keys, such as hydra.run.dir.")
    elif refused := list(unhonoured(stated)):
        problems.add(*refused)
    elif hydra or read or picked or stated.keys() - {"searchpath"}:
        with problems.gather():
            composed = draft.presets.hydra_config(draft.picks)
            tree = hydra_config(composed, stated, picked, draft.arguments, draft.invocation.name, point)
    return Scope(values, tree, draft.invocation.clock, draft.invocation.tree)


def _stray_keys(draft: Draft) -> Iterator[str]:
    values, layers = draft.stack.values, draft.stack.layers
    for key in draft.stack.foreign():
        if "." in key or not draft.is_own(key):
            yield unknown_key(key, set_in(_where(layers[key])))
        elif key not in ("vars", "hydra") and layers[key].is_own and isinstance(values[key], Mapping):
            # A default, such as `paths`, may well have an output_dir of its own.
            ours = [each for each in flatten(values[key]) if is_ours(each) and ("." in each or layers[key].origin)]
            if ours and not any(f"{{{key}" in text for _, text in templates(values)):
                yield (
                    f"{short_path(str(layers[key].file))} sets {ours[0]} under `{key}`, where nothing reads it. "
                    "Make `# @package _global_` its first line."
                )
    for layer in (*draft.listing.layers, *(recipe.layer for recipe in draft.recipes)):
        if "hydra.searchpath" in flatten(layer.values) and layer.file != draft.presets.root.file:
            yield f"hydra.searchpath{set_in(_where(layer))} goes in the root config, or on the command line."


def _where(layer: Layer) -> str | None:
    return citable(layer.origin) if layer.origin or not layer.file else short_path(layer.file)


def to_tree(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they are written, so that reading them as a recipe gives the same settings."""
    return nest({key: each if key in TEXT_KEYS else escaped(each) for key, each in msgspec.to_builtins(values).items()})


def to_yaml(values: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> str:
    return dumped(to_tree(values) | redact_value(own or {}))


def dumped(tree: Any) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).removesuffix("...\n")
