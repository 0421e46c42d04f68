"""The runner for an engine that has a scheduler of its own: we hand it requests, and make answers of its outputs."""

import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.backends.base import Runner
from pipeline.errors import RequestFailed
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import (
    FinishReason,
    GenerateOutput,
    GenerateRequest,
    Likelihood,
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
    reuses_prefixes = False
    speculation_methods: tuple[str, ...] = ()


class EngineOutput(NamedTuple):
    """All that the engine has generated for one request so far."""

    token_ids: Sequence[int]
    finished: bool
    # If the request asked for them, one for each token. With `score_prompt`, those of the prompt come first.
    likelihoods: Sequence[Likelihood] = ()
    stopped: bool = False  # the engine says that it met an end token or a stop string
    cached_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


EngineEvent = EngineOutput | ScoreOutput | RequestFailed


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

    def process(self, output: EngineOutput) -> GenerateOutput | PartialOutput | None:
        """Takes all that has been generated so far, and returns the request's next update.

        That is the whole answer once it has ended, or the new tokens of a streamed request, or else None. Raises
        RequestFailed if the engine finished early with no end token.
        """
        generation = self._request.generation
        token_ids = output.token_ids
        self._record_time(output)
        if generation.num_beams > 1 and not output.finished:  # the best beam can still change
            return None

        num_old_tokens = len(self._token_ids)
        new_token_ids = tuple(token_ids[num_old_tokens:])
        for token_id in new_token_ids:
            self._token_ids.append(token_id)
            reason = self._stop_checker.finish_reason(self._token_ids)
            if reason:
                return self._answer(reason, output)

        if not output.finished:
            if not (self._request.stream and new_token_ids):
                return None
            return PartialOutput(new_token_ids, tuple(output.likelihoods[num_old_tokens:]))
        if output.stopped:
            return self._answer("stop", output)
        if generation.num_beams > 1:  # a beam that has ended cannot always be told from one that was cut off
            return self._answer("length", output)
        raise RequestFailed(
            f"{self._library} stopped after {len(token_ids):,} of {generation.max_new_tokens:,} tokens, with no end "
            "token. It does so when its KV cache is too small: free the GPU, or lower the limits."
        )

    def _record_time(self, output: EngineOutput) -> None:
        """Records the arrival of the output's new tokens."""
        elapsed_s = time.perf_counter() - self._start_time
        if self._request.generation.num_beams > 1 and output.finished and not self._token_times_s:
            self._token_times_s.append(elapsed_s)  # the beam came whole, so the time between its tokens is unknown
        else:
            self._token_times_s += [elapsed_s] * (len(output.token_ids) - len(self._token_times_s))

    def _answer(self, reason: FinishReason, output: EngineOutput) -> GenerateOutput:
        """Returns the finished answer, made of the tokens that have been accepted."""
        token_ids = tuple(self._token_ids)
        num_prompt_likelihoods = len(self._request.token_ids) - 1 if self._request.score_prompt else 0
        return GenerateOutput(
            token_ids=token_ids,
            text=self._stop_checker.text(token_ids),
            finish_reason=reason,
            step_times=tuple(self._token_times_s[: len(token_ids)]),
            likelihoods=tuple(output.likelihoods[: num_prompt_likelihoods + len(token_ids)]),
            cached_tokens=output.cached_tokens,
            num_draft_tokens=output.num_draft_tokens,
            num_accepted_tokens=output.num_accepted_tokens,
        )


class _SubmittedRequest(NamedTuple):
    """A request that the engine is working on."""

    tracker: AnswerTracker | None = None  # None for a scoring request
    abort: Callable[[], None] = lambda: None
    queue_time_s: float = 0.0  # how long it waited to be handed to the engine


class ExternalRuntime(ABC):
    """Keeps up to a batch of requests with the engine, which batches them in flight.

    RequestFailed from any of the abstract methods ends that request alone. Any other exception ends the rank.
    A subclass also has the rest of `Runtime`: `warm_up`, `stop`, `follow` and `device_memory`.
    """

    library: str  # the engine's name in error messages

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._max_running = engine.limits.max_batch_size
        self._waiting: dict[int, Request] = {}
        self._arrival_times: dict[int, float] = {}  # of the waiting requests, by `time.perf_counter`
        self._running: dict[int, _SubmittedRequest] = {}

    @abstractmethod
    def _start_request(
        self, request_id: int, request: GenerateRequest, stop_checker: StopChecker
    ) -> Callable[[], None]:
        """Hands the request to the engine, and returns a function that aborts it."""

    @abstractmethod
    def _wait_for_outputs(self) -> Iterable[tuple[int, EngineEvent]]:
        """Waits for outputs, and yields (request id, output or failure).

        A step that returns counts as progress. So either wait with no timeout, or raise Failed once the engine stalls.
        """

    @abstractmethod
    def _start_scoring(self, request_id: int, request: ScoreRequest) -> ScoreOutput | None:
        """Returns the request's scores, or None if `_wait_for_outputs` will yield them."""

    @property
    def busy(self) -> bool:
        """Returns whether any request is waiting or running."""
        return bool(self._waiting or self._running)

    @property
    def num_waiting_in_batch(self) -> int:
        """Returns 0, since the engine does not say which of its requests are running."""
        return 0

    @property
    def kv_cache_usage(self) -> float | None:
        """Returns None, since the engine does not say how full its KV cache is."""
        return None

    def reported_kv_cache_tokens(self) -> int | None:
        """Returns the tokens that the engine says its KV cache holds, or None if it does not say."""
        return None

    def submit(self, request_id: int, request: Request) -> None:
        """Queues a request. A later `step` hands it to the engine."""
        self._waiting[request_id] = request
        self._arrival_times[request_id] = time.perf_counter()

    def cancel(self, request_id: int) -> None:
        """Drops a waiting request, or aborts a running one."""
        self._waiting.pop(request_id, None)
        self._arrival_times.pop(request_id, None)
        if request_id in self._running:
            self._running.pop(request_id).abort()

    def idle_followers(self) -> AbstractContextManager[None]:
        """Returns a context that does nothing, since the engine looks after its own idle ranks."""
        return nullcontext()

    def step(self) -> list[tuple[int, RequestUpdate | RequestFailed]]:
        """Fills the batch with waiting requests, then waits for outputs. Returns the updates, by request id.

        A request that is answered at once, or that the engine rejects, ends the step.
        """
        while self._waiting and len(self._running) < self._max_running:
            request_id = min(self._waiting, key=lambda waiting_id: self._waiting[waiting_id].priority)
            request = self._waiting.pop(request_id)
            try:
                scores = self._admit(request_id, request)
            except RequestFailed as failure:
                return [(request_id, failure)]
            if scores:
                return [(request_id, scores)]
        return self._collect_updates() if self._running else []

    def _admit(self, request_id: int, request: Request) -> ScoreOutput | None:
        """Starts a request, and counts it as running. Returns the scores instead, if the engine gives them at once."""
        queue_time_s = time.perf_counter() - self._arrival_times.pop(request_id)
        if isinstance(request, ScoreRequest):
            scores = self._start_scoring(request_id, request)
            if not scores:
                self._running[request_id] = _SubmittedRequest()
            return scores

        stop_checker = StopChecker(request, self._engine.end_token_ids, self._tokenizer)
        tracker = AnswerTracker(request, stop_checker, self.library)
        abort = self._start_request(request_id, request, stop_checker)
        self._running[request_id] = _SubmittedRequest(tracker, abort, queue_time_s)
        return None

    def _collect_updates(self) -> list[tuple[int, RequestUpdate | RequestFailed]]:
        """Waits for the engine's next outputs, and returns their updates by request id. Drops requests that ended."""
        updates: list[tuple[int, RequestUpdate | RequestFailed]] = []
        for request_id, output in self._wait_for_outputs():
            if request_id not in self._running:
                continue
            update = self._process_output(request_id, output)
            if not update:
                continue
            if isinstance(update, GenerateOutput):
                update = replace(update, queue_time_s=self._running[request_id].queue_time_s)
            updates.append((request_id, update))
            if not isinstance(update, PartialOutput):
                self.cancel(request_id)  # the engine does not know every tokenization of a stop string
        return updates

    def _process_output(self, request_id: int, output: EngineEvent) -> RequestUpdate | RequestFailed | None:
        """Feeds an output to its request's tracker. Returns the update, the failure, or None if nothing is new."""
        if not isinstance(output, EngineOutput):
            return output
        tracker = self._running[request_id].tracker
        assert tracker
        try:
            return tracker.process(output)
        except RequestFailed as failure:
            return failure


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
