"""The Dockerfile, and the wheel and requirements that it installs."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import Stack, backend
from pipeline.config.schema import ServeSettings
from pipeline.serve.export.launch import LAUNCH, triton_leads, write_leader
from pipeline.serve.export.requirements import Pins, pins
from pipeline.serve.export.wheel import Project, write_wheel
from pipeline.serve.ports import API_KEY, port_numbers
from pipeline.serve.triton.repository import leader_backend
from pipeline.spec.plan import Plan
from pipeline.text import join_first

DOCKERFILE, _REQUIREMENTS, _LEADER = "Dockerfile", "requirements.txt", "container.sh"
NOBODY = 65534  # a user whom every base image knows by name, as Open MPI and torch require
KERNEL_CACHE = "/tmp/triton-cache"
_PYTHON = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
_IGNORED = "# The server needs none of these.\nresults\njob.json\nDockerfile\nkubernetes.yaml\n"

_DOCKERFILE = """\
# docker build --tag {image} .
# docker run {flags} {image}
{base}
{compiler}
# Packages come first, so that a new engine reuses their layer.
COPY {requirements} {wheel} /opt/install/
RUN python3 -m pip install --no-cache-dir {how} /opt/install/{requirements} "/opt/install/{wheel}{extras}"
{triton}
COPY --chown={user}:{user} . /app
WORKDIR /app
USER {user}:{user}
ENV HOME=/tmp ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 TRTLLM_NO_USAGE_STATS=1
{kernel_cache}EXPOSE {ports}
CMD {command}
"""
_COMPILER = """
# Triton compiles a launcher in C for each GPU kernel. Debian keeps only its newest versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
"""
_KERNEL_CACHE = f"""\
# GPU kernels are compiled when the engine is loaded. Mount a volume here to keep them for the next start.
ENV TRITON_CACHE_DIR={KERNEL_CACHE}
"""
_PRIVATE_TRITON = """\
ENV XDG_CACHE_HOME=/opt/cache
RUN PIP_NO_CACHE_DIR=1 pipeline install-triton
"""


def opened(settings: ServeSettings) -> ServeSettings:
    """As a container listens: on every address, and on ports that are known ahead."""
    port = settings.port or ServeSettings().port
    metrics_port = port + 2 if settings.metrics_port == 0 else settings.metrics_port
    return replace(
        settings, host="0.0.0.0", port=port, grpc_port=settings.grpc_port or "auto", metrics_port=metrics_port
    )


def write_packages(plan: Plan, settings: ServeSettings, folder: Path) -> tuple[str, list[str]]:
    """Returns the wheel's name, and notes."""
    project, stack, notes = Project(), backend(plan.engine.backend).stack(plan), []
    if stack.image:  # its libraries were built for each other, and this machine's versions would replace them
        pinned = Pins(dict(stack.tied), {})
        notes.append(
            f"{_REQUIREMENTS} pins only {join_first(list(stack.tied))}. NVIDIA's image keeps its own packages, and pip adds "
            "the newest of those that it lacks."
        )
    else:
        pinned = pins(project.requires, _extras(plan, settings, stack), stack.tied)
        notes += _without_local_builds(pinned)
    if pinned.missing:
        notes.append(
            f"{_REQUIREMENTS} has no exact version of {join_first(sorted(pinned.missing), 8)}, which this environment lacks. "
            "To pin them, install them and export again."
        )
    (folder / _REQUIREMENTS).write_text("".join(f"{line}\n" for line in pinned.lines()), encoding="utf-8")
    return write_wheel(project, folder), notes


def _without_local_builds(pinned: Pins) -> list[str]:
    """Pins `torch==2.9.1+cpu` as `torch==2.9.1`, since PyPI has no such builds. Returns a note for each."""
    notes = []
    for name, version in pinned.exact.items():
        public = version.partition("+")[0]
        if public != version:
            pinned.exact[name] = public
            notes.append(
                f"{_REQUIREMENTS} pins {name} {public} in place of this environment's {version}, which PyPI lacks. "
                "What only that build depends on is not pinned."
            )
    return notes


def _extras(plan: Plan, settings: ServeSettings, stack: Stack) -> list[str]:
    """NVIDIA's images have an Open MPI, which the `mpi` extra would shadow."""
    wanted = {
        "serve": settings.name == "openai",
        "triton": settings.name == "triton",
        "mpi": plan.world_size > 1 and not stack.image,
    }
    return [*filter(wanted.get, wanted), *stack.extras]


def write_dockerfile(
    plan: Plan, settings: ServeSettings, folder: Path, wheel: str, image: str, flags: Sequence[str]
) -> list[str]:
    """`settings` are `opened`, and `flags` give `docker run` the pod's devices. Returns notes."""
    stack, notes = backend(plan.engine.backend).stack(plan), []
    ports, leads, extras = port_numbers(settings), triton_leads(plan, settings), _extras(plan, settings, stack)
    base = f"ARG BASE_IMAGE={stack.image or _PYTHON}\nFROM ${{BASE_IMAGE}}"
    command = [f"./{LAUNCH}", f"serve.host={settings.host}", *(f"serve.{name}={ports[name]}" for name in ports)]
    command.append("output_dir=/tmp/outputs")
    if leads and (native := leader_backend(plan)):
        write_leader(plan, settings, folder / _LEADER)
        command = [f"./{_LEADER}"]
        release = f"TRITON_RELEASE={stack.triton_release}" if stack.triton_release else "TRITON_RELEASE"
        base = f"ARG {release}\nFROM nvcr.io/nvidia/tritonserver:${{TRITON_RELEASE}}-{native.image}"
        if not stack.triton_release:
            notes.append(
                "Build the image with --build-arg TRITON_RELEASE=YY.MM, a release that NVIDIA's compatibility matrix "
                f"lists with {join_first([f'{name} {version}' for name, version in stack.tied.items()])}."
            )
    published = (f"--publish {port}:{port}" for port in ports.values())
    text = _DOCKERFILE.format(
        image=image,
        flags=" ".join([*flags, f"--env {API_KEY}", *published]),
        base=base,
        compiler=_COMPILER if stack.needs_c_compiler else "",
        kernel_cache=_KERNEL_CACHE if stack.compiles_kernels else "",
        requirements=_REQUIREMENTS,
        wheel=wheel,
        how="--constraint" if stack.image else "--requirement",
        extras=f"[{','.join(extras)}]" * bool(extras),
        triton=_PRIVATE_TRITON * (settings.name == "triton" and not leads),
        user=NOBODY,
        ports=" ".join(map(str, ports.values())),
        command=json.dumps(command),  # not ENTRYPOINT: NVIDIA's images set up their libraries in theirs
    )
    (folder / DOCKERFILE).write_text(text, encoding="utf-8")
    (folder / ".dockerignore").write_text(_IGNORED, encoding="utf-8")
    return notes
