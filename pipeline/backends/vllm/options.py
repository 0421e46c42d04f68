"""What `EngineSpec.options` holds for `backend=vllm`."""

import math
import re
from typing import Any

from pipeline.spec.artifacts import BackendOptions, EngineSpec

LIBRARY = "vLLM"

_ABBREVIATED_COUNT = re.compile(r"(\d+(?:\.\d+)?)([km])|(\d+)([KM])")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class VllmOptions(BackendOptions, frozen=True):
    """The contents of `EngineSpec.options`."""

    quant_algo: str | None = None  # the scheme of a model that was published quantized
    outlined: str | None = None  # the architecture of a model that no family here describes
    flags: dict[str, Any] | None = None  # the flags in `backend.options`, by their names


def flag_name(option: str) -> str:
    """Returns the flag's name for a key of `backend.options`, such as `block-size` for `block_size`."""
    return option.lstrip("-").replace("_", "-")


def stated_flags(options: dict[str, Any] | None) -> dict[str, Any]:
    """Returns `backend.options` by the names of their flags."""
    return {flag_name(name): value for name, value in (options or {}).items() if value is not None}


def with_flags(flags: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """Returns `flags` with the stated ones. A stated mapping keeps the other entries of its flag's mapping."""
    merged = flags | stated
    for name, value in stated.items():
        if isinstance(value, dict) and isinstance(flags.get(name), dict):
            merged[name] = flags[name] | value
    return merged


def read_share(value: Any) -> float | None:
    """Returns a flag's value as a number above 0 and at most 1, or None if it is not one."""
    amount = read_amount(value)
    return amount if amount and amount <= 1 else None


def read_amount(value: Any) -> float | None:
    """Returns a flag's value as a finite number of 0 or more, or None if it is not one."""
    try:
        amount = float(str(value))
    except ValueError:
        return None
    return amount if 0 <= amount < math.inf else None


def read_count(value: Any) -> int | None:
    """Returns a flag's value as a positive whole number, or None if it is not one."""
    text = str(value)
    if not text.isdecimal():
        return None
    return int(text) or None


def read_tokens(value: Any) -> int | None:
    """Returns a flag's value as `read_count` does, but also reads 8k as 8,000 and 8K as 8,192, as vLLM does."""
    match = _ABBREVIATED_COUNT.fullmatch(str(value))
    if not match:
        return read_count(value)
    number, suffix = filter(None, match.groups())
    return int(float(number) * _MULTIPLIERS[suffix]) or None


def stated_flag(engine: EngineSpec, name: str) -> Any:
    """Returns the value that `backend.options` gives a flag, or None if it gives none."""
    return (engine.options.get("flags") or {}).get(name)
