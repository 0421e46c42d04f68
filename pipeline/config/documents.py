"""Reads the YAML files that hold settings. Presets and recipes are read in the same way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.keys import KEYS, SECTIONS, takes_list
from pipeline.config.schema import GROUPS, PATH_KEYS, TAGS_PREFIX, TEXT_KEYS
from pipeline.errors import Refused
from pipeline.text import MIB, decode_text, first_line, format_bytes

MAX_BYTES = 16 * MIB
MAX_VALUES = 100_000
NULL_TAG = "tag:yaml.org,2002:null"


class _SettingsLoader(yaml.SafeLoader):
    """Reads scalars as OmegaConf does: 1e-3 is a number, and a date is text."""


_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_SettingsLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _PresetNameLoader(_SettingsLoader):
    """Reads booleans as text, since a preset may be called `off`."""


_PresetNameLoader.add_constructor("tag:yaml.org,2002:bool", lambda _, node: node.value)


@contextmanager
def open_yaml(path: Path, kind: str) -> Iterator[tuple[str, yaml.Node | None]]:
    """Yields a file's text and its root node. `kind` is "Config" or "Recipe", for messages.

    Raises Refused, naming the file, if the file cannot be read or if the block raises ValueError.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {format_bytes(MAX_BYTES)}. Put long prompts in prompts.file")
        yield _decode_and_parse(path.read_bytes())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Use plain spaces, not tabs or no-break ones, and quote text that holds ': ' or starts with a symbol"
        raise Refused(f"{kind} {path}, line {line}, is not valid YAML: {error.problem}. {advice}.") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise Refused(f"{kind} {path} cannot be read: {first_line(error)}.") from None


@lru_cache(maxsize=128)  # each point of a sweep reads the same files
def _decode_and_parse(data: bytes) -> tuple[str, yaml.Node | None]:
    """Returns a file's text and its root node."""
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ValueError(f"{error}. Save it as UTF-8") from None
    return text, parse(text)


def parse(text: str) -> yaml.Node | None:
    """Returns the root node of a YAML document, or None if it is empty. Raises ValueError if it is too large."""
    if len(text) > MAX_VALUES:
        _check_value_count(text)
    root = yaml.compose(text, Loader=_SettingsLoader)
    if root:
        check_expansion(root)
    return root


def _check_value_count(text: str) -> None:
    """Raises ValueError if the text has more than MAX_VALUES values.

    libyaml counts them and stops at the limit. Building the nodes first would take minutes.
    """
    events = yaml.parse(text, Loader=yaml.CSafeLoader)
    values = (event for event in events if isinstance(event, yaml.NodeEvent))
    if next(islice(values, MAX_VALUES, None), None):
        raise ValueError(f"it has more than {MAX_VALUES:,} values, which is the limit. Put prompts in prompts.file")


def check_expansion(root: yaml.Node) -> None:
    """Raises ValueError if a document is too large once its aliases are expanded.

    A few hundred bytes of nested aliases can stand for more than memory holds.
    """
    pending = [root]
    num_values = 1
    num_characters = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            num_characters += len(node.value)
        else:
            children = _child_nodes(node)
            pending += children
            num_values += len(children)
        if num_values > MAX_VALUES or num_characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {format_bytes(MAX_BYTES)}"
            raise ValueError(f"with its aliases expanded, it is over the limit of {limit}. Nest fewer aliases")


def _child_nodes(node: yaml.Node) -> list[yaml.Node]:
    """Returns a mapping's keys and values, or a sequence's items."""
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value)


def nodes_by_key(node: yaml.Node | None, prefix: str = "") -> dict[str, yaml.Node]:
    """Returns a mapping's value nodes by dotted key. Only sections are flattened; any other mapping is one value.

    An empty node gives no keys. Raises ValueError if the node is not a mapping, or sets a key twice.
    """
    if node is None or node.tag == NULL_TAG:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("it is not a mapping. Write one `key: value` a line, with a space after the colon")

    nodes: dict[str, yaml.Node] = {}
    inherited: dict[str, yaml.Node] = {}
    for name, child in node.value:
        if name.tag.endswith(":merge"):  # <<: *anchor
            anchors = child.value if isinstance(child, yaml.SequenceNode) else [child]
            for anchor in anchors:
                inherited = nodes_by_key(anchor, prefix) | inherited
            continue
        for key, value in _flatten_section(f"{prefix}{name.value}", child).items():
            if key in nodes:
                raise ValueError(f"line {value.start_mark.line + 1} sets {key} a second time. Keep one")
            nodes[key] = value
    return inherited | nodes


def _flatten_section(key: str, node: yaml.Node) -> dict[str, yaml.Node]:
    """Returns a section's nodes by dotted key, or the node under its own key if it is not a section."""
    if key in SECTIONS and (isinstance(node, yaml.MappingNode) or node.tag == NULL_TAG):
        return nodes_by_key(node, f"{key}.")
    return {key: node}


def read_value(key: str, node: yaml.Node) -> Any:
    """Returns a node's Python value. Text, paths and tags stay exactly as they were written.

    Raises ValueError if such a key is given a mapping, or a list where it takes none.
    """
    if key == "tags" and isinstance(node, yaml.MappingNode):
        tags = nodes_by_key(node, TAGS_PREFIX)
        return {name.removeprefix(TAGS_PREFIX): read_value(name, child) for name, child in tags.items()}

    is_text = key in TEXT_KEYS or key in PATH_KEYS or key.startswith(TAGS_PREFIX)
    if not is_text or node.tag == NULL_TAG:
        loader = _PresetNameLoader if key == "defaults" or key in GROUPS else _SettingsLoader
        return loader("").construct_document(node)

    # YAML would make a boolean of `no` and a number of `1.10`.
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode) and key in KEYS and takes_list(key):
        return [item.value if isinstance(item, yaml.ScalarNode) else None for item in node.value]
    raise ValueError(f"line {node.start_mark.line + 1}: {key} takes one piece of text. Put it in quotes")


def read_defaults_list(node: yaml.Node | None) -> tuple[list[str], dict[str, str | None]]:
    """Returns the files that a defaults list includes, in order, and the preset that it picks for each group.

    `_self_` counts as a file. Raises ValueError if the node is not a list of names and mappings.
    """
    entries = (node and read_value("defaults", node)) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        raise ValueError("its defaults are not a list. Write `defaults: [other_recipe, _self_]`")

    files = []
    presets = {}
    for entry in entries:
        if isinstance(entry, str):
            files.append(entry)
            continue
        for written_group, name in entry.items():
            group = str(written_group).rpartition(" ")[2].lstrip("/")  # without Hydra's `override` and `/`
            presets[group] = name and str(name)
    return files, presets
