"""Composes a Config: merges the layers, resolves interpolations and validates every setting."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
import yaml
from hydra.core.utils import env_override
from omegaconf import DictConfig

from pipeline.config import Config, HydraJob, json_schema
from pipeline.config.interpolation import Interpolator, escape, find_interpolations, has_interpolation
from pipeline.config.jobs import (
    build_hydra_config,
    resolve_job,
    sweep_wide_settings,
    unsupported_hydra_settings,
    unused_run_dir_notes,
)
from pipeline.config.keys import (
    DEFAULTS,
    MAPPING_KEYS,
    flatten,
    is_pipeline_key,
    nest,
    unknown_key_problem,
    validate_setting,
)
from pipeline.config.layers import MISSING, Layer
from pipeline.config.loading import BaseSettings, ConfigLayers, Invocation
from pipeline.config.locations import PACKAGED_DIR
from pipeline.config.recipes import resolve_recipe_function, resolve_recipe_path
from pipeline.config.schema import INPUT_KEYS, TEXT_KEYS, Settings
from pipeline.errors import Problem, ProblemCollector, Refused
from pipeline.redaction import is_secret_name, redact_settings, redact_value
from pipeline.text import short_path


def compose(
    arguments: Sequence[str],
    config_dirs: Sequence[str] = (),
    base: BaseSettings | None = None,
    *,
    invocation: Invocation | None = None,
    point: int | None = None,
) -> Config:
    """Returns the Config that the command-line overrides give. Raises Refused with every problem that it finds.

    `base` replaces the defaults in conf/. `point` is the index of a sweep's point, or None outside a sweep.
    Secrets in the returned settings are masked.
    """
    invocation = invocation or Invocation()
    layers, problems = load_layers(arguments, config_dirs, base, invocation)
    problems.add(*_open_sweep_problems(layers))
    problems.add(*_misplaced_key_problems(layers))

    merged = layers.merged
    in_sweep = point is not None
    interpolator = make_interpolator(layers, problems, point)
    job = resolve_job(interpolator, in_sweep, problems) if interpolator.has_hydra_config else HydraJob()
    job = replace(
        job, sweep_wide_settings=sweep_wide_settings(merged.values.get("hydra"), layers.defaults_list.choices)
    )

    resolved = _resolve_settings(layers, interpolator, job, problems)
    problems.check()

    def compose_with(more_overrides: Sequence[str]) -> Config:
        return compose([*arguments, *more_overrides], config_dirs, base, invocation=invocation, point=point)

    user_values = {key: merged.values[key] for key in merged.extra_keys() if key != "hydra"}
    return Config(
        settings=msgspec.convert(nest(redact_settings(resolved, user_values)), Settings),
        origins=_find_origins(layers),
        with_overrides=compose_with,
        overrides=arguments,
        user_values=user_values,
        job=job,
        notes=[*layers.notes, *unused_run_dir_notes(merged.values.get("hydra"), in_sweep)],
        shared=invocation.shared,
        config_dirs=config_dirs,
        chosen=frozenset(key for key in DEFAULTS if _is_user_choice(key, resolved[key], merged.set_by[key])),
        is_recorded=base is not None,
    )


def load_layers(
    arguments: Sequence[str], config_dirs: Sequence[str], base: BaseSettings | None, invocation: Invocation
) -> tuple[ConfigLayers, ProblemCollector]:
    """Returns the merged layers, and the problems met while loading them, which the caller must check.

    A preset's name or a whole section may be an interpolation. Then a first pass supplies the values that it refers to.
    Raises Refused at once if a config folder or the root config cannot be used.
    """
    problems = ProblemCollector()
    first_pass = ConfigLayers(arguments, config_dirs, base, invocation, problems)
    if not first_pass.unresolved:
        return first_pass, problems

    problems = ProblemCollector()
    resolved = {}
    for interpolation in first_pass.unresolved:
        with problems.gather():
            interpolator = make_interpolator(
                first_pass, ProblemCollector(), point=None, extra_values={"group": interpolation}
            )
            resolved[interpolation] = interpolator.resolve("group")
    return ConfigLayers(arguments, config_dirs, base, invocation, problems, resolved), problems


def make_interpolator(
    layers: ConfigLayers,
    problems: ProblemCollector,
    point: int | None,
    extra_values: Mapping[str, Any] | None = None,
    *,
    with_hydra: bool = False,
) -> Interpolator:
    """Returns an Interpolator over the merged values and `extra_values`. Faulty `hydra` settings go to `problems`.

    Its tree has Hydra's own config only if `with_hydra` is true, or if some value sets or reads that config.
    """
    values = layers.merged.values | dict(extra_values or {})
    hydra_settings = values.pop("hydra", None) or {}
    with_hydra = with_hydra or _refers_to_hydra(values)

    hydra_config = None
    with problems.gather():
        hydra_config = _hydra_config_if_needed(layers, hydra_settings, point, is_required=with_hydra)
    return Interpolator(values, hydra_config, layers.invocation.clock, layers.invocation.tree)


def _refers_to_hydra(values: Mapping[str, Any]) -> bool:
    """Returns whether any interpolation may read Hydra's own config, as `${hydra:run.dir}` does."""
    interpolated = [value for key, value in values.items() if key not in TEXT_KEYS]
    return any("hydra" in text for _, text in find_interpolations(interpolated))


