"""Encodes a prompt as token ids that fit the limits.

Refusals here have no subject. The caller adds the prompt's name, as in "Prompt 3 of 5".
"""

import math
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
from pipeline.models.tokenizer import Tokenizer, continues_final_message
from pipeline.requests.limits import PromptBudget
from pipeline.requests.messages import find_reserved_argument
from pipeline.requests.template_checks import CONTENT_ARGUMENTS, ChatChecker
from pipeline.spec.work import Chat, Message, Prompt, PromptInput, PromptRow, TemplateArgs
from pipeline.text import first_line, pluralize

PromptContent = PromptInput | list[int]  # a prompt as the user gave it, or its token ids

MAX_PROMPT_CHARS = 8_000_000
_CHARS_PER_SYNTHETIC_TOKEN = 4  # without a tokenizer, a text gets one random token for this many characters
_CHUNK_CHARS = 2**15  # a tokenizer needs some hundred bytes for each character that it is given at once
_TOKEN_MARGIN_PER_CHUNK = 32  # far more tokens than splitting a text in two can add
_MAX_TOKEN_ID = 2**31 - 1  # the largest id that a tokenizer can be asked to look up


def token_lower_bound_over(limit: int, text: str, tokenizer: Tokenizer) -> int | None:
    """Returns a lower bound on the text's token count that exceeds `limit`, or None if no such bound is found.

    The text is tokenized in chunks, and only until the bound passes the limit.
    """
    lower_bound = 0
    for start in range(0, len(text) - _CHUNK_CHARS, _CHUNK_CHARS):
        chunk = text[start : start + _CHUNK_CHARS]
        lower_bound += len(tokenizer.encode(chunk, add_special_tokens=False)) - _TOKEN_MARGIN_PER_CHUNK
        if lower_bound > limit:
            return lower_bound
    return None


