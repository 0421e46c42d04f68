"""Reads the cores and memory that this process may use, and the versions of installed packages."""

import math
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from packaging.version import Version

_CGROUP_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # v2 and v1
_REPORTED_PACKAGES = (
    "llm-engine-pipeline",
    "numpy",
    "numba",
    "llvmlite",
    "onnx",
    "onnxruntime",
    "mpi4py",
    "mpich",
    "tokenizers",
    "transformers",
    "torch",
    "tensorrt",
    "tensorrt-rtx",
    "tensorrt-llm",
    "cuda-bindings",
    "nccl4py",
)


def host_cores() -> int:
    """Returns how many cores this process may use, given its CPU affinity and any cgroup quota."""
    num_cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(num_cores, math.ceil(quota / period))
    return num_cores


def threads_for_rank(affinities: Sequence[set[int]]) -> int:
    """Returns this rank's share of its cores, given the CPU affinity of every rank on its host, its own included.

    A launcher may have bound each rank to cores of its own, so only ranks whose cores overlap this rank's count.
    """
    own_cores = os.sched_getaffinity(0)
    num_sharing_ranks = sum(not own_cores.isdisjoint(cores) for cores in affinities)
    return max(1, host_cores() // num_sharing_ranks)


def host_memory_bytes() -> int:
    """Returns the machine's total memory in bytes, or its container's limit if that is lower.

    It is the total and not what is free, so that a plan is the same from one minute to the next.
    """
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def cpu_model_name() -> str:
    """Returns the CPU's model name, or its architecture where the kernel gives no name."""
    with Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if "model name" in line:
                return line.partition(":")[2].strip()
    return platform.machine()


def cpu_features() -> set[str]:
    """Returns the CPU's features as Linux names them, such as "avx2", or an empty set if it lists none."""
    with Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            label, _, features = line.partition(":")
            if label.strip() in ("flags", "Features"):  # on x86 and on Arm
                return set(features.split())
    return set()


def installed_version(*distributions: str) -> str | None:
    """Returns the version of the first of these distributions that is installed, without importing it, or None."""
    for name in distributions:
        with suppress(PackageNotFoundError):
            return version(name)
    return None


def is_older(found: str, release: str) -> bool:
    """Returns whether the version `found` is before `release`. A pre-release counts as the release that it leads to."""
    return Version(found).release < Version(release).release


def installed_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed packages that a run's record lists."""
    versions = {"python": platform.python_version()}
    for name in _REPORTED_PACKAGES:
        package_version = installed_version(name)
        if package_version:
            versions[name] = package_version
    return versions


def peak_rss_bytes(pid: int) -> int:
    """Returns a process's peak resident memory, or 0 if it has ended.

    getrusage would give the launching process's peak, if that is higher.
    """
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    fields = status.partition("VmHWM:")[2].split()  # a zombie has no such line
    return int(fields[0]) * 1024 if fields else 0
