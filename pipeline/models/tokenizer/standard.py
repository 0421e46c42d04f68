"""A tokenizer.json with Jinja chat templates, used without the seconds it takes to import transformers."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property

import tokenizers

from pipeline.errors import Refused
from pipeline.models.tokenizer import NO_ARGS, Tokenizer
from pipeline.models.tokenizer.control import ControlTokens, EscapedEncoder, is_control
from pipeline.models.tokenizer.templates import DEFAULT, ChatTemplate, named_templates, select_template
from pipeline.spec.work import Chat, TemplateArgs

# Up to this many tokens are decoded without releasing the GIL, which would cost more than the decoding.
_MAX_TOKENS_UNDER_GIL = 256


class StandardTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, with Jinja chat templates."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        # Training scripts leave these in the file, where they would silently truncate or pad prompts.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        sources = named_templates(self.config.get("chat_template"))
        self.templates = {name: ChatTemplate(source) for name, source in sources.items()}
        self.has_chat = DEFAULT in self.templates

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch methods release the GIL, without which a long text stalls a whole server.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        return self._controls.unescape(self._escaped_text(chat, args))

    def template_reads(self, name: str, args: TemplateArgs) -> bool:
        return bool(self.templates) and name in select_template(self.templates, args).variables

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        text = self._escaped_text(chat, args)
        if self._controls.escaped_in(text):
            return self._escaped_encoder.encode(text)
        return self.encode(text, add_special_tokens=False)  # the template writes its own BOS

    def _escaped_text(self, chat: Chat, args: TemplateArgs) -> str:
        """Returns the rendered chat, with a placeholder for each control token that a message or a tool spells."""
        template = select_template(self.templates, args)
        controls = self._controls
        named_tokens = {name: token for name, token in self.config.items() if name.endswith("_token")}
        try:
            variables = {**named_tokens, **controls.escape_args(args)}
            return template.render(controls.escape_chat(chat), variables, self.now or datetime.now())
        except RecursionError:
            raise Refused("A tool or a tool call is nested too deeply. Flatten it.") from None
        except Refused as refusal:  # the template's error may quote a message, placeholders and all
            problems = [problem._replace(cause=controls.unescape(problem.cause)) for problem in refusal.details]
            raise Refused(*problems) from None

    @cached_property
    def _controls(self) -> ControlTokens:
        """Returns the added tokens that structure a chat, which a message must not be able to spell."""
        source = "".join(template.source for template in self.templates.values())
        added = self._backend.get_added_tokens_decoder().values()
        if self.config.get("split_special_tokens"):  # special tokens are then always encoded as plain text
            added = [token for token in added if not token.special]
        return ControlTokens(token.content for token in added if is_control(token.content, token.special, source))

    @cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._backend, self._controls)

    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str:
        if len(token_ids) <= _MAX_TOKENS_UNDER_GIL:
            return str(self._backend.decode(token_ids, skip_special))
        return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special)[0])

    def token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}
