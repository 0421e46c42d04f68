"""What `EngineSpec.options` holds for `backend=vllm`."""

from typing import Any

from pipeline.spec.artifacts import BackendOptions, EngineSpec

LIBRARY = "vLLM"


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


def numeric_flag(engine: EngineSpec, name: str) -> float | None:
    """Returns the value that `backend.options` gives a flag, or None unless that is a positive number."""
    value = (engine.options.get("flags") or {}).get(name)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and value and value > 0 else None
