"""The runner for an engine that has a scheduler of its own: we hand it requests, and make answers of its outputs."""

import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.base import Runner
from pipeline.errors import Failed, RequestFailed
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.sampling import log_softmax
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import PREFILL_CHUNK, EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.work import (
    FinishReason,
    GenerateOutput,
    GenerateRequest,
    PartialOutput,
    Request,
    RequestUpdate,
    ScoreOutput,
    ScoreRequest,
)
from pipeline.system.gpus import NVML_DEVICE_ORDER_ENV
from pipeline.text import first_line


class ExternalRunner(Runner):
    """Runs an engine that schedules and samples by itself. `load` returns an `ExternalRuntime`."""

    uses_our_scheduler = False
    sampler_version = 1  # changes to our sampler do not change its tokens
    supports_logprobs = False
    supports_grammars = False


class EngineOutput(NamedTuple):
    """All that the engine has generated for one request so far."""

    token_ids: Sequence[int]
    finished: bool


class AnswerTracker:
    """Turns one request's tokens into updates as they arrive, and ends the answer where our own runtime would."""

    def __init__(self, request: GenerateRequest, stop_checker: StopChecker, library: str) -> None:
        """Starts the request's clock. `library` is the engine's name in error messages."""
        self._request = request
        self._stop_checker = stop_checker
        self._library = library
        self._start_time = time.perf_counter()
        self._token_ids: list[int] = []
        self._token_times_s: list[float] = []

    def process(self, token_ids: Sequence[int], *, finished: bool) -> GenerateOutput | PartialOutput | None:
        """Takes all the tokens generated so far, and returns the request's next update.

        That is the whole answer once it has ended, or the new tokens of a streamed request, or else None. Raises
        RequestFailed if the engine finished early with no end token.
        """
        generation = self._request.generation
        elapsed_s = time.perf_counter() - self._start_time
        self._token_times_s += [elapsed_s] * (len(token_ids) - len(self._token_times_s))
        if generation.num_beams > 1 and not finished:  # the best beam can still change
            return None

        new_token_ids = tuple(token_ids[len(self._token_ids) :])
        for token_id in new_token_ids:
            self._token_ids.append(token_id)
            reason = self._stop_checker.finish_reason(self._token_ids)
            if reason:
                return self._answer(reason)

        if not finished:
            return PartialOutput(new_token_ids) if self._request.stream and new_token_ids else None
        if generation.num_beams > 1:  # a beam that has ended cannot always be told from one that was cut off
            return self._answer("length")
        raise RequestFailed(
            f"{self._library} stopped after {len(token_ids):,} of {generation.max_new_tokens:,} tokens, with no end "
            "token. It does so when its KV cache is too small: free the GPU, or lower the limits."
        )

    def _answer(self, reason: FinishReason) -> GenerateOutput:
        """Returns the finished answer, made of the tokens that have been accepted."""
        token_ids = tuple(self._token_ids)
        times_s = tuple(self._token_times_s[: len(token_ids)])
        return GenerateOutput(token_ids, self._stop_checker.text(token_ids), reason, times_s)


class _SubmittedRequest(NamedTuple):
    """A request that the engine is working on."""

    tracker: AnswerTracker
    abort: Callable[[], None]


