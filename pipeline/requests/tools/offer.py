"""The tools of one request, and its conversation as the model's template needs it."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.requests.tools.detection import Calling
from pipeline.requests.tools.formats import HARMONY, MISTRAL, MISTRAL_LIST
from pipeline.spec.work import Chat, Message, PromptRow
from pipeline.text import join_first, shorten

MAX_TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other, and the rest take any
_PLAIN = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]


class Tool(NamedTuple):
    name: str
    function: dict[str, Any]  # as the client described it
    namespace: str | None = None

    @property
    def short_name(self) -> str:
        """Without its namespace."""
        return self.name.removeprefix(qualified_name("", self.namespace))

    @property
    def is_strict(self) -> bool:
        return self.function.get("strict") is True

    @property
    def arguments(self) -> dict[str, Any]:
        """The schema that a call is held to. A function takes no arguments but those it lists."""
        schema: dict[str, Any] = self.function.get("parameters") or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = schema.keys() <= _PLAIN and isinstance(listed, dict) and isinstance(required, list)
        closed = is_plain and all(str(name) in schema["properties"] for name in required)
        return schema | {"type": "object"} | ({"additionalProperties": False} if closed else {})


def qualified_name(name: str, namespace: str | None) -> str:
    """Returns the name that the model knows a function by. No template has a place for a namespace."""
    return f"{namespace}.{name}" if namespace else name


def read_tools(given: Sequence[Mapping[str, Any]]) -> tuple[Tool, ...]:
    """In the nested form of chat completions, or the flat one of responses, whose namespaces are flattened."""
    tools: dict[str, Tool] = {}
    for place, entry in enumerate(given):
        field = f"tools[{place}]"
        for tool in _in_namespace(entry, field) if entry.get("type") == "namespace" else [_function(entry, field)]:
            if tool.name in tools:
                raise Refused(f"tools has two functions named {tool.name}. Rename one.")
            if len(tools) == MAX_TOOLS:
                raise Refused(f"tools has more functions than the limit of {MAX_TOOLS}. Offer fewer.")
            tools[tool.name] = tool
    return tuple(tools.values())


def _function(entry: Mapping[str, Any], field: str) -> Tool:
    if (kind := entry.get("type", "function")) != "function":
        raise Refused(f"{field} has the type {shorten(str(kind), 40)}. Give only functions.")
    function = entry.get("function", {key: value for key, value in entry.items() if key != "type"})
    name = _name(function, field)
    function = {key: value for key, value in function.items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise Refused(f"The parameters of the tool {name} are not the JSON schema of an object. Make them one.")
    return Tool(name, function)


def _in_namespace(entry: Mapping[str, Any], field: str) -> Iterator[Tool]:
    """Each function takes the namespace's name and description before its own."""
    namespace, members = _name(entry, field), entry.get("tools")
    if not (isinstance(members, list) and all(isinstance(member, dict) for member in members)):
        raise Refused(f"{field} is a namespace with no list of tools. Give it one.")
    for place, member in enumerate(members):
        tool = _function(member, f"{field}.tools[{place}]")
        name = qualified_name(tool.name, namespace)
        function = tool.function | {"name": name}
        if descriptions := [str(each["description"]) for each in (entry, tool.function) if each.get("description")]:
            function["description"] = " ".join(descriptions)
        yield Tool(name, function, namespace)


def _name(described: object, field: str) -> str:
    name = described.get("name") if isinstance(described, Mapping) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise Refused(f"{field} needs a name of up to 128 letters, digits, _, - and dots. Give it one.")
    return name


class ToolChoice(NamedTuple):
    allowed: tuple[Tool, ...]  # those that the answer may call
    must_call: bool = False
    is_named: bool = False  # which the protocol answers with exactly one call


def read_choice(choice: object, tools: tuple[Tool, ...]) -> ToolChoice:
    if choice in (None, "auto"):
        return ToolChoice(tools)
    if choice == "none":
        return ToolChoice(())
    if not tools:
        raise _bad_tool_choice("asks for a call, but there are no tools", "Give some, or drop it")
    if choice == "required":
        return ToolChoice(tools, must_call=True)
    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return ToolChoice((_named(choice, tools),), must_call=True, is_named=True)
    match choice.get("allowed_tools", choice):  # nested in a chat, and flat in a response
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as entries}:
            allowed = {_named(entry, tools).name for entry in entries}
            return ToolChoice(tuple(tool for tool in tools if tool.name in allowed), must_call=mode == "required")
    raise _bad_tool_choice("is not valid", 'allowed_tools takes a mode, "auto" or "required", and one or more tools')


