"""The perplexity of a text of any length, scored a window at a time."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import Failed
from pipeline.evaluation.reference import ScoringWindow
from pipeline.launch.ranks import Ranks
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.base import Array
from pipeline.spec.evaluation import PerplexityPlan
from pipeline.spec.work import ScoreRequest
from pipeline.store.digests import digest_of
from pipeline.text import decode_text_file

# In characters. A tokenizer takes some hundred bytes for each that it is given at once.
_PIECE = 2**16
_CONTEXT = 256
_LARGEST_EXPONENT = 709  # that a float can take


def sliding_windows(length: int, window: int, stride: int) -> Iterator[ScoringWindow]:
    """No token is scored twice, and the first of a window never is."""
    scored = 0
    for begin in range(0, length - 1, stride):
        end = min(begin + window, length)
        yield ScoringWindow(begin, max(scored, begin + 1), end)
        if (scored := end) == length:
            return


@dataclass(frozen=True)
class TokenizedText:
    token_ids: Array
    windows: list[ScoringWindow]
    words: int
    nbytes: int

    @staticmethod
    def read(wanted: PerplexityPlan, tokenizer: Tokenizer, vocab_size: int) -> "TokenizedText":
        text = decode_text_file(Path(wanted.file).read_bytes())
        if digest_of(text) != wanted.digest:
            raise Failed(f"{wanted.file} has changed since the run was planned. Run again.")
        ids = np.concatenate([np.array(piece, np.int32) for piece in encode_in_pieces(text, tokenizer)])
        if len(ids) < 2:
            raise Failed(f"{wanted.file} is one token long, and the first is never scored. Give a longer text.")
        if (worst := int(ids.max())) >= vocab_size:
            raise Failed(
                f"{wanted.file} has the token {tokenizer.token(worst)} (id {worst:,}), but the model's embedding "
                f"has only {vocab_size:,} rows. Remove it, or give the model's own tokenizer as model.tokenizer."
            )
        words = sum(1 for _ in re.finditer(r"\S+", text))
        return TokenizedText(
            ids, list(sliding_windows(len(ids), wanted.window, wanted.stride)), words, len(text.encode())
        )

    @property
    def scored_tokens(self) -> int:
        return sum(window.end - window.first for window in self.windows)

    def score(self, ranks: Ranks, progress: Callable[[int, int], None]) -> Array:
        """Each window's log probability."""
        requests = (
            ScoreRequest(tuple(self.token_ids[begin:end].tolist()), first - begin) for begin, first, end in self.windows
        )
        totals = np.zeros(len(self.windows))
        for done, (index, scored) in enumerate(ranks.answers(requests), 1):
            totals[index] = np.sum(scored.logprobs)
            progress(done, len(totals))
        return totals

    def perplexities(self, logprobs: Array, prefix: str = "") -> dict[str, float]:
        loss = -float(logprobs.sum())
        metrics = {f"{prefix}bits_per_byte": loss / self.nbytes / math.log(2)}
        for form, units in (("", self.scored_tokens), ("word_", self.words), ("byte_", self.nbytes)):
            # A language without spaces has so few "words" that this form overflows.
            if not (form == "word_" and loss / units > _LARGEST_EXPONENT):
                with np.errstate(over="ignore"):
                    metrics[f"{prefix}{form}perplexity"] = float(np.exp(loss / units))
        return metrics


def encode_in_pieces(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The ids of the whole text, after BOS if the tokenizer adds one, in memory that does not grow with it."""
    add_special_tokens, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    yield add_special_tokens[: add_special_tokens.index(bare[0])] if bare else []
    start, context = 0, 0
    while start < len(text):
        stop, next_context = _next_cut(text, start + _PIECE, tokenizer)
        # Read after some of what precedes it, since many tokenizers treat the start of a text specially.
        yield tokenizer.encode(text[max(0, start - _CONTEXT) : stop], add_special_tokens=False)[context:]
        start, context = stop, next_context


def _next_cut(text: str, earliest: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """A place where a token ends whatever follows, and how many tokens the context before it has."""
    for cut in range(earliest, len(text)):
        if len(set(text[cut - 2 : cut + 2])) == 1 or text[cut - 1 : cut + 1].isdigit():
            continue  # how a run of digits, or of one character, is split depends on where it began
        before = tokenizer.encode(text[cut - _CONTEXT : cut], add_special_tokens=False)
        if tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT], add_special_tokens=False)[: len(before)] == before:
            return cut, len(before)
    return len(text), 0
