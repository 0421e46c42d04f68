"""A record as an export or a tracker gets it: with no secrets and, unless they are asked for, no prompts or answers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config.compose import to_yaml
from pipeline.config.keys import KEYS, setting_of
from pipeline.config.overrides import without_secrets
from pipeline.redaction import PRIVATE_DETAIL, is_under_settings, mask_secrets, redact_settings
from pipeline.store.files import to_json
from pipeline.store.runs import (
    CONFIG_FILE,
    GENERATIONS_FILE,
    PARTIAL_GENERATIONS_FILE,
    PLAN_FILE,
    PROMPTS_FILE,
    RESULT_FILE,
)

PROMPT_SETTINGS = ("prompts.text", "prompts.system", "prompts.template_args")
WITHHELD = "(withheld: see the run's own record)"
# Fields of result.json and plan.json that hold sentences, which may quote a prompt or an answer.
_MESSAGE_FIELDS = ("notes", "error", "problem", "skipped", "skipped_checks")
_QUOTE_CHARS = 12  # a message that shares this many characters in a row with a text is taken to quote it
_MIN_TEXT_CHARS = 4  # a shorter text is in most messages by chance


class ShareableRecord:
    """Gives the parts of a run's record in a form that may leave this machine."""

    def __init__(self, folder: Path, *, with_answers: bool) -> None:
        self._folder = folder
        self._with_answers = with_answers
        # These are plain JSON, so that a copy keeps every field as the release that made the run wrote it.
        self._documents = {
            name: msgspec.json.decode((folder / name).read_bytes())
            for name in (RESULT_FILE, PLAN_FILE)
            if (folder / name).exists()
        }

    def files(self) -> dict[str, bytes]:
        """Returns the redacted content of result.json, plan.json and config.yaml by name, as far as they exist.

        config.yaml is made afresh from the plan's redacted settings.
        """
        documents = self._redact_json(self._documents)
        files = {name: to_json(document) for name, document in documents.items()}
        if PLAN_FILE in documents:
            files[CONFIG_FILE] = to_yaml(documents[PLAN_FILE]["settings"]).encode()
        return files

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns settings by dotted key, with secrets masked. Unless `with_answers`, any with prompts are dropped."""
        redacted = redact_settings(settings)
        if self._with_answers:
            return redacted
        return {key: value for key, value in redacted.items() if not is_under_settings(key, PROMPT_SETTINGS)}

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        """Returns a command with secrets masked. Unless `with_answers`, the values that hold prompts are withheld."""
        return tuple(self._redact_override(word) for word in without_secrets(words))

    def message(self, text: str) -> str:
        """Returns a note or an error with secrets masked, and without any private detail.

        Unless `with_answers`, it returns WITHHELD for a text that may quote a prompt or an answer.
        """
        redacted: str = self._redact_messages(text)
        return redacted

    def _redact_override(self, word: str) -> str:
        """Returns one word of a command, with its value withheld if that holds a prompt."""
        prefixed_key, equals, value = word.partition("=")
        key = prefixed_key.lstrip("+~")
        if self._with_answers or not equals:
            return word
        if is_under_settings(key.removeprefix("hydra.sweeper.params."), PROMPT_SETTINGS):
            return f"{prefixed_key}={WITHHELD}"
        is_users_key = "." in key and setting_of(key) not in KEYS  # such as vars.passage, which a template may be given
        if is_users_key and _messages_that_quote([value], self._private_texts()):
            return f"{prefixed_key}={WITHHELD}"
        return word

    def _redact_json(self, value: Any, field: str = "") -> Any:
        """Returns a JSON value with all that is private removed. `field` is the name that the value is under."""
        if field in _MESSAGE_FIELDS:
            return self._redact_messages(value)
        if field == "settings":
            return dict.fromkeys(value) | self.settings(value)  # a withheld setting becomes null
        if field in ("name", "tags"):
            return redact_settings({field: value})[field]
        if field == "command":
            return self.command(value)
        if field == "answers" and not self._with_answers:  # the run's, and its baseline's
            return []
        if field == "row_scores" and not self._with_answers:  # a digest of a short prompt and label can be guessed
            return {}
        if isinstance(value, dict):
            return {name: self._redact_json(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._redact_json(item) for item in value]
        return value

    def _redact_messages(self, value: Any) -> Any:
        """Returns one message, or a list or mapping of them, with each redacted as `message` describes."""
        to_withhold = self._messages_to_withhold([_without_detail(message) for message in _strings_in(value)])

        def redact(message: str | None) -> str | None:
            if not message:
                return message
            public = _without_detail(message)
            return WITHHELD if public in to_withhold else mask_secrets(public)

        if isinstance(value, dict):
            return {name: redact(message) for name, message in value.items()}
        if isinstance(value, list):
            return [redact(message) for message in value]
        return redact(value)

    def _messages_to_withhold(self, messages: list[str]) -> set[str]:
        """Returns the messages that may quote a prompt or an answer: all for a refused run, none if `with_answers`."""
        if self._with_answers:
            return set()
        if self._documents.get(RESULT_FILE, {}).get("status") == "refused":
            return set(messages)  # a refusal may quote a prompt file that was never recorded
        return _messages_that_quote(messages, self._private_texts())

    def _private_texts(self) -> Iterator[str]:
        """Yields every text of the run's prompts and answers."""
        settings = self._documents.get(PLAN_FILE, {}).get("settings", {})
        yield from _strings_in([settings.get(key) for key in PROMPT_SETTINGS])
        for name in (PROMPTS_FILE, GENERATIONS_FILE, PARTIAL_GENERATIONS_FILE):
            if not (self._folder / name).exists():
                continue
            with (self._folder / name).open("rb") as lines:
                for line in lines:
                    try:
                        row = msgspec.json.decode(line)
                    except (msgspec.DecodeError, UnicodeError):  # half a row, from a run that was killed
                        yield line.decode(errors="replace")
                    else:
                        yield from _strings_in(row if name == PROMPTS_FILE else [row.get("text"), row.get("reasoning")])


