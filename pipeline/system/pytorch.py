"""Finds what the installed PyTorch and Triton can do, without importing them."""

import os
import re
import shutil
import sysconfig
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from pipeline.system.host import installed_version


def torch_cuda_version() -> tuple[int, int] | None:
    """Returns the major and minor version of CUDA that PyTorch was built for, or None without PyTorch or CUDA."""
    with suppress(PackageNotFoundError, OSError):
        # The version in the metadata does not say: PyPI's CUDA build has no suffix.
        text = distribution("torch").locate_file("torch/version.py").read_text()
        if match := re.search(r"^cuda\b[^=]*= *['\"](\d+)\.(\d+)", text, re.MULTILINE):
            return int(match[1]), int(match[2])
    return None


def triton_version() -> str | None:
    """Returns the installed Triton's version, or None."""
    return installed_version("triton", "pytorch-triton")  # PyTorch's nightly builds use the second name


def has_c_compiler() -> bool:
    """Returns whether Triton will find a C compiler. Triton takes $CC, or else gcc or clang."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(shutil.which(name) for name in names)


def has_python_headers() -> bool:
    """Returns whether Python.h is installed, which Triton needs to compile its launchers."""
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    return any(Path(folder, "Python.h").is_file() for folder in folders)
