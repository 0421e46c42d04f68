"""From text to token ids that fit, or to a refusal that says which prompt does not."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from pipeline.config.schema import PromptSettings
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.limits import PromptBudget
from pipeline.requests.messages import misplaced_argument
from pipeline.requests.template_checks import CONTENT_ARGUMENTS, Delivery
from pipeline.spec.work import Chat, Message, Prompt, PromptInput, PromptRow, TemplateArgs
from pipeline.text import first_line, pluralize

PromptContent = PromptInput | list[int]

MAX_PROMPT_CHARS = 8_000_000
_CHARS_PER_TOKEN = 4  # for synthetic ids
_PIECE = 2**15  # characters. A tokenizer takes some hundred bytes for each that it is given at once
_TOKENS_PER_CUT = 32  # far more than cutting a text in two can add


def tokens_over(limit: int, text: str, tokenizer: Tokenizer) -> int | None:
    """A count above the limit that a long text is sure to exceed, from as little of it as shows that."""
    least = 0
    for start in range(0, len(text) - _PIECE, _PIECE):
        least += len(tokenizer.encode(text[start : start + _PIECE], framed=False)) - _TOKENS_PER_CUT
        if least > limit:
            return least
    return None


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer | None
    vocab_size: int
    chat: bool
    settings: PromptSettings

    def encode(self, content: PromptContent, budget: PromptBudget) -> Prompt:
        """A refusal is still to be given its subject, which is the prompt's name."""
        if isinstance(content, list):
            budget.check(len(content))
            self.check_ids(content)
            return Prompt("", tuple(content))
        row = PromptRow.of(content)
        text = row.prompt if isinstance(row.prompt, str) else "".join(message.content for message in row.prompt)
        size = _checked_size(row, text)
        if self.tokenizer is None:
            length = min(budget.tokens, -(-len(text) // _CHARS_PER_TOKEN))
            synthetic = np.random.default_rng(zlib.crc32(text.encode())).integers(self.vocab_size, size=length)
            ids = whole = synthetic.tolist()
        else:
            given, args = self._completed(self.tokenizer, row)
            may_be_oversized = size > _PIECE and self.settings.overflow == "error"
            if not isinstance(given, str):
                if may_be_oversized:
                    budget.check(len(given), unit="messages")
                with _formatting():
                    given = self._delivery.arranged(given, args)
            if may_be_oversized:
                self._refuse_oversized(self.tokenizer, given, args, budget)
            ids = whole = _ids(self.tokenizer, given, args)
            if len(whole) > budget.tokens:
                if self.settings.overflow == "error":
                    budget.check(len(whole))
                ids = self._cut(self.tokenizer, given, args, whole, budget.tokens)
            self.check_ids(ids)
        dropped = len(whole) - len(ids)
        return Prompt(row.prompt, tuple(ids), dropped, self.chat, row.system, row.chat_template_kwargs or None)

    @cached_property
    def _delivery(self) -> Delivery:
        assert self.tokenizer, "a chat needs one"
        return Delivery(self.tokenizer)

    def check_ids(self, ids: Sequence[int]) -> None:
        if not ids:
            raise Refused("is empty: it has no tokens. Give it some text.")
        if (worst := max(ids)) >= self.vocab_size or (worst := min(ids)) < 0:
            name = self.tokenizer.token(worst) if self.tokenizer and 0 <= worst < 2**31 else ""
            if name in ("", "None"):
                raise Refused(f"has the token id {worst}, but the model's ids run from 0 to {self.vocab_size - 1}.")
            raise Refused(
                f"has the token {name} (id {worst:,}), but the model's embedding has only {self.vocab_size:,} "
                "rows. Give the tokenizer that the model was trained with as model.tokenizer."
            )

    def _completed(self, tokenizer: Tokenizer, row: PromptRow) -> tuple[str | Chat, TemplateArgs]:
        """Plain text, or the whole conversation and its template's arguments."""
        if not self.chat:
            cause = "prompts.chat=false" if tokenizer.has_chat else "the tokenizer has no chat template"
            if not isinstance(row.prompt, str):
                raise Refused(f"is a list of chat messages, but {cause}. Give it as plain text.")
            if row.system:
                raise Refused(f"has a system message, but {cause}. Put that text in the prompt, or remove it.")
            for argument in CONTENT_ARGUMENTS:
                if row.chat_template_kwargs.get(argument):
                    raise Refused(f"has {argument}, but {cause}. Put them in the prompt, or remove them.")
            return row.prompt, {}
        if name := misplaced_argument(row.chat_template_kwargs):
            raise Refused(f"has {name} in chat_template_kwargs, which is no variable of a template. Drop it.")
        chat = (Message("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
        if (system := row.system or self.settings.system) and not any(message.is_system for message in chat):
            chat = (Message("system", system), *chat)
        return chat, (self.settings.template_args or {}) | row.chat_template_kwargs

    def _refuse_oversized(
        self, tokenizer: Tokenizer, given: str | Chat, args: TemplateArgs, budget: PromptBudget
    ) -> None:
        """Tokenizing megabytes takes a gigabyte, and would hold up a server's other clients."""
        if not isinstance(given, str):
            with _formatting():
                given = tokenizer.chat_text(given, args)
        if least := tokens_over(budget.countable, given, tokenizer):
            budget.check(least, at_least=True)

    def _cut(
        self, tokenizer: Tokenizer, content: str | Chat, args: TemplateArgs, ids: list[int], room: int
    ) -> list[int]:
        """Only the user's content is cut, never BOS or the template around it."""
        too_small = Refused(
            f"cannot be cut to {pluralize(room, 'token')}: that leaves none of its text. Raise the limit."
        )
        if isinstance(content, str):
            bare = tokenizer.encode(content, framed=False)
            frame = len(ids) - len(bare)
            before = next(n for n in range(frame + 1) if ids[n : n + len(bare)] == bare)
            if room <= frame:
                raise too_small
            return ids[:before] + self._kept(bare, room - frame) + ids[before + len(bare) :]

        chat = list(content)
        bodies = [tokenizer.encode(message.content, framed=False) for message in chat]
        # Text can tokenize differently once it is cut, so this may take a second round.
        while (excess := len(ids) - room) > 0:
            longest = max(range(len(chat)), key=lambda index: len(bodies[index]))
            length = len(bodies[longest])
            if length <= 1:
                raise too_small
            bodies[longest] = self._kept(bodies[longest], max(length - excess, length // 2))
            kept = tokenizer.decode(bodies[longest], skip_special=False)  # it may quote a control token
            chat[longest] = replace(chat[longest], content=kept.strip("\ufffd"))
            ids = _ids(tokenizer, tuple(chat), args)
        return ids

    def _kept(self, ids: list[int], length: int) -> list[int]:
        return ids[:length] if self.settings.overflow == "keep_start" else ids[-length:]


def _checked_size(row: PromptRow, text: str) -> int:
    """In bytes, with every field that a template might print."""
    if len(text) > MAX_PROMPT_CHARS:
        raise Refused(f"has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}. Shorten it.")
    if not text:
        raise Refused("is empty. Give it some text.")
    try:
        return len(msgspec.json.encode(row))
    except UnicodeEncodeError:
        raise Refused("holds half of a surrogate pair, which is no character. Remove it.") from None
    except (TypeError, RecursionError) as error:
        raise Refused(f"holds what JSON cannot: {first_line(error)}. Give plain values.") from None


def _ids(tokenizer: Tokenizer, content: str | Chat, args: TemplateArgs) -> list[int]:
    if isinstance(content, str):
        return tokenizer.encode(content)
    with _formatting():
        return tokenizer.encode_chat(content, args)


@contextmanager
def _formatting() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Refused(f"cannot be formatted. {refusal.problems[0]}") from None
