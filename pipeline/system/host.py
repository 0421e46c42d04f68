"""The cores and memory that a process may use, and the libraries that are installed."""

import math
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from packaging.version import Version


def host_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def share_of_cores(affinities: Sequence[set[int]]) -> int:
    """This rank's, given those of all the ranks on its host. A launcher may have bound each to cores of its own."""
    own = os.sched_getaffinity(0)
    return max(1, host_cores() // sum(not own.isdisjoint(other) for other in affinities))


def host_memory() -> int:
    """In all, not free, so that a plan is the same from one minute to the next. A container may have less."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def processor() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


_PACKAGES = (
    *("llm-engine-pipeline", "numpy", "onnx", "onnxruntime", "mpi4py", "mpich", "tokenizers", "transformers", "torch"),
    *("tensorrt", "tensorrt-rtx", "tensorrt-llm", "cuda-bindings", "nccl4py"),
)


def installed(*distributions: str) -> str | None:
    """The version of the first of these that is installed, found without importing it."""
    for name in distributions:
        with suppress(PackageNotFoundError):
            return version(name)
    return None


def is_older(found: str, release: str) -> bool:
    """Returns whether a version is before a release. That release's own previews are not."""
    return Version(found).release < Version(release).release


def installed_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: found for name in _PACKAGES if (found := installed(name))}
