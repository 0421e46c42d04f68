"""`${...}`, resolved by OmegaConf one key at a time, so that every fault is found and named."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.schema import TEXT_KEYS
from pipeline.errors import Problem, Refused
from pipeline.text import first_line

MAX_LOOKUPS = 10_000
_REFERENCE = re.compile(r"\$\{[\s.]*(?:oc\.select:\s*)?([\w.-]+)")


def escaped(value: Any) -> Any:
    """So that OmegaConf gives it back as it is."""
    if isinstance(value, Mapping):
        return {name: escaped(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value) if isinstance(value, str) else value


def templates(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string within it that has an interpolation, and the name that it stands under."""
    if isinstance(value, Mapping):
        yield from (found for inner, each in value.items() for found in templates(each, str(inner)))
    elif isinstance(value, list | tuple):
        yield from (found for each in value for found in templates(each, name))
    elif isinstance(value, str) and "${" in value:
        yield name, value


class SharedTree:
    """Filling a DictConfig is most of the work of composing, so a sweep's point changes only what differs in it."""

    def __init__(self) -> None:
        self._tree, self._held = OmegaConf.create(), dict[str, str]()

    def holding(self, values: Mapping[str, Any]) -> tuple[DictConfig, dict[str, Exception]]:
        """It is good until the next call. Also returns why any value could not be put in it."""
        held = {key: repr(value) for key, value in values.items()}  # 1, 1.0 and true are equal, but read differently
        if held.keys() != self._held.keys():
            self._tree, self._held = OmegaConf.create(), {}
        malformed = _fill(self._tree, {key: value for key, value in values.items() if held[key] != self._held.get(key)})
        self._held = {} if malformed else held
        return self._tree, malformed


def _fill(tree: DictConfig, values: Mapping[str, Any]) -> dict[str, Exception]:
    malformed: dict[str, Exception] = {}
    for key, value in values.items():
        try:
            OmegaConf.update(tree, key, escaped(value) if key in TEXT_KEYS else value, merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            malformed[key] = error
    return malformed


class Scope:
    """`tree` starts as Hydra's own config, where that is wanted. `clock` holds what `${now:}` has said so far."""

    def __init__(
        self, values: Mapping[str, Any], tree: DictConfig | None, clock: dict[str, Any], shared: SharedTree
    ) -> None:
        if not OmegaConf.has_resolver("now"):
            setup_globals()
        self._values, self._clock = values, clock
        _check_lookups({key: value for key, value in values.items() if key not in TEXT_KEYS})
        self.tree, self._malformed = shared.holding(values) if tree is None else (tree, _fill(tree, values))

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """`${hydra:...}` reads a global, which a caller that is a Hydra application gets back."""
        before = HydraConfig.instance().cfg
        OmegaConf.set_cache(self.tree, OmegaConf.get_cache(self.tree) | self._clock)
        if "hydra" in self.tree:
            HydraConfig.instance().cfg = self.tree  # type: ignore[assignment]
        try:
            yield
        finally:
            HydraConfig.instance().cfg = before
            self._clock.update(now=OmegaConf.get_cache(self.tree)["now"])

    def value(self, key: str, origin: str | None = None) -> Any:
        if key in self._values and (key in TEXT_KEYS or not any(templates(self._values[key]))):
            return self._values[key]
        try:
            if key in self._malformed:
                raise self._malformed[key]
            with self.resolving():
                found = OmegaConf.select(self.tree, key, throw_on_missing=True)
                return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
        except (OmegaConfBaseException, ValueError, RecursionError) as error:
            cause, fix = f"cannot be interpolated: {first_line(error)}", r"Write \${ for the characters themselves"
            named = Problem(cause, (), fix, key, self._values.get(key), origin=origin)
            raise Refused(named if key in self._values else f"{key} {cause}. {fix}.") from None


def _check_lookups(values: Mapping[str, Any]) -> None:
    """OmegaConf resolves a value each time that it is named, so thirty that each name the next twice never end."""
    named: dict[str, list[str]] = {}
    for key, value in values.items():
        for name, template in templates(value, key.rpartition(".")[2]):
            named.setdefault(name, []).extend(path.rpartition(".")[2] for path in _REFERENCE.findall(template))

    @cache
    def lookups(name: str) -> int:
        return 1 + sum(map(lookups, named.pop(name, ())))  # popped, so that a cycle is left for OmegaConf to name

    if worst := next((name for name in list(named) if lookups(name) > MAX_LOOKUPS), None):
        raise Refused(
            f"Interpolating {worst} takes more than the limit of {MAX_LOOKUPS:,} lookups. Nest fewer of them."
        )
