"""Parses and writes command-line overrides. Values follow Hydra's grammar, but text and paths are taken as typed."""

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

from pipeline.config.interpolation import escape
from pipeline.config.json_schema import schema_text
from pipeline.config.keys import DEFAULTS, KEYS, MAPPING_KEYS, setting_of
from pipeline.config.layers import REMOVED
from pipeline.config.schema import GROUPS, PATH_KEYS, TAGS_PREFIX, TEXT_KEYS
from pipeline.errors import Problem, Refused
from pipeline.redaction import redact_overrides
from pipeline.text import first_line

CONFIG_NAME_KEY = "hydra.job.config_name"  # the key that --config-name sets
SEARCH_SPACE_KEY = "hydra.sweeper.params"
_UNPARSED_KEYS = TEXT_KEYS | PATH_KEYS | {*GROUPS, "recipe"}  # their values do not go through Hydra's grammar
_HYDRA_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")  # interpolated, but not parsed
_GRAMMAR_KEYWORDS = ("null", "true", "false", "inf", "nan")


def split_override(argument: str) -> tuple[str, str | None]:
    """Returns an override's key without Hydra's + or ~, and the text after the first `=`, which is None for `~key`.

    Raises Refused if the argument is neither `key=value` nor `~key`.
    """
    head, equals, text = argument.partition("=")
    key = head.lstrip("+~")
    if head.startswith("~"):
        return key, None
    if not equals:
        raise Refused(f"{argument!r} is not an override. Write key=value, and quote a value that has spaces.")
    return key, text


def is_literal_key(key: str) -> bool:
    """Returns whether the key's value is taken as typed: never parsed, and never swept."""
    return key in TEXT_KEYS or key.startswith((TAGS_PREFIX, f"{SEARCH_SPACE_KEY}."))


def without_secrets(words: Iterable[str]) -> tuple[str, ...]:
    """Returns a command's words with their secrets redacted, so that they can be stored."""
    return tuple(redact_overrides(words, lambda key: setting_of(key) in KEYS))


def parse_value(key: str, text: str | None) -> Any:
    """Returns an override's value in the form that a Layer holds, which is REMOVED for `~key` (a text of None).

    Raises Refused if the text is a sweep, or cannot be parsed.
    """
    if text is None:
        return REMOVED
    if is_literal_key(key):
        return escape(text) if key.startswith(TAGS_PREFIX) else text
    if key in PATH_KEYS:
        return None if text == "null" else escape(text)
    if key in ("evaluate.tasks", "evaluate.scorers") and not text.startswith("["):  # between commas, as in lm-eval
        return [name.strip() for name in text.split(",") if name.strip() not in ("", "null")]
    if key in _HYDRA_FOLDER_KEYS and not text.startswith(("'", '"')):
        return text

    parsed = parse_with_hydra(key, text)
    if parsed.is_sweep_override():
        raise Refused(needs_multirun_problem(key, text))
    return parsed.value()


def needs_multirun_problem(key: str, text: str, origin: str | None = None) -> Problem:
    """Returns the problem with a key that is given several values outside a sweep."""
    return Problem("gives several values", advice="Add -m to run each of them", key=key, value=text, origin=origin)


def parse_names(text: str) -> list[str]:
    """Returns the names in a list such as `[a,b]`. Any other text is one name."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    names = [word.strip().strip("'\"") for word in text[1:-1].split(",")]
    return [name for name in names if name]


def parse_with_hydra(key: str, text: str) -> HydraOverride:
    """Returns `key=text` parsed by Hydra's grammar. Raises Refused if the grammar rejects the text."""
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except (HydraException, RecursionError):
        raise Refused(Problem("cannot be parsed", advice="Give a number or one word", key=key, value=text)) from None


def quote(text: str) -> str:
    """Returns the text as a quoted string in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Returns the overrides that say the same as a mapping, which may be nested or have dotted keys."""
    return [_format_override(key, value, is_resolved) for key, value, is_resolved in _leaf_values(settings, "")]


def _leaf_values(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any, bool]]:
    """Yields each leaf's dotted key, its value, and whether its interpolations are already resolved.

    A `cache_dir` that is at its default is left out.
    """
    for name in tree:
        key = f"{prefix}{name}"
        value, is_resolved = _read_entry(tree, name, key)
        if key == "cache_dir" and value == DEFAULTS["cache_dir"]:  # it comes from a copy of the packaged root config
            continue
        if isinstance(value, Mapping) and (key not in KEYS or key in MAPPING_KEYS):
            yield from _leaf_values(value, f"{key}.")
        elif isinstance(value, os.PathLike):
            yield key, os.fspath(value), is_resolved
        else:
            yield key, value, is_resolved


def _read_entry(tree: Mapping[Any, Any], name: Any, key: str) -> tuple[Any, bool]:
    """Returns one value of a mapping, and whether its interpolations are resolved.

    A DictConfig's interpolations are resolved in its owner's config. One that fails there is returned as written, for
    `compose` to resolve. Raises Refused instead if `compose` would take that key's value as plain text.
    """
    try:
        value = tree[name]
        if OmegaConf.is_list(value):
            value = OmegaConf.to_container(value, resolve=True)
        return value, isinstance(tree, DictConfig)
    except OmegaConfBaseException as error:
        written: Any = OmegaConf.to_container(tree)
        is_default_cache_dir = key == "cache_dir" and written[name] == DEFAULTS["cache_dir"]
        if key in _UNPARSED_KEYS and not is_default_cache_dir:  # `compose` would take the interpolation as plain text
            cause = f"cannot be read from the config: {first_line(error)}"
            raise Refused(Problem(cause, advice="Give it a value", subject=key)) from None
        return written[name], False


def _format_override(key: str, value: Any, is_resolved: bool) -> str:
    """Returns the override that sets a key to a Python value."""
    is_unparsed = key in _UNPARSED_KEYS or key.lstrip("+").startswith(("hydra/", TAGS_PREFIX))
    if not is_unparsed:
        return f"{key}={_format_for_hydra(escape(value) if is_resolved else value)}"
    if value is None:
        return f"~{key}"
    if key == "generation.json_schema" and isinstance(value, Mapping):
        schema = OmegaConf.to_container(value) if isinstance(value, DictConfig) else value
        return f"{key}={schema_text(schema, key)}"
    if not isinstance(value, list | tuple):
        return f"{key}={value}"
    if key == "generation.stop":
        return f"{key}={json.dumps(value)}"
    if key == "launch.sbatch":
        return f"{key}={shlex.join(map(str, value))}"
    return f"{key}=[{','.join(map(str, value))}]"


def _format_for_hydra(value: Any) -> str:
    """Returns a Python value written in Hydra's override grammar."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_for_hydra, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_format_for_hydra(item)}" for name, item in value.items()) + "}"
    if isinstance(value, str):
        is_plain_word = value.isidentifier() and value.isascii() and value.lower() not in _GRAMMAR_KEYWORDS
        return value if is_plain_word else quote(value)
    return "null" if value is None else str(value).lower()
