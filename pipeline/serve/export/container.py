"""Writes an export's Dockerfile, and the wheel and the requirements that it installs."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import ContainerRequirements, TritonBackend, backend_server, get_backend
from pipeline.config.schema import ServeSettings
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.serve.export.launch import LAUNCH_SCRIPT, is_leader_mode, write_leader_script
from pipeline.serve.export.requirements import PinnedPackages, pin_packages
from pipeline.serve.export.wheel import PackageMetadata, write_wheel
from pipeline.serve.ports import configured_ports
from pipeline.serve.triton.repository import native_triton_backend
from pipeline.spec.plan import Plan
from pipeline.text import join_first

NOBODY_UID = 65534  # every base image has a name for this user, which Open MPI and torch require
KERNEL_CACHE_DIR = "/tmp/triton-cache"

_REQUIREMENTS_FILE = "requirements.txt"
_LEADER_SCRIPT = "container.sh"
_MAX_LISTED_PACKAGES = 8
_PYTHON_IMAGE = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
_DOCKERIGNORE = "# The server needs none of these.\nresults\njob.json\nDockerfile\nkubernetes.yaml\n"

_DOCKERFILE_TEMPLATE = """\
# docker build --tag {image} .
# docker run {flags} {image}
{base}
{compiler}
# Packages come first, so that a new engine reuses their layer.
COPY {requirements} {wheel} /opt/install/
RUN python3 -m pip install --no-cache-dir {requirements_flag} /opt/install/{requirements} "/opt/install/{wheel}{extras}"
{triton}{backend_steps}
COPY --chown={user}:{user} . /app
WORKDIR /app
USER {user}:{user}
ENV HOME=/tmp ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 TRTLLM_NO_USAGE_STATS=1
{kernel_cache}EXPOSE {ports}
CMD {command}
"""
_SERVER_DOCKERFILE_TEMPLATE = """\
# docker build --tag {image} .
# docker run {flags} {image}
ARG BASE_IMAGE={base}
FROM ${{BASE_IMAGE}}
COPY --chown={user} . /app
WORKDIR /app
USER {user}
ENV HOME=/tmp USER=server
# Compiled kernels go here. Mount a volume to keep them for the next start.
ENV {cache_variables}
EXPOSE {port}
ENTRYPOINT {entrypoint}
"""
_INSTALL_COMPILER = """
# Triton compiles a launcher in C for each GPU kernel. Debian keeps only its newest versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
"""
_SET_KERNEL_CACHE = f"""\
# GPU kernels are compiled when the engine is loaded. Mount a volume here to keep them for the next start.
ENV TRITON_CACHE_DIR={KERNEL_CACHE_DIR}
"""
_INSTALL_TRITON = """\
ENV XDG_CACHE_HOME=/opt/cache
RUN PIP_NO_CACHE_DIR=1 pipeline install-triton
"""


def container_settings(settings: ServeSettings) -> ServeSettings:
    """Returns the settings for a server in a container, which listens on every address and on fixed ports."""
    port = settings.port or ServeSettings().port
    grpc_port = settings.grpc_port or "auto"
    metrics_port = port + 2 if settings.metrics_port == 0 else settings.metrics_port
    return replace(settings, host="0.0.0.0", port=port, grpc_port=grpc_port, metrics_port=metrics_port)


def container_requirements(plan: Plan) -> ContainerRequirements:
    """Returns what the plan's backend needs in a container."""
    return get_backend(plan.engine.backend).exporter.container_requirements(plan)


def write_packages(plan: Plan, settings: ServeSettings, folder: Path) -> tuple[str, list[str]]:
    """Writes requirements.txt and this package's wheel. Returns the wheel's file name, and notes for the user."""
    package = PackageMetadata()
    requirements = container_requirements(plan)
    notes = []
    if requirements.image:  # its libraries were built for each other, and this machine's versions would replace them
        pins = PinnedPackages(dict(requirements.pinned_versions), missing={})
        notes.append(
            f"{_REQUIREMENTS_FILE} pins only {join_first(list(pins.versions))}. NVIDIA's image keeps its own packages, "
            "and pip adds the newest of those that it lacks."
        )
    else:
        extras = _package_extras(plan, settings, requirements)
        pins = pin_packages(package.requires, extras, requirements.pinned_versions)
        notes += _strip_local_versions(pins)

    if pins.missing:
        missing = join_first(sorted(pins.missing), _MAX_LISTED_PACKAGES)
        notes.append(
            f"{_REQUIREMENTS_FILE} has no exact version of {missing}, which this environment lacks. "
            "To pin them, install them and export again."
        )
    (folder / _REQUIREMENTS_FILE).write_text("".join(f"{line}\n" for line in pins.lines()), encoding="utf-8")
    return write_wheel(package, folder), notes


def _strip_local_versions(pins: PinnedPackages) -> list[str]:
    """Edits `pins` to drop local versions, as in `torch==2.9.1+cpu`, which PyPI lacks. Returns a note on each."""
    notes = []
    for name, version in pins.versions.items():
        public_version = version.partition("+")[0]
        if public_version != version:
            pins.versions[name] = public_version
            notes.append(
                f"{_REQUIREMENTS_FILE} pins {name} {public_version} in place of this environment's {version}, "
                "which PyPI lacks. What only that build depends on is not pinned."
            )
    return notes