def _hydra_config_if_needed(
    layers: ConfigLayers, hydra_settings: Any, point: int | None, *, is_required: bool
) -> DictConfig | None:
    """Returns Hydra's own config, or None if it is not required and nothing sets it, since composing it takes 0.2 s.

    Raises Refused if a `hydra` setting is invalid or unsupported.
    """
    if not isinstance(hydra_settings, Mapping):
        advice = "Set one of its keys, such as hydra.run.dir"
        raise Refused(Problem("is a section, not a setting", advice=advice, subject="hydra"))
    unsupported = list(unsupported_hydra_settings(hydra_settings))
    if unsupported:
        raise Refused(*unsupported)

    hydra_groups = [group for group in layers.defaults_list.overridden_groups if group.startswith("hydra/")]
    if not (is_required or hydra_groups or hydra_settings.keys() - {"searchpath"}):
        return None
    composed = layers.presets.compose_hydra_config(layers.group_overrides)
    return build_hydra_config(
        composed, hydra_settings, hydra_groups, layers.arguments, folder_name=layers.invocation.name, point=point
    )


def _resolve_settings(
    layers: ConfigLayers, interpolator: Interpolator, job: HydraJob, problems: ProblemCollector
) -> dict[str, Any]:
    """Returns the valid settings by dotted key, and adds a problem for each invalid setting.

    A recipe's paths are looked up beside the recipe, and `generation.json_schema` becomes the schema's own text.
    """
    merged = layers.merged
    resolved = {}
    with env_override(dict(job.env)):
        for key in DEFAULTS:
            with problems.gather():
                resolved[key] = _resolve_setting(key, merged.values[key], merged.set_by[key], interpolator)

    for key in INPUT_KEYS:
        if resolved.get(key):
            resolved[key] = resolve_recipe_path(resolved[key], merged.set_by[key])
    if scorers := resolved.get("evaluate.scorers"):
        layer = merged.set_by["evaluate.scorers"]
        resolved["evaluate.scorers"] = tuple(resolve_recipe_function(scorer, layer) for scorer in scorers)

    schema = resolved.get(json_schema.KEY)
    if schema:
        with problems.gather():
            resolved[json_schema.KEY] = json_schema.read_schema(schema, merged.set_by[json_schema.KEY].location)
    return resolved


def _resolve_setting(key: str, written: Any, layer: Layer, interpolator: Interpolator) -> Any:
    """Returns one setting's value, interpolated and validated. Raises Refused if the value is missing or invalid."""
    if written == MISSING and key not in TEXT_KEYS and layer.file:
        raise Refused(Problem("needs a value", [{key: "VALUE"}], key=key, value=written, origin=layer.location))
    if key in MAPPING_KEYS:
        _check_reads_no_secret(key, written, layer)
    if not has_interpolation(written):
        with suppress(Refused):  # only a refusal needs the layer's location, which is slow to work out
            return validate_setting(key, written)

    value = interpolator.resolve(key, layer.location)
    if key == "tags" and isinstance(written, Mapping):  # a tag is text, even if an interpolation gives a number
        value = value | {name: str(value[name]) for name, _ in find_interpolations(written) if name in value}
    return validate_setting(key, value, layer.location)


def _check_reads_no_secret(key: str, mapping: Any, layer: Layer) -> None:
    """Raises Refused if an entry of the mapping interpolates an environment variable that is named like a secret."""
    for name, text in find_interpolations(mapping):
        variables = re.findall(r"oc\.env:\s*(\w+)", text)
        if any(map(is_secret_name, variables)):
            cause = "would put a secret in the record, which stores every setting"
            advice = "Leave the secret in the environment, which the ranks inherit"
            raise Refused(Problem(cause, advice=advice, subject=f"{key}.{name}", origin=layer.location))


