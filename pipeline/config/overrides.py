"""Command-line overrides: Hydra's grammar for values and sweeps, but text and paths as typed."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.interpolation import escaped
from pipeline.config.json_schema import schema_text
from pipeline.config.keys import DEFAULTS, KEYS, MAPPINGS, setting_of
from pipeline.config.layers import REMOVED
from pipeline.config.schema import GROUPS, PATH_KEYS, TAGS, TEXT_KEYS
from pipeline.errors import Refused
from pipeline.redaction import redact_overrides
from pipeline.text import first_line

CHOICES = frozenset({*GROUPS, "recipe"})  # keys whose value names a file
ROOT_NAME = "hydra.job.config_name"  # what --config-name sets
SEARCH_SPACE = "hydra.sweeper.params"
_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")  # interpolated, but not parsed
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def split(argument: str) -> tuple[str, str | None]:
    """The key without Hydra's prefixes, and what follows the first `=`."""
    head, equals, typed = argument.partition("=")
    if not equals and not head.startswith("~"):
        raise Refused(f"{argument!r} is not an override. Write key=value, and quote a value that has spaces.")
    return head.lstrip("+~"), None if head.startswith("~") else typed


def is_as_typed(key: str) -> bool:
    """Whether its value is never parsed or swept."""
    return key in TEXT_KEYS or key.startswith((TAGS, f"{SEARCH_SPACE}."))


def recordable(words: Iterable[str]) -> tuple[str, ...]:
    """A command without its secrets."""
    return tuple(redact_overrides(words, lambda key: setting_of(key) in KEYS))


def typed_value(key: str, typed: str | None) -> Any:
    """As a layer holds it."""
    if typed is None:
        return REMOVED
    if is_as_typed(key):
        return escaped(typed) if key.startswith(TAGS) else typed
    if key in PATH_KEYS:
        return None if typed == "null" else escaped(typed)
    if key == "evaluate.tasks" and not typed.startswith("["):  # names and paths between commas, as lm-eval takes them
        return [name.strip() for name in typed.split(",") if name.strip() not in ("", "null")]
    if key in _FOLDERS and not typed.startswith(("'", '"')):
        return typed
    parsed = hydra_parse(key, typed)
    if parsed.is_sweep_override():
        raise Refused(f"{key}={typed} gives several values. Add -m to run each of them.")
    return parsed.value()


def listed_names(typed: str) -> list[str]:
    """`[a,b]` as its names, and anything else as one name."""
    if not (typed.startswith("[") and typed.endswith("]")):
        return [typed]
    return [name for word in typed[1:-1].split(",") if (name := word.strip().strip("'\""))]


def hydra_parse(key: str, typed: str) -> HydraOverride:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={typed}"])[0]
    except (HydraException, RecursionError):
        raise Refused(f"The value in {key}={typed} cannot be read. Give a number or a single word.") from None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """A mapping, nested or with dotted keys, as the overrides that say the same."""
    return [_override(key, value, literal) for key, value, literal in _leaves(settings, "")]


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any, bool]]:
    """A DictConfig's interpolations are resolved in its owner's config. Those that cannot be are left for us."""
    for name in tree:
        key, literal, error = f"{prefix}{name}", isinstance(tree, DictConfig), ""
        try:
            value = OmegaConf.to_container(tree[name], resolve=True) if OmegaConf.is_list(tree[name]) else tree[name]
        except OmegaConfBaseException as unresolved:
            written: Any = OmegaConf.to_container(tree)
            value, literal, error = written[name], False, first_line(unresolved)
        if (key, value) == ("cache_dir", DEFAULTS["cache_dir"]):  # from a copy of our root
            continue
        if error and key in TEXT_KEYS | PATH_KEYS | CHOICES:  # which would be taken as typed
            raise Refused(f"{key} cannot be read from the config: {error}. Give it a value.")
        if isinstance(value, Mapping) and (key not in KEYS or key in MAPPINGS):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, os.fspath(value) if isinstance(value, os.PathLike) else value, literal


def _override(key: str, value: Any, literal: bool) -> str:
    as_typed = key in TEXT_KEYS | PATH_KEYS | CHOICES or key.lstrip("+").startswith(("hydra/", TAGS))
    if as_typed and value is None:
        return f"~{key}"
    if key == "generation.json_schema" and isinstance(value, Mapping):
        return f"{key}={schema_text(OmegaConf.to_container(value) if isinstance(value, DictConfig) else value, key)}"
    if as_typed and isinstance(value, list | tuple):
        joined = {"generation.stop": json.dumps(value), "launch.sbatch": shlex.join(map(str, value))}
        return f"{key}={joined.get(key, '[' + ','.join(map(str, value)) + ']')}"
    return f"{key}={value if as_typed else _in_grammar(escaped(value) if literal else value)}"


def _in_grammar(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_in_grammar, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_in_grammar(each)}" for name, each in value.items()) + "}"
    if isinstance(value, str):
        return value if value.isidentifier() and value.isascii() and value.lower() not in _KEYWORDS else quoted(value)
    return "null" if value is None else str(value).lower()
