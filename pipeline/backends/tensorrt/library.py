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
_OLDEST_DRIVER, OLDEST_CUDA = 535, (12, 2)  # for the CUDA 12 builds, by TensorRT 11's prerequisites


@dataclass(frozen=True)
class TensorRtLibrary:
    name: str  # of `backend.library`, and of the extra that installs it
    module: str
    title: str

    def version(self) -> str | None:
        """In full: an engine loads only in the very build that made it."""
        return installed_version(self.module, *(f"{self.module}-cu{major}" for major in CUDA_MAJORS))

    def cuda_major(self) -> int | None:
        """The CUDA that a driver must run, or None without cuda-bindings."""
        if not (bindings := installed_version("cuda-bindings")):
            return None
        own = [major for major in CUDA_MAJORS if installed_version(f"{self.module}-cu{major}")]
        return max([int(bindings.partition(".")[0]), *own])

    def install_advice(self) -> str:
        """Names the extra that this machine's driver can run."""
        here = survey_gpus()
        extra = self.name + "-cu12" * bool(here.gpus and here.cuda < (13, 0))
        advice = f"the {extra} extra: `pip install '.[{extra}]'` in the project's folder"
        if here.gpus and here.cuda < OLDEST_CUDA:
            return f"No extra fits driver {here.driver}. Upgrade it to {_OLDEST_DRIVER} or later, and install {advice}"
        return f"Install {advice}"

    def load(self) -> Any:
        return import_module(self.module)


STANDARD = TensorRtLibrary("tensorrt", "tensorrt", "TensorRT")
RTX = TensorRtLibrary("rtx", "tensorrt_rtx", "TensorRT-RTX")
LIBRARIES = {library.name: library for library in (STANDARD, RTX)}


class TensorRtOptions(BackendOptions, frozen=True):
    library: str
    profiles: dict[str, Profile]


def library_of(engine: EngineSpec) -> TensorRtLibrary:
    return LIBRARIES[TensorRtOptions.of(engine).library]


T = TypeVar("T")

# With these warnings the build succeeds, and the engine computes something else.
_WRONG_ENGINE = ("not self-consistent", "Unused Input")
_TOTAL = re.compile(r"Total (Weights|Activation) Memory: (\d+)")


class TensorRtLog:
    def __init__(self, trt: Any) -> None:
        errors: list[str] = []
        totals: dict[str, list[int]] = {"Weights": [], "Activation": []}  # in bytes; the second for each profile
        severities = trt.ILogger.Severity

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if total := _TOTAL.search(message):
                    totals[total[1]].append(int(total[2]))
                if int(severity) <= int(severities.WARNING) or total:
                    print(f"TensorRT: {message}", file=sys.stderr, flush=True)
                if int(severity) <= int(severities.ERROR) or any(sign in message for sign in _WRONG_ENGINE):
                    errors.append(message.strip())

        self.logger, self._errors, self.totals = Logger(), errors, totals

    def check(self, result: T, doing: str) -> T:
        """Names the first error. Later ones follow from it, and often blame the driver."""
        if result is None or result is False or any(sign in error for error in self._errors for sign in _WRONG_ENGINE):
            raise Failed(f"TensorRT could not {doing}: {self._errors[0] if self._errors else 'it gave no reason'}")
        self._errors.clear()
        return result
