"""Asks an installed vLLM for its version, build and architectures, and remembers the answer until it changes."""

import logging
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import suppress
from datetime import date
from functools import cache
from pathlib import Path

import msgspec

from pipeline.backends.vllm.options import LIBRARY
from pipeline.backends.vllm.program import interpreter_of, locate_command, split_command
from pipeline.config.schema import Settings
from pipeline.spec.base import Frozen
from pipeline.store.memo import recall, remember
from pipeline.system.processes import ChildProcess

_log = logging.getLogger(__name__)

_PROBE = Path(__file__).with_name("probe.py")
_STORED_RELEASE = Path(__file__).with_name("release.json")
_MEMO_TOPIC = "vllm"
_TIMEOUT_S = 300
# Where there is no GPU, a GPU build can make its parser only as for a CPU.
_PROBE_ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_TARGET_DEVICE": "cpu"}
_VARIABLES_THAT_ADD_MODELS = ("PYTHONPATH", "VLLM_PLUGINS")
_VERSION_LINE = re.compile(r"\d+\.\d+\.\w[\w.+]*")


class Installation(Frozen, frozen=True):
    """What one vLLM has. A set is empty where that is not known."""

    version: str  # with the name of its build, if it has one, as in 0.36.0+cpu
    architectures: frozenset[str] = frozenset()
    without_pp: frozenset[str] = frozenset()  # the architectures that cannot be split by layers
    quantization_methods: frozenset[str] = frozenset()
    model_types: frozenset[str] = frozenset()  # those whose config.json is read without the model's own code
    flags: frozenset[str] = frozenset()  # the long flags of `vllm serve`, without their dashes

    @property
    def release(self) -> str:
        """Returns the version without the name of its build, as the tags of vLLM's images have it."""
        return self.version.partition("+")[0]

    @property
    def is_cpu_build(self) -> bool:
        """Returns whether this build computes on a CPU and never on a GPU, which vLLM too tells by its version."""
        return "cpu" in self.version


def vllm_command(settings: Settings) -> list[str]:
    """Returns the words that run vLLM's command line, before `serve`."""
    command = settings.backend.command
    return locate_command(command) or split_command(command)


def vllm_version(settings: Settings) -> str:
    """Returns the installed release, such as "0.36.0", or the stored list's if none is installed."""
    return (find_installation(settings.backend.command) or stored_release()).release


@cache
def stored_release() -> Installation:
    """Returns what the official release has that this package was tested with."""
    return msgspec.json.decode(_STORED_RELEASE.read_bytes(), type=Installation)


def find_installation(command: str) -> Installation | None:
    """Returns the vLLM that `backend.command` names, or None if there is no such program or it does not work."""
    answer = _ask(command)
    return answer if isinstance(answer, Installation) else None


def why_broken(command: str) -> str | None:
    """Returns how the program failed when it was asked what it has, or None if it answered or does not exist."""
    answer = _ask(command)
    return answer if isinstance(answer, str) else None


def _ask(command: str) -> Installation | str | None:
    """Returns the program's answer, or the words for how it failed, or None if there is no such program."""
    words = locate_command(command)
    if not words:
        return None
    python = interpreter_of(words)
    return _ask_once(tuple(words), python, _fingerprint(words, python))


def _fingerprint(words: list[str], python: str | None) -> tuple[str, ...]:
    """Returns values that change when the installation does. Installing a package changes its folder's time."""
    values = [os.environ.get(name, "") for name in _VARIABLES_THAT_ADD_MODELS]
    paths = [_PROBE, *(Path(word) for word in words if Path(word).is_absolute())]
    if python:
        paths += sorted(Path(python).parent.parent.glob("lib*/python3*/*-packages"))
    else:  # nothing shows what a wrapper starts, so its answer is kept for a day at most
        values.append(date.today().isoformat())
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            values.append(f"{path} {stat.st_mtime_ns} {stat.st_size}")
    return tuple(values)


@cache
def _ask_once(words: tuple[str, ...], python: str | None, fingerprint: tuple[str, ...]) -> Installation | str:
    """Returns the remembered answer, or else asks for one. A failure is returned as words, and is not stored."""
    key = (words, python, fingerprint)
    remembered = recall(_MEMO_TOPIC, key, Installation)
    if remembered:
        return remembered

    _log.info("Asking %s what it has. The answer is remembered.", shlex.join(words))
    try:
        with tempfile.TemporaryDirectory(prefix="pipeline-vllm-") as scratch:
            installation = _probe(words, python, Path(scratch)) if python else _ask_wrapper(words, Path(scratch))
    except OSError as error:
        return f"cannot be started: {error.strerror}"
    except _ProbeFailed as error:
        return str(error)
    remember(_MEMO_TOPIC, key, installation)
    return installation


class _ProbeFailed(Exception):
    """A program did not say what vLLM it is. The message follows the program's name."""


def _probe(words: tuple[str, ...], python: str, scratch: Path) -> Installation:
    """Returns what probe.py finds in the program's own interpreter."""
    answer = scratch / "answer.json"
    # With -c, the working folder heads the import path, as a script's own folder does when the script is run.
    script = next(word for word in reversed(words) if Path(word).is_absolute())
    _run([python, "-c", _PROBE.read_text(encoding="utf-8"), str(answer)], scratch, Path(script).resolve().parent)
    return msgspec.json.decode(answer.read_bytes(), type=Installation)


def _ask_wrapper(words: tuple[str, ...], scratch: Path) -> Installation:
    """Returns the version that a wrapper prints, which is all that vLLM's command line tells."""
    versions = [line for line in _run([*words, "--version"], scratch) if _VERSION_LINE.fullmatch(line)]
    if not versions:
        raise _ProbeFailed("printed no version for --version")
    return Installation(versions[-1])


def _run(command: list[str], scratch: Path, cwd: Path | None = None) -> list[str]:
    """Returns the lines that the command printed. Raises _ProbeFailed if it fails or hangs."""
    with ChildProcess(command, LIBRARY, scratch / "log", _PROBE_ENV, cwd=cwd) as child:
        try:
            status = child.process.wait(_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise _ProbeFailed(f"did not answer in {_TIMEOUT_S} s") from None
        lines = child.output()
    if status:
        last_line = lines[-1] if lines else "it printed nothing"
        raise _ProbeFailed(f"exited with status {status}: {last_line}")
    return lines
