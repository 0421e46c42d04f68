"""Tokenizes a text of any length, and computes its perplexity in sliding windows."""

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

# The characters that are encoded at once. A tokenizer takes some hundred bytes of memory for each.
_PIECE_CHARS = 2**16
_CONTEXT_CHARS = 256  # the characters on each side of a cut that are taken to affect its tokens
_MAX_EXPONENT = 709  # exp() of more overflows a float


def sliding_windows(num_tokens: int, window: int, stride: int) -> Iterator[ScoringWindow]:
    """Yields the windows that cover a text. No token is scored twice, and no window scores its own first token."""
    scored_until = 0
    for begin in range(0, num_tokens - 1, stride):
        end = min(begin + window, num_tokens)
        yield ScoringWindow(begin, max(scored_until, begin + 1), end)
        if end == num_tokens:
            return
        scored_until = end


@dataclass(frozen=True)
class TokenizedText:
    """A text's token ids, the windows in which they are scored, and the text's size in words and in UTF-8 bytes."""

    token_ids: Array
    windows: list[ScoringWindow]
    num_words: int
    num_bytes: int

    @staticmethod
    def read(perplexity: PerplexityPlan, tokenizer: Tokenizer, vocab_size: int) -> "TokenizedText":
        """Returns the planned text, tokenized. Raises Failed if the file has changed or the model cannot score it."""
        file = perplexity.file
        text = decode_text_file(Path(file).read_bytes())
        if digest_of(text) != perplexity.digest:
            raise Failed(f"{file} has changed since the run was planned. Run again.")

        token_ids = np.concatenate([np.array(piece, np.int32) for piece in encode_in_pieces(text, tokenizer)])
        if len(token_ids) < 2:
            raise Failed(f"{file} is one token long, and the first is never scored. Give a longer text.")
        max_id = int(token_ids.max())
        if max_id >= vocab_size:
            raise Failed(
                f"{file} has the token {tokenizer.token(max_id)} (id {max_id:,}), but the model's embedding "
                f"has only {vocab_size:,} rows. Remove it, or give the model's own tokenizer as model.tokenizer."
            )

        windows = list(sliding_windows(len(token_ids), perplexity.window, perplexity.stride))
        num_words = sum(1 for _ in re.finditer(r"\S+", text))
        return TokenizedText(token_ids, windows, num_words, len(text.encode()))

    @property
    def num_scored_tokens(self) -> int:
        return sum(window.end - window.first for window in self.windows)

    def score(self, ranks: Ranks, report_progress: Callable[[int, int], None]) -> Array:
        """Returns the total log probability that the engine gives each window's scored tokens."""
        requests = (
            ScoreRequest(tuple(self.token_ids[begin:end].tolist()), first - begin) for begin, first, end in self.windows
        )
        logprobs = np.zeros(len(self.windows))
        for num_done, (index, output) in enumerate(ranks.answers(requests), 1):
            logprobs[index] = np.sum(output.logprobs)
            report_progress(num_done, len(self.windows))
        return logprobs

    def perplexities(self, logprobs: Array) -> dict[str, float]:
        """Returns `perplexity`, `word_perplexity`, `byte_perplexity` and `bits_per_byte`, from the result of `score`.

        `word_perplexity` is left out if it would overflow.
        """
        loss = -float(logprobs.sum())
        mean_losses = {
            "perplexity": loss / self.num_scored_tokens,
            "word_perplexity": loss / self.num_words,
            "byte_perplexity": loss / self.num_bytes,
        }
        if mean_losses["word_perplexity"] > _MAX_EXPONENT:  # a language without spaces has very few "words"
            del mean_losses["word_perplexity"]

        metrics = {"bits_per_byte": loss / self.num_bytes / math.log(2)}
        with np.errstate(over="ignore"):
            for name, mean_loss in mean_losses.items():
                metrics[name] = float(np.exp(mean_loss))
        return metrics


def encode_in_pieces(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the text's token ids a piece at a time, so that the tokenizer's memory does not grow with the text.

    The first piece is what the tokenizer puts before any text, such as BOS. It may be empty.
    """
    with_special_tokens = tokenizer.encode("a")
    bare = tokenizer.encode("a", add_special_tokens=False)
    num_leading = with_special_tokens.index(bare[0]) if bare else 0
    yield with_special_tokens[:num_leading]

    start = 0
    num_context_tokens = 0
    while start < len(text):
        stop, next_num_context_tokens = _find_cut(text, start + _PIECE_CHARS, tokenizer)
        # Many tokenizers treat the start of a text specially, so a piece is encoded after some of what precedes it.
        with_context = tokenizer.encode(text[max(0, start - _CONTEXT_CHARS) : stop], add_special_tokens=False)
        yield with_context[num_context_tokens:]
        start = stop
        num_context_tokens = next_num_context_tokens


def _find_cut(text: str, earliest: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns the first index from `earliest` at which the text can be cut without changing its tokens.

    The second value is the number of tokens in the `_CONTEXT_CHARS` characters before the cut. If there is no such
    index, the result is `(len(text), 0)`.
    """
    for cut in range(earliest, len(text)):
        inside_repeat = len(set(text[cut - 2 : cut + 2])) == 1
        inside_number = text[cut - 1 : cut + 1].isdigit()
        if inside_repeat or inside_number:
            continue  # how such a run of characters is split depends on where it began

        before = tokenizer.encode(text[cut - _CONTEXT_CHARS : cut], add_special_tokens=False)
        across = tokenizer.encode(text[cut - _CONTEXT_CHARS : cut + _CONTEXT_CHARS], add_special_tokens=False)
        if across[: len(before)] == before:
            return cut, len(before)
    return len(text), 0
