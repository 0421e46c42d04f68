"""Resolves `${...}` with OmegaConf one key at a time, so that every fault is found and its key is named."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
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


def escape(value: Any) -> Any:
    """Returns the value with every `${` escaped, so that OmegaConf gives the original back."""
    if isinstance(value, Mapping):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # backslashes just before `${` must be doubled
    return value


def find_interpolations(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yields (name, text) for each string in a tree that has an interpolation. The name is the nearest key above."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_interpolations(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_interpolations(item, name)
    elif isinstance(value, str) and "${" in value:
        yield name, value


def has_interpolation(value: Any) -> bool:
    """Returns whether any string in the value, at any depth, has a `${`."""
    return any(find_interpolations(value))


class ReusableTree:
    """A DictConfig that the points of a sweep share, since filling a new one is most of the work of composing."""

    def __init__(self) -> None:
        self._tree = OmegaConf.create()
        self._reprs: dict[str, str] = {}

    def fill(self, values: Mapping[str, Any]) -> tuple[DictConfig, dict[str, Exception]]:
        """Returns the tree updated to hold the values, and the error for each value that OmegaConf rejects.

        The tree is valid until the next call.
        """
        reprs = {key: repr(value) for key, value in values.items()}  # 1, 1.0 and True are equal, but print differently
        if reprs.keys() != self._reprs.keys():
            self._tree = OmegaConf.create()
            self._reprs = {}
        changed = {key: value for key, value in values.items() if reprs[key] != self._reprs.get(key)}
        errors = _update_tree(self._tree, changed)
        self._reprs = {} if errors else reprs
        return self._tree, errors


def _update_tree(tree: DictConfig, values: Mapping[str, Any]) -> dict[str, Exception]:
    """Puts values into a tree, and returns the error for each value that OmegaConf rejects."""
    errors: dict[str, Exception] = {}
    for key, value in values.items():
        try:
            OmegaConf.update(tree, key, escape(value) if key in TEXT_KEYS else value, merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            errors[key] = error
    return errors


class Interpolator:
    """Resolves the interpolations in one config's values.

    The values are added to `hydra_config` if there is one. `clock` caches `${now:...}` for the whole command.
    """

    def __init__(
        self, values: Mapping[str, Any], hydra_config: DictConfig | None, clock: dict[str, Any], reusable: ReusableTree
    ) -> None:
        if not OmegaConf.has_resolver("now"):
            setup_globals()
        _check_lookup_count({key: value for key, value in values.items() if key not in TEXT_KEYS})
        self._values = values
        self._clock = clock
        self._hydra_config = hydra_config
        self._reusable = reusable
        self._errors = {} if hydra_config is None else _update_tree(hydra_config, values)
        self.has_hydra_config = hydra_config is not None

    @cached_property
    def tree(self) -> DictConfig:
        """Returns the values as a DictConfig. Filling it is slow, so that waits until an interpolation needs it."""
        if self._hydra_config is not None:
            return self._hydra_config
        tree, self._errors = self._reusable.fill(self._values)
        return tree

    def resolve(self, key: str, origin: str | None = None) -> Any:
        """Returns a key's value with its interpolations resolved. Raises Refused, citing `origin`, if one fails.

        The value of a key in TEXT_KEYS is returned as it was written.
        """
        if key in self._values and (key in TEXT_KEYS or not has_interpolation(self._values[key])):
            return self._values[key]
        try:
            with self._resolver_state():  # fills the tree, and so finds the errors
                if key in self._errors:
                    raise self._errors[key]
                value = OmegaConf.select(self.tree, key, throw_on_missing=True)
                return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, ValueError, RecursionError) as error:
            cause = f"cannot be interpolated: {first_line(error)}"
            advice = r"Write \${ for the characters themselves"
            if key in self._values:
                raise Refused(Problem(cause, advice=advice, key=key, value=self._values[key], origin=origin)) from None
            raise Refused(Problem(cause, advice=advice, subject=key)) from None

    @contextmanager
    def _resolver_state(self) -> Iterator[None]:
        """Sets what `${now:...}` and `${hydra:...}` read during the block, then restores Hydra's global config."""
        previous = HydraConfig.instance().cfg
        OmegaConf.set_cache(self.tree, OmegaConf.get_cache(self.tree) | self._clock)
        if "hydra" in self.tree:
            HydraConfig.instance().cfg = self.tree  # type: ignore[assignment]
        try:
            yield
        finally:
            HydraConfig.instance().cfg = previous
            self._clock.update(now=OmegaConf.get_cache(self.tree)["now"])


def _check_lookup_count(values: Mapping[str, Any]) -> None:
    """Raises Refused if resolving one value would take more than MAX_LOOKUPS lookups.

    OmegaConf resolves a value each time that it is named, so thirty values that each name the next twice never end.
    """
    references: dict[str, list[str]] = {}  # the names that each value refers to; a name is a key's last part
    for key, value in values.items():
        for name, text in find_interpolations(value, key.rpartition(".")[2]):
            referenced = [path.rpartition(".")[2] for path in _REFERENCE.findall(text)]
            references.setdefault(name, []).extend(referenced)

    @cache
    def count_lookups(name: str) -> int:
        """Returns the lookups that resolving this name takes, including its own."""
        referenced = references.pop(name, ())  # popped, so that a cycle is left for OmegaConf to report
        return 1 + sum(map(count_lookups, referenced))

    for name in list(references):
        if count_lookups(name) > MAX_LOOKUPS:
            cause = f"takes more than the limit of {MAX_LOOKUPS:,} lookups to interpolate"
            raise Refused(Problem(cause, advice="Nest fewer interpolations", limit=MAX_LOOKUPS, subject=name))
