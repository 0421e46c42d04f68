"""From text to token ids that fit, or to a refusal that says which prompt does not."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.schema import Overflow
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.requests.limits import PromptBudget
from pipeline.spec.work import Chat, Message, Prompt
from pipeline.text import count

Content = str | Chat | list[int]

MAX_PROMPT_CHARS = 8_000_000
_CHARS_PER_TOKEN = 4  # for synthetic ids


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None
    vocab_size: int
    chat: bool
    overflow: Overflow

    def encode(self, content: Content, budget: PromptBudget) -> Prompt:
        """A refusal is still to be given its subject, which is the prompt's name."""
        if isinstance(content, list):
            budget.check(len(content))
            self.check_ids(content)
            return Prompt("", tuple(content))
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
            length = min(budget.tokens, -(-len(text) // _CHARS_PER_TOKEN))
            synthetic = np.random.default_rng(zlib.crc32(raw)).integers(self.vocab_size, size=length)
            return Prompt(content, tuple(synthetic.tolist()))

        ids = whole = self._ids(self.tokenizer, content)
        if len(whole) > budget.tokens:
            if self.overflow == "error":
                budget.check(len(whole))
            ids = self._cut(self.tokenizer, content, whole, budget.tokens)
        self.check_ids(ids)
        return Prompt(content, tuple(ids), dropped_tokens=len(whole) - len(ids))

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
