"""Jinja chat templates, chosen and rendered as transformers' `apply_chat_template` does."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import continues_final_message
from pipeline.spec.work import Chat, Message
from pipeline.text import first_line, join_first

DEFAULT = "default"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # three names for a message's reasoning
_PROBE_WORD = "Zebra"  # a word that no template has of its own
_END_OF_PROMPT = "ZebraEndOfPrompt"
_TIME_OF_DAY = re.compile(r"%[-_0^]?[HIMSXTRcfklprsP]")  # strftime's codes for a time of day


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    """Raises the error that a template asks for with `raise_exception`."""
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Returns a value as JSON. It replaces Jinja's own `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
_JINJA.filters["tojson"] = _to_json


def _as_parts(text: str) -> list[dict[str, str]]:
    """Returns a text as a message's content in the form of a list of parts."""
    return [{"type": "text", "text": text}]


def named_templates(stated: str | list[dict[str, str]] | dict[str, str] | None) -> dict[str, str]:
    """Returns each template's source by name, from any form that `chat_template` has in tokenizer_config.json."""
    if isinstance(stated, list):
        stated = {entry.get("name", ""): entry.get("template", "") for entry in stated}
    named = stated if isinstance(stated, dict) else {DEFAULT: stated or ""}
    return {name: source for name, source in named.items() if source}


class ChatTemplate:
    """One Jinja chat template. It is parsed and compiled when first needed."""

    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def variables(self) -> frozenset[str]:
        """Returns the names of the variables that the template mentions."""
        return frozenset(node.name for node in self._tree.find_all(nodes.Name))

    @cached_property
    def strings(self) -> frozenset[str]:
        """Returns the template's string literals, which include the roles that it distinguishes."""
        return frozenset(node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str))

    @property
    def prints_time(self) -> bool:
        """Returns whether the template formats a time of day, and not only a date."""
        return any(map(_TIME_OF_DAY.search, self.strings))

    def render(self, chat: Chat, variables: Mapping[str, Any], now: datetime) -> str:
        """Returns the prompt's text. Raises Refused if the template fails.

        With `continue_final_message` among the variables, the text is cut right after the last message's content.
        """
        if not continues_final_message(variables):
            return self._render_chat(chat, variables, now)

        # The text is cut at a marker after the last message. The space shows whether the template trims a message.
        marked = replace(chat[-1], content=f"{chat[-1].content}{_END_OF_PROMPT} ")
        text = self._render_chat((*chat[:-1], marked), {**variables, "add_generation_prompt": False}, now)
        prompt, marker, rest = text.rpartition(_END_OF_PROMPT)
        if not marker:
            cause = "The chat template does not print the last message"
            raise Refused(Problem(cause, advice="Drop continue_final_message"))
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render_chat(self, chat: Chat, variables: Mapping[str, Any], now: datetime) -> str:
        """Returns the template's whole output for a chat. Raises Refused if the template fails."""
        try:
            return self._run(list(map(self._message_fields, chat)), variables, now)
        except Exception as error:  # a template is a program, and can raise anything
            cause = f"The chat template failed: {first_line(error).rstrip('.')}"
            raise Refused(Problem(cause, [{"prompts.chat": False}], "Change the messages")) from None

    def _run(self, messages: list[dict[str, Any]], variables: Mapping[str, Any], now: datetime) -> str:
        """Returns the template's output, given the functions and default variables that transformers gives it."""
        # transformers' clock has no zone, so %z and %Z print nothing.
        functions = {"raise_exception": _raise_exception, "strftime_now": now.replace(tzinfo=None).strftime}
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        return self._compiled.render({**functions, **defaults, **variables, "messages": messages})

    @cached_property
    def _roles_in_parts(self) -> set[str]:
        """Returns the roles whose content is printed only from a list of parts, as in multimodal models' templates."""
        roles: set[str] = set()
        for role in ("user", "system", "assistant", "tool"):  # the user is first, as the others' chats have a question
            question = _as_parts("a") if "user" in roles else "a"
            prints_string = self._prints_probe_word(role, _PROBE_WORD, question)
            if not prints_string and self._prints_probe_word(role, _as_parts(_PROBE_WORD), question):
                roles.add(role)
        return roles

    def _prints_probe_word(self, role: str, content: Any, question: Any) -> bool:
        """Returns whether a message of this role and content is printed, in a short chat with the user's question."""
        probe = {"role": role, "content": content}
        user_message = {"role": "user", "content": question}
        if role == "user":
            messages = [probe]
        elif role == "system":
            messages = [probe, user_message]
        else:
            messages = [user_message, probe, user_message]

        empty_tokens = {name: "" for name in self.variables if name.endswith("_token")}
        with suppress(Exception):  # a template that fails on this form does not print it
            return _PROBE_WORD in self._run(messages, empty_tokens, datetime.now())
        return False

    def _message_fields(self, message: Message) -> dict[str, Any]:
        """Returns a message as a dict, with its role, content and reasoning in the form that this template reads."""
        fields = message.as_dict()
        if message.role == "developer" and "developer" not in self.strings:
            fields["role"] = "system"
        if fields["role"] in self._roles_in_parts:
            fields["content"] = _as_parts(message.content)
        reasoning = [fields[name] for name in _REASONING_FIELDS if name in fields]
        if reasoning:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        return fields

    @cached_property
    def _compiled(self) -> Template:
        return _JINJA.from_string(self.source)

    @cached_property
    def _tree(self) -> nodes.Template:
        """Returns the template's syntax tree, which is empty if the template has a syntax error."""
        try:
            return _JINJA.parse(self.source)
        except TemplateError:  # rendering reports it, and plain text needs no template
            return nodes.Template([])


def select_template(templates: Mapping[str, ChatTemplate], args: Mapping[str, Any]) -> ChatTemplate:
    """Returns the template that `chat_template` names, or else the one for tools, or else the default.

    Raises Refused if there is no such template. `chat_template` is never taken as a template's source, which would run
    a client's program.
    """
    has_tools = args.get("tools") is not None
    default_name = "tool_use" if has_tools and "tool_use" in templates else DEFAULT
    name = str(args.get("chat_template") or default_name)
    if name not in templates:
        advice = f"Give chat_template one of {join_first([*templates])}"
        raise Refused(Problem(f"There is no chat template named {name[:40]}", advice=advice))
    return templates[name]
