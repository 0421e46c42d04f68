"""Turns each container of a Compose file or a Kubernetes manifest into the `docker run` command that it stands for."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.importing import documents
from pipeline.importing.documents import MappingWithLine
from pipeline.importing.shell import unknown
from pipeline.importing.shell.files import ScriptFiles, parse_env_file
from pipeline.importing.shell.interpreter import Shell
from pipeline.importing.shell.variables import hide_if_secret

# After any blank lines and comments: `---`, a Helm action, a JSON object or `key: `.
_YAML_START = re.compile(r"""(?:[ \t]*(?:#.*)?\n)*(?:---|\{\{|\{\s*"|[ \t]*[\w.-]+:\s)""")
_HELM_ACTION = re.compile(r"\{\{-?\s*(?:\.|include|if|range|with|toYaml)")
# What Compose reads literally and a shell would not: `$$`, a `$` that starts no variable, a backtick and a backslash.
_LITERAL_IN_COMPOSE = re.compile(r"\$\$|\$(?![{A-Za-z_])|[`\\]")

ConfigMaps = Mapping[str, Mapping[str, Any]]  # each ConfigMap's data, by its name


@dataclass(frozen=True)
class Container:
    """A Compose service, or a container of a Kubernetes pod."""

    image: str
    line: int
    entrypoint: list[str] | None  # None keeps the image's own entrypoint
    arguments: list[str]
    options: list[str]  # the options of `docker run`, such as -e and -v
    left_out: list[str]  # notes on what the command does not express

    @property
    def command(self) -> str:
        """Returns the `docker run` command. An entrypoint replaces the image, and is read as the program."""
        program = [self.image] if self.entrypoint is None else self.entrypoint
        return shlex.join(["docker", "run", *self.options, *program, *self.arguments])


def is_yaml(text: str, path: Path | None) -> bool:
    """Returns whether an input is YAML rather than a shell script, by its suffix or its first line after comments."""
    if path and path.suffix in (".yaml", ".yml"):
        return True
    return bool(_YAML_START.match(text))


def read_containers(text: str, shell: Shell, roots: Sequence[Path]) -> list[Container]:
    """Returns the file's containers in order, and gives the shell the files that its ConfigMaps hold.

    Raises ValueError if the file is invalid or has no container. The caller puts the file's name before the message.
    """
    if _HELM_ACTION.search(text) and "apiVersion" in text and ".Values" in text:
        raise ValueError("is a Helm template. Import what `helm template` prints")
    loaded = documents.load_all(text, as_text=True)
    mappings = [document for document in loaded if isinstance(document, MappingWithLine)]

    config_maps = _find_config_maps(mappings)
    for data in config_maps.values():
        for name, content in data.items():
            if "." in str(name):  # a file, which a pod may mount
                shell.add_file(name, _as_text(content))

    containers: list[Container] = []
    for document in mappings:
        if "services" in document:
            containers += _ComposeReader(shell, roots).read_services(document)
        else:
            containers += _find_pod_containers(document, config_maps, left_out=[])
    if not containers:
        raise ValueError(
            "is YAML, but has neither Compose's services nor Kubernetes' containers. "
            "For a server's config file, try `pipeline import vllm serve --config FILE`"
        )
    return containers


class _ComposeReader:
    """Reads a Compose file's services, with the shell's variables and those of the `.env` file."""

    def __init__(self, shell: Shell, roots: Sequence[Path]) -> None:
        env_file = ScriptFiles({}, roots).read(".env")
        self._shell = shell
        self._env_file_values = parse_env_file(env_file.text) if env_file else {}

    def read_services(self, document: MappingWithLine) -> Iterator[Container]:
        """Yields a container for each service."""
        for service in _as_mapping(document["services"]).values():
            if not isinstance(service, MappingWithLine):
                continue
            left_out = []
            if "extends" in service:
                left_out.append("The service that it extends is not read. Import what `docker compose config` prints.")
            left_out += _replica_notes(_as_mapping(service.get("deploy")))
            yield Container(
                image=self._interpolate(service.get("image") or "none"),
                line=service.line,
                entrypoint=self._read_words(service, "entrypoint"),
                arguments=self._read_words(service, "command") or [],
                options=self._read_options(service),
                left_out=left_out,
            )

    def _interpolate(self, value: Any) -> str:
        """Returns the text with its variables expanded, as in a shell but without command substitution."""
        template = _LITERAL_IN_COMPOSE.sub(lambda match: f"\\{match[0][0]}", _as_text(value))
        return self._shell.interpolate(template, self._env_file_values)

    def _read_words(self, service: MappingWithLine, key: str) -> list[str] | None:
        """Returns the words of `command` or `entrypoint`, which is a list or one string, or None if it is not set."""
        value = service.get(key)
        if value is None:
            return None
        if isinstance(value, list):
            return [self._interpolate(item) for item in value]
        return _split_words(self._interpolate(value), service.line)

    def _read_options(self, service: MappingWithLine) -> list[str]:
        """Returns the `docker run` options for the service's environment, volumes and working folder."""
        options = []
        for env_file in _as_list(service.get("env_file")):
            path = _as_mapping(env_file).get("path", env_file)
            options += ["--env-file", self._interpolate(path)]

        environment = service.get("environment")
        if isinstance(environment, dict):
            environment = [name if value is None else f"{name}={value}" for name, value in environment.items()]
        for assignment in _as_list(environment):
            options += ["-e", self._interpolate(assignment)]

        for volume in _as_list(service.get("volumes")):
            if isinstance(volume, dict):
                volume = f"{volume.get('source')}:{volume.get('target')}"
            options += ["-v", self._interpolate(volume)]

        if service.get("working_dir"):
            options += ["-w", self._interpolate(service["working_dir"])]
        return options


def _find_config_maps(mappings: Sequence[MappingWithLine]) -> ConfigMaps:
    """Returns the data of each ConfigMap among a manifest's documents, by the ConfigMap's name."""
    config_maps = {}
    for document in mappings:
        if document.get("kind") == "ConfigMap":
            name = _as_mapping(document.get("metadata")).get("name")
            config_maps[str(name)] = _as_mapping(document.get("data"))
    return config_maps


def _find_pod_containers(node: Any, config_maps: ConfigMaps, left_out: list[str]) -> Iterator[Container]:
    """Yields the containers at any depth of `node`, since each kind of workload keeps its pods in another place."""
    if isinstance(node, list):
        for item in node:
            yield from _find_pod_containers(item, config_maps, left_out)
    elif isinstance(node, dict) and "containers" in node:
        for spec in (*_as_list(node.get("initContainers")), *_as_list(node["containers"])):
            if isinstance(spec, MappingWithLine):
                yield _read_pod_container(spec, config_maps, left_out)
    elif isinstance(node, dict):
        yield from _find_pod_containers(list(node.values()), config_maps, left_out + _replica_notes(node))


def _read_pod_container(spec: MappingWithLine, config_maps: ConfigMaps, left_out: list[str]) -> Container:
    """Returns one container of a pod. Kubernetes' `command` is Docker's entrypoint."""
    options: list[str] = []
    environment: dict[str, str] = {}
    for source in _as_list(spec.get("envFrom")):
        reference = _as_mapping(_as_mapping(source).get("configMapRef"))
        data = config_maps.get(str(reference.get("name")))
        if data is None:  # like a file that cannot be read, a source outside the manifest may set any variable
            options += ["--env-file", "envFrom"]
        else:
            prefix = source.get("prefix", "")
            environment |= {f"{prefix}{name}": _as_text(value) for name, value in data.items()}

    for variable in map(_as_mapping, _as_list(spec.get("env"))):
        name = _as_text(variable.get("name"))
        value = _read_env_value(name, variable, config_maps)
        environment[name] = _expand_references(value, environment)
    for name, value in environment.items():
        options += ["-e", f"{name}={value}"]

    return Container(
        image=_as_text(spec.get("image") or "none"),
        line=spec.line,
        entrypoint=_read_pod_words(spec, "command", environment) or None,
        arguments=_read_pod_words(spec, "args", environment),
        options=options,
        left_out=left_out,
    )


def _read_pod_words(spec: MappingWithLine, key: str, environment: Mapping[str, str]) -> list[str]:
    """Returns the words of a container's `command` or `args`."""
    value = spec.get(key)
    words = _split_words(value, spec.line) if isinstance(value, str) else _as_list(value)
    return [_expand_references(_as_text(word), environment) for word in words]


def _read_env_value(name: str, variable: Mapping[str, Any], config_maps: ConfigMaps) -> str:
    """Returns the value of an `env` entry, or an unknown marker if only the cluster has the value."""
    if "valueFrom" not in variable:
        return _as_text(variable.get("value") or "")
    reference = _as_mapping(_as_mapping(variable["valueFrom"]).get("configMapKeyRef"))
    data = config_maps.get(str(reference.get("name")), {})
    value = data.get(str(reference.get("key")))
    if value is None:
        return unknown.marker(f"${name}", "is set by the cluster")
    return _as_text(value)


def _expand_references(text: str, environment: Mapping[str, str]) -> str:
    """Returns the text with Kubernetes' `$(NAME)` and `$$` expanded. A secret or unset NAME becomes unknown."""

    def expand(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return "$"
        if name in environment:
            return hide_if_secret(name, environment[name])
        if name.isupper():
            return unknown.marker(f"${name}", "is not set in the file")
        return match[0]  # a shell's command substitution, such as $(nproc)

    return re.sub(r"\$\$|\$\((\w+)\)", expand, text)


def _replica_notes(spec: Mapping[str, Any]) -> list[str]:
    """Returns one note if `spec` asks for several replicas, or else an empty list."""
    replicas = str(spec.get("replicas", ""))
    if not replicas.isdecimal() or replicas in ("0", "1"):
        return []
    return [f"It has {replicas} replicas, and the recipe is for one. parallel.dp puts several behind one server."]


def _split_words(text: str, line: int) -> list[str]:
    """Returns the words of a command that is written as one string.

    Raises ValueError, naming the container's `line`, if a quote is never closed.
    """
    parsable_text, restore_unknowns = unknown.with_placeholders(text)
    try:
        words = shlex.split(parsable_text.replace("\\\n", ""))
    except ValueError:
        raise ValueError(f"has a quote that is never closed, in the container at line {line}") from None
    return [restore_unknowns(word) for word in words]


def _as_mapping(value: Any) -> Mapping[str, Any]:
    """Returns the value if it is a mapping, or else an empty mapping."""
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    """Returns the value as a list, which is empty for None. These formats often let an item stand for a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_text(value: Any) -> str:
    """Returns the value if it is plain text, or else an unknown value."""
    if isinstance(value, str) and not unknown.is_in(value):
        return value
    return unknown.marker("an item", "is not text: put it in quotes")
