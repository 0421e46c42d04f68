"""Keeps tokens, keys and passwords out of records, logs and reports.

A secret is recognized by its format (`hf_...`), by the name that it is given under (`api_key`), or by being the value
of such a name in the environment.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

MASK = "***"
# What follows this in an error may quote a label or an answer. Trackers and exports get only what comes before.
PRIVATE_DETAIL = "Detail, not sent to trackers or exports:"


def _not_after(*words: str) -> str:
    """Returns a regex that matches only where the preceding word, before a `_` or `-`, is none of `words`."""
    return "".join(rf"(?<!(?<![a-z]){word}[_-])" for word in words)


_TOKEN = _not_after("eos", "bos", "eot", "pad", "unk", "sep", "cls", "mask", "stop", "per", "to_first") + "token"
_KEY = _not_after("sort", "partition", "prompt_cache") + "key"
# These count only as whole words, so that `bypass` is not a secret's name.
_WHOLE_WORD = r"(?<![a-z])(?:pass|auth|authorization|cookie)"
# Only the end of a name counts, so max_new_tokens and tokenizer are not secrets. Nor are eos_token and sort_key.
_SECRET_SUFFIX = rf"(?:{_TOKEN}|{_KEY}|secret|passw(?:or)?d|passphrase|credentials?|{_WHOLE_WORD})(?:_?\d+)?"
_SECRET_NAME = re.compile(rf"{_SECRET_SUFFIX}$", re.IGNORECASE)

# The user and password of a URL. A password may hold a slash, and a port is not a password.
_URL_CREDENTIALS = r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*|[^/\s]*)(?=@)"
_SECRET_FORMATS = (
    r"\bhf_[A-Za-z0-9]{20,}",  # Hugging Face
    r"\bsk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}",  # OpenAI and Anthropic, but not words as in sk-to-en-translation-v2
    r"\b(?:nvapi|glpat|xox[abpr])-[\w-]{20,}",  # NGC, GitLab, Slack
    r"\b(?:gh[opsu]|github_pat)_\w{20,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"\bAIza[\w-]{35}",  # Google
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",  # a JSON Web Token
    r"(?<=Bearer )[\w+/=.-]{8,}",
    r"(?<=Basic )(?=\w[a-z0-9+/]*[A-Z])[\w+/=]{8,}",  # base64, but not a word as in "Basic evaluation"
    _URL_CREDENTIALS,
)
_SECRET_VALUE = re.compile("|".join(_SECRET_FORMATS))
# A secret inside a longer value: HF_TOKEN=..., password: ..., --api-key ..., or a signed URL's ?sig=...
_SECRET_ASSIGNMENT = re.compile(
    rf"""({_SECRET_SUFFIX}["']?\s*[=:]\s*["']?|--[\w-]*{_SECRET_SUFFIX}\s+|[?&][\w-]*sig(?:nature)?=)[^\s,&;"']+""",
    re.IGNORECASE,
)

_MIN_SECRET_CHARS = 4  # a shorter value would match all over a message
_MIN_SECRET_CHARS_IN_SETTINGS = 8  # SORT_KEY=test in the environment must not mask name=test-run

# The model reads these settings, so a mask would change its answers. They are never masked.
_MODEL_INPUT_SETTINGS = (
    "prompts.text",
    "prompts.system",
    "prompts.template_args",
    "generation.stop",
    "generation.json_schema",
)
# These settings take any text. The others name a file, a model or a choice, where only a secret's format reveals it.
_FREE_TEXT_SETTINGS = (
    "name",
    "tags",
    "track.experiment",
    "backend.options",
    "serve.options",
    "launch.sbatch",
    "launch.forward",
)


@lru_cache(maxsize=4096)  # each record that is read asks about every variable of the environment
def is_secret_name(name: str) -> bool:
    """Returns whether the name of a variable, flag or key marks its value as a secret, as `HF_TOKEN` does."""
    return bool(_SECRET_NAME.search(name))


def is_under_settings(key: str, settings: Iterable[str]) -> bool:
    """Returns whether a dotted key is one of the settings, or an entry inside one of them."""
    return any(key == setting or key.startswith(f"{setting}.") for setting in settings)


def mask_secrets(text: str) -> str:
    """Returns the text with a mask in place of everything that has the format of a secret."""
    return _SECRET_VALUE.sub(MASK, text)


def redact_message(text: str) -> str:
    """Returns the text with everything masked that has a secret's format, or is a secret in the environment.

    A library's error may quote the value of a variable such as HF_TOKEN.
    """
    secrets = _longest_first(_environment_secrets(), _MIN_SECRET_CHARS)
    return mask_secrets(_mask_occurrences(text, secrets))


def mask_typed_secrets(text: str, words: Iterable[str]) -> str:
    """Returns the text with everything masked that has a secret's format, or is a secret in `words`.

    `words` are those of a command line, which a refusal may quote.
    """
    secrets = []
    for word in words:
        key, _, value = word.partition("=")
        if redact_value(value, key) == MASK:
            secrets.append(value)
        secrets += re.findall(_URL_CREDENTIALS, word)
    return mask_secrets(_mask_occurrences(text, _longest_first(secrets, _MIN_SECRET_CHARS)))


def strip_uri_credentials(uri: str) -> str:
    """Returns the URI without its user, password and query."""
    without_user = re.sub(r"(?<=://)\S*@", "", uri)
    return without_user.partition("?")[0]


def redact_value(value: Any, key: str = "") -> Any:
    """Returns a copy of a user's value, of any nesting, with its secrets masked.

    `key` is the value's dotted key. A value under a secret's name, such as `api_key`, is masked whole.
    """
    if isinstance(value, Mapping):
        return {name: redact_value(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(redact_value(item, key) for item in value)
    return _redact_scalar(value, key)


def _redact_scalar(value: Any, key: str) -> Any:
    """Returns a mask if the key names a secret, and otherwise the value with any secrets inside it masked.

    Whatever the key, None, a boolean, an interpolation, a token id and a very short tag are not taken for secrets.
    """
    if value is None or isinstance(value, bool):
        return value
    if str(value).startswith("${"):  # an interpolation says where a secret is, not what it is
        return mask_secrets(value)
    if key.endswith("_token") and re.fullmatch(r"\d{1,6}", str(value)):  # a token id
        return value
    if key.startswith("tags.") and len(str(value)) < _MIN_SECRET_CHARS:  # as in tags.sort_key=id
        return value
    if any(map(is_secret_name, key.split("."))):
        return MASK
    if isinstance(value, str):
        return _SECRET_ASSIGNMENT.sub(rf"\1{MASK}", mask_secrets(value))
    return value


def redact_settings(settings: Mapping[str, Any], user_values: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the settings, by dotted key, with secrets masked, except in prompts and in paths with a slash.

    Free-text settings also lose the secrets that an interpolation copied from the environment, or from `user_values`
    such as `vars`.
    """
    secrets = []
    has_free_text = any(value and _is_free_text(key) for key, value in settings.items())
    if has_free_text:  # searching the environment takes longer than the rest
        candidates = [*_environment_secrets(), *_secrets_by_name(user_values or {})]
        secrets = _longest_first(candidates, _MIN_SECRET_CHARS_IN_SETTINGS)
    return {key: _redact_setting(key, value, secrets) for key, value in settings.items()}


@lru_cache(maxsize=4096)
def _is_free_text(key: str) -> bool:
    """Returns whether the dotted key is a setting that takes any text, or an entry of one."""
    return is_under_settings(key, _FREE_TEXT_SETTINGS)


def _redact_setting(key: str, value: Any, known_secrets: Sequence[str] = ()) -> Any:
    """Returns a setting's value with its secrets masked. Model input, and a path with a slash, stay as they are.

    `known_secrets` are looked for only in free-text settings.
    """
    if _is_free_text(key):
        return _mask_occurrences(redact_value(value, key), known_secrets)
    if isinstance(value, list | tuple):
        return type(value)(_redact_setting(key, item) for item in value)
    if not isinstance(value, str) or is_under_settings(key, _MODEL_INPUT_SETTINGS):
        return value
    if "://" in value:
        return redact_value(value)
    if "/" in value:  # a folder or a hub id may have any name
        return value
    return mask_secrets(value)


def keys_broken_by_masking(settings: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the settings that name a file, a model or a choice, and whose value holds a mask."""
    text_settings = (*_FREE_TEXT_SETTINGS, *_MODEL_INPUT_SETTINGS)
    return [key for key, value in settings.items() if not is_under_settings(key, text_settings) and MASK in str(value)]


def redact_overrides(words: Iterable[str], is_setting: Callable[[str], bool]) -> list[str]:
    """Returns the words of a command line with their secrets masked. A prompt stays as it was typed."""
    return [_redact_override(word, is_setting) for word in words]


def _redact_override(word: str, is_setting: Callable[[str], bool]) -> str:
    """Returns one word of a command line with its secrets masked. A mapping with a secret key is masked whole."""
    prefixed_key, equals, value = word.partition("=")
    if not equals or "://" in prefixed_key:  # an operand, such as the URL of an endpoint
        return redact_value(word) if "://" in word else word

    key = prefixed_key.lstrip("+~")
    if is_setting(key) and not _is_free_text(key):
        return f"{prefixed_key}={_redact_setting(key, value)}"
    if value.startswith(("{", "[")):
        inner_keys = re.findall(r"(\w+)\s*:", value)
        if any(map(is_secret_name, inner_keys)):
            return f"{prefixed_key}={MASK}"
    return f"{prefixed_key}={redact_value(value, key)}"


def _environment_secrets() -> Iterator[str]:
    """Yields the values of the environment's secret variables, and the password and query of each URL there."""
    for name, value in os.environ.items():
        if is_secret_name(name):
            yield value
        elif "://" in value:
            credentials = value.partition("://")[2].rpartition("@")[0]
            password = credentials.split(":", 1)[-1]
            query = value.partition("?")[2]
            yield from (password, unquote(password), query, unquote(query))


def _secrets_by_name(value: Any, name: str = "") -> Iterator[str]:
    """Yields each string in a nested mapping whose key is the name of a secret."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_by_name(item, str(key))
    elif isinstance(value, str) and is_secret_name(name):
        yield value


def _longest_first(secrets: Iterable[str], min_chars: int) -> list[str]:
    """Returns the secrets of at least `min_chars`, the longest first, since one secret may contain another."""
    return sorted((secret for secret in secrets if len(secret) >= min_chars), key=len, reverse=True)


def _mask_occurrences(value: Any, secrets: Sequence[str]) -> Any:
    """Returns a string or nested mapping with a mask wherever one of the secrets occurs. Other types are unchanged."""
    if isinstance(value, Mapping):
        return {key: _mask_occurrences(item, secrets) for key, item in value.items()}
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value
