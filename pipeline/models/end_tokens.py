"""The tokens that end an answer: those that a model's configs name, and the one that closes a turn of its chat."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Message
from pipeline.text import common_prefix_len

_QUESTION = Message("user", "a")
_MARKER = re.compile(r"<\|.+\|>")  # fine-tunes often add such a token without flagging it as special


def end_tokens(configs: Sequence[Mapping[str, Any]], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns the sorted ids that end an answer: those of the configs, the tokenizer and the chat template.

    `configs` are config.json and generation_config.json.
    """
    end_ids: set[int] = set()
    for config in configs:
        stated = Fields(config, "the model's config").get("eos_token_id", int | list[int], [])
        ids = stated if isinstance(stated, list) else [stated]
        end_ids.update(token for token in ids if token >= 0)

    if tokenizer:
        end_ids.update(tokenizer.end_token_ids)
        tokenizer_eos_id = tokenizer.special_ids().get(tokenizer.config.get("eos_token", ""))
        # It stands in for the default that transformers has when no config names an end token.
        if tokenizer_eos_id is not None and not any("eos_token_id" in config for config in configs):
            end_ids.add(tokenizer_eos_id)
    return with_end_of_turn(end_ids, tokenizer)


def with_end_of_turn(end_ids: Collection[int], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns the ids, sorted, plus the token that closes an assistant's turn if none of them does."""
    all_ids = set(end_ids)
    if tokenizer and tokenizer.has_chat:
        # Some templates close only the last answer with the end token, and some only an earlier one.
        candidates = [_closing_token(tokenizer, all_ids, later) for later in ((), (_QUESTION,))]
        closing = [token for token in candidates if token is not None]
        if all_ids.isdisjoint(closing):
            all_ids.update(closing[:1])
    return tuple(sorted(all_ids))


def _closing_token(tokenizer: Tokenizer, end_ids: Collection[int], later: Sequence[Message]) -> int | None:
    """Returns the first control token after an answer's text, in a chat that goes on with `later`.

    Returns None if there is no such token, or if the template refuses the chat or prints no answers.
    """

    def encode_with_answer(answer: str) -> list[int]:
        chat = (_QUESTION, Message("assistant", answer), *later)
        return tokenizer.encode_chat(chat, {"add_generation_prompt": bool(later)})

    try:
        # Two chats that differ only in the answer share the tokens that come after it.
        one = encode_with_answer("b")
        other = encode_with_answer("c")
    except Refused:
        return None
    if one == other:  # the template prints no answers
        return None
    suffix_len = common_prefix_len(one[::-1], other[::-1])
    for token in one[len(one) - suffix_len :]:
        if token in end_ids or token in tokenizer.hidden_ids or _MARKER.fullmatch(tokenizer.token(token)):
            return token
    return None
