"""Other programs' flags: how their words group, and what their values are called here."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pipeline.config.schema import DTYPE_ALIASES
from pipeline.importing.shell import unknown
from pipeline.redaction import is_secret_name

FLOAT_DTYPES = ("float16", "bfloat16", "float32")

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_TAKE_SEVERAL = ("input_text", "stop_words", "lora_dir", "served_model_name", "api_key", "lora_modules")
_SWITCHES = re.compile(
    r"(enable|disable|no|skip|gather)_.*|trust_remote_code|enforce_eager|async_scheduling|grpc|fp8(_cache)?"
    r"|use_weight_only|use_inflight_batching|parallel_build|fast_build|strip_plan|weight_sparsity|multi_model"
)
_DTYPES = DTYPE_ALIASES | {"half": "float16", "float": "float32", "int8_wo": "int8", "int4_wo": "int4"}


@dataclass
class Flag:
    typed: str  # less its value
    name: str  # in full, with underscores
    values: list[str] = field(default_factory=list)


def name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def is_switch(name: str) -> bool:
    return bool(_SWITCHES.fullmatch(name))


def split(words: Sequence[str], known: Collection[str]) -> tuple[list[Flag], list[str]]:
    """The flags and the operands. As in argparse, the start of a known flag stands for it."""
    flags: list[Flag] = []
    operands: list[str] = []
    taker: Flag | None = None
    for word in words:
        secret = taker and not taker.values and is_secret_name(taker.name) and not word.startswith("--")
        if not secret and (match := _FLAG.fullmatch(word)):
            name = name_of(match[1])
            longer = [each for each in known if each.startswith(name) and word.startswith("--")]
            name = longer[0] if name not in known and len(longer) == 1 else name
            flags.append(Flag(match[1], name, [] if match[2] is None else [match[2]]))
            taker = flags[-1] if match[2] is None else None
        elif taker and _takes(taker.name, word):
            taker.values.append(word)
            taker = taker if taker.name in _TAKE_SEVERAL else None
        else:
            operands.append(word)
            taker = None
    return flags, operands


def _takes(name: str, word: str) -> bool:
    if is_switch(name):  # or only named like one, as --enable_xqa and --no_repeat_ngram_size are
        return word in ("enable", "disable") or word.isdigit()
    return not (word.startswith("--") and unknown.within(word))


def our_value(key: str, text: str) -> str:
    """A flag's value as it is typed for the setting `key`."""
    if key == "dtype":
        return _DTYPES.get(text, text)
    if key.startswith("backend.options."):
        # A plugin follows the model's dtype, which is stated once.
        return "auto" if text in FLOAT_DTYPES else {"enable": "true", "disable": "false"}.get(text, text)
    if key.startswith("limits.") and (short := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kK])", text)):  # as vLLM has them
        return str(round(float(short[1]) * (1000 if short[2] == "k" else 1024)))
    return "auto" if key.startswith("limits.") and text == "-1" else text
