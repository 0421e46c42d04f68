"""Checks that every part of a chat reaches the model, since a chat template drops what it has no place for."""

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
_TEST_QUESTION = Message("user", "Hello")
_MARKER = re.compile(r"zebra\d+x\d*z", re.IGNORECASE)  # no template has such a word of its own


class _ChatPart(NamedTuple):
    """The text of a message, or one of its tool calls."""

    message_index: int
    call_index: int | None = None  # None stands for the message's text

    @property
    def marker(self) -> str:
        """Returns the word that stands for this part in a test rendering."""
        call = "" if self.call_index is None else self.call_index
        return f"zebra{self.message_index}x{call}z"


class ChatChecker:
    """Finds the parts of a chat that the template drops, by rendering a copy with a short marker for each part."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Marked chats that were rendered whole. A few are enough, since the rows of a file have few shapes.
        self._complete_chats = deque[tuple[Chat, TemplateArgs]](maxlen=8)

    def arrange(self, chat: Chat, template_args: TemplateArgs) -> Chat:
        """Returns the chat, with its system messages moved if the template would otherwise drop them.

        Raises Refused if the template fails, or still drops a message, a tool call, the tools or the documents.
        """
        self._check_content_arguments(template_args)
        if not self._tokenizer.templates:  # a built-in chat format refuses what it has no place for
            return chat
        for arrangement in self._arrangements(chat, template_args):
            with suppress(Refused):
                if not self._dropped_parts(arrangement, template_args):
                    return arrangement

        check_tools(self._tokenizer, template_args)
        try:
            dropped = self._dropped_parts(chat, template_args)
        except Refused:  # the template may object only to the markers
            text = self._tokenizer.chat_text(chat, template_args)
            dropped = [part for part in _required_parts(chat) if _part_text(chat, part) not in text]
        if dropped:
            raise Refused(_dropped_parts_message(chat, dropped))
        return chat

    def prints_system_message(self, template_args: TemplateArgs) -> bool:
        """Returns whether a system message before one question reaches the model."""
        chat = (Message("system", "Be brief."), _TEST_QUESTION)
        try:
            if not self._tokenizer.templates:  # a built-in chat format refuses a role that it lacks
                return bool(self._tokenizer.encode_chat(chat, template_args))
            return not self._dropped_parts(chat, template_args)
        except Refused:
            return False

    def _arrangements(self, chat: Chat, template_args: TemplateArgs) -> Iterator[Chat]:
        """Yields the forms of a chat to try, from the least changed.

        These are the chat as it is, then with its system messages merged at the start, and then with their text put
        before the last user message's.
        """
        yield chat

        system_messages = [message for message in chat if message.is_system]
        if not system_messages:
            return
        system_text = "\n\n".join(message.content for message in system_messages if message.content.strip())
        others = [message for message in chat if not message.is_system]
        yield (replace(system_messages[0], role="system", content=system_text), *others)

        # Mistral's templates put the system message into the last user message, but only if that ends the chat.
        user_indexes = [index for index, message in enumerate(others) if message.role == "user"]
        if user_indexes and self.prints_system_message(template_args):
            last = user_indexes[-1]
            others[last] = replace(others[last], content=f"{system_text}\n\n{others[last].content}")
            yield tuple(others)

    def _dropped_parts(self, chat: Chat, template_args: TemplateArgs) -> list[_ChatPart]:
        """Returns the parts whose markers the template does not print. Raises Refused if the template fails."""
        marked_chat = tuple(_with_markers(message, index) for index, message in enumerate(chat))
        if (marked_chat, template_args) in self._complete_chats:
            return []

        text = self._tokenizer.chat_text(marked_chat, template_args)
        printed = {marker.lower() for marker in _MARKER.findall(text)}
        dropped = [part for part in _required_parts(chat) if part.marker not in printed]
        if not dropped:
            self._complete_chats.appendleft((marked_chat, template_args))
        return dropped

    def _check_content_arguments(self, template_args: TemplateArgs) -> None:
        """Raises Refused if there are tools or documents that the template does not read."""
        for name in CONTENT_ARGUMENTS:
            if template_args.get(name) and not self._tokenizer.template_reads(name, template_args):
                raise Refused(f"The chat template has no place for {name}. Put them in a message, or remove them.")


def check_tools(tokenizer: Tokenizer, template_args: TemplateArgs) -> None:
    """Raises Refused, naming the tool, if the template fails on a test question with that tool but not without."""
    tools = template_args.get("tools")
    if not isinstance(tools, list) or not _template_error(tokenizer, template_args):
        return
    if _template_error(tokenizer, {**template_args, "tools": []}):
        return

    for index, tool in enumerate(tools):
        error = _template_error(tokenizer, {**template_args, "tools": [tool]})
        if error:
            name = _function_of(tool).get("name", "") if isinstance(tool, dict) else ""
            raise Refused(
                f"tools[{index}] ({shorten(str(name), 64)}) cannot be used. {error.removesuffix('.')}. "
                "Simplify that tool's parameters, for example by removing their defaults."
            )


def check_chat_settings(config: Config, tokenizer: Tokenizer | None) -> None:
    """Raises Refused for settings under which every chat would lose its template or `prompts.system`."""
    settings = config.settings.prompts
    if tokenizer is None:
        return
    if tokenizer.templates and not tokenizer.has_chat and settings.chat == "auto":
        cause = f"finds the chat templates {join_first([*tokenizer.templates])}, but none named default"
        advice = "Save the one to use as chat_template.jinja"
        raise Refused(config.problem("prompts.chat", cause, {"prompts.chat": False}, advice=advice))
    if not settings.system:
        return

    template_args = settings.template_args or {}
    if settings.chat is False or not tokenizer.has_chat:
        reason = "no chat template is applied"
    elif ChatChecker(tokenizer).prints_system_message(template_args) or _template_error(tokenizer, template_args):
        return  # a template that fails has a refusal of its own
    else:
        reason = "the chat template has no place for a system message"
    advice = "Remove it, and put its text in the prompts"
    raise Refused(config.problem("prompts.system", f"would not reach the model: {reason}", advice=advice))


def _template_error(tokenizer: Tokenizer, template_args: TemplateArgs) -> str | None:
    """Returns the cause with which the template fails on a chat of one question, or None if it does not fail."""
    try:
        tokenizer.chat_text((_TEST_QUESTION,), template_args)
    except Refused as refusal:
        return refusal.details[0].cause
    return None


def _required_parts(chat: Chat) -> Iterator[_ChatPart]:
    """Yields the parts that a template must print.

    Templates drop earlier reasoning by design, and text beside a tool call counts as reasoning.
    """
    for index, message in enumerate(chat):
        if message.tool_calls:
            for call_index in range(len(message.tool_calls)):
                yield _ChatPart(index, call_index)
        elif _has_text(message):
            yield _ChatPart(index)


def _has_text(message: Message) -> bool:
    """Returns whether the message has content that a template must print."""
    return message.role == "tool" or bool(message.content.strip())  # an empty tool result is still a result


def _with_markers(message: Message, index: int) -> Message:
    """Returns the message with markers in place of its text and of the function names in its tool calls."""
    content = _ChatPart(index).marker if _has_text(message) else ""
    tool_calls = [
        _with_function_name(call, _ChatPart(index, call_index).marker)
        for call_index, call in enumerate(message.tool_calls)
    ]
    return replace(message, content=content, tool_calls=tuple(tool_calls))


def _function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the function object of a tool or a tool call, which may be nested under "function" or flat."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _with_function_name(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns a copy of the tool call, nested or flat, that names another function."""
    function = _function_of(call) | {"name": name}
    if "function" in call:
        return call | {"function": function}
    return function


def _part_text(chat: Chat, part: _ChatPart) -> str:
    """Returns the text by which a part shows in a rendered chat: the message's content, or the function's name."""
    message = chat[part.message_index]
    if part.call_index is None:
        return message.content.strip()
    return str(_function_of(message.tool_calls[part.call_index])["name"])


def _dropped_parts_message(chat: Chat, dropped: list[_ChatPart]) -> str:
    """Returns the refusal that names the messages and tool calls which the template leaves out."""
    names = []
    for part in dropped:
        name = f"message {part.message_index + 1} ({chat[part.message_index].role[:40]})"
        if part.call_index is not None:
            name = f"tool call {part.call_index + 1} of {name}"
        names.append(name)
    return (
        f"The chat template leaves out {join_first(names)}, which the model would never see. "
        "Put that text in a user message, or remove it."
    )
