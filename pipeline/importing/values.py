"""Parses a flag's text into the type of its key. A parser raises ValueError with a sentence on why the text is bad."""

import re
from collections.abc import Sequence
from typing import Any

from pipeline.config.keys import KEYS, validate_setting
from pipeline.config.schema import PATH_KEYS, TEXT_KEYS
from pipeline.errors import Refused
from pipeline.importing import programs
from pipeline.importing.flags import to_setting_value

LIST_KEYS = ("generation.stop", programs.SERVED_NAMES, programs.LORA_MODULES, programs.LORA_DIRS, programs.LORA_TASKS)
_COUNT_KEYS = (
    programs.WORLD_SIZE,
    programs.STARTED_RANKS,
    programs.MAX_OUTPUT_LEN,
    programs.MAX_NUM_TOKENS,
    programs.TRUNCATION_LENGTH,
    programs.NUM_NODES,
    programs.LOCAL_REPLICAS,
)


def parse_value(key: str, values: Sequence[str]) -> Any:
    """Returns the value that a flag's words give `key`, which is a setting or one of the keys in programs.py.

    Only a key in LIST_KEYS uses more than the first word. Raises ValueError, with a sentence, if the value is invalid.
    """
    if key in LIST_KEYS:
        return _validate(key, list(values)) if key in KEYS else list(values)

    is_dtype = key in ("dtype.compute", "dtype.weights")
    text = to_setting_value("dtype" if is_dtype else key, values[0])
    if key in _COUNT_KEYS:
        return _parse_count(text)
    if key == programs.KV_MEMORY_FRACTION:
        return _parse_fraction(text)
    if key.startswith(programs.OPTIONS_PREFIX):
        return _parse_backend_option(text)
    if key in KEYS:
        return _parse_setting(key, text)
    return text


def _parse_count(text: str) -> int:
    """Returns the whole number above 0 that the text spells, or raises ValueError."""
    if not re.fullmatch(r"[1-9]\d{0,17}", text):
        raise ValueError("The value is not a whole number above 0.")
    return int(text)


def _parse_fraction(text: str) -> float:
    """Returns the number that the text spells as 0.9 or .9, or raises ValueError."""
    if not re.fullmatch(r"0?\.\d+", text):
        raise ValueError("The value is not a fraction between 0 and 1.")
    return float(text)


def _parse_backend_option(text: str) -> int | bool | str:
    """Returns a single word as an integer or a boolean if it spells one, or else as text.

    Raises ValueError for anything but a single word.
    """
    if not re.fullmatch(r"\w{1,40}", text, re.ASCII):
        raise ValueError("The value is not a whole number or a single word.")
    if text.isdigit():
        return int(text)
    if text in ("true", "false"):
        return text == "true"
    return text


def _parse_setting(key: str, text: str) -> Any:
    """Returns the value of one of our settings, or raises ValueError.

    A few values that only upstream takes are translated. top_p=0 is returned as it is, though our setting refuses it.
    """
    if key == "model.weights" and text != "random":
        return "pretrained"  # every other --load-format loads the published weights
    if key == "generation.top_p" and re.fullmatch(r"0(\.0*)?", text):
        return 0.0  # upstream's value for no limit
    if key == "dtype.kv_cache" and text not in ("auto", "fp8"):
        raise ValueError("That KV cache dtype is not supported, so the recipe's KV cache is not quantized.")
    if key == "dtype.weights" and text == "full_prec":
        return "auto"
    if key == "dtype.weights" and text not in ("int8", "int4", "fp8"):
        raise ValueError(
            "Weights can be quantized only to int8, int4 or fp8. A model published in AWQ or GPTQ runs as it is."
        )

    if key not in TEXT_KEYS | PATH_KEYS:
        if "${" in text:  # OmegaConf would resolve it
            raise ValueError(f"The value is not valid for {key}.")
        text = re.sub(r"^\.", "0.", text)  # upstream's float() takes .5
        text = re.sub(r"^(\d+)\.$", r"\1", text)  # and 1.
    return _validate(key, text)


def _validate(key: str, value: str | list[str]) -> Any:
    """Returns the value as the setting's own validation converts it. Raises ValueError with the first problem."""
    try:
        return validate_setting(key, value)
    except Refused as refusal:
        raise ValueError(refusal.problems[0]) from None
