"""A record as an export or a tracker gets it: with no secrets and, unless they are asked for, no prompts or answers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config.compose import to_yaml
from pipeline.config.keys import KEYS, setting_of
from pipeline.config.overrides import without_secrets
from pipeline.redaction import is_under_settings, mask_secrets, redact_settings
from pipeline.store.files import to_json
from pipeline.store.records import FINISHED, PARTIAL, PROMPTS

PROMPT_SETTINGS = ("prompts.text", "prompts.system", "prompts.template_args")
WITHHELD = "(withheld: see the run's own record)"
_RESULT, _PLAN, _CONFIG = "result.json", "plan.json", "config.yaml"
# Fields of result.json and plan.json that hold sentences, which may quote a prompt or an answer.
_MESSAGES = ("notes", "error", "problem", "skipped", "skipped_checks")
_QUOTE_CHARS = 12  # a message that shares this many characters in a row with a text is taken to quote it
_SHORTEST_TEXT = 4  # a shorter text is in most messages by chance


class ShareableRecord:
    def __init__(self, folder: Path, *, with_answers: bool) -> None:
        self._folder, self._with_answers = folder, with_answers
        self._documents = {
            name: msgspec.json.decode((folder / name).read_bytes())
            for name in (_RESULT, _PLAN)
            if (folder / name).exists()
        }

    def files(self) -> dict[str, bytes]:
        """Returns result.json, plan.json and config.yaml by name, as far as the record has them."""
        documents = self._cleaned(self._documents)
        files = {name: to_json(document) for name, document in documents.items()}
        if _PLAN in documents:
            files[_CONFIG] = to_yaml(documents[_PLAN]["settings"]).encode()
        return files

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns settings, by dotted key, without those that hold prompts."""
        shared = redact_settings(settings)
        if self._with_answers:
            return shared
        return {key: value for key, value in shared.items() if not is_under_settings(key, PROMPT_SETTINGS)}

    def command(self, words: Iterable[str]) -> tuple[str, ...]:
        return tuple(self._word(word) for word in without_secrets(words))

    def message(self, text: str) -> str:
        """Returns a note or an error, unless it may quote a prompt or an answer."""
        shared: str = self._messages(text)
        return shared

    def _word(self, word: str) -> str:
        head, equals, value = word.partition("=")
        key = head.lstrip("+~")
        if self._with_answers or not equals:
            return word
        if is_under_settings(key.removeprefix("hydra.sweeper.params."), PROMPT_SETTINGS):
            return f"{head}={WITHHELD}"
        is_own_value = "." in key and setting_of(key) not in KEYS  # such as vars.passage, which a template may be given
        if is_own_value and _quoting([value], self._texts()):
            return f"{head}={WITHHELD}"
        return word

    def _cleaned(self, value: Any, name: str = "") -> Any:
        if name in _MESSAGES:
            return self._messages(value)
        if name == "settings":
            return dict.fromkeys(value) | self.settings(value)
        if name in ("name", "tags"):
            return redact_settings({name: value})[name]
        if name == "command":
            return self.command(value)
        if name == "answers" and not self._with_answers:  # the run's, and its baseline's
            return []
        if isinstance(value, dict):
            return {inner: self._cleaned(each, inner) for inner, each in value.items()}
        if isinstance(value, list):
            return [self._cleaned(each) for each in value]
        return value

    def _messages(self, value: Any) -> Any:
        """`value` is one message, or a list or mapping of them."""
        messages = list(_strings(value))
        if self._with_answers:
            withheld: set[str] = set()
        elif self._documents.get(_RESULT, {}).get("status") == "refused":
            withheld = set(messages)  # it may quote a prompt file that was never recorded
        else:
            withheld = _quoting(messages, self._texts())

        def shared(message: str | None) -> str | None:
            return message and (WITHHELD if message in withheld else mask_secrets(message))

        if isinstance(value, dict):
            return {name: shared(message) for name, message in value.items()}
        if isinstance(value, list):
            return [shared(message) for message in value]
        return shared(value)

    def _texts(self) -> Iterator[str]:
        """Yields every text of the run's prompts and answers."""
        settings = self._documents.get(_PLAN, {}).get("settings", {})
        yield from _strings([settings.get(key) for key in PROMPT_SETTINGS])
        for name in (PROMPTS, FINISHED, PARTIAL):
            if not (self._folder / name).exists():
                continue
            with (self._folder / name).open("rb") as lines:
                for line in lines:
                    try:
                        row = msgspec.json.decode(line)
                    except (msgspec.DecodeError, UnicodeError):  # half a row, from a run that was killed
                        yield line.decode(errors="replace")
                    else:
                        yield from _strings(row if name == PROMPTS else row.get("text"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([each for name, each in value.items() if name != "role"])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)


def _quoting(messages: Iterable[str], texts: Iterable[str]) -> set[str]:
    """Returns the messages that hold a part of any text. The texts may be many, so they are read once."""
    pieces = {message: set(_pieces(message)) for message in messages if message}
    if not pieces:
        return set()
    wanted = set().union(*pieces.values())
    found: set[str] = set()
    quoting: set[str] = set()
    for text in texts:
        found |= wanted.intersection(_pieces(text))
        short = text.strip()
        if _SHORTEST_TEXT <= len(short) < _QUOTE_CHARS:
            holding = (message for message in pieces if short in message)
            quoting.update(message for message in holding if re.search(rf"(?<!\w){re.escape(short)}(?!\w)", message))
    return quoting | {message for message, own in pieces.items() if own & found}


def _pieces(text: str) -> Iterator[str]:
    """Yields each run of `_QUOTE_CHARS` characters. Messages put a text on one line, so white space counts as one."""
    line = " ".join(text.split())
    return (line[start : start + _QUOTE_CHARS] for start in range(len(line) - _QUOTE_CHARS + 1))
