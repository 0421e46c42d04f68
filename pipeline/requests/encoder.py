"""From text to token ids that fit, or to a refusal that says which prompt does not."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.schema import Overflow, PromptSettings
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.limits import Room
from pipeline.spec.work import Chat, Message, Prompt
from pipeline.text import count

MAX_PROMPT_CHARS = 8_000_000
_NAMED = 3  # problems shown one by one; the rest are counted
_CHARS_PER_TOKEN = 4  # for synthetic ids


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None
    vocab_size: int
    chat: bool
    overflow: Overflow

    @staticmethod
    def of(settings: PromptSettings, tokenizer: Tokenizer | None, vocab_size: int) -> "Encoder":
        if settings.chat is True and tokenizer and not tokenizer.has_chat:
            raise Refused("prompts.chat=true, but the tokenizer has no chat template. Try prompts.chat=false.")
        chat = tokenizer is not None and tokenizer.has_chat and settings.chat is not False
        return Encoder(tokenizer, vocab_size, chat, settings.overflow)

    def encode_all(self, contents: Sequence[str | Chat], room: Room) -> tuple[Prompt, ...]:
        prompts, problems, unnamed = [], list[str](), 0
        for number, content in enumerate(contents, 1):
            try:
                prompts.append(self.encode(content, room))
            except Refused as refusal:
                if len(problems) < _NAMED:
                    problems.append(f"Prompt {number:,} of {len(contents):,} {refusal.problems[0]}")
                else:
                    unnamed += 1
        if problems:
            raise Refused(*problems, *([f"{count(unnamed, 'more prompt')} cannot be run either."] if unnamed else []))
        return tuple(prompts)

    def encode(self, content: str | Chat, room: Room) -> Prompt:
        """A refusal is the rest of a sentence that begins with the prompt's name."""
        text = content if isinstance(content, str) else "".join(message.content for message in content)
        if len(text) > MAX_PROMPT_CHARS:
            raise Refused(f"has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}. Shorten it.")
        if not text:
            raise Refused("is empty. Give it some text.")
        try:
            raw = text.encode()
        except UnicodeEncodeError:
            raise Refused("holds half of a surrogate pair, which is no character. Remove it.") from None
        if self.tokenizer is None:
            length = min(room.tokens, -(-len(text) // _CHARS_PER_TOKEN))
            synthetic = np.random.default_rng(zlib.crc32(raw)).integers(self.vocab_size, size=length)
            return Prompt(content, tuple(synthetic.tolist()))

        ids = whole = self._ids(self.tokenizer, content)
        if len(whole) > room.tokens:
            if self.overflow == "error":
                raise Refused(room.explain(len(whole)))
            ids = self._cut(self.tokenizer, content, whole, room.tokens)
        self.check_ids(ids)
        return Prompt(content, tuple(ids), dropped_tokens=len(whole) - len(ids))

    def check_ids(self, ids: Sequence[int]) -> None:
        if not ids:
            raise Refused("has no tokens. Give it some text.")
        if (worst := max(ids)) >= self.vocab_size or (worst := min(ids)) < 0:
            name = self.tokenizer.token(worst) if self.tokenizer and 0 <= worst < 2**31 else "unknown"
            raise Refused(
                f"has the token {name} (id {worst:,}), but the model's embedding has only {self.vocab_size:,} "
                "rows. Give the tokenizer that the model was trained with as model.tokenizer."
            )

    def _ids(self, tokenizer: Tokenizer, content: str | Chat) -> list[int]:
        if not self.chat:
            if isinstance(content, str):
                return tokenizer.encode(content)
            cause = "prompts.chat=false" if tokenizer.has_chat else "the tokenizer has no chat template"
            raise Refused(f"is a list of chat messages, but {cause}. Give it as plain text.")
        try:
            return tokenizer.encode_chat(_as_chat(content))
        except Refused as refusal:
            raise Refused(f"cannot be formatted. {refusal.problems[0]}") from None

    def _cut(self, tokenizer: Tokenizer, content: str | Chat, ids: list[int], room: int) -> list[int]:
        """Only the user's content is cut, never BOS or the template around it."""
        too_small = Refused(f"cannot be cut to {count(room, 'token')}: that leaves none of its text. Raise the limit.")
        if isinstance(content, str) and not self.chat:
            bare = tokenizer.encode(content, framed=False)
            frame = len(ids) - len(bare)
            before = next(n for n in range(frame + 1) if ids[n : n + len(bare)] == bare)
            if room <= frame:
                raise too_small
            return ids[:before] + self._kept(bare, room - frame) + ids[before + len(bare) :]

        chat = list(_as_chat(content))
        bodies = [tokenizer.encode(message.content, framed=False) for message in chat]
        # Text can tokenize differently once it is cut, so this may take a second round.
        while (excess := len(ids) - room) > 0:
            longest = max(range(len(chat)), key=lambda index: len(bodies[index]))
            length = len(bodies[longest])
            if length <= 1:
                raise too_small
            bodies[longest] = self._kept(bodies[longest], max(length - excess, length // 2))
            chat[longest] = Message(chat[longest].role, tokenizer.decode(bodies[longest]).strip("\ufffd"))
            ids = self._ids(tokenizer, tuple(chat))
        return ids

    def _kept(self, ids: list[int], length: int) -> list[int]:
        return ids[:length] if self.overflow == "keep_start" else ids[-length:]


def _as_chat(content: str | Chat) -> Chat:
    return (Message("user", content),) if isinstance(content, str) else content


def turn_end_warning(tokenizer: Tokenizer, end_token_ids: Sequence[int], stops: Sequence[str]) -> str | None:
    """A model whose turns end with a token that is not an end token will talk past its answer."""
    question, answer = Message("user", "a"), Message("assistant", "b")
    try:
        opening = tokenizer.encode_chat((question,))
        after = tokenizer.encode_chat((question, answer, question))[len(opening) :]
    except Refused:
        return None
    special = {token_id: name for name, token_id in tokenizer.special_ids().items()}
    closing = next((token for token in after if token in special or token in end_token_ids), None)
    if closing is None or closing in end_token_ids or special[closing] in stops:
        return None
    return (
        f"Warning: the chat template ends a turn with {special[closing]}, which is not one of the model's end "
        f"tokens, so answers may run on. Try 'generation.stop={special[closing]}'."
    )
