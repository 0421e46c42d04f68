"""Loads the YAML that is imported: Compose files, Kubernetes manifests and servers' config files."""

from collections.abc import Iterator
from typing import Any

import yaml

from pipeline.config.documents import check_expansion


class MappingWithLine(dict[Any, Any]):
    """A YAML mapping, with the line on which it starts."""

    line = 1


class _TypedLoader(yaml.SafeLoader):
    """Gives scalars their YAML types, except dates, which no flag takes."""


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as they are written, since they become a command's words: 1.10 is not 1.1."""


def _construct_as_written(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    return node.value


def _construct_mapping_with_line(loader: yaml.SafeLoader, node: yaml.MappingNode) -> Iterator[MappingWithLine]:
    """Yields the mapping and then fills it, which is how PyYAML constructs a container that aliases may refer to."""
    mapping = MappingWithLine()
    mapping.line = node.start_mark.line + 1
    yield mapping
    mapping.update(loader.construct_mapping(node))


_TypedLoader.add_constructor("tag:yaml.org,2002:timestamp", _construct_as_written)
_TextLoader.add_constructor("tag:yaml.org,2002:map", _construct_mapping_with_line)
for _scalar_type in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_scalar_type}", _construct_as_written)


def load_all(text: str, *, as_text: bool = False) -> list[Any]:
    """Returns the documents that are not empty. With `as_text`, scalars stay text and mappings have their lines.

    Raises ValueError if the text is not valid YAML. The caller puts the file's name before the message.
    """
    loader = _TextLoader if as_text else _TypedLoader
    documents = []
    try:
        for node in yaml.compose_all(text, Loader=loader):
            check_expansion(node)
            documents.append(loader("").construct_document(node))
    except yaml.MarkedYAMLError as error:  # PyYAML's own message quotes the file, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"is not valid YAML at line {line}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("is not valid YAML, or nests too deeply") from None
    return [document for document in documents if document is not None]
