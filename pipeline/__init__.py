"""Convert, build, run and evaluate a language model engine from one config."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# These libraries read their switch when first imported. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")

logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = ["Failed", "Refused", "load", "plan", "run"]

if TYPE_CHECKING:
    from pipeline.api import load, plan, run
    from pipeline.errors import Failed, Refused


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a rank does not load Hydra, and the command is soon ready for Ctrl-C.
    if name not in __all__:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module("pipeline.api" if name.islower() else "pipeline.errors"), name)
