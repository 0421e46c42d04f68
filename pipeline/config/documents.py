"""YAML files of settings. Presets and recipes are read alike."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.keys import KEYS, SECTIONS, takes_list
from pipeline.config.schema import GROUPS, PATH_KEYS, TAGS, TEXT_KEYS
from pipeline.errors import Refused
from pipeline.text import MIB, decode_text, first_line, format_bytes

MAX_BYTES = 16 * MIB
MAX_VALUES = 100_000
NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Reads scalars as OmegaConf does: 1e-3 is a number, and a date is text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Names(_Loader):
    """A preset may be called `off`."""


_Names.add_constructor("tag:yaml.org,2002:bool", lambda _, node: node.value)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[tuple[str, yaml.Node | None]]:
    """A file's text and its YAML. What goes wrong in the block is refused in the file's name."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {format_bytes(MAX_BYTES)}. Put long prompts in prompts.file")
        yield _parsed(path.read_bytes())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Use plain spaces, not tabs or no-break ones, and quote text that holds ': ' or starts with a symbol"
        raise Refused(f"{kind} {path}, line {line}, is not valid YAML: {error.problem}. {fix}.") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise Refused(f"{kind} {path} cannot be read: {first_line(error)}.") from None


@lru_cache(maxsize=128)  # each point of a sweep reads the same files
def _parsed(data: bytes) -> tuple[str, yaml.Node | None]:
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ValueError(f"{error}. Save it as UTF-8") from None
    return text, parse(text)


def parse(text: str) -> yaml.Node | None:
    if len(text) > MAX_VALUES:
        _check_count(text)
    if root := yaml.compose(text, Loader=_Loader):
        check_expansion(root)
    return root


def _check_count(text: str) -> None:
    """Counts with libyaml, which stops at the limit. Building the nodes first would take minutes."""
    values = (event for event in yaml.parse(text, Loader=yaml.CSafeLoader) if isinstance(event, yaml.NodeEvent))
    if next(islice(values, MAX_VALUES, None), None):
        raise ValueError(f"it has more than {MAX_VALUES:,} values, which is the limit. Put prompts in prompts.file")


def check_expansion(node: yaml.Node) -> None:
    """A few hundred bytes of nested aliases can stand for more than memory holds."""
    pending, values, characters = [node], 1, 0
    while pending:
        if isinstance(each := pending.pop(), yaml.ScalarNode):
            characters += len(each.value)
        else:
            children = [part for pair in each.value for part in pair] if each.id == "mapping" else each.value  # type: ignore[attr-defined]
            pending += children
            values += len(children)
        if values > MAX_VALUES or characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {format_bytes(MAX_BYTES)}"
            raise ValueError(f"with its aliases expanded, it is over the limit of {limit}. Nest fewer aliases")


def entries(node: yaml.Node | None, prefix: str = "") -> dict[str, yaml.Node]:
    """By dotted key. Only sections are opened: any other mapping is one value."""
    if node is None or node.tag == NULL:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("it is not a mapping. Write one `key: value` a line, with a space after the colon")
    found: dict[str, yaml.Node] = {}
    inherited: dict[str, yaml.Node] = {}
    for name, child in node.value:
        key = f"{prefix}{name.value}"
        if name.tag.endswith(":merge"):  # <<: *anchor
            for each in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                inherited = entries(each, prefix) | inherited
            continue
        opens = key in SECTIONS and (isinstance(child, yaml.MappingNode) or child.tag == NULL)
        for inner, value in (entries(child, f"{key}.") if opens else {key: child}).items():
            if inner in found:
                raise ValueError(f"line {value.start_mark.line + 1} sets {inner} a second time. Keep one")
            found[inner] = value
    return inherited | found


def value_of(key: str, node: yaml.Node) -> Any:
    if key == "tags" and isinstance(node, yaml.MappingNode):
        return {name.removeprefix(TAGS): value_of(name, each) for name, each in entries(node, TAGS).items()}
    if not (key in TEXT_KEYS | PATH_KEYS or key.startswith(TAGS)) or node.tag == NULL:
        return (_Names if key == "defaults" or key in GROUPS else _Loader)("").construct_document(node)
    # The scalar as written: YAML would make a boolean of `no` and a number of `1.10`.
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode) and key in KEYS and takes_list(key):
        return [item.value if isinstance(item, yaml.ScalarNode) else None for item in node.value]
    raise ValueError(f"line {node.start_mark.line + 1}: {key} takes one piece of text. Put it in quotes")


def defaults_of(node: yaml.Node | None) -> tuple[list[str], dict[str, str | None]]:
    """A defaults list's files in order, and the preset of each group, less Hydra's `override` and `/`."""
    listed = (node and value_of("defaults", node)) or []
    if not isinstance(listed, list) or not all(isinstance(entry, str | dict) for entry in listed):
        raise ValueError("its defaults are not a list. Write `defaults: [other_recipe, _self_]`")
    picks = [pair for entry in listed if isinstance(entry, dict) for pair in entry.items()]
    presets = {str(group).rpartition(" ")[2].lstrip("/"): name and str(name) for group, name in picks}
    return [entry for entry in listed if isinstance(entry, str)], presets