@dataclass(frozen=True)
class PromptEncoder:
    """Applies the chat template to prompts, tokenizes them, and refuses or truncates those that are too long."""

    tokenizer: Tokenizer | None
    vocab_size: int
    uses_chat: bool  # whether the chat template is applied
    settings: PromptSettings

    def encode(self, content: PromptContent, budget: PromptBudget) -> Prompt:
        """Returns the encoded prompt. Raises Refused if it is invalid, or too long under `prompts.overflow=error`.

        A list of token ids is never truncated, so one that is too long is always refused.
        """
        if isinstance(content, list):
            budget.check(len(content))
            self.check_ids(content)
            return Prompt("", tuple(content))

        row = PromptRow.of(content)
        text = row.prompt if isinstance(row.prompt, str) else "".join(message.content for message in row.prompt)
        _check_text_length(text)
        num_bytes = _json_size(row)
        if self.tokenizer is None:
            ids = self._synthetic_ids(text, budget)
            num_dropped = 0
        else:
            ids, num_dropped = self._tokenize_row(self.tokenizer, row, budget, is_large=num_bytes > _CHUNK_CHARS)
            self.check_ids(ids)
        return Prompt(
            content=row.prompt,
            token_ids=tuple(ids),
            dropped_tokens=num_dropped,
            templated=self.uses_chat,
            continues_message=self.uses_chat and continues_final_message(self._template_args(row)),
            system=row.system,
            template_args=row.chat_template_kwargs or None,
        )

    def check_ids(self, ids: Sequence[int]) -> None:
        """Raises Refused if there are no token ids, or if an id is outside the model's vocabulary."""
        if not ids:
            raise Refused("is empty: it has no tokens. Give it some text.")
        lowest = min(ids)
        highest = max(ids)
        if lowest >= 0 and highest < self.vocab_size:
            return

        bad_id = highest if highest >= self.vocab_size else lowest
        token = ""
        if self.tokenizer and 0 <= bad_id <= _MAX_TOKEN_ID:
            token = self.tokenizer.token(bad_id)
        if token in ("", "None"):  # the tokenizer does not have the id either
            raise Refused(f"has the token id {bad_id}, but the model's ids run from 0 to {self.vocab_size - 1}.")
        raise Refused(
            f"has the token {token} (id {bad_id:,}), but the model's embedding has only {self.vocab_size:,} "
            "rows. Give the tokenizer that the model was trained with as model.tokenizer."
        )

    @cached_property
    def _chat_checker(self) -> ChatChecker:
        assert self.tokenizer, "a chat needs a tokenizer"
        return ChatChecker(self.tokenizer)

    def _synthetic_ids(self, text: str, budget: PromptBudget) -> list[int]:
        """Returns random token ids, seeded by the text and cut to the budget, for a model that has no tokenizer."""
        length = min(budget.tokens, math.ceil(len(text) / _CHARS_PER_SYNTHETIC_TOKEN))
        generator = np.random.default_rng(zlib.crc32(text.encode()))
        ids: list[int] = generator.integers(self.vocab_size, size=length).tolist()
        return ids

    def _tokenize_row(
        self, tokenizer: Tokenizer, row: PromptRow, budget: PromptBudget, *, is_large: bool
    ) -> tuple[list[int], int]:
        """Returns the row's token ids within the budget, and the number of tokens that truncation dropped.

        Raises Refused if the row cannot be formatted, or is too long and may not or cannot be truncated.
        """
        refuses_overflow = self.settings.overflow == "error"
        # Tokenizing megabytes takes a gigabyte and would hold up a server's other clients, so cheap checks go first.
        check_early = is_large and refuses_overflow

        content: str | Chat
        template_args: TemplateArgs = {}
        if self.uses_chat:
            content, template_args = self._chat_and_args(row)
            if check_early:
                budget.check(len(content), unit="messages")
            with _as_formatting_error():
                content = self._chat_checker.arrange(content, template_args)
        else:
            content = _plain_text(tokenizer, row)
        if check_early:
            _check_lower_bound(tokenizer, content, template_args, budget)

        ids = _tokenize(tokenizer, content, template_args)
        if len(ids) <= budget.tokens:
            return ids, 0
        if refuses_overflow:
            budget.check(len(ids))

        if isinstance(content, str):
            truncated = self._truncate_text(tokenizer, content, ids, budget.tokens)
        else:
            truncated = self._truncate_chat(tokenizer, content, template_args, ids, budget.tokens)
        return truncated, len(ids) - len(truncated)

    def _chat_and_args(self, row: PromptRow) -> tuple[Chat, TemplateArgs]:
        """Returns the row's conversation and template arguments, with the defaults from the `prompts` settings.

        Raises Refused if the row's arguments have an option of apply_chat_template.
        """
        reserved = find_reserved_argument(row.chat_template_kwargs)
        if reserved:
            raise Refused(f"has {reserved} in chat_template_kwargs, which is not a template's variable. Drop it.")

        chat = (Message("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
        system = row.system or self.settings.system
        if system and not any(message.is_system for message in chat):
            chat = (Message("system", system), *chat)
        return chat, self._template_args(row)

    def _template_args(self, row: PromptRow) -> TemplateArgs:
        """Returns `prompts.template_args`, overridden by the row's own."""
        return (self.settings.template_args or {}) | row.chat_template_kwargs

    def _truncate_text(self, tokenizer: Tokenizer, text: str, ids: list[int], max_tokens: int) -> list[int]:
        """Returns `ids` with the text's tokens cut to fit. The special tokens around the text, such as BOS, stay.

        Raises Refused if the special tokens leave no room for any text.
        """
        text_ids = tokenizer.encode(text, add_special_tokens=False)
        num_special = len(ids) - len(text_ids)
        start = next(index for index in range(num_special + 1) if ids[index : index + len(text_ids)] == text_ids)
        if max_tokens <= num_special:
            raise _cannot_truncate(max_tokens)
        return ids[:start] + self._truncate_ids(text_ids, max_tokens - num_special) + ids[start + len(text_ids) :]

    def _truncate_chat(
        self, tokenizer: Tokenizer, chat: Chat, template_args: TemplateArgs, ids: list[int], max_tokens: int
    ) -> list[int]:
        """Returns the chat's ids with its longest messages cut until it fits. The template's own text is never cut.

        Raises Refused if the chat is still too long with one token in each message.
        """
        messages = list(chat)
        message_ids = [tokenizer.encode(message.content, add_special_tokens=False) for message in messages]
        # Text can tokenize differently once it is cut, so even one message may take a second round.
        while len(ids) > max_tokens:
            longest = max(range(len(messages)), key=lambda index: len(message_ids[index]))
            length = len(message_ids[longest])
            if length <= 1:
                raise _cannot_truncate(max_tokens)

            excess = len(ids) - max_tokens
            message_ids[longest] = self._truncate_ids(message_ids[longest], max(length - excess, length // 2))
            text = tokenizer.decode(message_ids[longest], skip_special=False)  # it may quote a control token
            text = text.strip("\ufffd")  # the cut may split a character
            messages[longest] = replace(messages[longest], content=text)
            ids = _tokenize(tokenizer, tuple(messages), template_args)
        return ids

    def _truncate_ids(self, ids: list[int], length: int) -> list[int]:
        """Returns the first or the last `length` ids, as `prompts.overflow` says."""
        return ids[:length] if self.settings.overflow == "keep_start" else ids[-length:]


def _cannot_truncate(max_tokens: int) -> Refused:
    """Returns the refusal for a prompt of which no text would be left within `max_tokens`."""
    return Refused(f"cannot be cut to {pluralize(max_tokens, 'token')}: that leaves none of its text. Raise the limit.")


def _check_text_length(text: str) -> None:
    """Raises Refused if the text is empty or has too many characters."""
    if len(text) > MAX_PROMPT_CHARS:
        raise Refused(f"has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}. Shorten it.")
    if not text:
        raise Refused("is empty. Give it some text.")


def _json_size(row: PromptRow) -> int:
    """Returns the size of the row as JSON, in bytes, which counts every field that a template might print.

    Raises Refused if the row cannot be written as JSON.
    """
    try:
        return len(msgspec.json.encode(row))
    except UnicodeEncodeError:
        raise Refused("holds half of a surrogate pair, which is not a character. Remove it.") from None
    except (TypeError, RecursionError) as error:
        raise Refused(f"holds a value that is not JSON: {first_line(error)}. Give plain values.") from None


def _plain_text(tokenizer: Tokenizer, row: PromptRow) -> str:
    """Returns the text of a row that gets no chat template. Raises Refused if any part of the row needs a template."""
    reason = "prompts.chat=false" if tokenizer.has_chat else "the tokenizer has no chat template"
    if not isinstance(row.prompt, str):
        raise Refused(f"is a list of chat messages, but {reason}. Give it as plain text.")
    if row.system:
        raise Refused(f"has a system message, but {reason}. Put that text in the prompt, or remove it.")
    for argument in CONTENT_ARGUMENTS:
        if row.chat_template_kwargs.get(argument):
            raise Refused(f"has {argument}, but {reason}. Put them in the prompt, or remove them.")
    return row.prompt


def _check_lower_bound(
    tokenizer: Tokenizer, content: str | Chat, template_args: TemplateArgs, budget: PromptBudget
) -> None:
    """Raises Refused if tokenizing only the start of the prompt shows that it cannot fit."""
    if not isinstance(content, str):
        with _as_formatting_error():
            content = tokenizer.chat_text(content, template_args)
    lower_bound = token_lower_bound_over(budget.max_tokens_to_count, content, tokenizer)
    if lower_bound:
        budget.check(lower_bound, is_lower_bound=True)


def _tokenize(tokenizer: Tokenizer, content: str | Chat, template_args: TemplateArgs) -> list[int]:
    """Returns the token ids of a text, or of a chat with its template applied."""
    if isinstance(content, str):
        return tokenizer.encode(content)
    with _as_formatting_error():
        return tokenizer.encode_chat(content, template_args)


@contextmanager
def _as_formatting_error() -> Iterator[None]:
    """Turns a chat template's refusal in the block into a refusal that can follow the prompt's name."""
    try:
        yield
    except Refused as refusal:
        problem = refusal.details[0]
        raise Refused(problem._replace(cause=f"cannot be formatted. {problem.cause}")) from None