def _is_user_choice(key: str, value: Any, layer: Layer) -> bool:
    """Returns whether the user set the value, or a file of theirs did, or the value is not the schema's default."""
    is_users_file = layer.file is not None and not layer.file.is_relative_to(PACKAGED_DIR / "conf")
    return bool(layer.origin) or is_users_file or msgspec.to_builtins(value) != DEFAULTS[key]


def _find_origins(layers: ConfigLayers) -> dict[str, str]:
    """Returns where the user set each key. Picking a preset counts as setting whatever any file says of its group."""
    origin_by_group = {layer.group: layer.origin for layer in layers.defaults_list.layers if layer.origin}
    origins = {}
    for key in DEFAULTS:
        layer = layers.merged.set_by[key]
        section = key.partition(".")[0]
        if layer.origin:
            origins[key] = layer.origin
        elif layer.file and section in origin_by_group:
            origins[key] = origin_by_group[section]
    return origins


def _open_sweep_problems(layers: ConfigLayers) -> Iterator[Problem]:
    """Yields a problem for each recipe that still sweeps over some keys, since a Config is a single point."""
    for recipe in layers.recipes:
        if recipe.sweep:
            cause = f"is a sweep over {', '.join(recipe.sweep)}"
            yield Problem(cause, advice="Give each of those keys one value here", subject=f"The {recipe.layer.origin}")


def _misplaced_key_problems(layers: ConfigLayers) -> Iterator[Problem]:
    """Yields a problem for each key that a file sets and that nothing would read."""
    merged = layers.merged
    for key in merged.extra_keys():
        layer = merged.set_by[key]
        if "." in key or not layers.is_user_section(key):
            yield unknown_key_problem(key, layer.location)
        elif setting := _setting_buried_in(key, layer, merged.values):
            cause = f"sets {setting} under `{key}`, where nothing reads it"
            advice = "Make `# @package _global_` the file's first line"
            yield Problem(cause, advice=advice, subject=short_path(str(layer.file)))

    for layer in (*layers.defaults_list.layers, *(recipe.layer for recipe in layers.recipes)):
        if "hydra.searchpath" in flatten(layer.values) and layer.file != layers.presets.root.file:
            cause = "is read only from the root config or the command line"
            yield Problem(cause, advice="Move it there", subject="hydra.searchpath", origin=layer.location)


def _setting_buried_in(section: str, layer: Layer, values: Mapping[str, Any]) -> str | None:
    """Returns the first pipeline setting that a preset put, unread, under the user's own section.

    Returns None if there is no such setting, or if an interpolation refers to that section.
    """
    if section in ("vars", "hydra") or not layer.is_in_user_group or not isinstance(values[section], Mapping):
        return None
    settings = [key for key in flatten(values[section]) if is_pipeline_key(key)]
    if not layer.origin:  # a default preset, such as `paths`, may well have an output_dir of its own
        settings = [key for key in settings if "." in key]
    if not settings or any(f"{{{section}" in text for _, text in find_interpolations(values)):
        return None
    return settings[0]


def to_tree(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings nested and escaped, so that reading them back as a recipe gives the same settings."""
    builtins = msgspec.to_builtins(values)
    return nest({key: value if key in TEXT_KEYS else escape(value) for key, value in builtins.items()})


def to_yaml(values: Mapping[str, Any], user_values: Mapping[str, Any] | None = None) -> str:
    """Returns the settings as the text of a recipe, followed by the user's own values without their secrets."""
    tree = to_tree(values) | redact_value(user_values or {})
    if not tree:
        return dump_yaml(tree)
    return "".join(_dump_section(pickle.dumps({name: section})) for name, section in tree.items())


@lru_cache(maxsize=256)
def _dump_section(pickled_section: bytes) -> str:
    """Returns a section as YAML. It comes pickled, since a dict cannot be the key of a cache.

    PyYAML is slow, and the records of a sweep's points share most of their sections.
    """
    return dump_yaml(pickle.loads(pickled_section))


def dump_yaml(tree: Any) -> str:
    """Returns a tree or a single value as YAML, with the keys in their order."""
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    if text.endswith("\n...\n"):  # YAML's end marker, which follows a single value
        return text.removesuffix("...\n")
    return text
