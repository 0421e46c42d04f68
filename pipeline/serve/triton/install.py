"""Finds a tritonserver, or installs a private one for the CPU from NVIDIA's `nvidia-pytriton` wheel."""

import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from pipeline.backends import TritonBackend
from pipeline.errors import Failed, Problem, Refused
from pipeline.store.files import absolute
from pipeline.store.memo import user_cache_dir

TRITON_WHEEL, TRITON_VERSION = "nvidia-pytriton==0.7.0", "2.51.0"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_NEWEST_PYTHON, _OLDEST_GLIBC = (3, 13), (2, 35)


def private_copy() -> Path:
    return user_cache_dir() / f"triton-{TRITON_VERSION}-py{_PYTHON}" / "tritonserver"


def find_server(configured: str | None, native: TritonBackend | None) -> str:
    if configured:
        if found := shutil.which(absolute(configured) if "/" in configured else configured):
            return str(absolute(found))
        advice = "Give the path of a tritonserver, or drop it"
        raise Refused(Problem("is not a program", advice=advice, key="serve.tritonserver", value=configured))
    if found := shutil.which("tritonserver"):
        return str(absolute(found))
    if native:
        raise Refused(
            f"This engine needs a tritonserver with the {native.name} backend, and none is on PATH. Run inside "
            f"NVIDIA's {native.image} image of Triton, give serve.tritonserver, or try serve=openai."
        )
    if private_copy().exists():
        return str(private_copy())
    raise Refused("No tritonserver is on PATH. Run `pipeline install-triton`, or give serve.tritonserver.")


def install_private_triton() -> Path:
    """In an environment of its own, because its Python backend returns empty tensors under numpy 2."""
    library, glibc = platform.libc_ver()
    if library != "glibc" or tuple(map(int, glibc.split(".")[:2])) < _OLDEST_GLIBC:
        raise Refused(
            f"{TRITON_WHEEL} needs glibc 2.35 or later. Use one of NVIDIA's Triton images, or try serve=openai."
        )
    if sys.version_info[:2] > _NEWEST_PYTHON:
        raise Refused(
            f"{TRITON_WHEEL} has no backend for Python {_PYTHON}. Use Python 3.13 or older, or try serve=openai."
        )
    script = private_copy()
    script.parent.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{script.parent}.lock"):
        if not script.exists():
            shutil.rmtree(script.parent, ignore_errors=True)
            _fill(script)
    return script


def _fill(script: Path) -> None:
    """The script comes last, so that it marks a whole copy."""
    home = script.parent
    _run(sys.executable, "-m", "venv", str(home))
    _run(str(home / "bin/python"), "-I", "-m", "pip", "install", "--no-deps", "numpy<2", TRITON_WHEEL)
    triton = home / f"lib/python{_PYTHON}/site-packages/pytriton/tritonserver"
    stub = "triton_python_backend_stub"  # the wheel has one for each Python, and none beside the backend
    (triton / "backends/python" / stub).symlink_to(triton / "python_backend_stubs" / _PYTHON / stub)
    server = [str(triton / "bin/tritonserver"), f"--backend-directory={triton / 'backends'}"]
    aside = script.with_suffix(".new")
    aside.write_text(
        "#!/bin/sh\n"
        "# The first python3 on PATH chooses the backend's packages, and its stub needs that Python's library.\n"
        f'export PATH={shlex.quote(str(home / "bin"))}:"$PATH"\n'
        f"export LD_LIBRARY_PATH={shlex.quote(sysconfig.get_config_var('LIBDIR'))}"
        '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n'
        f'exec {shlex.join(server)} "$@"\n'
    )
    aside.chmod(0o755)
    aside.replace(script)


def _run(*command: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        tail = (done.stdout + done.stderr).strip().splitlines()[-6:]
        raise Failed("\n".join([f"`{shlex.join(command)}` exited with status {done.returncode}.", *tail]))