def _bad_tool_choice(cause: str, advice: str) -> Refused:
    return Refused(Problem(cause, advice=advice, key="tool_choice", subject="tool_choice"))


def _named(choice: object, tools: Sequence[Tool]) -> Tool:
    function = choice.get("function", choice) if isinstance(choice, dict) and choice.get("type") == "function" else None
    if not isinstance(function, dict):
        takes = '"auto", "none", "required", a function with its name, or allowed_tools'
        raise _bad_tool_choice("is not valid", f"It takes {takes}")
    name = qualified_name(str(function.get("name")), function.get("namespace"))
    # OpenAI's own form has no field for the namespace, so a short name will do where only one function has it.
    named = [tool for tool in tools if tool.name == name] or [tool for tool in tools if tool.short_name == name]
    if len(named) != 1:
        offered = join_first([tool.name for tool in tools])
        raise _bad_tool_choice(f"names {shorten(name, 40)}, which is not in tools", f"Name one of {offered}")
    return named[0]


@dataclass(frozen=True)
class ToolOffer:
    calling: Calling | None  # None where the model has no format for calls
    tools: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()  # those of them that the answer may call
    must_call: bool = False
    parallel: bool = True

    def add_to_prompt(self, content: Chat | PromptRow) -> PromptRow:
        row = PromptRow.of(content)
        if self.calling and not isinstance(row.prompt, str):
            row = replace(row, prompt=_adapted(row.prompt, self.calling))
        if not (self.tools and self.calling):
            return row
        if taken := [name for name in ("tools", "chat_template") if name in row.chat_template_kwargs]:
            raise Refused(f"tools cannot be combined with {taken[0]} in chat_template_kwargs. Drop that.")
        needed = {"description": ""} if self.calling.format == HARMONY else {}  # its template raises without one
        tools = [{"type": "function", "function": needed | tool.function} for tool in self.tools]
        return replace(row, chat_template_kwargs=row.chat_template_kwargs | {"tools": tools})


def _adapted(chat: Chat, calling: Calling) -> Chat:
    """A conversation may have begun with another model."""
    if calling.format in (MISTRAL, MISTRAL_LIST):
        chat = tuple(map(_with_short_ids, chat))
    if calling.format == HARMONY:
        chat = tuple(map(_with_one_text, chat))
    return chat if calling.parallel else tuple(_one_call_at_a_time(chat))


def _with_short_ids(message: Message) -> Message:
    def short(given: object) -> str:
        text = str(given)
        return text if _CALL_ID.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    calls = tuple(call | {"id": short(call.get("id"))} for call in message.tool_calls)
    return replace(message, tool_calls=calls, tool_call_id=message.tool_call_id and short(message.tool_call_id))


def _with_one_text(message: Message) -> Message:
    """gpt-oss's template takes either before a call, and prints it as reasoning."""
    if not (message.tool_calls and message.content and message.reasoning_content):
        return message
    return replace(message, content="", reasoning_content=f"{message.reasoning_content}\n\n{message.content}")


def _one_call_at_a_time(chat: Chat) -> Iterator[Message]:
    """Each call of a message becomes a message, followed by its result."""
    place = 0
    while place < len(chat):
        message, place = chat[place], place + 1
        if len(calls := message.tool_calls) < 2:
            yield message
            continue
        results = {each.tool_call_id: each for each in chat[place : place + len(calls)] if each.role == "tool"}
        if len(results) < len(calls) or results.keys() != {str(call.get("id")) for call in calls}:
            raise Refused(
                "The model's chat template takes one call at a time, so each of a message's tool_calls needs its "
                "result. Follow the message with a tool message for each id."
            )
        for call in calls:
            yield replace(message, tool_calls=(call,))
            yield results[str(call["id"])]
            message = Message(message.role, "")
        place += len(calls)
