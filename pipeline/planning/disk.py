"""Checks that a run's folders can be written to, and that the disk holds what the run downloads and builds."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.backends import get_backend
from pipeline.errors import Problem, Refused
from pipeline.models.checkpoint_layout import rank_tensors
from pipeline.models.hub import open_folder
from pipeline.models.resolve import Model
from pipeline.models.sharding import shards
from pipeline.models.sizes import model_sizes
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.plan import Findings, Stage, StagePlan
from pipeline.spec.sizes import DTYPE_BITS, dtype_bytes
from pipeline.store.cache import unfinished_builds
from pipeline.store.files import folder_size
from pipeline.text import format_bytes


class PlannedBuild(NamedTuple):
    """An engine that a run needs, with the model that it is made of and what its stages will do."""

    name: str  # "engine" or "draft"
    model: Model
    engine: EngineSpec
    stages: dict[Stage, StagePlan]


class _DiskUse(NamedTuple):
    """Something that a run writes, and its size."""

    name: str
    folder: Path
    num_bytes: float


def check_disk(builds: Sequence[PlannedBuild], cache_dir: Path, findings: Findings) -> None:
    """Adds an obstacle for each disk that is too full. Only weights count, so that no run that fits is refused."""
    uses_by_disk = defaultdict(list)
    for use in _disk_uses(builds, cache_dir):
        with suppress(OSError):  # `check_writable` reports a folder that cannot be used
            uses_by_disk[_nearest_existing(use.folder).stat().st_dev].append(use)

    downloads_at_run = any(_runs_on_published_weights(build) for build in builds)
    stage: Stage = "run" if downloads_at_run else "convert"
    for uses in uses_by_disk.values():
        problem = _full_disk_problem(uses, cache_dir)
        if problem:
            findings.add_obstacles(stage, problem)


def _runs_on_published_weights(build: PlannedBuild) -> bool:
    """Returns whether the run stage will start a backend that reads the published weights itself."""
    if build.engine.folder:
        return False
    return not get_backend(build.engine.backend).builder and build.stages["run"].action == "run"


def _disk_uses(builds: Sequence[PlannedBuild], cache_dir: Path) -> Iterator[_DiskUse]:
    """Yields each download, checkpoint and engine that the builds will write."""
    converted_keys = set()  # an engine and its draft may share a checkpoint
    for build in builds:
        name, model, engine, stages = build
        backend = get_backend(engine.backend)
        if _runs_on_published_weights(build):
            yield from _pending_download(model, backend.weight_dtype(engine))

        if engine.folder and stages["build"].action == "build" and model.weights != RANDOM_WEIGHTS:
            yield from _pending_download(model, model.published_dtype)
            yield _DiskUse(name, cache_dir, _engine_bytes(engine))

        convert = stages["convert"]
        if convert.action == "build" and convert.key not in converted_keys:
            converted_keys.add(convert.key)
            published_precision = model.packing.precision if model.packing else model.published_dtype
            yield from _pending_download(model, published_precision)
            yield _DiskUse("checkpoint", cache_dir, _checkpoint_bytes(engine))

        if stages["build"].action == "build" and backend.builder and not backend.builder.links_checkpoint(engine):
            yield _DiskUse(name, cache_dir, _engine_bytes(engine))


def _checkpoint_bytes(engine: EngineSpec) -> float:
    """Returns the bytes of the tensors in all ranks of the engine's checkpoint."""
    num_values = 0
    for shard in shards(engine.model, engine.parallel):
        num_values += sum(math.prod(tensor.shape) for tensor in rank_tensors(engine.model, shard).values())
    packing = engine.checkpoint.packing
    if packing:
        return num_values * packing.width / 8  # by width, since a checkpoint gives each MXFP4 value a whole byte
    return num_values * dtype_bytes(engine.checkpoint.dtype)


def _engine_bytes(engine: EngineSpec) -> float:
    """Returns the bytes of a built engine's weights."""
    backend = get_backend(engine.backend)
    dtype = backend.weight_dtype(engine)
    # A CPU backend stores FP8 as floats. A GPU backend's engine is the same on either type of device.
    if backend.builder and engine.precision == "fp8" and "gpu" not in backend.device_types:
        dtype = backend.builder.dequantized_dtype(engine)
    return model_sizes(engine.model).total_weights * dtype_bytes(dtype)


def _pending_download(model: Model, dtype: str | None) -> Iterator[_DiskUse]:
    """Yields the estimated disk use of the weight files that have yet to be downloaded, or nothing if none do."""
    if model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS):
        return
    try:
        folder = open_folder(model.source.name, model.source.revision)
        files = weight_files(folder)
        num_missing = sum(not folder.is_local(file) for file in files)
    except Refused:  # the model step has reported this
        return
    if num_missing:
        bytes_per_weight = dtype_bytes(dtype if dtype in DTYPE_BITS else "float16")
        total_bytes = model_sizes(model.spec).total_weights * bytes_per_weight
        yield _DiskUse("download", folder.path, total_bytes * num_missing / len(files))


def _full_disk_problem(uses: Sequence[_DiskUse], cache_dir: Path) -> Problem | None:
    """Returns the problem if these uses, which are all on one disk, exceed its free space."""
    folder = uses[-1].folder
    needed = sum(use.num_bytes for use in uses)
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if needed <= free:
        return None
    # What killed runs left will be cleared first, and what a live run is making may be the very thing needed.
    if folder == cache_dir and needed <= free + sum(map(folder_size, unfinished_builds(cache_dir))):
        return None

    parts = ", ".join(f"{format_bytes(use.num_bytes)} for the {use.name}" for use in uses)
    cause = f"The run needs {format_bytes(needed)} of disk ({parts}), and {folder} has {format_bytes(free)} free"
    if folder == cache_dir:
        return Problem(cause, advice="Try `pipeline cache prune`, or another cache_dir")
    return Problem(cause, advice="Try another HF_HOME")


def _nearest_existing(folder: Path) -> Path:
    """Returns the folder if it exists, and otherwise its nearest parent that does."""
    return next(path for path in (folder, *folder.parents) if path.exists())


def check_writable(key: str, folder: Path) -> None:
    """Raises Refused, about the setting `key`, unless the folder can be written to or created."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))  # a broken link counts
    if not nearest.is_dir():
        fault = "is not a folder"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        fault = "cannot be written to"
    else:
        return
    cause = f"cannot be used: {nearest} {fault}"
    raise Refused(Problem(cause, advice=f"Give another {key}", key=key, value=str(folder)))
