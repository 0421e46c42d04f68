"""YAML that is imported: Compose files, Kubernetes manifests and servers' config files."""

from collections.abc import Iterator
from typing import Any

import yaml

from pipeline.config.documents import check_expansion


class Located(dict[Any, Any]):
    """A mapping that knows the line on which it starts."""

    line = 1


class _Loader(yaml.SafeLoader):
    pass


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as they are written, since they become a command's words: 1.10 is not 1.1."""


def _located(loader: yaml.SafeLoader, node: yaml.MappingNode) -> Iterator[Located]:
    mapping = Located()
    mapping.line = node.start_mark.line + 1
    yield mapping
    mapping.update(loader.construct_mapping(node))


_TextLoader.add_constructor("tag:yaml.org,2002:map", _located)
for _kind in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_all(text: str, *, as_text: bool = False) -> list[Any]:
    """The documents that are not empty. A ValueError is the rest of a sentence that names the file."""
    loader = _TextLoader if as_text else _Loader
    documents = []
    try:
        for node in yaml.compose_all(text, Loader=loader):
            check_expansion(node)
            documents.append(loader("").construct_document(node))
    except yaml.MarkedYAMLError as error:  # its own message quotes the file, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"is not valid YAML at line {line}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("is not valid YAML, or nests too deeply") from None
    return [document for document in documents if document is not None]
