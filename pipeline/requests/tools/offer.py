"""Reads a request's `tools` and `tool_choice`, and adapts its conversation to the model's chat template."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.requests.tools.detection import ToolSupport
from pipeline.requests.tools.formats import HARMONY, MISTRAL, MISTRAL_LIST
from pipeline.spec.work import Chat, Message, PromptRow
from pipeline.text import join_first, shorten

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
# Mistral's templates take only call ids of nine letters and digits. The other templates take any.
_CALL_ID_CHARS = 9
_MISTRAL_CALL_ID = re.compile(rf"[A-Za-z0-9]{{{_CALL_ID_CHARS}}}")
# Forbidding additional properties is safe in a schema that has only these keywords.
_SIMPLE_SCHEMA_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str  # the name that the model knows, which includes the namespace
    function: dict[str, Any]  # the client's definition
    namespace: str | None = None

    @property
    def short_name(self) -> str:
        """Returns the name without its namespace."""
        return self.name.removeprefix(qualified_name("", self.namespace))

    @property
    def is_strict(self) -> bool:
        """Returns whether the client asked for the arguments' schema to be enforced."""
        return self.function.get("strict") is True

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """Returns the schema of a call's arguments. Where possible it forbids arguments that the tool does not list."""
        parameters: dict[str, Any] = self.function.get("parameters") or {"properties": {}}
        schema = parameters | {"type": "object"}

        properties = parameters.get("properties")
        required = parameters.get("required", [])
        is_simple = parameters.keys() <= _SIMPLE_SCHEMA_KEYWORDS and isinstance(required, list)
        if is_simple and isinstance(properties, dict) and all(str(name) in properties for name in required):
            schema["additionalProperties"] = False
        return schema


class ToolChoice(NamedTuple):
    """What a request's `tool_choice` allows and requires."""

    allowed: tuple[Tool, ...]  # the tools that the model may call
    must_call: bool = False
    is_named: bool = False  # the choice names one function, which OpenAI's API answers with exactly one call


@dataclass(frozen=True)
class ToolOffer:
    """The tools that one request offers to the model, and the rules for calling them."""

    support: ToolSupport | None  # None if the model has no format for tool calls
    tools: tuple[Tool, ...] = ()  # the tools that the prompt describes
    allowed: tuple[Tool, ...] = ()  # the tools that the model may call
    must_call: bool = False
    allows_parallel_calls: bool = True

    def add_to_prompt(self, prompt: Chat | PromptRow) -> PromptRow:
        """Returns the prompt with the tools as a template argument, and its earlier calls adapted to the template.

        Raises Refused if the prompt's own template arguments conflict with the tools, or its calls cannot be adapted.
        """
        row = PromptRow.of(prompt)
        if self.support and not isinstance(row.prompt, str):
            row = replace(row, prompt=_adapt_history(row.prompt, self.support))
        if not (self.tools and self.support):
            return row

        for name in ("tools", "chat_template"):
            if name in row.chat_template_kwargs:
                raise Refused(f"tools cannot be combined with {name} in chat_template_kwargs. Drop that.")
        # gpt-oss's template fails on a tool that has no description.
        defaults = {"description": ""} if self.support.format == HARMONY else {}
        tools = [{"type": "function", "function": defaults | tool.function} for tool in self.tools]
        return replace(row, chat_template_kwargs=row.chat_template_kwargs | {"tools": tools})


def new_call_id() -> str:
    """Returns a random id for a tool call, in a form that every chat template accepts."""
    return secrets.token_hex(_CALL_ID_CHARS)[:_CALL_ID_CHARS]


def qualified_name(name: str, namespace: str | None) -> str:
    """Returns the name that the model knows a function by. No template has a separate place for a namespace."""
    return f"{namespace}.{name}" if namespace else name


def read_tools(entries: Sequence[Mapping[str, Any]]) -> tuple[Tool, ...]:
    """Returns the tools in a request's `tools`, in the nested form of Chat Completions or the flat form of Responses.

    Namespaces are flattened. Raises Refused for a malformed tool, a repeated name or too many tools.
    """
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        for tool in _read_entry(entry, f"tools[{index}]"):
            if tool.name in tools:
                raise Refused(f"tools has two functions named {tool.name}. Rename one.")
            if len(tools) == MAX_TOOLS:
                raise Refused(f"tools has more functions than the limit of {MAX_TOOLS}. Offer fewer.")
            tools[tool.name] = tool
    return tuple(tools.values())


def _read_entry(entry: Mapping[str, Any], field: str) -> Iterator[Tool]:
    """Yields the function in one entry of `tools`, or each function of a namespace.

    A namespace's name and description are put before those of each of its functions.
    """
    if entry.get("type") != "namespace":
        yield _read_function(entry, field)
        return

    namespace = _read_name(entry, field)
    members = entry.get("tools")
    if not (isinstance(members, list) and all(isinstance(member, dict) for member in members)):
        raise Refused(f"{field} is a namespace with no list of tools. Give it one.")
    for index, member in enumerate(members):
        tool = _read_function(member, f"{field}.tools[{index}]")
        name = qualified_name(tool.name, namespace)
        function = tool.function | {"name": name}
        descriptions = [str(source["description"]) for source in (entry, tool.function) if source.get("description")]
        if descriptions:
            function["description"] = " ".join(descriptions)
        yield Tool(name, function, namespace)


