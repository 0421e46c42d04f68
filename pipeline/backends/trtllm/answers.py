"""What both TensorRT-LLM backends need in a rank: its outputs as our answers, the tokenizer, memory in use."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.config import settings_of
from pipeline.errors import Failed, Refused
from pipeline.models import tokenizer
from pipeline.models.hub import open_folder
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.collect import collect, has_tokenizer
from pipeline.runtime.ending import Ending
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.artifacts import PREFILL_CHUNK
from pipeline.spec.base import Array
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generated, GenerateRequest, Partial, Scored, ScoreRequest
from pipeline.store.digests import digest_of


class Transcript:
    """One request's tokens as they arrive. It ends where our own runtime would end it."""

    def __init__(self, request: GenerateRequest, ending: Ending, end_id: int) -> None:
        self._request, self._ending, self._end_id = request, ending, end_id
        self._joined = time.perf_counter()
        self._tokens: list[int] = []
        self._times: list[float] = []

    def hear(self, tokens: Sequence[int], *, final: bool) -> Generated | Partial | None:
        """Takes all the new tokens so far."""
        self._times += [time.perf_counter() - self._joined] * (len(tokens) - len(self._times))
        if self._request.generation.num_beams > 1 and not final:  # the best beam can still change
            return None
        told = len(self._tokens)
        # The end_id that stopped a sequence is usually left out of it.
        for token in [*tokens[told:], *[self._end_id] * (final and self._end_id >= 0)]:
            self._tokens.append(token)
            if reason := self._ending.reason(self._tokens):
                times = [*self._times, time.perf_counter() - self._joined][: len(self._tokens)]
                return Generated(tuple(self._tokens), self._ending.text(self._tokens), reason, tuple(times))
        if final:
            raise Failed(
                f"TensorRT-LLM stopped after {len(tokens):,} of {self._request.generation.max_new_tokens:,} tokens, "
                "with no end token. It does so when its KV cache is too small: free the GPU, or lower the limits."
            )
        return Partial(tuple(self._tokens[told:])) if self._request.stream and self._tokens[told:] else None


def score(
    request: ScoreRequest,
    vocab_size: int,
    prefill: Callable[[Sequence[int]], Any],
    decode: Callable[[Sequence[int], int], tuple[Sequence[int], Any]],
) -> Scored:
    """`prefill` gives a prompt's logits; `decode` gives greedy tokens and their logits. Both are torch tensors."""
    tokens = request.token_ids
    prompt = tokens[: request.decode_from or -1]
    prompt_logits = prefill(prompt)
    if len(prompt_logits) != len(prompt):
        raise Failed(f"TensorRT-LLM gave logits for {len(prompt_logits):,} of a prompt's {len(prompt):,} tokens.")
    # The logits at position p score token p + 1.
    pieces = list(prompt_logits[request.start - 1 : len(tokens) - 1].split(PREFILL_CHUNK))
    known = len(prompt) + 1
    while known < len(tokens):
        # A token cannot be forced on it. So it decodes for as long as it picks the text's own, then starts afresh.
        # The first row is of a token that has been scored, and comes from the prefill.
        rest = tokens[known - 1 :]
        picked, logits = decode(tokens[: known - 1], len(rest))
        agreed = next((i for i, token in enumerate(picked[:-1]) if token != rest[i]), len(picked) - 1)
        pieces.append(logits[1 : agreed + 1] if agreed else prefill(tokens[:known])[-1:])
        known += len(pieces[-1])

    logprobs: list[float] = []
    kept: list[Array] = []
    greedy = True
    for piece in pieces:
        rows = piece[:, :vocab_size].float().cpu().numpy()  # the vocabulary is padded to a multiple of tp
        first = request.start + len(logprobs)
        targets = np.array(tokens[first : first + len(rows)], np.int64)
        logprobs += log_softmax(rows)[np.arange(len(rows)), targets].tolist()
        greedy &= bool((rows.argmax(axis=-1) == targets).all())
        kept += [rows] * request.keep_logits
    return Scored(tuple(logprobs), greedy, np.concatenate(kept) if kept else None)


def published_tokenizer(plan: Plan) -> Tokenizer | None:
    """For an engine that has no copy of it: the one that was planned, from where it was published."""
    if plan.engine.tokenizer is None:
        return None
    source, settings = plan.source, settings_of(plan).model
    places = [
        (settings.tokenizer, None),
        (source.adapter, source.adapter_revision),
        (source.name, source.revision),
    ]
    for name, revision in places:
        with suppress(Refused):
            if name and has_tokenizer(folder := open_folder(name, revision)):
                files = collect(folder, plan.engine.model, settings.trust_remote_code)
                if digest_of(files) == plan.engine.tokenizer:
                    return tokenizer.from_files(files)
    raise Failed("The tokenizer is no longer the one that was planned. Run again.")


def memory_in_use(device: int) -> int | None:
    """On the whole GPU. TensorRT-LLM takes its memory when it loads and keeps it, so this is near the peak."""
    import torch

    if not torch.cuda.is_available():
        return None
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)
