"""Which TensorRT-LLM is installed, and what it lacks. It is not imported, since that takes seconds and needs a GPU."""

import platform
import re
import shutil
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

from packaging.version import Version

from pipeline.errors import Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import installed_version
from pipeline.system.mpi import installed_mpi

LIBRARY = "TensorRT-LLM"
BUILDER = "trtllm-build"
OLDEST = "1.2.0"  # older releases pin a transformers that this package cannot use
LAST_WITH_ENGINES = "1.2.1"
INSTALL = f"`pip install tensorrt_llm=={LAST_WITH_ENGINES}`"
ABSENT = "absent"  # stands in `EngineSpec.versions` for a library that was not installed

# What the wheels of the supported releases need.
_PYTHON = "3.12"
_CUDA_MAJOR = 13
_MIN_DRIVER = 580


def is_too_old(release: str) -> bool:
    """Returns whether a release of TensorRT-LLM is from before the oldest supported minor version."""
    return _major_and_minor(release) < _major_and_minor(OLDEST)


def _major_and_minor(release: str) -> list[int]:
    """Returns the first two numbers in a release's name."""
    return [int(number) for number in re.findall(r"\d+", release)[:2]]


def planned_release(engine: EngineSpec) -> Version:
    """Returns the release that was installed when the engine was planned, or else `LAST_WITH_ENGINES`."""
    release = engine.versions["tensorrt_llm"]
    return Version(LAST_WITH_ENGINES if release == ABSENT else release)


def find_builder() -> str | None:
    """Returns the path of trtllm-build, or None if there is none.

    This environment's is preferred to one on PATH, since this environment's runtime loads the engine.
    """
    return shutil.which(BUILDER, path=sysconfig.get_path("scripts")) or shutil.which(BUILDER)


def builder_release() -> str | None:
    """Returns the release of TensorRT-LLM in trtllm-build's own environment, or else in this one, or else None."""
    prefix = Path(find_builder() or "/").resolve().parent.parent
    site_packages = [str(path) for path in prefix.glob("lib/python*/*-packages")]
    for distribution in distributions(name="tensorrt_llm", path=site_packages):
        return distribution.version
    return installed_version("tensorrt_llm")


def missing_runtime() -> list[Problem]:
    """Returns which of TensorRT-LLM, Open MPI and a recent driver this machine lacks."""
    problems = []
    version = installed_version("tensorrt_llm")
    if not version or is_too_old(version):
        cause = f"TensorRT-LLM {OLDEST} or {LAST_WITH_ENGINES} is needed, and {version or 'none'} is installed"
        advice = (
            "Install libopenmpi-dev, the CUDA Toolkit 13.1 with CUDA_HOME set, and torch 2.9.1 for CUDA 13.0. Then "
            f"run {INSTALL} under Python {_PYTHON} (this is {platform.python_version()}), in an environment without "
            "this package's tensorrt and mpi extras. `pipeline export` needs none of it"
        )
        problems.append(Problem(cause, advice=advice))

    problems += _missing_open_mpi()

    machine = survey_gpus()
    if machine.gpus and machine.cuda[0] < _CUDA_MAJOR:
        driver_limit = f"driver {machine.driver} runs up to {machine.cuda[0]}.{machine.cuda[1]}"
        cause = f"TensorRT-LLM needs CUDA {_CUDA_MAJOR}, and {driver_limit}"
        problems.append(Problem(cause, advice=f"Install driver {_MIN_DRIVER} or later"))
    return problems


def _missing_open_mpi() -> list[Problem]:
    """Returns a problem unless mpi4py loads Open MPI.

    Even a single rank loads MPI twice, through mpi4py and through TensorRT-LLM's own library, and the two must match.
    """
    install = "Install Open MPI (openmpi-bin on Debian)"
    mpi = installed_mpi()
    if mpi is None:
        return [Problem("TensorRT-LLM needs Open MPI, even for one rank", advice=install)]
    if mpi.is_open_mpi:
        return []
    cause = f"TensorRT-LLM is linked against Open MPI, but mpi4py loads {mpi.vendor}, so each rank would be alone"
    return [Problem(cause, advice=f"{install}; then `pip uninstall mpich`, or set MPI4PY_LIBMPI=libmpi.so.40")]
