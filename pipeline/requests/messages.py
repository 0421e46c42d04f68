"""Chat messages and a template's arguments, read alike from files, from Python and from a server's requests."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Chat, Message

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_FIELDS = ("name", "reasoning_content", "tool_call_id")
_UNSUPPORTED_FIELDS = ("image", "images", "audio", "function_call")
# apply_chat_template keeps these for itself, so no template is given them.
_NOT_ARGUMENTS = frozenset(
    "conversation messages tokenize tokenizer_kwargs padding truncation max_length "  # noqa: SIM905
    "return_tensors return_dict return_assistant_tokens_mask sanitize_control_tokens".split()
)


class UnreadableInput(Exception):
    """The rest of a sentence that begins with the name of a file, a prompt or a request."""


def is_chat(items: Any) -> bool:
    first = _fields(items[0]) if isinstance(items, list) and items else {}
    return "role" in first and ("content" in first or "tool_calls" in first)


def read_chat(items: Sequence[Any], where: str) -> Chat:
    return tuple(_message(_fields(item), where) for item in items)


def read_text(content: Any) -> str | None:
    """Text, or a list of text parts. None for anything else."""
    if isinstance(content, list) and all(map(_is_text, content)):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def read_json(value: Any, kind: type, name: str, where: str) -> Any:
    """A list or an object, which protocols, tables and data sets often hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise UnreadableInput(
            f"has {name} {where} that is not a JSON {'object' if kind is dict else 'list'}. Make it one"
        )
    return value


def unknown_roles(chats: Iterable[Chat], tokenizer: Tokenizer) -> list[str]:
    """Those that are neither usual nor named by a template, which may then print them or pass them over."""
    others = {message.role for chat in chats for message in chat}.difference(ROLES)
    named = (template.strings for template in tokenizer.templates.values())
    return sorted(others.difference(*named)) if tokenizer.templates else []  # a built-in format refuses for itself


def misplaced_argument(args: Mapping[str, Any]) -> str | None:
    return min(_NOT_ARGUMENTS & args.keys(), default=None)


def _is_text(part: Any) -> bool:
    """Reasoning may have a `text` too, and is not what the speaker said."""
    return isinstance(part, dict) and isinstance(part.get("text"), str) and (part.get("type") or "text") in _TEXT_PARTS


def _fields(item: Any) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        return {}
    usual = (*Message.__struct_fields__, "from", "value")
    fields = {lower if (lower := str(key).lower()) in usual else key: value for key, value in item.items()}
    if "role" not in fields and isinstance(speaker := fields.get("from"), str) and "value" in fields:  # ShareGPT's
        del fields["from"]
        fields |= {"role": _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), "content": fields.pop("value")}
    return fields


def _message(given: dict[str, Any], where: str) -> Message:
    if isinstance(given.get("extra"), dict):  # as a run's record keeps them
        given = given.pop("extra") | given
    fields = {name: value for name, value in given.items() if value is not None}  # as transformers drops them
    calls = tuple(_call(call, where) for call in read_json(fields.pop("tool_calls", []), list, "tool_calls", where))
    role, content = fields.pop("role", None), read_text(parts := fields.pop("content", "" if calls else None))
    if content is None and isinstance(parts, list):
        kind = next((str(part.get("type")) for part in parts if isinstance(part, dict) and not _is_text(part)), "other")
        raise UnreadableInput(f"has a message {where} with a part that is not plain text ({kind[:40]}). Give only text")
    if not isinstance(role, str) or content is None:
        raise UnreadableInput(f"has a message {where} that is not plain text. Give each a role and a content")
    if unsupported := [name for name in _UNSUPPORTED_FIELDS if fields.get(name)]:
        fix = "Give it as tool_calls" if unsupported[0] == "function_call" else "Give only text"
        raise UnreadableInput(f"has a message {where} with {unsupported[0]}, which the model would never see. {fix}")
    texts = {name: fields.pop(name) for name in _TEXT_FIELDS if name in fields}
    if others := [name for name, value in texts.items() if not isinstance(value, str)]:
        raise UnreadableInput(f"has a message {where} whose {others[0]} is not text. Put it in quotes")
    return Message(role.strip().lower(), content, tool_calls=calls, extra=fields, **texts)


def _call(call: Any, where: str) -> dict[str, Any]:
    """The protocol has a call's arguments as JSON text, and templates expect the object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnreadableInput(f"has tool_calls {where} that name no function. Give each a name and arguments")
    arguments = read_json(function.get("arguments") or {}, dict, "a value for a tool call's arguments", where)
    function = function | {"arguments": arguments}
    return {**call, "function": function} if "function" in call else function
