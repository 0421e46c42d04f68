"""The two TensorRT libraries. Their APIs are nearly the same, so the rest of the backend takes either."""

import re
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

from pipeline.backends.tensorrt.profiles import Profile
from pipeline.errors import Failed
from pipeline.spec.artifacts import BackendOptions, EngineSpec
from pipeline.system.gpus import CUDA_MAJORS, survey_gpus
from pipeline.system.host import installed_version

RTX_SMS = (75, 80, 86, 89, 120, 121)  # the architectures that TensorRT-RTX builds for
# The oldest driver and CUDA that run the CUDA 12 builds, by TensorRT 11's prerequisites.
_OLDEST_DRIVER = 535
OLDEST_CUDA = (12, 2)


@dataclass(frozen=True)
class TensorRtLibrary:
    """Standard TensorRT or TensorRT-RTX, which may or may not be installed."""

    name: str  # the value of `backend.library`, and the name of the extra that installs the library
    module: str
    title: str

    def version(self) -> str | None:
        """Returns the installed version, or None. It is given in full, since only the same build loads an engine."""
        return installed_version(self.module, *(f"{self.module}-cu{major}" for major in CUDA_MAJORS))

    def cuda_major(self) -> int | None:
        """Returns the major version of CUDA that the driver must support, or None without cuda-bindings."""
        bindings_version = installed_version("cuda-bindings")
        if not bindings_version:
            return None
        library_majors = [major for major in CUDA_MAJORS if installed_version(f"{self.module}-cu{major}")]
        return max([int(bindings_version.partition(".")[0]), *library_majors])

    def install_advice(self) -> str:
        """Returns advice to install the extra that this machine's driver can run."""
        machine = survey_gpus()
        extra = self.name
        if machine.gpus and machine.cuda < (13, 0):
            extra += "-cu12"
        advice = f"the {extra} extra: `pip install '.[{extra}]'` in the project's folder"
        if machine.gpus and machine.cuda < OLDEST_CUDA:
            return (
                f"No extra fits driver {machine.driver}. Upgrade it to {_OLDEST_DRIVER} or later, and install {advice}"
            )
        return f"Install {advice}"

    def load(self) -> Any:
        """Returns the library's Python module."""
        return import_module(self.module)


STANDARD = TensorRtLibrary("tensorrt", "tensorrt", "TensorRT")
RTX = TensorRtLibrary("rtx", "tensorrt_rtx", "TensorRT-RTX")
LIBRARIES = {library.name: library for library in (STANDARD, RTX)}


class TensorRtOptions(BackendOptions, frozen=True):
    """What a TensorRT engine's spec records in its `options`."""

    library: str
    profiles: dict[str, Profile]


def library_of(engine: EngineSpec) -> TensorRtLibrary:
    """Returns the library that builds and runs the engine."""
    return LIBRARIES[TensorRtOptions.of(engine).library]


T = TypeVar("T")

# With these warnings the build succeeds, and the engine computes something else.
_WRONG_ENGINE = ("not self-consistent", "Unused Input")
_TOTAL = re.compile(r"Total (Weights|Activation) Memory: (\d+)")


class TensorRtLog:
    """Collects TensorRT's errors and the sizes that it reports. TensorRT must be given `logger`."""

    def __init__(self, trt: Any) -> None:
        errors: list[str] = []
        # The logged sizes in bytes. "Activation" gets one for each profile.
        totals: dict[str, list[int]] = {"Weights": [], "Activation": []}
        severities = trt.ILogger.Severity

        class Logger(trt.ILogger):  # type: ignore[misc]
            """Defined here, since its base class depends on the library."""

            def log(self, severity: Any, message: str) -> None:
                """Prints warnings, errors and sizes. Records sizes, errors, and warnings that mean a wrong engine."""
                total = _TOTAL.search(message)
                if total:
                    totals[total[1]].append(int(total[2]))
                if int(severity) <= int(severities.WARNING) or total:
                    print(f"TensorRT: {message}", file=sys.stderr, flush=True)
                if int(severity) <= int(severities.ERROR) or _means_wrong_engine(message):
                    errors.append(message.strip())

        self.logger = Logger()
        self.totals = totals
        self._errors = errors

    def check(self, result: T, action: str) -> T:
        """Returns `result`, and clears the errors. Raises Failed if it is None or False, or the engine is wrong.

        The message is "TensorRT could not <action>" with the first logged error, since later ones follow from that and
        often blame the driver.
        """
        if result is None or result is False or any(map(_means_wrong_engine, self._errors)):
            reason = self._errors[0] if self._errors else "it gave no reason"
            raise Failed(f"TensorRT could not {action}: {reason}")
        self._errors.clear()
        return result


def _means_wrong_engine(message: str) -> bool:
    """Returns whether a logged message shows that the engine would compute something else than the graph."""
    return any(warning in message for warning in _WRONG_ENGINE)