def _read_function(entry: Mapping[str, Any], field: str) -> Tool:
    """Returns the tool that a function's definition describes. Raises Refused, citing `field`, if it is malformed."""
    tool_type = entry.get("type", "function")
    if tool_type != "function":
        raise Refused(f"{field} has the type {shorten(str(tool_type), 40)}. Give only functions.")

    flat_definition = {key: value for key, value in entry.items() if key != "type"}
    definition = entry.get("function", flat_definition)
    name = _read_name(definition, field)
    function = {key: value for key, value in definition.items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise Refused(f"The parameters of the tool {name} are not the JSON schema of an object. Make them one.")
    return Tool(name, function)


def _read_name(definition: object, field: str) -> str:
    """Returns the name of a function or a namespace. Raises Refused if it is missing or malformed."""
    name = definition.get("name") if isinstance(definition, Mapping) else None
    if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        raise Refused(f"{field} needs a name of up to 128 letters, digits, _, - and dots. Give it one.")
    return name


def read_tool_choice(choice: object, tools: tuple[Tool, ...]) -> ToolChoice:
    """Returns what a request's `tool_choice` allows. Raises Refused if it is malformed or names an unknown tool."""
    if choice in (None, "auto"):
        return ToolChoice(tools)
    if choice == "none":
        return ToolChoice(())
    if not tools:
        raise _bad_tool_choice("asks for a call, but there are no tools", "Give some, or drop it")
    if choice == "required":
        return ToolChoice(tools, must_call=True)
    if not (isinstance(choice, dict) and choice.get("type") == "allowed_tools"):
        return ToolChoice((_find_chosen_tool(choice, tools),), must_call=True, is_named=True)

    match choice.get("allowed_tools", choice):  # nested in Chat Completions, and flat in Responses
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as entries}:
            names = {_find_chosen_tool(entry, tools).name for entry in entries}
            allowed = tuple(tool for tool in tools if tool.name in names)
            return ToolChoice(allowed, must_call=mode == "required")
    raise _bad_tool_choice("is not valid", 'allowed_tools takes a mode, "auto" or "required", and one or more tools')


def _find_chosen_tool(choice: object, tools: Sequence[Tool]) -> Tool:
    """Returns the tool that a choice of the type "function" names. Raises Refused unless exactly one tool matches."""
    function = None
    if isinstance(choice, dict) and choice.get("type") == "function":
        function = choice.get("function", choice)
    if not isinstance(function, dict):
        advice = 'It takes "auto", "none", "required", a function with its name, or allowed_tools'
        raise _bad_tool_choice("is not valid", advice)

    name = qualified_name(str(function.get("name")), function.get("namespace"))
    matches = [tool for tool in tools if tool.name == name]
    if not matches:  # OpenAI's own form has no field for the namespace, so a unique short name is enough
        matches = [tool for tool in tools if tool.short_name == name]
    if len(matches) != 1:
        names = join_first([tool.name for tool in tools])
        raise _bad_tool_choice(f"names {shorten(name, 40)}, which is not in tools", f"Name one of {names}")
    return matches[0]


def _bad_tool_choice(cause: str, advice: str) -> Refused:
    return Refused(Problem(cause, advice=advice, key="tool_choice", subject="tool_choice"))


def _adapt_history(chat: Chat, support: ToolSupport) -> Chat:
    """Returns the chat with its tool calls as this template needs them, since another model may have made them."""
    if support.format in (MISTRAL, MISTRAL_LIST):
        chat = tuple(map(_with_mistral_call_ids, chat))
    if support.format == HARMONY:
        chat = tuple(map(_with_content_as_reasoning, chat))
    if not support.allows_parallel_calls:
        chat = tuple(_split_parallel_calls(chat))
    return chat


def _with_mistral_call_ids(message: Message) -> Message:
    """Returns the message with every call id in the form that Mistral's templates accept."""
    calls = tuple(call | {"id": _mistral_call_id(call.get("id"))} for call in message.tool_calls)
    tool_call_id = message.tool_call_id and _mistral_call_id(message.tool_call_id)
    return replace(message, tool_calls=calls, tool_call_id=tool_call_id)


def _mistral_call_id(call_id: object) -> str:
    """Returns the id if Mistral's templates accept it, or else a hash of it that they accept."""
    text = str(call_id)
    if _MISTRAL_CALL_ID.fullmatch(text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_CALL_ID_CHARS]


def _with_content_as_reasoning(message: Message) -> Message:
    """Returns the message with its content moved into its reasoning, if it has both and calls a tool.

    gpt-oss's template takes only one of the two before a call, and prints either as reasoning.
    """
    if not (message.tool_calls and message.content and message.reasoning_content):
        return message
    return replace(message, content="", reasoning_content=f"{message.reasoning_content}\n\n{message.content}")


def _split_parallel_calls(chat: Chat) -> Iterator[Message]:
    """Yields the chat with each of a message's tool calls in a message of its own, followed by that call's result.

    Raises Refused if a message with several calls is not followed by a result for each.
    """
    index = 0
    while index < len(chat):
        message = chat[index]
        calls = message.tool_calls
        index += 1
        if len(calls) < 2:
            yield message
            continue

        following = chat[index : index + len(calls)]
        results = {result.tool_call_id: result for result in following if result.role == "tool"}
        if len(results) < len(calls) or results.keys() != {str(call.get("id")) for call in calls}:
            raise Refused(
                "The model's chat template takes one call at a time, so each of a message's tool_calls needs its "
                "result. Follow the message with a tool message for each id."
            )
        for call in calls:
            yield replace(message, tool_calls=(call,))
            yield results[str(call["id"])]
            message = Message(message.role, "")  # only the first message keeps the text
        index += len(calls)
