"""Writes imported settings as a recipe."""

from typing import Any

import yaml

from pipeline.config.compose import to_yaml
from pipeline.config.keys import KEYS, setting_of
from pipeline.config.locations import PACKAGED_DIR
from pipeline.importing.steps import SettingValues

# Without one of these the recipe would run another model. An unknown one is written as ???, which must be set.
_REQUIRED_KEYS = ("model.source", "model.adapter", "engine")
# The model that upstream's scripts load for a --model_version, when they are given no folder.
_PRESET_BY_VARIANT = {"v1_13b": "baichuan13b", "chatglm2": "chatglm2"}


def format_recipe(settings: SettingValues) -> str:
    """Returns the recipe's YAML, with a model preset in place of model.source where one matches.

    A comment on the first line lists the settings whose values are unknown. The required ones are written as ???.
    """
    preset = find_model_preset(settings)
    missing = [key for key, value in settings.items() if value is None]
    if not preset and not has_model(settings):
        missing.insert(0, "model.source")

    known = _nest_entries({key: value for key, value in settings.items() if value is not None})
    known |= {key: "???" for key in _REQUIRED_KEYS if key in missing}
    if "model.source" in missing:
        known.pop("engine", None)

    tree = yaml.safe_load(to_yaml({key: known[key] for key in KEYS if key in known}))
    if preset:  # `model:` now holds the preset's name, so the other model settings need dotted keys
        model = tree.pop("model", {})
        overrides = {f"model.{name}": value for name, value in model.items() if name != "source"}
        tree = {"model": preset, **overrides, **tree}
    text: str = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    if missing:
        return f"# Still to be set: {', '.join(missing)}\n{text}"
    return text


def has_model(settings: SettingValues) -> bool:
    """Returns whether a command gives the model or a built engine, even as an unknown value."""
    return "model.source" in settings or "engine" in settings


def find_model_preset(settings: SettingValues) -> str | None:
    """Returns the name of our preset for model.source, or for model.variant if there is no source.

    Returns None if no preset matches, or if the source has a revision. A preset has the model's shape, so it plans
    offline.
    """
    if "model.source" not in settings:
        return _PRESET_BY_VARIANT.get(settings.get("model.variant", ""))
    if "model.revision" in settings:
        return None
    for file in (PACKAGED_DIR / "conf" / "model").glob("*.yaml"):
        preset = yaml.safe_load(file.read_bytes())
        if preset.get("source", "") == settings["model.source"]:
            return file.stem
    return None


def _nest_entries(settings: SettingValues) -> SettingValues:
    """Returns the settings with each entry of a mapping nested in its setting: backend.options.a.b becomes {a: {b}}."""
    nested: SettingValues = {}
    for key, value in settings.items():
        setting = setting_of(key)
        path_in_setting = key.removeprefix(setting).split(".")[1:]
        *parents, name = [setting, *path_in_setting]
        mapping: dict[str, Any] = nested
        for parent in parents:
            if not isinstance(mapping.get(parent), dict):
                mapping[parent] = {}
            mapping = mapping[parent]
        mapping[name] = value
    return nested
