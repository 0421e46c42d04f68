"""Finds backends, and answers the questions about an engine that depend on its backend.

Each folder here is a backend, which it defines as `BACKEND`. The modules beside them are what backends share: start
with base.py. Other packages import only from here, and ask a backend what it can do, never its name. Importing a
backend is cheap, since heavy libraries load only when they are used.
"""

import shlex
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from pipeline.backends.base import Backend, BuildContext, ForeignArtifact
from pipeline.backends.exporter import (
    BackendServer,
    ContainerRequirements,
    ServerAddress,
    ServerImage,
    ServerProcess,
    StartScript,
    Submitter,
    TritonBackend,
    TritonTensor,
)
from pipeline.backends.rules import overflows_float16
from pipeline.config import Config
from pipeline.config.schema import BACKEND_NAMES
from pipeline.errors import Refused, cite
from pipeline.models.kv_cache import KvPool
from pipeline.models.resolve import Model
from pipeline.models.sharding import shards
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import Layout
from pipeline.spec.plan import Plan, RankPlan
from pipeline.store.cache import DamagedArtifact, read_manifest
from pipeline.store.files import absolute

__all__ = [
    "Backend",
    "BackendServer",
    "BuildContext",
    "ContainerRequirements",
    "ForeignArtifact",
    "ServerAddress",
    "ServerImage",
    "ServerProcess",
    "StartScript",
    "Submitter",
    "TritonBackend",
    "TritonTensor",
    "all_backends",
    "auto_backends",
    "backend_server",
    "backends_that_load",
    "default_backend",
    "fixed_settings",
    "get_backend",
    "has_fixed_limits",
    "kv_pool_of",
    "launched_layout",
    "overflows_float16",
    "plan_ranks",
    "prefer_installed",
    "read_foreign_artifact",
    "rebuild_advice",
]


def get_backend(name: str) -> Backend:
    """Returns the backend of this name. Raises Refused if there is none, as for an engine from a later release."""
    if name not in BACKEND_NAMES:
        raise Refused(f"The engine is for the backend {name}, which this release does not have. Upgrade it.")
    backend: Backend = import_module(f"{__name__}.{name}").BACKEND
    return backend


def all_backends() -> Iterator[Backend]:
    """Returns an iterator over every backend, in order of name."""
    return map(get_backend, BACKEND_NAMES)


def backends_that_load(model: Model) -> list[Backend]:
    """Returns the backends that can load the model's published folder as it is, on some hardware."""
    return [backend for backend in all_backends() if backend.runner.loads_published(model)]


def auto_backends(*, on_gpu: bool) -> list[Backend]:
    """Returns the backends that `backend=auto` chooses among for a GPU or for the CPU, the preferred one first."""
    for_device = [backend for backend in all_backends() if ("gpu" in backend.device_types) == on_gpu]
    candidates = [backend for backend in for_device if backend.auto_order]
    return sorted(candidates, key=lambda backend: backend.auto_order or 0)


def prefer_installed(candidates: list[Backend], sm: int | None) -> list[Backend]:
    """Returns the candidates that are installed for the GPU, or else all, so that their rules say what is lacking."""
    installed = [backend for backend in candidates if backend.is_installed_for(sm)]
    return installed or candidates


def default_backend(*, on_gpu: bool, sm: int | None = None) -> Backend:
    """Returns the backend that `backend=auto` prefers for a GPU of this architecture, or for the CPU."""
    return prefer_installed(auto_backends(on_gpu=on_gpu), sm)[0]


def read_foreign_artifact(folder: Path, file: str = "config.json") -> ForeignArtifact | None:
    """Returns the engine or checkpoint that another tool left in the folder, if any backend recognizes it."""
    for backend in all_backends():
        if not backend.builder:
            continue
        artifact = backend.builder.read_foreign(folder, file)
        if artifact:
            return artifact
    return None


def backend_server(engine: EngineSpec) -> BackendServer | None:
    """Returns the backend's own server, or None if ours serves the engine."""
    return get_backend(engine.backend).exporter.server


def launched_layout(plan: Plan) -> Layout:
    """Returns the layout of a job's workers. An engine that starts its own ranks has one worker on each host."""
    if plan.launch.worker_per_host:
        return Layout(pp=plan.total_ranks // plan.launch.ranks_per_host)
    if get_backend(plan.engine.backend).runner.starts_ranks:
        return Layout()
    return plan.engine.parallel


def plan_ranks(engine: EngineSpec, device: Device) -> tuple[RankPlan, ...]:
    """Returns each rank's shard of the model, with a forecast of its memory."""
    backend = get_backend(engine.backend)
    rank_shards = shards(engine.model, engine.parallel)
    return tuple(RankPlan(shard, backend.estimate_memory(engine, shard, device)) for shard in rank_shards)


def kv_pool_of(engine: EngineSpec) -> KvPool | None:
    """Returns the sizes that the engine's KV cache can have, or None if the cache is not paged."""
    kv_pool = get_backend(engine.backend).runner.kv_pool
    return kv_pool(engine) if kv_pool else None


def has_fixed_limits(engine: EngineSpec) -> bool:
    """Returns whether the limits are built into the engine, so that other limits need another build."""
    return get_backend(engine.backend).builder is not None and not engine.takes_any_limits


def fixed_settings(engine: EngineSpec) -> dict[str, Any]:
    """Returns the settings that an engine fixes, by dotted key."""
    settings: dict[str, Any] = {
        "backend.name": engine.backend,
        "model.weights": "random" if engine.checkpoint.weights == RANDOM_WEIGHTS else "pretrained",
        "dtype.compute": engine.checkpoint.dtype,
        "dtype.weights": "auto",
        "dtype.kv_cache": engine.kv_cache,
    }
    for section, spec in (("parallel", engine.parallel), ("limits", engine.limits), ("dtype", engine.quantization)):
        fields = msgspec.to_builtins(spec) or {}
        settings |= {f"{section}.{name}": value for name, value in fields.items()}
    settings["parallel.ep"] = engine.parallel.ep > 1  # its number follows from tp and dp, which a replay may change

    builder = get_backend(engine.backend).builder
    if builder:
        settings |= builder.fixed_settings(engine)
    return settings


def rebuild_advice(
    config: Config, engine: EngineSpec, engine_dir: str | None, changes: Mapping[str, Any] | None = None
) -> str:
    """Returns advice with the command that builds the engine in `engine_dir` again, here or with `changes`.

    If the folder has no readable manifest, the advice is only to drop `engine=`.
    """
    try:
        source = read_manifest(absolute(engine_dir or "")).source
    except DamagedArtifact:  # another tool's engine
        return "Drop engine= to build a new one"

    settings = {
        key: value for key, value in config.values.items() if key.startswith("hardware.") and config.stated(key)
    }
    settings |= {"model.source": source.name, "model.revision": source.revision, "model.adapter": source.adapter}
    settings |= fixed_settings(engine)
    settings |= changes or {}
    overrides = [cite(key, value) for key, value in settings.items() if value is not None]
    return f"Build it again with `{shlex.join(['pipeline', 'build', *overrides])}`"
