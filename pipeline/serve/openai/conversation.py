"""Prepares the assistant's next turn, which /v1/chat/completions and /v1/responses both ask for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.messages import ROLES, UnreadableInput, read_chat, unknown_roles
from pipeline.requests.template_checks import check_tools
from pipeline.requests.tools.assistant import AssistantTurn
from pipeline.serve.errors import BadRequest, refusals_about, unsupported_parameter
from pipeline.serve.openai.protocol import Json
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import Chat, PromptRow

_TOOL_CALL_FIELDS = ("id", "type", "function", "name", "arguments")
_FUNCTION_FIELDS = ("name", "arguments")
_MAX_QUOTED_ROLE_CHARS = 40


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A request for the assistant's next turn, in a form that does not depend on the route."""

    messages: Sequence[Json]
    params: Mapping[str, Any]
    tools: Sequence[Json]
    tool_choice: str | Json | None
    parallel_tool_calls: bool
    template_args: Json
    reasoning_effort: str | None
    logprobs: int | None = None  # the number of alternatives to give for each token, or None for no log probabilities
    # The route's own names for two of these fields, for use in errors.
    messages_field: str = "messages"
    effort_field: str = "reasoning_effort"


def prepare_turn(conversation: Conversation, preprocessor: RequestPreprocessor) -> AssistantTurn:
    """Applies the chat template and the tools. Returns the engine's request, and what parsing its answer needs.

    Raises BadRequest, naming the field at fault, if the request cannot be met.
    """
    tokenizer = preprocessor.tokenizer
    chat = _parse_messages(conversation, tokenizer)
    template_args = _reasoning_template_args(conversation, tokenizer) | conversation.template_args

    with refusals_about("tools", "tool_choice"):
        offer = preprocessor.assistant.offer(
            conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls
        )
    with refusals_about(conversation.messages_field):
        row = offer.add_to_prompt(PromptRow(chat, chat_template_kwargs=template_args))

    try:
        request = preprocessor.prepare(
            row,
            conversation.params,
            chat=True,
            prompt_field=conversation.messages_field,
            logprobs=conversation.logprobs,
            has_tools=bool(conversation.tools),
        )
    except BadRequest as refusal:
        # A template that fails is blamed on the messages, but the tools may be what it cannot render.
        blames_messages = refusal.param == conversation.messages_field and refusal.code == "invalid_value"
        if offer.tools and blames_messages:
            with refusals_about("tools"):
                check_tools(tokenizer, row.chat_template_kwargs)
        raise

    with refusals_about("tools", "tool_choice"):
        return preprocessor.assistant.prepare_turn(request, offer)


def _parse_messages(conversation: Conversation, tokenizer: Tokenizer) -> Chat:
    """Returns the messages as a chat. Raises BadRequest if they are malformed or the model cannot take them."""
    field = conversation.messages_field
    if not tokenizer.has_chat:
        raise unsupported_parameter(field, "The model has no chat template. Use /v1/completions.")

    messages = [_normalize_message(message) for message in conversation.messages]
    try:
        chat = read_chat(messages, "in its list")
    except UnreadableInput as error:
        raise BadRequest(f"The request {error}.", param=field) from None

    roles = unknown_roles([chat], tokenizer)
    if roles:
        role = roles[0][:_MAX_QUOTED_ROLE_CHARS]
        raise BadRequest(f"The chat template has no role {role}. Use {', '.join(ROLES)}.", param=field)
    return chat


def _reasoning_template_args(conversation: Conversation, tokenizer: Tokenizer) -> Json:
    """Returns `enable_thinking` and `reasoning_effort` for the requested effort, each only if a template reads it.

    Raises BadRequest if the templates read neither, unless the effort is "none".
    """
    effort = conversation.reasoning_effort
    if effort is None:
        return {}

    candidates = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    args = {}
    for name, value in candidates.items():
        if any(name in template.variables for template in tokenizer.templates.values()):
            args[name] = value
    if not args and effort != "none":
        field = conversation.effort_field
        message = f'{field} is not supported: the chat template has no such control. Drop it, or give "none".'
        raise unsupported_parameter(field, message)
    return args


def _normalize_message(message: Json) -> Json:
    """Returns a message in a standard form: without `parsed`, and with its tool calls normalized.

    An assistant's missing content becomes "". Some templates print a tool call exactly as they get it, so a client's
    extra fields or field order would change the prompt.
    """
    normalized = {name: value for name, value in message.items() if name != "parsed"}
    if normalized.get("role") == "assistant" and normalized.get("content") is None:
        normalized["content"] = ""  # the message has only tool calls, or only reasoning

    tool_calls = normalized.get("tool_calls")
    if isinstance(tool_calls, list):
        normalized["tool_calls"] = [_normalize_call(call, _TOOL_CALL_FIELDS) for call in tool_calls]
    return normalized


def _normalize_call(call: Any, field_names: Sequence[str]) -> Any:
    """Returns the named fields of a tool call, or of its `function`, in that order and with the arguments parsed."""
    if not isinstance(call, dict):
        return call  # read_chat refuses it
    normalized = {name: call[name] for name in field_names if name in call}
    if isinstance(normalized.get("arguments"), str):
        normalized["arguments"] = _parse_arguments(normalized["arguments"])
    if "function" in normalized:
        normalized["function"] = _normalize_call(normalized["function"], _FUNCTION_FIELDS)
    return normalized


def _parse_arguments(text: str) -> Json:
    """Returns an earlier tool call's arguments as an object, or an empty object if they are not one, as vLLM does.

    A model may write a broken call, or be cut off in one. A refusal would end the chat, because every later request
    holds that call too.
    """
    try:
        arguments = json.loads(text, strict=False)  # models write raw newlines in strings
        if isinstance(arguments, str):  # encoded twice
            arguments = json.loads(arguments, strict=False)
        json.dumps(arguments, ensure_ascii=False).encode()  # raises on half of a surrogate pair
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
