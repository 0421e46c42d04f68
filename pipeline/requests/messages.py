"""Reads chat messages and template arguments, in the same way from files, from Python and from a server's requests.

`where` is the location of the input for a message, such as "on line 3".
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Chat, Message

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_CASE_INSENSITIVE_FIELDS = (*Message.__struct_fields__, "from", "value")
_OPTIONAL_TEXT_FIELDS = ("name", "reasoning_content", "tool_call_id")
_UNSUPPORTED_FIELDS = ("image", "images", "audio", "function_call")
# transformers' apply_chat_template takes these for itself, so no template is given them.
_RESERVED_ARGUMENTS = frozenset(
    "conversation messages tokenize tokenizer_kwargs padding truncation max_length "  # noqa: SIM905
    "return_tensors return_dict return_assistant_tokens_mask sanitize_control_tokens".split()
)


class UnreadableInput(Exception):
    """Input that cannot be read. The message is written to follow the name of the file, prompt or request."""


def is_chat(value: Any) -> bool:
    """Returns whether the value is a list whose first item is a chat message."""
    if not (isinstance(value, list) and value):
        return False
    fields = _normalize_fields(value[0])
    return "role" in fields and ("content" in fields or "tool_calls" in fields)


def read_chat(items: Sequence[Any], where: str) -> Chat:
    """Returns the messages in a list of OpenAI's or ShareGPT's form. Raises UnreadableInput for a malformed message."""
    return tuple(_read_message(_normalize_fields(item), where) for item in items)


def content_text(content: Any) -> str | None:
    """Returns a string unchanged, a list of text parts joined by newlines, and None for any other content."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    return None


def read_json(value: Any, expected_type: type, name: str, where: str) -> Any:
    """Returns the value as a list or a dict, having parsed it if it is JSON text, as it often is in tables and APIs.

    Raises UnreadableInput, which calls the value `name`, if the result is not of `expected_type`.
    """
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, expected_type):
        type_name = "object" if expected_type is dict else "list"
        raise UnreadableInput(f"has {name} {where} that is not a JSON {type_name}. Make it one")
    return value


def unknown_roles(chats: Iterable[Chat], tokenizer: Tokenizer) -> list[str]:
    """Returns the roles that are neither standard nor named in a chat template, which may print them or drop them."""
    if not tokenizer.templates:  # a built-in chat format refuses unknown roles itself
        return []
    roles = {message.role for chat in chats for message in chat}.difference(ROLES)
    for template in tokenizer.templates.values():
        roles = roles.difference(template.strings)
    return sorted(roles)


def find_reserved_argument(template_args: Mapping[str, Any]) -> str | None:
    """Returns a name in `template_args` that apply_chat_template takes as its own option, or None if none is."""
    return min(_RESERVED_ARGUMENTS & template_args.keys(), default=None)


def _is_text_part(part: Any) -> bool:
    """Returns whether an item of a message's content is plain text."""
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    # A reasoning part may have a `text` too, which is not what the speaker said.
    return (part.get("type") or "text") in _TEXT_PART_TYPES


def _normalize_fields(item: Any) -> dict[str, Any]:
    """Returns a message's fields with the standard names in lower case, and ShareGPT's translated to those.

    Returns {} for an item that is not a mapping.
    """
    if not isinstance(item, Mapping):
        return {}

    fields = {}
    for key, value in item.items():
        lowered = str(key).lower()
        fields[lowered if lowered in _CASE_INSENSITIVE_FIELDS else key] = value

    is_sharegpt = "role" not in fields and isinstance(fields.get("from"), str) and "value" in fields
    if is_sharegpt:
        speaker = fields.pop("from")
        fields["role"] = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
        fields["content"] = fields.pop("value")
    return fields


def _read_message(fields: dict[str, Any], where: str) -> Message:
    """Returns the message with these fields. Fields that Message lacks go in `extra`, since a template may read any.

    Raises UnreadableInput if the message is malformed or is not only text.
    """
    if isinstance(fields.get("extra"), dict):  # as a run's record stores them
        fields = fields.pop("extra") | fields
    fields = {name: value for name, value in fields.items() if value is not None}  # transformers drops nulls too

    listed_calls = read_json(fields.pop("tool_calls", []), list, "tool_calls", where)
    tool_calls = tuple(_read_tool_call(call, where) for call in listed_calls)
    role = fields.pop("role", None)
    content = _read_content(fields.pop("content", "" if tool_calls else None), where)
    if not isinstance(role, str) or content is None:
        raise UnreadableInput(f"has a message {where} that is not plain text. Give each a role and a content")

    for name in _UNSUPPORTED_FIELDS:
        if fields.get(name):
            advice = "Give it as tool_calls" if name == "function_call" else "Give only text"
            raise UnreadableInput(f"has a message {where} with {name}, which the model would never see. {advice}")

    text_fields = {name: fields.pop(name) for name in _OPTIONAL_TEXT_FIELDS if name in fields}
    for name, value in text_fields.items():
        if not isinstance(value, str):
            raise UnreadableInput(f"has a message {where} whose {name} is not text. Put it in quotes")
    return Message(role.strip().lower(), content, tool_calls=tool_calls, extra=fields, **text_fields)


def _read_content(content: Any, where: str) -> str | None:
    """Returns `content_text(content)`. Raises UnreadableInput for a list with a part that is not text."""
    text = content_text(content)
    if text is None and isinstance(content, list):
        types = [str(part.get("type")) for part in content if isinstance(part, dict) and not _is_text_part(part)]
        part_type = types[0][:40] if types else "other"
        raise UnreadableInput(f"has a message {where} with a part that is not plain text ({part_type}). Give only text")
    return text


def _read_tool_call(call: Any, where: str) -> dict[str, Any]:
    """Returns the tool call with its arguments as a dict, as templates expect. OpenAI's API gives them as JSON text.

    Raises UnreadableInput if the call names no function, or its arguments are not an object.
    """
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnreadableInput(f"has tool_calls {where} that name no function. Give each a name and arguments")

    arguments = read_json(function.get("arguments") or {}, dict, "a value for a tool call's arguments", where)
    function = function | {"arguments": arguments}
    if "function" in call:
        return {**call, "function": function}
    return function
