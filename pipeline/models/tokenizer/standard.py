"""A tokenizer.json with Jinja chat templates, used without the seconds it takes to import transformers."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import tokenizers

from pipeline.models.tokenizer import NO_ARGS, Tokenizer
from pipeline.models.tokenizer.templates import DEFAULT, ChatTemplate, choose, named_templates
from pipeline.spec.work import Chat, TemplateArgs


class StandardTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        # Training scripts leave these in the file, where they would cut prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        sources = named_templates(self.config.get("chat_template"))
        self.templates = {name: ChatTemplate(source) for name, source in sources.items()}
        self.has_chat = DEFAULT in self.templates

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        # Only the batch methods release the interpreter's lock, without which a long text stops a whole server.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def chat_text(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> str:
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        return choose(self.templates, args).render(chat, {**named, **args}, self.now or datetime.now())

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        return self.encode(self.chat_text(chat, args), framed=False)  # the template writes its own BOS

    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special)[0])

    def token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}
