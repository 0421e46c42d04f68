"""Tokenizes a text for `POST /tokenize`.

A process is started for each large text, and imports this module. So it imports none of the server.
"""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from pipeline.models import tokenizer

_LOWEST_PRIORITY = 19


def tokenize_text(model_tokenizer: tokenizer.Tokenizer, text: str, add_special_tokens: bool) -> dict[str, Any]:
    """Returns the body of a /tokenize response."""
    token_ids = model_tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return {"tokens": token_ids, "count": len(token_ids)}


def tokenize_in_child(arguments: tuple[Mapping[str, bytes], str, bool], _: object) -> bytes:
    """Returns the encoded body of a /tokenize response. This is the child process's entry point."""
    os.nice(_LOWEST_PRIORITY)  # so that it takes no CPU time from the ranks
    tokenizer_files, text, add_special_tokens = arguments
    return msgspec.json.encode(tokenize_text(tokenizer.from_files(tokenizer_files), text, add_special_tokens))
