"""Settings come in layers: presets, recipes, the command line. A later one wins, and each value keeps its origin."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.config.keys import DEFAULTS, MAPPINGS, NESTED, is_ours, setting_of
from pipeline.config.schema import GROUPS

REMOVED = object()  # the value of `~key`

# Setting a key clears these, where a lower layer gave them.
_SUPERSEDES = {
    "prompts.text": ("prompts.file", "prompts.format", "prompts.column"),
    "prompts.file": ("prompts.text",),
    "model.source": ("model.shape", "model.revision", "model.variant"),
}


@dataclass(frozen=True)
class Layer:
    """Values by dotted key, in OmegaConf's syntax. Only the text keys are literal."""

    values: Mapping[str, Any]
    kind: Literal["preset", "experiment", "recipe", "typed", "record"]  # "experiment": picked in a group of one's own
    origin: str | None = None  # None where nobody asked for it: a default
    file: Path | None = None
    group: str | None = None  # that it is a preset of, or is included by one of

    @property
    def is_own(self) -> bool:
        return self.group not in (None, *GROUPS)

    @property
    def clears(self) -> list[str]:
        """The root and its presets are merged as Hydra would, and so clear nothing."""
        if self.kind in ("preset", "record"):
            return []
        return [
            other
            for key, others in _SUPERSEDES.items()
            if self.values.get(key) not in (None, REMOVED)
            for other in others
        ]


class Stack:
    """The outcome of the layers so far. Keys that are not ours, such as `vars` and `hydra`, hold whole trees."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = dict(DEFAULTS)
        self.layers = dict.fromkeys(DEFAULTS, Layer({}, "preset"))

    def apply(self, layer: Layer) -> None:
        self.reset(*layer.clears)
        paths = {key: _path(key) for key in layer.values}
        for key in sorted(paths, key=lambda key: len(paths[key])):  # a whole mapping, and then its entries
            (holder, *inner), value = paths[key], layer.values[key]
            if inner:
                drops = value is REMOVED or (value is None and holder in MAPPINGS)
                tree = self.values.get(holder)
                if holder in DEFAULTS and _family(layer) != "preset":  # it states all of that entry
                    tree = _with_entry(tree, inner, None)
                value = _with_entry(tree, inner, REMOVED if drops else value)
            elif (
                value == "???"
                and layer.kind == "preset"
                and self.layers.get(holder, layer).file
                and self.values.get(holder)
            ):
                continue  # Hydra's mark for a value to be given replaces none that a file gave
            elif value is REMOVED:
                self.reset(key)
                continue
            elif isinstance(value, Mapping):
                # Presets add to a mapping, as in Hydra, and so do recipes. Otherwise a layer states all of it.
                adds = holder not in DEFAULTS or _family(layer) == _family(self.layers[holder]) != "typed"
                value = _merged(self.values.get(holder) if adds else None, _undotted(holder, value))
            self.values[holder], self.layers[holder] = value, layer

    def reset(self, *keys: str) -> None:
        for key in keys:
            self.values[key], self.layers[key] = DEFAULTS.get(key), Layer({}, "preset")

    def foreign(self) -> Iterator[str]:
        return (key for key in self.values if key not in DEFAULTS)


def _family(layer: Layer) -> str:
    return "preset" if layer.kind == "experiment" else layer.kind


def _path(key: str) -> list[str]:
    """The key that holds the value, and the names that lead to it there. A metric's name may have dots."""
    holder = setting_of(key) if is_ours(key) else key.partition(".")[0]
    name = key[len(holder) + 1 :]
    return [holder, *filter(None, name.split(".") if holder in NESTED or holder not in DEFAULTS else [name])]


def _undotted(holder: str, mapping: Mapping[Any, Any]) -> Any:
    tree: Any = {}
    for written, value in mapping.items():
        name = str(written) if holder == "generation.logit_bias" else written  # as `generation.logit_bias.5` has it
        tree = _with_entry(tree, _path(f"{holder}.{name}")[1:] if "." in str(name) else [name], value)
    return tree


def _with_entry(tree: Any, names: Sequence[Any], value: Any) -> dict[Any, Any]:
    name, *inner = names
    entries = dict(tree) if isinstance(tree, Mapping) else {}
    entries[name] = _with_entry(entries.get(name), inner, value) if inner else _merged(entries.get(name), value)
    if value is REMOVED and entries[name] in (REMOVED, {}):
        del entries[name]
    return entries


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{name: _merged(old.get(name), value) for name, value in new.items()}}
