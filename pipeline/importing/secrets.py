"""Tells tokens and keys from other values."""

import re

_NAME = re.compile(r"(?:token|key|secret|password|passwd|credentials?)(?:_?\d+)?$", re.IGNORECASE)
# The hub's, OpenAI's and NGC's forms, and a password in a URL.
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\b(?:sk|nvapi)-[\w-]{20,}|(?<=://)[^/@\s]+(?=@)")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def masked(text: str) -> str:
    return _VALUE.sub("***", text)
