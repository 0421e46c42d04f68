"""What is installed, found without importing it: the import takes seconds, and needs a GPU."""

import os
import re
import shutil
import sysconfig
from collections.abc import Sequence

from pipeline.system.gpus import NUMBERING

BUILDER = "trtllm-build"
OLDEST, LAST_WITH_ENGINES = "0.19", "1.2.1"


def too_old(release: str) -> bool:
    theirs, oldest = ([int(number) for number in re.findall(r"\d+", text)[:2]] for text in (release, OLDEST))
    return theirs < oldest


def find_builder() -> str | None:
    """This environment's own comes first, since its runtime will load the engine."""
    return shutil.which(BUILDER, path=sysconfig.get_path("scripts")) or shutil.which(BUILDER)


def showing(devices: Sequence[int]) -> dict[str, str]:
    """The environment in which TensorRT-LLM, which counts GPUs from 0, finds only these."""
    if not devices:
        return NUMBERING
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in devices]
    return NUMBERING | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
