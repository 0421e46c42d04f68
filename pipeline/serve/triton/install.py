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

TRITON_WHEEL = "nvidia-pytriton==0.7.0"
TRITON_VERSION = "2.51.0"
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAX_PYTHON_VERSION = (3, 13)
_MIN_GLIBC_VERSION = (2, 35)
_NUM_OUTPUT_LINES = 6  # how many lines of a failed command's output are quoted

_WRAPPER_SCRIPT = """\
#!/bin/sh
# The first python3 on PATH chooses the backend's packages, and its stub needs that Python's library.
export PATH={venv_bin}:"$PATH"
export LD_LIBRARY_PATH={python_lib}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
exec {command} "$@"
"""


def find_tritonserver(configured: str | None, native_backend: TritonBackend | None) -> str:
    """Returns the path of `serve.tritonserver`, or else of the tritonserver on PATH, or else of the private copy.

    Raises Refused if there is none. The private copy lacks native backends, so it cannot serve in leader mode.
    """
    if configured:
        path = shutil.which(absolute(configured) if "/" in configured else configured)
        if not path:
            advice = "Give the path of a tritonserver, or drop it"
            raise Refused(Problem("is not a program", advice=advice, key="serve.tritonserver", value=configured))
        return str(absolute(path))

    path = shutil.which("tritonserver")
    if path:
        return str(absolute(path))
    if native_backend:
        raise Refused(
            f"This engine needs a tritonserver with the {native_backend.name} backend, and none is on PATH. Run inside "
            f"NVIDIA's {native_backend.image} image of Triton, give serve.tritonserver, or try serve=openai."
        )
    if not _private_script().exists():
        raise Refused("No tritonserver is on PATH. Run `pipeline install-triton`, or give serve.tritonserver.")
    return str(_private_script())


def install_private_triton() -> Path:
    """Installs the private copy unless it is already there, and returns the script that starts it.

    The copy has a virtual environment of its own, because its Python backend returns empty tensors under numpy 2.
    """
    _check_platform()
    script = _private_script()
    venv = script.parent
    venv.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{venv}.lock"):
        if not script.exists():
            shutil.rmtree(venv, ignore_errors=True)
            triton_dir = _install_wheel(venv)
            _write_wrapper_script(script, triton_dir)  # last, so that the script marks a complete copy
    return script


def _private_script() -> Path:
    """Returns the path of the script that starts the copy from `pipeline install-triton`."""
    return user_cache_dir() / f"triton-{TRITON_VERSION}-py{_PYTHON_VERSION}" / "tritonserver"


def _check_platform() -> None:
    """Raises Refused if the wheel does not support this C library or this Python."""
    libc, libc_version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, libc_version.split(".")[:2])) < _MIN_GLIBC_VERSION:
        raise Refused(
            f"{TRITON_WHEEL} needs glibc 2.35 or later. Use one of NVIDIA's Triton images, or try serve=openai."
        )
    if sys.version_info[:2] > _MAX_PYTHON_VERSION:
        raise Refused(
            f"{TRITON_WHEEL} has no backend for Python {_PYTHON_VERSION}. "
            "Use Python 3.13 or older, or try serve=openai."
        )


def _install_wheel(venv: Path) -> Path:
    """Creates a virtual environment with the wheel in it, and returns Triton's folder there."""
    _run_command(sys.executable, "-m", "venv", str(venv))
    _run_command(str(venv / "bin/python"), "-I", "-m", "pip", "install", "--no-deps", "numpy<2", TRITON_WHEEL)

    triton_dir = venv / f"lib/python{_PYTHON_VERSION}/site-packages/pytriton/tritonserver"
    stub = "triton_python_backend_stub"  # the wheel has one for each Python version, and none beside the backend
    (triton_dir / "backends/python" / stub).symlink_to(triton_dir / "python_backend_stubs" / _PYTHON_VERSION / stub)
    return triton_dir


def _write_wrapper_script(script: Path, triton_dir: Path) -> None:
    """Writes, atomically, the script that starts Triton with the private environment's Python."""
    command = [str(triton_dir / "bin/tritonserver"), f"--backend-directory={triton_dir / 'backends'}"]
    text = _WRAPPER_SCRIPT.format(
        venv_bin=shlex.quote(str(script.parent / "bin")),
        python_lib=shlex.quote(sysconfig.get_config_var("LIBDIR")),
        command=shlex.join(command),
    )
    temporary = script.with_suffix(".new")
    temporary.write_text(text)
    temporary.chmod(0o755)
    temporary.replace(script)


def _run_command(*command: str) -> None:
    """Runs a command silently. Raises Failed, with the end of its output, if it fails."""
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode:
        last_lines = (process.stdout + process.stderr).strip().splitlines()[-_NUM_OUTPUT_LINES:]
        raise Failed("\n".join([f"`{shlex.join(command)}` exited with status {process.returncode}.", *last_lines]))
