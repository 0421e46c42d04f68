"""Whether what a run will download and build fits on the disk."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.backends import backend
from pipeline.errors import Problem, Refused
from pipeline.models.checkpoint_layout import rank_tensors
from pipeline.models.hub import open_folder
from pipeline.models.resolve import Model
from pipeline.models.sharding import shards
from pipeline.models.sizes import model_sizes
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.plan import Findings, Stage, StagePlan
from pipeline.store.cache import unfinished_builds
from pipeline.store.files import folder_size
from pipeline.text import format_bytes

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "int8": 1, "int4": 0.5, "fp4": 0.5, "mxfp4": 0.5}


class Build(NamedTuple):
    name: str
    model: Model
    engine: EngineSpec
    stages: dict[Stage, StagePlan]


def check_disk(builds: Sequence[Build], cache_dir: Path, findings: Findings) -> None:
    """Only the weights are counted, so that a run that would fit is not refused."""
    needs: list[tuple[str, Path, float]] = []
    converted = set()
    stage: Stage = "convert"
    for name, model, engine, stages in builds:
        chosen = backend(engine.backend)
        if not chosen.builds and stages["run"].action == "run":  # it reads the published weights when it starts
            stage = "run"
            needs += _download(model, chosen.held_precision(engine))
        if stages["convert"].action == "build" and stages["convert"].key not in converted:
            converted.add(stages["convert"].key)
            held = (rank_tensors(engine.model, shard).values() for shard in shards(engine.model, engine.parallel))
            values = sum(math.prod(tensor.shape) for tensors in held for tensor in tensors)
            each = packing.width / 8 if (packing := engine.checkpoint.packing) else _BYTES[engine.checkpoint.dtype]
            published = model.packing.precision if model.packing else model.published_dtype
            needs += [*_download(model, published), ("checkpoint", cache_dir, values * each)]
        if stages["build"].action == "build" and not chosen.links_checkpoint(engine):
            needs.append((name, cache_dir, model_sizes(engine.model).total_weights * _BYTES[_built_in(engine)]))

    by_disk = defaultdict(list)
    for need in needs:
        with suppress(OSError):  # a folder that cannot be used is refused as that
            by_disk[_nearest(need[1]).stat().st_dev].append(need)
    for shared in by_disk.values():
        folder, total = shared[-1][1], sum(nbytes for _, _, nbytes in shared)
        free = shutil.disk_usage(_nearest(folder)).free
        # What killed runs left will be cleared first, and what a live one is making may be the very thing needed.
        if total > free and (folder != cache_dir or total > free + sum(map(folder_size, unfinished_builds(cache_dir)))):
            parts = ", ".join(f"{format_bytes(nbytes)} for the {what}" for what, _, nbytes in shared)
            fix = "`pipeline cache prune`, or another cache_dir" if folder == cache_dir else "another HF_HOME"
            problem = f"The run needs {format_bytes(total)} of disk ({parts}), and {folder} has {format_bytes(free)} free. Try {fix}."
            findings.add_obstacles(stage, problem)


def _built_in(engine: EngineSpec) -> str:
    chosen = backend(engine.backend)
    if engine.precision == "fp8" and not chosen.on_gpu:  # a GPU backend's engine is the same on either device
        return chosen.widened_dtype(engine)
    return chosen.held_precision(engine)


def _download(model: Model, precision: str | None) -> list[tuple[str, Path, float]]:
    if model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS):
        return []
    try:
        folder = open_folder(model.source.name, model.source.revision)
        missing = [not folder.is_local(name) for name in weight_files(folder)]
    except Refused:  # which planning has reported
        return []
    whole = model_sizes(model.spec).total_weights * _BYTES.get(precision or "", 2)
    return [("download", folder.path, whole * sum(missing) / len(missing))] if any(missing) else []


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def check_writable(key: str, folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "cannot be written to" if nearest.is_dir() else "is not a folder"
        raise Refused(Problem(f"cannot be used: {nearest} {cause}", (), f"Give another {key}", key, str(folder)))
