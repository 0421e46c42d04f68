"""What `--cfg` and `--info` print."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

from pipeline.config import Config
from pipeline.config.compose import compose, load_layers, make_interpolator, to_tree
from pipeline.config.interpolation import Interpolator, escape, has_interpolation
from pipeline.config.keys import nest
from pipeline.config.loading import ConfigLayers, Invocation
from pipeline.errors import Problem, Refused
from pipeline.redaction import redact_value
from pipeline.text import short_path

_CONFIG_TABLES = ["searchpath", "defaults-tree", "defaults"]
_TABLES_BY_TOPIC = {"all": ["plugins", *_CONFIG_TABLES], "config": _CONFIG_TABLES}


def config_tree(
    arguments: Sequence[str], config_dirs: Sequence[str], what: str, *, resolve: bool, as_recipe: bool
) -> tuple[dict[str, Any], Config]:
    """Returns the tree that `--cfg WHAT` prints, where `what` is job, hydra or all, and the composed Config.

    Settings are always resolved. The user's own values and Hydra's stay as written, unless `resolve` is set.
    `as_recipe` escapes resolved values, so that the tree can be read back as a recipe. Secrets are masked.
    """
    invocation = Invocation()
    config = compose(arguments, config_dirs, invocation=invocation)
    shows_job = what != "hydra"
    shows_hydra = what != "job"

    settings: dict[str, Any] = {}
    user_values: dict[str, Any] = {}
    if shows_job:
        settings = to_tree(config.values) if as_recipe else nest(config.values)
        user_values = dict(config.user_values)

    hydra_values = {}
    if shows_hydra or (resolve and user_values):
        layers, problems = load_layers(arguments, config_dirs, base=None, invocation=invocation)
        interpolator = make_interpolator(layers, problems, point=None, with_hydra=shows_hydra)
        if shows_hydra:
            hydra_values = {"hydra": _hydra_tree(interpolator, layers, resolve)}
        if resolve:
            user_values = {key: interpolator.resolve(key) for key in user_values}
        if resolve and as_recipe:
            user_values = escape(user_values)
    return settings | redact_value(hydra_values | user_values), config


def _hydra_tree(interpolator: Interpolator, layers: ConfigLayers, resolve: bool) -> dict[str, Any]:
    """Returns the `hydra` node to print, without Hydra's help templates."""
    written: Any = OmegaConf.to_container(interpolator.tree.hydra, enum_to_str=True)
    tree = {key: value for key, value in written.items() if key not in ("help", "hydra_help")}
    if resolve:
        tree |= {key: interpolator.resolve(f"hydra.{key}") for key, value in tree.items() if has_interpolation(value)}
    if layers.search_space:
        tree["sweeper"]["params"] = layers.search_space
    return tree


def select_package(tree: dict[str, Any], package: str) -> Any:
    """Returns the part of the tree that `--package` names. Raises Refused if the tree has no such part.

    A section comes nested under its own name, so that it is still a recipe. A single value comes bare.
    """
    names = [] if package == "_global_" else package.split(".")
    node: Any = tree
    for depth, name in enumerate(names):
        dotted_name = ".".join(names[depth:])  # the name of a metric may have dots
        if isinstance(node, dict) and "." in dotted_name and dotted_name in node:
            return node[dotted_name]
        if not isinstance(node, dict) or name not in node:
            advice = "`pipeline --cfg job` lists them"
            raise Refused(Problem("is not a section or a setting", advice=advice, subject=package))
        node = node[name]

    if isinstance(node, dict):
        for name in reversed(names):
            node = {name: node}
    return node


def print_info(topic: str, arguments: Sequence[str], config_dirs: Sequence[str]) -> None:
    """Prints Hydra's tables for `--info TOPIC`, and then the recipes that apply over its defaults list."""
    layers, problems = load_layers(arguments, config_dirs, base=None, invocation=Invocation())
    problems.check()

    presets = layers.presets
    overrides = [*presets.searchpath, *layers.group_overrides]
    for table in _TABLES_BY_TOPIC.get(topic, [topic]):
        with _restore_root_logger(), presets.refuse_hydra_errors():
            Hydra("pipeline", presets.loader).show_info(table, presets.root.name, overrides)

    if topic not in ("plugins", "searchpath") and layers.recipes:
        print("\nThen these recipes, in order:")
        for recipe in layers.recipes:
            print(f"  {short_path(str(recipe.layer.file))}")


@contextmanager
def _restore_root_logger() -> Iterator[None]:
    """Restores the root logger after the block, since Hydra prints through a handler that it adds there."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