def _package_extras(plan: Plan, settings: ServeSettings, requirements: ContainerRequirements) -> list[str]:
    """Returns the extras of this package that the container installs."""
    extras = ["serve" if settings.name == "openai" else "triton"]
    if plan.world_size > 1 and not requirements.image:  # NVIDIA's images have an Open MPI, which the extra would shadow
        extras.append("mpi")
    return [*extras, *requirements.extras]


def write_dockerfile(
    plan: Plan, settings: ServeSettings, folder: Path, wheel_name: str, image: str, docker_flags: Sequence[str]
) -> list[str]:
    """Writes the Dockerfile and .dockerignore, and returns notes for the user.

    `settings` come from `container_settings`. `docker_flags` give `docker run` the same devices as the pod has. In
    leader mode this also writes container.sh, which the image runs in place of launch.sh.
    """
    requirements = container_requirements(plan)
    ports = configured_ports(settings)
    native_backend = native_triton_backend(plan) if is_leader_mode(plan, settings) else None
    if native_backend:
        write_leader_script(plan, settings, folder / _LEADER_SCRIPT)
        command = [f"./{_LEADER_SCRIPT}"]
        base, notes = _triton_base_image(native_backend, requirements)
    else:
        port_overrides = [f"serve.{name}={port}" for name, port in ports.items()]
        command = [f"./{LAUNCH_SCRIPT}", f"serve.host={settings.host}", *port_overrides, "output_dir=/tmp/outputs"]
        base = f"ARG BASE_IMAGE={requirements.image or _PYTHON_IMAGE}\nFROM ${{BASE_IMAGE}}"
        notes = []

    publish_flags = [f"--publish {port}:{port}" for port in ports.values()]
    needs_private_triton = settings.name == "triton" and not native_backend
    text = _DOCKERFILE_TEMPLATE.format(
        image=image,
        flags=" ".join([*docker_flags, f"--env {API_KEY_VARIABLE}", *publish_flags]),
        base=base,
        compiler=_INSTALL_COMPILER if requirements.needs_c_compiler else "",
        kernel_cache=_SET_KERNEL_CACHE if requirements.compiles_kernels else "",
        requirements=_REQUIREMENTS_FILE,
        wheel=wheel_name,
        requirements_flag="--constraint" if requirements.image else "--requirement",
        extras=f"[{','.join(_package_extras(plan, settings, requirements))}]",
        triton=_INSTALL_TRITON if needs_private_triton else "",
        backend_steps=requirements.dockerfile_steps,
        user=NOBODY_UID,
        ports=" ".join(map(str, ports.values())),
        command=json.dumps(command),  # CMD and not ENTRYPOINT, because NVIDIA's images set up their libraries in theirs
    )
    _write_docker_files(text, folder)
    return notes


def write_server_dockerfile(
    plan: Plan, settings: ServeSettings, folder: Path, script: str, image: str, docker_flags: Sequence[str]
) -> None:
    """Writes .dockerignore, and a Dockerfile that runs `script` in the image of the backend's own server."""
    server = backend_server(plan.engine)
    assert server, "our own server's image is written by write_dockerfile"
    base = server.image(plan)
    network_flags = [f"--publish {settings.port}:{settings.port}"]
    if base.node_variables:  # the nodes reach each other on ports that they choose
        network_flags = ["--network host", *(f"--env {name}" for name in base.node_variables)]
    text = _SERVER_DOCKERFILE_TEMPLATE.format(
        image=image,
        flags=" ".join([*docker_flags, f"--env {API_KEY_VARIABLE}", *network_flags]),
        base=base.name,
        user=base.user,
        cache_variables=" ".join(f"{name}={KERNEL_CACHE_DIR}" for name in base.cache_variables),
        port=settings.port,
        entrypoint=json.dumps([f"./{script}", "--host", settings.host, "--port", str(settings.port)]),
    )
    _write_docker_files(text, folder)


def _write_docker_files(dockerfile: str, folder: Path) -> None:
    (folder / "Dockerfile").write_text(dockerfile, encoding="utf-8")
    (folder / ".dockerignore").write_text(_DOCKERIGNORE, encoding="utf-8")


def _triton_base_image(native_backend: TritonBackend, requirements: ContainerRequirements) -> tuple[str, list[str]]:
    """Returns the lines that choose NVIDIA's Triton image, and a note if the user must name its release."""
    from_line = f"FROM nvcr.io/nvidia/tritonserver:${{TRITON_RELEASE}}-{native_backend.image}"
    if requirements.triton_release:
        return f"ARG TRITON_RELEASE={requirements.triton_release}\n{from_line}", []

    versions = join_first([f"{name} {version}" for name, version in requirements.pinned_versions.items()])
    note = (
        "Build the image with --build-arg TRITON_RELEASE=YY.MM, a release that NVIDIA's compatibility matrix "
        f"lists with {versions}."
    )
    return f"ARG TRITON_RELEASE\n{from_line}", [note]