class ExternalRuntime(ABC):
    """Keeps up to a batch of requests with the engine, which batches them in flight.

    RequestFailed from any of the abstract methods ends that request alone. Any other exception ends the rank.
    A subclass also has the rest of `Runtime`: `warm_up`, `stop`, `follow` and `device_memory`.
    """

    library: str  # the engine's name in error messages

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, _SubmittedRequest] = {}

    @abstractmethod
    def _start_request(
        self, request_id: int, request: GenerateRequest, stop_checker: StopChecker
    ) -> Callable[[], None]:
        """Hands the request to the engine, and returns a function that aborts it."""

    @abstractmethod
    def _wait_for_outputs(self) -> Iterable[tuple[int, EngineOutput | RequestFailed]]:
        """Waits for outputs, and yields (request id, output or failure).

        There is no timeout, so that a stalled engine shows as a stalled step.
        """

    @abstractmethod
    def _prompt_logits(self, prompt: Sequence[int]) -> Any:
        """Returns a row of logits for each token of the prompt, as a torch tensor."""

    @abstractmethod
    def _decode_greedily(self, prompt: Sequence[int], num_tokens: int) -> tuple[Sequence[int], Any]:
        """Returns up to `num_tokens` greedy tokens after the prompt, and their logits as a torch tensor."""

    @property
    def busy(self) -> bool:
        """Returns whether any request is waiting or running."""
        return bool(self._waiting or self._running)

    @property
    def num_waiting_in_batch(self) -> int:
        """Returns 0, since the engine does not say which of its requests are running."""
        return 0

    def submit(self, request_id: int, request: Request) -> None:
        """Queues a request. A later `step` hands it to the engine."""
        self._waiting[request_id] = request

    def cancel(self, request_id: int) -> None:
        """Drops a waiting request, or aborts a running one."""
        self._waiting.pop(request_id, None)
        if request_id in self._running:
            self._running.pop(request_id).abort()

    def idle_followers(self) -> AbstractContextManager[None]:
        """Returns a context that does nothing, since the engine looks after its own idle ranks."""
        return nullcontext()

    def step(self) -> list[tuple[int, RequestUpdate | RequestFailed]]:
        """Fills the batch with waiting requests, then waits for outputs. Returns the updates, by request id.

        A scoring request, or one that the engine rejects, is answered at once and ends the step.
        """
        while self._waiting and len(self._running) < self._engine.limits.max_batch_size:
            request_id = min(self._waiting, key=lambda waiting_id: self._waiting[waiting_id].priority)
            request = self._waiting.pop(request_id)
            try:
                if isinstance(request, ScoreRequest):
                    return [(request_id, self._score(request))]
                self._admit(request_id, request)
            except RequestFailed as failure:
                return [(request_id, failure)]
        return self._collect_updates() if self._running else []

    def _admit(self, request_id: int, request: GenerateRequest) -> None:
        """Starts a generation request, and counts it as running."""
        stop_checker = StopChecker(request, self._engine.end_token_ids, self._tokenizer)
        tracker = AnswerTracker(request, stop_checker, self.library)
        abort = self._start_request(request_id, request, stop_checker)
        self._running[request_id] = _SubmittedRequest(tracker, abort)

    def _collect_updates(self) -> list[tuple[int, RequestUpdate | RequestFailed]]:
        """Waits for the engine's next outputs, and returns their updates by request id. Drops requests that ended."""
        updates: list[tuple[int, RequestUpdate | RequestFailed]] = []
        for request_id, output in self._wait_for_outputs():
            if request_id not in self._running:
                continue
            update = self._process_output(request_id, output)
            if not update:
                continue
            updates.append((request_id, update))
            if not isinstance(update, PartialOutput):
                self.cancel(request_id)  # the engine does not know every tokenization of a stop string
        return updates

    def _process_output(
        self, request_id: int, output: EngineOutput | RequestFailed
    ) -> GenerateOutput | PartialOutput | RequestFailed | None:
        """Feeds an output to its request's tracker. Returns the update, the failure, or None if nothing is new."""
        if isinstance(output, RequestFailed):
            return output
        try:
            return self._running[request_id].tracker.process(output.token_ids, finished=output.finished)
        except RequestFailed as failure:
            return failure

    def _score(self, request: ScoreRequest) -> ScoreOutput:
        """Scores the tokens from `request.start` on: their logprobs, whether all are greedy, and any logits wanted."""
        vocab_size = self._engine.model.vocab_size
        logprobs: list[float] = []
        kept_logits: list[Array] = []
        is_greedy = True
        for chunk in self._logit_chunks(request):
            logits = chunk[:, :vocab_size].float().cpu().numpy()  # the vocabulary is padded to a multiple of tp
            start = request.start + len(logprobs)
            targets = np.array(request.token_ids[start : start + len(logits)], np.int64)
            logprobs += log_softmax(logits)[np.arange(len(logits)), targets].tolist()
            is_greedy &= bool((logits.argmax(axis=-1) == targets).all())
            if request.keep_logits:
                kept_logits.append(logits)
        return ScoreOutput(tuple(logprobs), is_greedy, np.concatenate(kept_logits) if kept_logits else None)

    def _logit_chunks(self, request: ScoreRequest) -> list[Any]:
        """Returns the logits that score the request's tokens, in order, as torch tensors of several rows each.

        Those before `request.decode_from` come from a prefill. The rest come from decode steps where the engine picks
        the request's own tokens, and from further prefills where it does not.
        """
        token_ids = request.token_ids
        prompt = token_ids[: request.decode_from or -1]
        prompt_logits = self._prompt_logits(prompt)
        if len(prompt_logits) != len(prompt):
            raise Failed(f"{self.library} gave logits for {len(prompt_logits):,} of a prompt's {len(prompt):,} tokens.")
        # The logits at position p score token p + 1.
        chunks = list(prompt_logits[request.start - 1 : len(token_ids) - 1].split(PREFILL_CHUNK))

        # A token cannot be forced on the engine. So it decodes while it picks the text's own tokens, then restarts.
        num_scored = len(prompt) + 1
        while num_scored < len(token_ids):
            expected = token_ids[num_scored - 1 :]
            decoded, logits = self._decode_greedily(token_ids[: num_scored - 1], len(expected))
            num_matching = _common_prefix_length(decoded[:-1], expected)
            if num_matching:
                # The first row comes from the prefill, and is for a token that has been scored already.
                chunks.append(logits[1 : num_matching + 1])
            else:
                chunks.append(self._prompt_logits(token_ids[:num_scored])[-1:])
            num_scored += len(chunks[-1])
        return chunks


def _common_prefix_length(decoded: Sequence[int], expected: Sequence[int]) -> int:
    """Returns how many of the first decoded tokens are the expected ones."""
    for index, token_id in enumerate(decoded):
        if token_id != expected[index]:
            return index
    return len(decoded)


def request_failure(library: str, error: Exception | str) -> RequestFailed:
    """Returns the engine's error for one request, without the stack trace that follows its first line."""
    return RequestFailed(f"{library} failed the request: {first_line(RuntimeError(error))}")


def cache_salt(request: GenerateRequest | None) -> str | None:
    """Returns the prefix cache's salt for a request: its owner if it may reuse prefixes, or else a random one.

    Pass None for a prompt that is to be scored. It must share nothing, since reused positions get no logits.
    """
    if request and request.reuse_prefix:
        return request.cache_owner
    return secrets.token_hex(16)


def visible_devices_env(devices: Sequence[int]) -> dict[str, str]:
    """Returns the environment variables that show a process only these GPUs, or all of ours if none is given.

    `devices` are indices among the GPUs that this process sees.
    """
    if not devices:
        return NVML_DEVICE_ORDER_ENV
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in devices]
    return NVML_DEVICE_ORDER_ENV | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
