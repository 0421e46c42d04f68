"""What the chat and the responses routes both ask for: the assistant's next turn."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.messages import ROLES, UnreadableInput, read_chat, unknown_roles
from pipeline.requests.template_checks import check_tools
from pipeline.requests.tools.assistant import AssistantTurn
from pipeline.serve.openai.protocol import Json
from pipeline.serve.preprocessing import BadRequest, RequestPreprocessor, blaming, unsupported
from pipeline.spec.work import Chat, PromptRow


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Json]
    settings: Mapping[str, Any]
    tools: Sequence[Json]
    tool_choice: str | Json | None
    parallel_tool_calls: bool
    template_args: Json
    effort: str | None
    logprobs: int | None = None
    # The route's names for two of these.
    messages_field: str = "messages"
    effort_field: str = "reasoning_effort"

    def turn(self, clients: RequestPreprocessor) -> AssistantTurn:
        row = PromptRow(self._chat(clients.tokenizer), None, self._effort_args(clients.tokenizer) | self.template_args)
        with blaming("tools", "tool_choice"):
            offer = clients.assistant.offer(self.tools, self.tool_choice, self.parallel_tool_calls)
        with blaming(self.messages_field):
            row = offer.add_to_prompt(row)
        try:
            request = clients.request(
                row, self.settings, chat=True, field=self.messages_field, logprobs=self.logprobs, tools=bool(self.tools)
            )
        except BadRequest as refusal:
            if offer.tools and (refusal.param, refusal.code) == (self.messages_field, "invalid_value"):
                with blaming("tools"):
                    check_tools(clients.tokenizer, row.chat_template_kwargs)
            raise
        with blaming("tools", "tool_choice"):
            return clients.assistant.turn(request, offer)

    def _chat(self, tokenizer: Tokenizer) -> Chat:
        field = self.messages_field
        if not tokenizer.has_chat:
            raise unsupported(field, "The model has no chat template. Use /v1/completions.")
        try:
            chat = read_chat(list(map(_as_said, self.messages)), "in its list")
        except UnreadableInput as error:
            raise BadRequest(f"The request {error}.", param=field) from None
        if others := unknown_roles([chat], tokenizer):
            raise BadRequest(f"The chat template has no role {others[0][:40]}. Use {', '.join(ROLES)}.", param=field)
        return chat

    def _effort_args(self, tokenizer: Tokenizer) -> Json:
        """Templates have a switch for thinking, or a level, or neither."""
        if self.effort is None:
            return {}
        args = {"enable_thinking": self.effort != "none", "reasoning_effort": self.effort}
        read = {name: args[name] for template in tokenizer.templates.values() for name in template.variables & {*args}}
        if not read and self.effort != "none":
            cause = f"{self.effort_field} is not supported: the chat template has no such control"
            raise unsupported(self.effort_field, f'{cause}. Drop it, or give "none".')
        return read


def _as_said(message: Json) -> Json:
    """Clients reorder a call's fields and add their own, and some templates print a call just as they get it."""
    said = {name: value for name, value in message.items() if name != "parsed"}
    if said.get("role") == "assistant" and said.get("content") is None:  # it only called, or only thought
        said["content"] = ""
    if isinstance(calls := said.get("tool_calls"), list):
        said["tool_calls"] = [_only(call, "id", "type", "function", "name", "arguments") for call in calls]
    return said


def _only(fields: Any, *names: str) -> Any:
    if not isinstance(fields, dict):
        return fields
    kept = {name: fields[name] for name in names if name in fields}
    if isinstance(kept.get("arguments"), str):
        kept["arguments"] = _arguments(kept["arguments"])
    return kept | {"function": _only(kept["function"], "name", "arguments")} if "function" in kept else kept


def _arguments(text: str) -> Json:
    """Returns an earlier call's arguments as an object, which is empty if they are none, as in vLLM.

    A model may write a broken call, or be cut off in one. Refusing it would end the chat, whose every later request
    holds it too.
    """
    try:
        arguments = json.loads(text, strict=False)  # models write raw line ends in strings
        if isinstance(arguments, str):  # encoded twice
            arguments = json.loads(arguments, strict=False)
        json.dumps(arguments, ensure_ascii=False).encode()  # raises on half of a surrogate pair
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
