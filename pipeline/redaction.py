"""Keeps tokens, keys and passwords out of records, logs and reports."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_HIDDEN = "***"
# By how a name ends, so that max_new_tokens and tokenizer are none.
_NAME = re.compile(
    r"(token|key|secret|passw(or)?d|credentials?|(?<![a-z])(pass|auth|authorization|cookie))(_?\d+)?$", re.IGNORECASE
)
_USER = r"(?<=://)[^/\s]*(?=@)"
# The hub's, OpenAI's and NGC's forms, an HTTP header's, and the user of an address.
_VALUE = re.compile(
    rf"\bhf_[A-Za-z0-9]{{20,}}|\b(?:sk|nvapi)-[\w-]{{20,}}|(?:(?<=Basic )|(?<=Bearer ))[\w+/=.-]{{8,}}|{_USER}"
)
_SHORTEST = 4  # a shorter value would be found all over a message


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def masked(text: str) -> str:
    """Without what is a secret by its form."""
    return _VALUE.sub(_HIDDEN, text)


def redacted(text: str) -> str:
    """Also without the environment's secrets, which a library's error may quote."""
    for secret in sorted(set(_in_environment()), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN) if len(secret) >= _SHORTEST else text
    return masked(text)


def _in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if is_secret_name(name):
            yield value
        elif "://" in value:
            for part in (value.partition("://")[2].rpartition("@")[0].split(":", 1)[-1], value.partition("?")[2]):
                yield from (part, unquote(part))


def bare_uri(uri: str) -> str:
    return re.sub(r"(?<=://)\S*@", "", uri).partition("?")[0]


def redacted_tree(value: Any, name: str = "") -> Any:
    """An interpolation stays: it says where a secret is, not what it is."""
    if isinstance(value, Mapping):
        return {inner: redacted_tree(each, str(inner)) for inner, each in value.items()}
    if isinstance(value, list):
        return [redacted_tree(each, name) for each in value]
    if value is None or str(value).startswith("${"):
        return value
    return _HIDDEN if is_secret_name(name) else masked(value) if isinstance(value, str) else value


def redacted_overrides(words: Iterable[str], is_setting: Callable[[str], bool]) -> list[str]:
    """Of the keys that are no settings: the user's own, and Hydra's. A prompt stays as it was typed."""

    def hidden(word: str) -> str:
        head, equals, value = word.partition("=")
        if not equals or is_setting(head.lstrip("+~")):
            return word
        within = value.startswith("{") and any(map(is_secret_name, re.findall(r"(\w+)\s*:", value)))
        return f"{head}={_HIDDEN if within else redacted_tree(value, head)}"

    return list(map(hidden, words))
