"""What is installed, found without importing it: the import takes seconds, and needs a GPU."""

import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from packaging.version import Version

from pipeline.spec.artifacts import EngineSpec
from pipeline.system.gpus import NUMBERING
from pipeline.system.host import installed

BUILDER = "trtllm-build"
OLDEST, LAST_WITH_ENGINES = "1.2.0", "1.2.1"  # older ones pin a transformers that this package cannot use
PYTHON, CUDA, DRIVER = "3.12", 13, 580  # what their wheels need


def too_old(release: str) -> bool:
    theirs, oldest = ([int(number) for number in re.findall(r"\d+", text)[:2]] for text in (release, OLDEST))
    return theirs < oldest


def planned_release(engine: EngineSpec) -> Version:
    """Returns the release that was installed when the engine was planned, or else the one that an export names."""
    release = engine.versions["tensorrt_llm"]
    return Version(LAST_WITH_ENGINES if release == "absent" else release)


def find_builder() -> str | None:
    """This environment's own comes first, since its runtime will load the engine."""
    return shutil.which(BUILDER, path=sysconfig.get_path("scripts")) or shutil.which(BUILDER)


def builder_release() -> str | None:
    """That of the builder's own environment, which may not be this one."""
    prefix = Path(find_builder() or "/").resolve().parent.parent
    theirs = distributions(name="tensorrt_llm", path=list(map(str, prefix.glob("lib/python*/*-packages"))))
    return next((each.version for each in theirs), installed("tensorrt_llm"))


def showing(devices: Sequence[int]) -> dict[str, str]:
    """The environment in which TensorRT-LLM, which counts GPUs from 0, finds only these."""
    if not devices:
        return NUMBERING
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in devices]
    return NUMBERING | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
