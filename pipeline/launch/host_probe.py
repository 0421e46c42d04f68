"""Prints a host's package versions, and which of the files in its arguments the host cannot read.

This file's text is piped to the other host's Python, so it imports only the standard library.
"""

import hashlib
import json
import platform
import sys
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

OPTIONAL_PACKAGES = ("tensorrt", "tensorrt-rtx", "tensorrt-llm")  # a host that runs no such engine can do without
_PACKAGES = ("llm-engine-pipeline", "llvmlite", "mpi4py", "numba", "numpy", "onnxruntime", *OPTIONAL_PACKAGES)


def package_versions() -> dict[str, str]:
    """Returns the versions that all hosts must share: Python's, some packages', and a digest of our own source.

    A package that is not installed has no entry.
    """
    versions = {"Python": platform.python_version().rpartition(".")[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)

    spec = util.find_spec("pipeline")
    if spec and spec.origin:  # two checkouts can differ under one version number
        source_files = sorted(Path(spec.origin).parent.rglob("*.py"))
        source = b"".join(path.read_bytes() for path in source_files)
        versions["pipeline's source"] = hashlib.sha256(source).hexdigest()[:8]
    return versions


def _is_readable(path: str) -> bool:
    try:
        Path(path).open("rb").close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    unreadable_files = [path for path in sys.argv[1:] if not _is_readable(path)]
    print(f"\nprobed {json.dumps([package_versions(), unreadable_files])}")
