"""What `--cfg` and `--info` print."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

from pipeline.config import Config
from pipeline.config.compose import compose, drafted, scope_of, to_tree
from pipeline.config.draft import Draft, Invocation
from pipeline.config.interpolation import Scope, escaped, templates
from pipeline.config.keys import nest
from pipeline.errors import Refused
from pipeline.redaction import redact_value
from pipeline.text import short_path


def config_tree(
    arguments: Sequence[str], config_dirs: Sequence[str], what: str, *, resolve: bool, as_recipe: bool
) -> tuple[dict[str, Any], Config]:
    """Our settings are always resolved. The user's own values, and Hydra's, are as written unless `resolve`."""
    config = compose(arguments, config_dirs, invocation=(invocation := Invocation()))
    tree = {} if what == "hydra" else (to_tree if as_recipe else nest)(config.values)
    others = {} if what == "hydra" else dict(config.own)
    if what != "job" or (resolve and others):
        draft, problems = drafted(arguments, config_dirs, None, invocation)
        scope = scope_of(draft, problems, None, hydra=what != "job")
        if what != "job":
            others = {"hydra": _hydra(scope, draft, resolve)} | others
        for key in config.own.keys() & others.keys() if resolve else ():
            others[key] = escaped(scope.value(key)) if as_recipe else scope.value(key)
    return tree | redact_value(others), config


def _hydra(scope: Scope, draft: Draft, resolve: bool) -> dict[str, Any]:
    written: Any = OmegaConf.to_container(scope.tree.hydra, enum_to_str=True)
    shown = {
        key: scope.value(f"hydra.{key}") if resolve and any(templates(value)) else value
        for key, value in written.items()
        if key not in ("help", "hydra_help")
    }
    if space := draft.search_space:
        shown["sweeper"]["params"] = space
    return shown


def selected(tree: dict[str, Any], package: str) -> Any:
    """A section under its name, so that it is still a recipe, or one value alone."""
    found: Any = tree
    names = [] if package == "_global_" else package.split(".")
    for depth, name in enumerate(names):
        if isinstance(found, dict) and (rest := ".".join(names[depth:])) in found and "." in rest:
            return found[rest]
        if not isinstance(found, dict) or name not in found:
            raise Refused(f"There is no section or setting {package}. `pipeline --cfg job` lists them.")
        found = found[name]
    if isinstance(found, dict):
        for name in reversed(names):
            found = {name: found}
    return found


def print_info(topic: str, arguments: Sequence[str], config_dirs: Sequence[str]) -> None:
    """Hydra's own tables, and the recipes that lie over its defaults list."""
    draft, problems = drafted(arguments, config_dirs, None, Invocation())
    problems.check()
    presets, several = draft.presets, ["searchpath", "defaults-tree", "defaults"]
    for each in {"all": ["plugins", *several], "config": several}.get(topic, [topic]):
        with _logging_kept(), presets.composing():
            Hydra("pipeline", presets.loader).show_info(each, presets.root.name, [*presets.searchpath, *draft.picks])
    if topic not in ("plugins", "searchpath") and draft.recipes:
        print(
            "\nThen these recipes, in order:", *(short_path(str(each.layer.file)) for each in draft.recipes), sep="\n  "
        )


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Hydra prints through a handler that it adds to the root logger."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