def _without_detail(message: str) -> str:
    """Returns a message up to its private detail, if it has one."""
    return message.partition(f"\n{PRIVATE_DETAIL}")[0]


def _strings_in(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value, but for the roles of a chat's messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([item for name, item in value.items() if name != "role"])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)


def _messages_that_quote(messages: Iterable[str], texts: Iterable[str]) -> set[str]:
    """Returns the messages that share `_QUOTE_CHARS` characters in a row with a text, or hold a shorter one whole.

    The texts may be many, so they are read once.
    """
    ngrams_by_message = {message: set(_char_ngrams(message)) for message in messages if message}
    if not ngrams_by_message:
        return set()

    message_ngrams = set().union(*ngrams_by_message.values())
    shared_ngrams: set[str] = set()
    quoting: set[str] = set()
    for text in texts:
        shared_ngrams |= message_ngrams.intersection(_char_ngrams(text))
        stripped = text.strip()
        if _MIN_TEXT_CHARS <= len(stripped) < _QUOTE_CHARS:  # too short to have an n-gram
            quoting.update(message for message in ngrams_by_message if _contains_as_words(message, stripped))
    return quoting | {message for message, ngrams in ngrams_by_message.items() if ngrams & shared_ngrams}


def _contains_as_words(message: str, text: str) -> bool:
    """Returns whether the message has the text, other than as part of a longer word."""
    return text in message and bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message))


def _char_ngrams(text: str) -> Iterator[str]:
    """Yields each run of `_QUOTE_CHARS` characters. Messages put a text on one line, so white space counts as one."""
    line = " ".join(text.split())
    return (line[start : start + _QUOTE_CHARS] for start in range(len(line) - _QUOTE_CHARS + 1))
