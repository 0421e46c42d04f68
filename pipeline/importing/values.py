"""A flag's value, as the type of the setting or meaning that the flag has."""

import re
from collections.abc import Sequence
from typing import Any

from pipeline.config.keys import KEYS, validate_setting
from pipeline.config.schema import PATH_KEYS, TEXT_KEYS
from pipeline.errors import Refused
from pipeline.importing import flags, programs

_COUNTS = (programs.WORLD_SIZE, programs.RANKS, programs.ANSWER_LIMIT, programs.TOKEN_BUDGET, programs.PROMPT_CUT)
_BLOCKS = (programs.KV_BLOCKS, programs.KV_BLOCK_SIZE)
LISTS = ("generation.stop", programs.LORA_MODULES, programs.LORA_DIRS, programs.LORA_TASKS)


def typed(key: str, values: Sequence[str]) -> Any:
    """A ValueError says why it cannot be a setting."""
    text = flags.to_setting_value("dtype" if key in ("dtype.compute", "dtype.weights") else key, values[0])
    if key in _COUNTS or key in _BLOCKS:
        if not re.fullmatch(r"[1-9]\d{0,17}", text):
            raise ValueError("That is not a whole number above 0.")
        return int(text)
    if key == programs.KV_SHARE:
        if not re.fullmatch(r"0?\.\d+", text):
            raise ValueError("That is not a share between 0 and 1.")
        return float(text)
    if key.startswith(programs.OPTIONS):
        if not re.fullmatch(r"\w{1,40}", text, re.ASCII):
            raise ValueError("That is none of its values.")
        return int(text) if text.isdigit() else {"true": True, "false": False}.get(text, text)
    if key not in KEYS:
        return list(values) if key in LISTS else text
    if key == "model.weights" and text != "random":
        return "pretrained"  # every other format loads the published weights
    if key == "dtype.kv_cache" and text not in ("auto", "fp8"):
        raise ValueError("No such KV cache is made here, so the recipe's is not quantized.")
    if key == "generation.top_p" and re.fullmatch(r"0(\.0*)?", text):  # upstream's word for no limit
        return 0.0
    if key == "dtype.weights" and text not in ("int8", "int4", "fp8"):
        if text == "full_prec":
            return "auto"
        raise ValueError(
            "Only int8, int4 and fp8 are made here. A model that is published in AWQ or GPTQ runs as it is."
        )
    if key not in TEXT_KEYS | PATH_KEYS:
        if "${" in text:
            raise ValueError(f"That is no value of {key}.")
        text = re.sub(r"^(\d+)\.$", r"\1", re.sub(r"^\.", "0.", text))  # Python's float() takes 1. and .5
    try:
        return validate_setting(key, list(values) if key == "generation.stop" else text)
    except Refused as refusal:
        raise ValueError(refusal.problems[0]) from None
