"""Keeps tokens, keys and passwords out of records, logs and reports."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

MASK = "***"


def _not_after(*words: str) -> str:
    return "".join(rf"(?<!(?<![a-z]){word}[_-])" for word in words)


_TOKEN = _not_after("eos", "bos", "eot", "pad", "unk", "sep", "cls", "mask", "stop", "per", "to_first") + "token"
_KEY = _not_after("sort", "partition", "prompt_cache") + "key"
_WHOLE_WORD = r"(?<![a-z])(?:pass|auth|authorization|cookie)"
# By how a name ends, so that max_new_tokens and tokenizer are none. Nor are eos_token and sort_key.
_ENDING = rf"(?:{_TOKEN}|{_KEY}|secret|passw(?:or)?d|passphrase|credentials?|{_WHOLE_WORD})(?:_?\d+)?"
_NAME = re.compile(rf"{_ENDING}$", re.IGNORECASE)
# The user and password of a URL. A password may hold a slash, and a port is no password.
_USER = r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*|[^/\s]*)(?=@)"
_FORMS = (
    r"\bhf_[A-Za-z0-9]{20,}",  # Hugging Face
    r"\bsk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}",  # OpenAI and Anthropic, but not words as in sk-to-en-translation-v2
    r"\b(?:nvapi|glpat|xox[abpr])-[\w-]{20,}",  # NGC, GitLab, Slack
    r"\b(?:gh[opsu]|github_pat)_\w{20,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"\bAIza[\w-]{35}",  # Google
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",  # a JSON Web Token
    r"(?<=Bearer )[\w+/=.-]{8,}",
    r"(?<=Basic )(?=\w[a-z0-9+/]*[A-Z])[\w+/=]{8,}",  # base64, but not a word as in "Basic evaluation"
    _USER,
)
_VALUE = re.compile("|".join(_FORMS))
# Inside one value: HF_TOKEN=..., password: ..., --api-key ..., or a signed URL's ?sig=...
_ASSIGNED = re.compile(
    rf"""({_ENDING}["']?\s*[=:]\s*["']?|--[\w-]*{_ENDING}\s+|[?&][\w-]*sig(?:nature)?=)[^\s,&;"']+""", re.IGNORECASE
)
_SHORTEST = 4  # a shorter value would be found all over a message
_SHORTEST_IN_A_LABEL = 8  # SORT_KEY=test in the environment must not mask name=test-run

# The model reads these, so a mask would change its answers. They are kept private instead.
_MODEL_INPUT = ("prompts.text", "prompts.system", "prompts.template_args", "generation.stop", "generation.json_schema")
# Settings that take any text. Every other names a file, a model or a choice, and only a secret's form gives it away.
_FREE_TEXT = ("name", "tags", "track.experiment", "backend.options", "launch.sbatch", "launch.forward")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def mask_secrets(text: str) -> str:
    """Without what is a secret by its form."""
    return _VALUE.sub(MASK, text)


def redact_message(text: str) -> str:
    """Also without the environment's secrets, which a library's error may quote."""
    for secret in sorted(set(_in_environment()), key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST else text
    return mask_secrets(text)


def _in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if is_secret_name(name):
            yield value
        elif "://" in value:
            for part in (value.partition("://")[2].rpartition("@")[0].split(":", 1)[-1], value.partition("?")[2]):
                yield from (part, unquote(part))


def strip_uri_credentials(uri: str) -> str:
    return re.sub(r"(?<=://)\S*@", "", uri).partition("?")[0]


def redact_value(value: Any, name: str = "") -> Any:
    """Returns the user's own values with their secrets masked. `name` is the dotted key that they are under."""
    if isinstance(value, Mapping):
        return {inner: redact_value(each, f"{name}.{inner}") for inner, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(redact_value(each, name) for each in value)
    if value is None or isinstance(value, bool):
        return value
    if str(value).startswith("${"):  # an interpolation says where a secret is, not what it is
        return mask_secrets(value)
    if name.endswith("_token") and re.fullmatch(r"\d{1,6}", str(value)):  # a token id
        return value
    if name.startswith("tags.") and len(str(value)) < _SHORTEST:  # too short for a secret, as in tags.sort_key=id
        return value
    if any(map(is_secret_name, name.split("."))):
        return MASK
    if isinstance(value, str):
        return _ASSIGNED.sub(rf"\1{MASK}", mask_secrets(value))
    return value


def redact_settings(settings: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns settings, by dotted key, with their secrets masked.

    An interpolation may have copied a secret from the environment, or from the user's `own` values, such as `vars`.
    """
    found = [*_in_environment(), *_named_secrets(own or {})]
    known = sorted((secret for secret in found if len(secret) >= _SHORTEST_IN_A_LABEL), key=len, reverse=True)
    return {key: _masked_setting(key, value, known) for key, value in settings.items()}


def _masked_setting(key: str, value: Any, known: Sequence[str] = ()) -> Any:
    if is_under_settings(key, _FREE_TEXT):
        return _without(known, redact_value(value, key))
    if isinstance(value, list | tuple):
        return type(value)(_masked_setting(key, each) for each in value)
    if not isinstance(value, str) or is_under_settings(key, _MODEL_INPUT):
        return value
    if "://" in value:
        return redact_value(value)
    return value if "/" in value else mask_secrets(value)  # a folder or a hub id may have any name


def keys_broken_by_masking(settings: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the settings that name something, and whose value was masked."""
    naming = (key for key in settings if not is_under_settings(key, (*_FREE_TEXT, *_MODEL_INPUT)))
    return [key for key in naming if MASK in str(settings[key])]


def _named_secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner, each in value.items():
            yield from _named_secrets(each, str(inner))
    elif isinstance(value, str) and is_secret_name(name):
        yield value


def _without(secrets: Sequence[str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without(secrets, each) for name, each in value.items()}
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value


def is_under_settings(key: str, settings: Iterable[str]) -> bool:
    """Returns whether a dotted key is one of the settings, or an entry of one."""
    return any(key == setting or key.startswith(f"{setting}.") for setting in settings)


def redact_overrides(words: Iterable[str], is_setting: Callable[[str], bool]) -> list[str]:
    """Returns the words of a command with their secrets masked. A prompt stays as it was typed."""

    def hidden(word: str) -> str:
        head, equals, value = word.partition("=")
        key = head.lstrip("+~")
        if not equals or "://" in head:  # an operand, such as the URL of an endpoint
            return redact_value(word) if "://" in word else word
        if is_setting(key) and not is_under_settings(key, _FREE_TEXT):
            return f"{head}={_masked_setting(key, value)}"
        if value.startswith(("{", "[")) and any(map(is_secret_name, re.findall(r"(\w+)\s*:", value))):
            return f"{head}={MASK}"
        return f"{head}={redact_value(value, key)}"

    return list(map(hidden, words))
