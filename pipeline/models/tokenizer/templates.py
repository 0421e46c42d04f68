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
_REASONING = ("reasoning_content", "thinking", "reasoning")  # clients and templates have three names for it
_MARK = "Zebra"  # a word that no template has of its own
_END_OF_PROMPT = "ZebraEndOfPrompt"
_TIME_OF_DAY = re.compile(r"%[-_0^]?[HIMSXTRcfklprsP]")  # in a format of strftime


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
_JINJA.filters["tojson"] = _to_json


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def named_templates(stated: str | list[dict[str, str]] | dict[str, str] | None) -> dict[str, str]:
    """From any of the forms that `chat_template` has in tokenizer_config.json."""
    if isinstance(stated, list):
        stated = {entry.get("name", ""): entry.get("template", "") for entry in stated}
    named = stated if isinstance(stated, dict) else {DEFAULT: stated or ""}
    return {name: source for name, source in named.items() if source}


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(node.name for node in self._tree.find_all(nodes.Name))

    @cached_property
    def strings(self) -> frozenset[str]:
        """Its literals, among which are the roles that it tells apart."""
        return frozenset(node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str))

    @property
    def prints_time(self) -> bool:
        return any(map(_TIME_OF_DAY.search, self.strings))

    def render(self, chat: Chat, variables: Mapping[str, Any], now: datetime) -> str:
        if not continues_final_message(variables):
            return self._text(chat, variables, now)
        # The space shows whether the template trims a message.
        last = replace(chat[-1], content=f"{chat[-1].content}{_END_OF_PROMPT} ")
        text = self._text((*chat[:-1], last), {**variables, "add_generation_prompt": False}, now)
        prompt, found, rest = text.rpartition(_END_OF_PROMPT)
        if not found:
            raise Refused("The chat template does not print the last message. Drop continue_final_message.")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _text(self, chat: Chat, variables: Mapping[str, Any], now: datetime) -> str:
        try:
            return self._rendered(list(map(self._fields, chat)), variables, now)
        except Exception as error:  # a template is a program, and can raise anything
            cause = f"The chat template failed: {first_line(error).rstrip('.')}"
            raise Refused(Problem(cause, advice="Change the messages, or try prompts.chat=false")) from None

    def _rendered(self, messages: list[dict[str, Any]], variables: Mapping[str, Any], now: datetime) -> str:
        # transformers' clock has no zone, so %z and %Z print nothing.
        helpers = {"raise_exception": _raise, "strftime_now": now.replace(tzinfo=None).strftime}
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        return self._compiled.render({**helpers, **usual, **variables, "messages": messages})

    @cached_property
    def _roles_in_parts(self) -> set[str]:
        """Those whose content it prints only from a list of parts, as multimodal models' templates may."""
        tokens, found = {name: "" for name in self.variables if name.endswith("_token")}, set[str]()

        def prints(role: str, content: Any) -> bool:
            question = {"role": "user", "content": _as_parts("a") if "user" in found else "a"}
            tried = {"role": role, "content": content}
            messages = {"user": [tried], "system": [tried, question]}.get(role, [question, tried, question])
            with suppress(Exception):
                return _MARK in self._rendered(messages, tokens, datetime.now())
            return False

        for role in ("user", "system", "assistant", "tool"):
            if not prints(role, _MARK) and prints(role, _as_parts(_MARK)):
                found.add(role)
        return found

    def _fields(self, message: Message) -> dict[str, Any]:
        fields = message.as_dict()
        if message.role == "developer" and "developer" not in self.strings:
            fields["role"] = "system"
        if fields["role"] in self._roles_in_parts:
            fields["content"] = _as_parts(message.content)
        if thoughts := [fields[name] for name in _REASONING if name in fields]:
            fields = {"thinking": thoughts[0], **fields, "reasoning_content": thoughts[0]}
        return fields

    @cached_property
    def _compiled(self) -> Template:
        return _JINJA.from_string(self.source)

    @cached_property
    def _tree(self) -> nodes.Template:
        try:
            return _JINJA.parse(self.source)
        except TemplateError:  # rendering reports it, and plain text needs no template
            return nodes.Template([])


def choose(templates: Mapping[str, ChatTemplate], args: Mapping[str, Any]) -> ChatTemplate:
    """`chat_template` may name one. It is never taken as a template's text, which would run a client's program."""
    with_tools = args.get("tools") is not None and "tool_use" in templates
    name = str(args.get("chat_template") or ("tool_use" if with_tools else DEFAULT))
    if name not in templates:
        raise Refused(
            f"There is no chat template named {name[:40]}. Give chat_template one of {join_first([*templates])}."
        )
    return templates[name]
