"""Makes sure that every message of a chat reaches the model. A template leaves out what it has no place for."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Chat, Message, TemplateArgs
from pipeline.text import join_first, shorten

CONTENT_ARGUMENTS = ("tools", "documents")  # the template arguments that the model is meant to read
_QUESTION = Message("user", "Hello")
_MARKER = re.compile(r"zebra\d+x\d*z", re.IGNORECASE)  # no template has such a word of its own


class _Part(NamedTuple):
    """A message's text, or one of its tool calls."""

    message: int
    call: int | None = None

    @property
    def marker(self) -> str:
        return f"zebra{self.message}x{'' if self.call is None else self.call}z"


class Delivery:
    """Renders a copy of each chat with a short marker in place of each text, and looks for the markers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._complete = deque[tuple[Chat, TemplateArgs]](maxlen=8)  # the rows of a file have few shapes

    def arranged(self, chat: Chat, args: TemplateArgs) -> Chat:
        """Returns the chat, with its system messages moved if the template needs that, or refuses it."""
        self._check_arguments(args)
        if not self._tokenizer.templates:  # a built-in format refuses what it has no place for
            return chat
        for candidate in self._arrangements(chat, args):
            with suppress(Refused):
                if not self._missing(candidate, args):
                    return candidate
        check_tools(self._tokenizer, args)
        try:
            missing = self._missing(chat, args)
        except Refused:  # the template may object to the markers alone
            text = self._tokenizer.chat_text(chat, args)
            missing = [part for part in _parts(chat) if _text_of(chat, part) not in text]
        if missing:
            raise Refused(_left_out(chat, missing))
        return chat

    def _arrangements(self, chat: Chat, args: TemplateArgs) -> Iterator[Chat]:
        yield chat
        instructions = [message for message in chat if message.is_system]
        if not instructions:
            return
        text = "\n\n".join(message.content for message in instructions if message.content.strip())
        others = [message for message in chat if not message.is_system]
        yield (replace(instructions[0], role="system", content=text), *others)
        # Mistral's templates put the system message into the last user message, but only if that ends the chat.
        questions = [index for index, message in enumerate(others) if message.role == "user"]
        if questions and self.prints_system(args):
            last = others[questions[-1]]
            others[questions[-1]] = replace(last, content=f"{text}\n\n{last.content}")
            yield tuple(others)

    def prints_system(self, args: TemplateArgs) -> bool:
        chat = (Message("system", "Be brief."), _QUESTION)
        try:
            if not self._tokenizer.templates:  # a built-in format refuses a role that it lacks
                return bool(self._tokenizer.encode_chat(chat, args))
            return not self._missing(chat, args)
        except Refused:
            return False

    def _missing(self, chat: Chat, args: TemplateArgs) -> list[_Part]:
        marked = tuple(_marked(message, index) for index, message in enumerate(chat))
        if (marked, args) in self._complete:
            return []
        printed = {marker.lower() for marker in _MARKER.findall(self._tokenizer.chat_text(marked, args))}
        missing = [part for part in _parts(chat) if part.marker not in printed]
        if not missing:
            self._complete.appendleft((marked, args))
        return missing

    def _check_arguments(self, args: TemplateArgs) -> None:
        for name in CONTENT_ARGUMENTS:
            if args.get(name) and not self._tokenizer.reads(name, args):
                raise Refused(f"The chat template has no place for {name}. Put them in a message, or remove them.")


def check_tools(tokenizer: Tokenizer, args: TemplateArgs) -> None:
    """Refuses a tool on which the template fails whatever the messages are."""
    tools = args.get("tools")
    if not isinstance(tools, list) or not _failure(tokenizer, args):
        return
    if _failure(tokenizer, {**args, "tools": []}):
        return
    for index, tool in enumerate(tools):
        if cause := _failure(tokenizer, {**args, "tools": [tool]}):
            name = _function(tool).get("name", "") if isinstance(tool, dict) else ""
            raise Refused(
                f"The chat template fails on tools[{index}] ({shorten(str(name), 64)}): {cause}. Simplify that "
                "tool's parameters, for example by removing their defaults."
            )


def check_chat_settings(config: Config, tokenizer: Tokenizer | None) -> None:
    """Refuses settings under which every chat would lose its template or `prompts.system`."""
    settings = config.settings.prompts
    if tokenizer is None:
        return
    if tokenizer.templates and not tokenizer.has_chat and settings.chat == "auto":
        cause = f"finds the chat templates {join_first([*tokenizer.templates])}, but none named default"
        advice = "Save the one to use as chat_template.jinja"
        raise Refused(config.problem("prompts.chat", cause, {"prompts.chat": False}, advice=advice))
    if not settings.system:
        return
    args = settings.template_args or {}
    if settings.chat is False or not tokenizer.has_chat:
        cause = "no chat template is applied"
    elif not (Delivery(tokenizer).prints_system(args) or _failure(tokenizer, args)):  # a failure has its own refusal
        cause = "the chat template has no place for a system message"
    else:
        return
    advice = "Remove it, and put its text in the prompts"
    raise Refused(config.problem("prompts.system", f"would not reach the model: {cause}", advice=advice))


def _failure(tokenizer: Tokenizer, args: TemplateArgs) -> str | None:
    """Returns the template's error for a chat of one question, if it has one."""
    try:
        tokenizer.chat_text((_QUESTION,), args)
    except Refused as refusal:
        return refusal.problems[0].removeprefix("The chat template failed: ").partition(". Change the messages")[0]
    return None


def _parts(chat: Chat) -> Iterator[_Part]:
    """Yields what must be printed. Templates drop old reasoning by design, and text beside a call counts as that."""
    for index, message in enumerate(chat):
        if message.tool_calls:
            yield from (_Part(index, call) for call in range(len(message.tool_calls)))
        elif _has_text(message):
            yield _Part(index)


def _has_text(message: Message) -> bool:
    return message.role == "tool" or bool(message.content.strip())  # an empty result is a result too


def _marked(message: Message, index: int) -> Message:
    content = _Part(index).marker if _has_text(message) else ""
    calls = tuple(_renamed(call, _Part(index, number).marker) for number, call in enumerate(message.tool_calls))
    return replace(message, content=content, tool_calls=calls)


def _function(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    function = _function(call) | {"name": name}
    return call | {"function": function} if "function" in call else function


def _text_of(chat: Chat, part: _Part) -> str:
    message = chat[part.message]
    if part.call is None:
        return message.content.strip()
    return str(_function(message.tool_calls[part.call])["name"])


def _left_out(chat: Chat, missing: list[_Part]) -> str:
    names = []
    for part in missing:
        name = f"message {part.message + 1} ({chat[part.message].role[:40]})"
        names.append(name if part.call is None else f"tool call {part.call + 1} of {name}")
    return (
        f"The chat template leaves out {join_first(names)}, which the model would never see. "
        "Put that text in a user message, or remove it."
    )
