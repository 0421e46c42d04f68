"""Merges layers of settings: presets, recipes, the command line. A later layer wins, and values keep their origins."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pipeline.config import citable_origin
from pipeline.config.keys import DEFAULTS, MAPPING_KEYS, NESTED_MAPPING_KEYS, is_pipeline_key, setting_of
from pipeline.config.schema import GROUPS
from pipeline.text import short_path

REMOVED = object()  # the value of `~key`
MISSING = "???"  # Hydra's mark for a value that the user must give

# Setting one of these keys resets the listed keys, where a lower layer set them.
_CLEARED_BY = {
    "prompts.text": ("prompts.file", "prompts.format", "prompts.column"),
    "prompts.file": ("prompts.text",),
    "model.source": ("model.shape", "model.revision", "model.variant"),
}


@dataclass(frozen=True)
class Layer:
    """The values from one source, by dotted key. They are in OmegaConf's syntax, except that TEXT_KEYS are literal."""

    values: Mapping[str, Any]
    # An "experiment" is a preset that was picked in one of the user's own groups.
    kind: Literal["preset", "experiment", "recipe", "command_line", "record"]
    origin: str | None = None  # how messages name the source; None for a default, which nobody asked for
    file: Path | None = None
    group: str | None = None  # the group of this preset, or of the preset that includes this file

    @property
    def is_in_user_group(self) -> bool:
        """Returns whether the layer is a preset of a config group that the user added."""
        return self.group not in (None, *GROUPS)

    @property
    def location(self) -> str | None:
        """Returns the layer's origin, or else its file, for a message. Returns None for the command line."""
        if self.file and not self.origin:
            return short_path(self.file)
        return citable_origin(self.origin)

    @property
    def cleared_keys(self) -> list[str]:
        """Returns the keys that this layer resets by setting others, as `prompts.file` resets `prompts.text`."""
        if self.kind in ("preset", "record"):  # the root config and its presets are merged as Hydra would merge them
            return []
        cleared: list[str] = []
        for key, others in _CLEARED_BY.items():
            if self.values.get(key) not in (None, REMOVED):
                cleared += others
        return cleared

    def filtered(self, keep: Callable[[str], bool]) -> "Layer":
        """Returns a copy that has only the keys for which `keep` is true."""
        return replace(self, values={key: value for key, value in self.values.items() if keep(key)})


_SCHEMA_DEFAULTS = Layer({}, "preset")


class MergedLayers:
    """The values after the layers so far. A key outside the schema, such as `vars` or `hydra`, holds a whole tree."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = dict(DEFAULTS)
        self.set_by = dict.fromkeys(DEFAULTS, _SCHEMA_DEFAULTS)  # the last layer that set each key

    def extra_keys(self) -> Iterator[str]:
        """Yields the keys that are not in the schema."""
        return (key for key in self.values if key not in DEFAULTS)

    def apply(self, layer: Layer) -> None:
        """Merges a layer over the values so far."""
        for key in layer.cleared_keys:
            self._reset(key)

        paths = {key: _split_key(key) for key in layer.values}
        for key in sorted(paths, key=lambda key: len(paths[key])):  # a whole mapping first, and then its entries
            setting, *entry_path = paths[key]
            value = layer.values[key]
            if entry_path:
                self._set_entry(setting, entry_path, value, layer)
            elif value is REMOVED:
                self._reset(key)
            elif isinstance(value, Mapping):
                self._set_mapping(setting, value, layer)
            elif not self._is_needless_placeholder(setting, value, layer):
                self._set(setting, value, layer)

    def _set(self, key: str, value: Any, layer: Layer) -> None:
        self.values[key] = value
        self.set_by[key] = layer

    def _reset(self, key: str) -> None:
        """Puts a key back to the schema's default."""
        self._set(key, DEFAULTS.get(key), _SCHEMA_DEFAULTS)

    def _set_entry(self, key: str, entry_path: Sequence[str], value: Any, layer: Layer) -> None:
        """Sets one entry of the mapping that `key` holds. REMOVED deletes the entry, as does None in MAPPING_KEYS."""
        tree = self.values.get(key)
        if key in DEFAULTS and _merge_kind(layer) != "preset":  # the layer replaces the whole entry
            tree = _with_entry(tree, entry_path, None)
        if value is None and key in MAPPING_KEYS:
            value = REMOVED
        self._set(key, _with_entry(tree, entry_path, value), layer)

    def _set_mapping(self, key: str, mapping: Mapping[Any, Any], layer: Layer) -> None:
        """Merges a mapping into the one that `key` holds, or replaces that one, as `_extends_mapping` decides."""
        value = _expand_dotted_names(key, mapping)
        if self._extends_mapping(key, layer):
            value = _deep_merge(self.values.get(key), value)
        self._set(key, value, layer)

    def _extends_mapping(self, key: str, layer: Layer) -> bool:
        """Returns whether the layer's mapping for `key` adds to the mapping so far, and does not replace it.

        Outside the schema it always adds. Otherwise a preset adds to a preset's, as in Hydra, and a recipe to a
        recipe's.
        """
        if key not in DEFAULTS:
            return True
        kind = _merge_kind(layer)
        return kind == _merge_kind(self.set_by[key]) and kind != "command_line"

    def _is_needless_placeholder(self, key: str, value: Any, layer: Layer) -> bool:
        """Returns whether a preset says `???` for a value that an earlier file gave. Hydra keeps that value."""
        if value != MISSING or layer.kind != "preset":
            return False
        return bool(self.set_by.get(key, layer).file and self.values.get(key))


def _merge_kind(layer: Layer) -> str:
    """Returns the layer's kind for merging mappings, where an experiment is a preset like any other."""
    return "preset" if layer.kind == "experiment" else layer.kind


def _split_key(key: str) -> list[str]:
    """Returns the key that holds a value, followed by the names that lead to the value inside that key's mapping."""
    holder = setting_of(key) if is_pipeline_key(key) else key.partition(".")[0]
    rest = key[len(holder) + 1 :]
    is_nested = holder in NESTED_MAPPING_KEYS or holder not in DEFAULTS
    names = rest.split(".") if is_nested else [rest]  # in a flat mapping, a metric's name may have dots
    return [holder, *(name for name in names if name)]


def _expand_dotted_names(key: str, mapping: Mapping[Any, Any]) -> Any:
    """Returns the mapping of `key`, with names such as `kv.dtype` nested if that key allows nesting."""
    tree: Any = {}
    for name, value in mapping.items():
        if "." in str(name):
            path = _split_key(f"{key}.{name}")[1:]
        elif key == "generation.logit_bias":
            path = [str(name)]  # as `generation.logit_bias.5` on the command line gives it
        else:
            path = [name]
        tree = _with_entry(tree, path, value)
    return tree


def _with_entry(tree: Any, path: Sequence[Any], value: Any) -> dict[Any, Any]:
    """Returns a copy of the tree with the value merged in at `path`. REMOVED deletes the entry and empty parents."""
    name, *rest = path
    entries = dict(tree) if isinstance(tree, Mapping) else {}
    if rest:
        entries[name] = _with_entry(entries.get(name), rest, value)
    else:
        entries[name] = _deep_merge(entries.get(name), value)
    if value is REMOVED and entries[name] in (REMOVED, {}):
        del entries[name]
    return entries


def _deep_merge(old: Any, new: Any) -> Any:
    """Returns two mappings merged at every depth. Any other new value replaces the old value."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{name: _deep_merge(old.get(name), value) for name, value in new.items()}}
