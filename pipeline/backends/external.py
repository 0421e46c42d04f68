"""What both TensorRT-LLM backends do in a rank: hand it requests, and make our answers of its outputs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from pipeline.config import settings_of
from pipeline.errors import Failed, Refused, RequestFailed
from pipeline.models import tokenizer
from pipeline.models.hub import open_folder
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.collect import collect, has_tokenizer
from pipeline.runtime.ending import Ending
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.artifacts import PREFILL_CHUNK, EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.plan import Plan
from pipeline.spec.work import FinishReason, Generated, GenerateRequest, Partial, Request, Scored, ScoreRequest, Update
from pipeline.store.digests import digest_of
from pipeline.text import first_line


class Output(NamedTuple):
    """All that TensorRT-LLM has generated for a request so far."""

    tokens: Sequence[int]
    final: bool


def rejection(error: Exception | str) -> RequestFailed:
    """Returns TensorRT-LLM's error for one request, without the stack trace that follows its first line."""
    return RequestFailed(f"TensorRT-LLM failed the request: {first_line(RuntimeError(error))}")


class Transcript:
    """One request's tokens as they arrive. It ends where our own runtime would end it."""

    def __init__(self, request: GenerateRequest, ending: Ending) -> None:
        self._request, self.ending = request, ending
        self._joined = time.perf_counter()
        self._tokens: list[int] = []
        self._times: list[float] = []

    def hear(self, tokens: Sequence[int], *, final: bool) -> Generated | Partial | None:
        """Takes all the new tokens so far."""
        generation, told = self._request.generation, len(self._tokens)
        self._times += [time.perf_counter() - self._joined] * (len(tokens) - len(self._times))
        if generation.num_beams > 1 and not final:  # the best beam can still change
            return None
        for token in tokens[told:]:
            self._tokens.append(token)
            if reason := self.ending.reason(self._tokens):
                return self._answer(reason)
        if not final:
            return Partial(tuple(tokens[told:])) if self._request.stream and tokens[told:] else None
        if generation.num_beams > 1:  # a beam that has ended cannot always be told from one that was cut off
            return self._answer("length")
        raise RequestFailed(
            f"TensorRT-LLM stopped after {len(tokens):,} of {generation.max_new_tokens:,} tokens, with no end token. "
            "It does so when its KV cache is too small: free the GPU, or lower the limits."
        )

    def _answer(self, reason: FinishReason) -> Generated:
        tokens = tuple(self._tokens)
        return Generated(tokens, self.ending.text(tokens), reason, tuple(self._times[: len(tokens)]))


class InFlightRuntime(ABC):
    """Keeps up to a batch of requests with TensorRT-LLM, which batches them in flight.

    `RequestFailed` from any of the methods below ends that request alone. Any other exception ends the rank.
    """

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer | None, device: int) -> None:
        self._engine, self._tokenizer, self._device = engine, tokenizer, device
        self._queued: dict[int, Request] = {}
        self._open: dict[int, tuple[Transcript, Callable[[], None]]] = {}

    @abstractmethod
    def _start(self, ticket: int, request: GenerateRequest, ending: Ending) -> Callable[[], None]:
        """Returns what aborts it."""

    @abstractmethod
    def _news(self) -> Iterable[tuple[int, Output | RequestFailed]]:
        """Waits for outputs, and returns each with its ticket. It has no timeout, so that a stall is seen."""

    @abstractmethod
    def _prefill(self, prompt: Sequence[int]) -> Any:
        """The prompt's logits, as a torch tensor."""

    @abstractmethod
    def _decode(self, prompt: Sequence[int], count: int) -> tuple[Sequence[int], Any]:
        """Greedy tokens, and their logits."""

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._open)

    def submit(self, ticket: int, request: Request) -> None:
        self._queued[ticket] = request

    def cancel(self, ticket: int) -> None:
        self._queued.pop(ticket, None)
        if ticket in self._open:
            self._open.pop(ticket)[1]()

    def step(self) -> list[tuple[int, Update | RequestFailed]]:
        while self._queued and len(self._open) < self._engine.limits.max_batch_size:
            ticket = min(self._queued, key=lambda queued: self._queued[queued].priority)
            request = self._queued.pop(ticket)
            try:
                if isinstance(request, ScoreRequest):
                    return [(ticket, score(request, self._engine.model.vocab_size, self._prefill, self._decode))]
                ending = Ending(request, self._engine.end_token_ids, self._tokenizer)
                self._open[ticket] = Transcript(request, ending), self._start(ticket, request, ending)
            except RequestFailed as failure:
                return [(ticket, failure)]
        updates: list[tuple[int, Update | RequestFailed]] = []
        for ticket, output in self._news() if self._open else ():
            if ticket in self._open and (update := self._update(ticket, output)):
                updates.append((ticket, update))
                if not isinstance(update, Partial):
                    self.cancel(ticket)  # it does not know every spelling of a stop string
        return updates

    def _update(self, ticket: int, output: Output | RequestFailed) -> Generated | Partial | RequestFailed | None:
        if isinstance(output, RequestFailed):
            return output
        transcript, _ = self._open[ticket]
        try:
            return transcript.hear(output.tokens, final=output.final)
        except RequestFailed as failure:
            return failure

    def resting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def device_memory(self) -> int | None:
        """On the whole GPU. TensorRT-LLM takes its memory when it loads and keeps it, so this is near the peak."""
        import torch

        if not torch.cuda.is_available():
            return None
        free, total = torch.cuda.mem_get_info(self._device)
        return int(total - free)


def score(
    request: ScoreRequest,
    vocab_size: int,
    prefill: Callable[[Sequence[int]], Any],
    decode: Callable[[Sequence[int], int], tuple[Sequence[int], Any]],
) -> Scored:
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
