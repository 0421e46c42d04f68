"""The containers of a Compose file or a Kubernetes manifest, each as the `docker run` command that it stands for."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.importing import documents
from pipeline.importing.documents import Located
from pipeline.importing.shell import unknown
from pipeline.importing.shell.files import Files, env_file_values
from pipeline.importing.shell.interpreter import Shell
from pipeline.importing.shell.variables import guarded

_YAML_START = re.compile(r"""(?:[ \t]*(?:#.*)?\n)*(?:---|\{\{|\{\s*"|[ \t]*[\w.-]+:\s)""")
_HELM_ACTION = re.compile(r"\{\{-?\s*(?:\.|include|if|range|with|toYaml)")

ConfigMaps = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Container:
    image: str
    line: int
    entrypoint: list[str] | None  # None keeps the image's
    arguments: list[str]
    options: list[str]  # of `docker run`
    left_out: list[str] = field(default_factory=list)

    @property
    def command(self) -> str:
        program = [self.image] if self.entrypoint is None else self.entrypoint
        return shlex.join(["docker", "run", *self.options, *program, *self.arguments])


def is_yaml(text: str, path: Path | None) -> bool:
    if path and path.suffix in (".yaml", ".yml"):
        return True
    return bool(_YAML_START.match(text))


def containers(text: str, shell: Shell, roots: Sequence[Path]) -> list[Container]:
    """In the file's order. A ValueError is the rest of a sentence that names the file."""
    if _HELM_ACTION.search(text) and "apiVersion" in text and ".Values" in text:
        raise ValueError("is a Helm template. Import what `helm template` prints")
    loaded = [document for document in documents.load_all(text, as_text=True) if isinstance(document, Located)]
    config_maps = _config_maps(loaded)
    for data in config_maps.values():
        for name, content in data.items():
            if "." in str(name):  # a file, which a pod may mount
                shell.provide(name, _text(content))
    found: list[Container] = []
    for document in loaded:
        if "services" in document:
            found += _Compose(shell, roots).services(document)
        else:
            found += _pod_containers(document, config_maps, [])
    if not found:
        raise ValueError(
            "is YAML, but has neither Compose's services nor Kubernetes' containers. "
            "For a server's config file, try `pipeline import vllm serve --config FILE`"
        )
    return found


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _items(value: Any) -> list[Any]:
    """A list, which these formats often let a single item stand for."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, str) and not unknown.within(value):
        return value
    return unknown.value("an item", "is not text: put it in quotes")


def _split(text: str, line: int) -> list[str]:
    plain, restore = unknown.hidden(text)
    try:
        return [restore(word) for word in shlex.split(plain.replace("\\\n", ""))]
    except ValueError:
        raise ValueError(f"has a quote that is never closed, in the container at line {line}") from None


class _Compose:
    def __init__(self, shell: Shell, roots: Sequence[Path]) -> None:
        env_file = Files({}, roots).read(".env")
        self._shell = shell
        self._defaults = env_file_values(env_file.text) if env_file else {}

    def services(self, document: Located) -> Iterator[Container]:
        for service in _mapping(document["services"]).values():
            if not isinstance(service, Located):
                continue
            left_out = []
            if "extends" in service:
                left_out.append("What it extends is not read. Import what `docker compose config` prints.")
            left_out += _replicas(_mapping(service.get("deploy")))
            yield Container(
                self._expanded(service.get("image") or "none"),
                service.line,
                self._words(service, "entrypoint"),
                self._words(service, "command") or [],
                list(self._options(service)),
                left_out,
            )

    def _expanded(self, value: Any) -> str:
        """With Compose's variables, which are the shell's less its commands, and `$$` for a dollar sign."""
        template = re.sub(r"\$\$|\$(?![{A-Za-z_])|[`\\]", lambda match: f"\\{match[0][0]}", _text(value))
        return self._shell.interpolate(template, self._defaults)

    def _words(self, service: Located, key: str) -> list[str] | None:
        value = service.get(key)
        if value is None:
            return None
        if isinstance(value, list):
            return [self._expanded(item) for item in value]
        return _split(self._expanded(value), service.line)

    def _options(self, service: Located) -> Iterator[str]:
        for file in _items(service.get("env_file")):
            yield from ("--env-file", self._expanded(_mapping(file).get("path", file)))
        environment = service.get("environment")
        if isinstance(environment, dict):
            environment = [name if value is None else f"{name}={value}" for name, value in environment.items()]
        for setting in _items(environment):
            yield from ("-e", self._expanded(setting))
        for volume in _items(service.get("volumes")):
            if isinstance(volume, dict):
                volume = f"{volume.get('source')}:{volume.get('target')}"
            yield from ("-v", self._expanded(volume))
        if folder := service.get("working_dir"):
            yield from ("-w", self._expanded(folder))


def _replicas(spec: Mapping[str, Any]) -> list[str]:
    replicas = str(spec.get("replicas", ""))
    if not replicas.isdecimal() or replicas in ("0", "1"):
        return []
    return [f"It has {replicas} replicas, and the recipe is for one. parallel.dp puts several behind one server."]


def _config_maps(loaded: Sequence[Located]) -> ConfigMaps:
    return {
        str(_mapping(document.get("metadata")).get("name")): _mapping(document.get("data"))
        for document in loaded
        if document.get("kind") == "ConfigMap"
    }


def _pod_containers(node: Any, config_maps: ConfigMaps, left_out: list[str]) -> Iterator[Container]:
    """At any depth, since every kind of workload keeps its pods in a place of its own."""
    if isinstance(node, list):
        for item in node:
            yield from _pod_containers(item, config_maps, left_out)
    elif isinstance(node, dict) and "containers" in node:
        for container in (*_items(node.get("initContainers")), *_items(node["containers"])):
            if isinstance(container, Located):
                yield _pod_container(container, config_maps, left_out)
    elif isinstance(node, dict):
        yield from _pod_containers(list(node.values()), config_maps, left_out + _replicas(node))


def _pod_container(container: Located, config_maps: ConfigMaps, left_out: list[str]) -> Container:
    options: list[str] = []
    environment: dict[str, str] = {}
    for source in _items(container.get("envFrom")):
        data = config_maps.get(str(_mapping(_mapping(source).get("configMapRef")).get("name")))
        if data is None:
            options += ["--env-file", "envFrom"]
        else:
            prefix = source.get("prefix", "")
            environment |= {f"{prefix}{name}": _text(value) for name, value in data.items()}
    for variable in map(_mapping, _items(container.get("env"))):
        name = _text(variable.get("name"))
        environment[name] = _substituted(_env_value(name, variable, config_maps), environment)
    for name, value in environment.items():
        options += ["-e", f"{name}={value}"]

    def words(key: str) -> list[str]:
        value = container.get(key)
        items = _split(value, container.line) if isinstance(value, str) else _items(value)
        return [_substituted(_text(item), environment) for item in items]

    image = _text(container.get("image") or "none")
    return Container(image, container.line, words("command") or None, words("args"), options, left_out)


def _env_value(name: str, variable: Mapping[str, Any], config_maps: ConfigMaps) -> str:
    if "valueFrom" not in variable:
        return _text(variable.get("value") or "")
    reference = _mapping(_mapping(variable["valueFrom"]).get("configMapKeyRef"))
    value = config_maps.get(str(reference.get("name")), {}).get(str(reference.get("key")))
    return unknown.value(f"${name}", "is set by the cluster") if value is None else _text(value)


def _substituted(text: str, environment: Mapping[str, str]) -> str:
    """With Kubernetes' `$(NAME)` and `$$`. It leaves other names alone, so a shell's `$(nproc)` stays."""

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return "$"
        if name in environment:
            return guarded(name, environment[name])
        return unknown.value(f"${name}", "is not set in the file") if name.isupper() else match[0]

    return re.sub(r"\$\$|\$\((\w+)\)", value, text)
