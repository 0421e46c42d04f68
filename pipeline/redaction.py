"""Keeps tokens, keys and passwords out of records, logs and reports."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

HIDDEN = "***"
# Whole words of a name, so that max_new_tokens and tokenizer are none.
_NAME = r"(?<![a-z])(token|(api|access|secret|private)_?key|secret|pass(word|wd)?|credentials?|auth)(?![a-z])"
_SECRET_NAME = re.compile(rf"{_NAME}|_KEY$", re.I)
_RECOGNISED = re.compile(r"(?<=://)[^/\s]*(?=@)|\bhf_[A-Za-z0-9]{20,}")


def redacted(text: str) -> str:
    """A library's error may quote the environment, or an address with its password."""
    known = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) > 5]
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _RECOGNISED.sub(HIDDEN, text)


def redacted_tree(value: Any, name: str = "") -> Any:
    """An interpolation stays: it says where a secret is, not what it is."""
    if isinstance(value, Mapping):
        return {inner: redacted_tree(each, str(inner)) for inner, each in value.items()}
    if value is None or str(value).startswith("${"):
        return value
    if _SECRET_NAME.search(name):
        return HIDDEN
    return _RECOGNISED.sub(HIDDEN, value) if isinstance(value, str) else value


def redacted_overrides(words: Iterable[str], is_setting: Callable[[str], bool]) -> list[str]:
    """Of the keys that are no settings: the user's own, and Hydra's. A prompt stays as it was typed."""

    def hidden(word: str) -> str:
        head, equals, value = word.partition("=")
        if not equals or is_setting(head.lstrip("+~")):
            return word
        inner = " ".join(re.findall(r"(\w+)\s*:", value)) if value.startswith("{") else ""
        return f"{head}={HIDDEN if _SECRET_NAME.search(inner) else redacted_tree(value, head)}"

    return list(map(hidden, words))
