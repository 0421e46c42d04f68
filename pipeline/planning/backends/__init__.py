"""What each backend adds to an engine's description, and what it demands. One module each, with its RULES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pipeline.config.compose import Config
from pipeline.config.schema import Settings
from pipeline.planning.rules import check_layout
from pipeline.spec.artifacts import EngineSpec, Source
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import Generation


@dataclass(frozen=True)
class Rules:
    # Adds the versions of the format, builder and tools, and all else that belongs in the cache key.
    describe: Callable[[EngineSpec, Settings, Device], EngineSpec]
    # Called for an engine that was given, too.
    check: Callable[[Config, EngineSpec, Device, Findings], None]
    # What this machine lacks, other than a GPU, each with its fix.
    missing: Callable[[], list[str]] = list
    check_layout: Callable[[Config, ModelSpec, Findings], None] = check_layout
    # Refuses a setting that a generation loop of the backend's own does not have.
    check_generation: Callable[[Generation, EngineSpec], None] = lambda *_: None
    # Those of an outside toolchain, by the name that a plan shows.
    commands: Callable[[EngineSpec, Source, Mapping[str, Any]], dict[str, str]] = lambda *_: {}


def rules_of(backend: str) -> Rules:
    rules: Rules = import_module(f"pipeline.backends.{backend}.rules").RULES
    return rules
