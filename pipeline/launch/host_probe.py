"""What a host has. Its text is piped to that host's Python, so it uses the standard library alone."""

import hashlib
import json
import platform
import sys
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

OPTIONAL = ("tensorrt", "tensorrt-rtx", "tensorrt-llm")  # a host that runs no such engine can do without
_PACKAGES = ("llm-engine-pipeline", "mpi4py", "numpy", "onnxruntime", *OPTIONAL)


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version().rpartition(".")[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if (spec := util.find_spec("pipeline")) and spec.origin:  # two checkouts can differ under one version number
        sources = b"".join(path.read_bytes() for path in sorted(Path(spec.origin).parent.rglob("*.py")))
        found["pipeline's source"] = hashlib.sha256(sources).hexdigest()[:8]
    return found


def _readable(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb"):
        return True
    return False


if __name__ == "__main__":
    print(f"\nprobed {json.dumps([versions(), [path for path in sys.argv[1:] if not _readable(path)]])}")
