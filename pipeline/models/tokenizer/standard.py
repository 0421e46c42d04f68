"""A tokenizer.json with a Jinja chat template, used without the seconds it takes to import transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import msgspec
import tokenizers
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Chat
from pipeline.text import first_line


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class StandardTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        # Training scripts leave these in the file, where they would cut prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        self.has_chat = bool(self.config.get("chat_template"))
        self.prints_date = "strftime_now" in str(self.config.get("chat_template"))

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=framed).ids
        return ids

    def encode_chat(self, chat: Chat) -> list[int]:
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        try:
            text = self._template.render(
                messages=msgspec.to_builtins(list(chat)),
                add_generation_prompt=True,
                tools=None,
                documents=None,
                strftime_now=(self.now or datetime.now()).strftime,
                **named,
            )
        except Exception as error:  # a template is a program, and can raise anything
            fix = "Change the messages, or try prompts.chat=false"
            raise Refused(f"The chat template failed: {first_line(error).rstrip('.')}. {fix}.") from None
        return self.encode(text, framed=False)  # the template writes its own BOS

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=True))

    def token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

    @cached_property
    def _template(self) -> Template:
        """In the environment that template authors know from transformers."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
        )
        environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
        helpers: dict[str, Any] = {"raise_exception": _raise}
        return environment.from_string(self.config["chat_template"], globals=helpers)
