"""Continuous batching: requests join and leave the batch between steps, and prompts enter in chunks.

A request waits, is prefilled, and then decodes until it ends. One that is preempted waits again, and its prefill then
recomputes the tokens that it had.
"""

import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.batch import Batch, RequestTable
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.lockstep import Executor
from pipeline.runtime.outputs import OutputProcessor
from pipeline.runtime.sequences import Sampling
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import StepOutput
from pipeline.runtime.waiting import WaitingQueue
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import GenerateRequest, Request, RequestUpdate

# With more requests than this, a step has little idle arithmetic left for guesses, and overlapping gains more.
_MAX_SPECULATING = 16


class _InFlight(NamedTuple):
    batch: Batch
    wait: Callable[[], StepOutput]


class Scheduler:
    def __init__(
        self,
        executor: Executor,
        cache: KvCache,
        engine: EngineSpec,
        tokenizer: Tokenizer | None,
        speculator: Speculator | None = None,
    ) -> None:
        self._executor = executor
        self._cache = cache
        self._limits = engine.limits
        self._rope_switch = engine.rope_switch
        self._speculator = speculator
        self._table = RequestTable(engine.limits.max_batch_size)
        self._outputs = OutputProcessor(cache, self._finish)
        self._arrivals = count()

        self._requests: dict[int, RequestState] = {}  # all that are unfinished, by id
        self._waiting = WaitingQueue(engine, tokenizer)
        self._prefilling: RequestState | None = None
        self._decoding: dict[RequestState, None] = {}  # an ordered set, oldest first
        self._in_flight: _InFlight | None = None
        # Rows that the running requests do not need, so that all of them fit in every step.
        self._spare_rows = min(executor.max_step_tokens, executor.max_logit_rows)
        self._spare_returned_rows = executor.max_returned_rows

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def num_waiting_in_batch(self) -> int:
        """Returns how many requests the batch has places for, but that wait for KV blocks or their turn to prefill."""
        running = len(self._decoding) + (self._prefilling is not None)
        return min(len(self._requests), self._limits.max_batch_size) - running

    def submit(self, request_id: int, request: Request) -> None:
        state = RequestState(request_id, request, next(self._arrivals))
        self._requests[request_id] = state
        self._waiting.add(state)

    def cancel(self, request_id: int) -> None:
        if state := self._requests.get(request_id):
            self._finish(state)

    def step(self) -> list[tuple[int, RequestUpdate]]:
        """Gives every decoding request a token, and prefills as much as fits. Returns what clients are to hear."""
        self._waiting.fill_places()
        if self._cache.prefill_chunk:
            self._run_prefill_steps(self._cache.prefill_chunk)
        if not self._run_speculative_step():
            self._run_step()
        return self._outputs.take_updates()

    def _run_prefill_steps(self, budget: int) -> None:
        """Runs about `budget` tokens of prompts, for a cache that cannot mix them with decoding."""
        while budget > 0 and self._schedule_prefill(batch := Batch()):
            budget -= len(batch.token_ids)
            self._execute(batch)

    def _run_step(self) -> None:
        batch = Batch()
        self._schedule_decodes(batch)
        if not self._cache.prefill_chunk:
            while self._schedule_prefill(batch):
                pass
        self._execute(batch)

    def _execute(self, batch: Batch) -> None:
        """Launches a step before it reads the one before, so that the device works while the host does."""
        launched = None
        if batch.token_ids:
            launched = _InFlight(batch, self._executor.launch(batch.build(self._cache, self._table)))
        self._drain()
        self._in_flight = launched
        if not (self._executor.overlaps_steps and batch.can_overlap):
            self._drain()

    def _drain(self) -> None:
        """Waits for the step in flight, if there is one, and processes its output."""
        if self._in_flight:
            batch, wait = self._in_flight
            self._in_flight = None
            output = wait()
            self._outputs.process(batch, output, time.perf_counter())

    # Decoding

    def _schedule_decodes(self, batch: Batch) -> None:
        self._make_room()
        # The others wait for their last token, which is in flight.
        requests = [r for r in self._decoding if r.sequences[0].num_cached_tokens < r.group.max_cached_tokens]
        batch.add_plain_decodes([request for request in requests if request.group.is_plain])
        for request in requests:
            if not request.group.is_plain:
                batch.add_decode(request)

    def _make_room(self) -> None:
        """Finds room for each decoding request's next token. While there is none, it preempts the newest request."""
        if self._rope_switch:
            self._recompute_at_rope_switch()
        full = [
            request
            for request in self._decoding
            for sequence in request.sequences
            if sequence.capacity <= sequence.num_cached_tokens < request.group.max_cached_tokens
        ]
        for request in full:
            while request in self._decoding and not self._cache.reserve(request, 1):
                if self._in_flight:  # it may end some requests, and a preempted one needs its token
                    self._drain()
                else:
                    newest = self._prefilling or next(reversed(self._decoding))
                    newest.num_preemptions += 1
                    self._requeue(newest)
        self._cache.compact(self._decoding)

    def _recompute_at_rope_switch(self) -> None:
        """A token beyond longrope's switch changes the keys of every position before it."""
        crossing = [
            request
            for request in self._decoding
            if not request.long_rope
            and request.sequences[0].num_cached_tokens == self._rope_switch
            and request.sequences[0].num_cached_tokens < request.group.max_cached_tokens
        ]
        if crossing:
            self._drain()
        for request in crossing:
            if not request.finished:
                self._requeue(request)

    # Prefill

    def _schedule_prefill(self, batch: Batch) -> bool:
        """Adds one chunk of one sequence, starting a request if need be. Returns False if no more can be added."""
        if len(batch.token_ids) >= self._executor.max_step_tokens:
            return False
        request = self._prefilling or self._start_next(idle=not (self._decoding or self._in_flight))
        if not request:
            return False
        # A request that resumes gets its last token computed as it decodes, together with its other beams.
        end = len(request.sequences[0].token_ids)
        if request.num_output_tokens:
            end -= 1
        sequence = next((each for each in request.sequences if each.num_cached_tokens < end), None)
        if sequence:
            start = sequence.num_cached_tokens
            stop = min(end, self._chunk_limit(batch, request, sequence))
            if stop <= start:
                return False
            batch.add_prefill(request, sequence, stop)
            if stop < end:
                return bool(self._cache.prefill_chunk)
            if sequence is request.sequences[0]:
                self._cache.offer_prefix(request, start)
        if all(each.num_cached_tokens >= end for each in request.sequences):
            self._prefilling = None
            self._decoding[request] = None
        return True

    def _chunk_limit(self, batch: Batch, request: RequestState, sequence: SequenceState) -> int:
        """Returns the position at which this step runs out of tokens, or of rows for the request's logits."""
        start = sequence.num_cached_tokens
        if chunk := self._cache.prefill_chunk:
            # Chunks end at fixed places in a prompt, so its arithmetic does not depend on the batch.
            stop = (start // chunk + 1) * chunk
            num_rows = self._limits.num_logits
        else:
            stop = start + self._executor.max_step_tokens - len(batch.token_ids)
            num_rows = self._executor.max_logit_rows - batch.num_logit_rows
            if _returned_rows(request):
                num_rows = min(num_rows, self._executor.max_returned_rows - batch.num_returned_rows)
        if request.num_output_tokens:
            return stop
        return min(stop, max(start, request.group.first_unread) + num_rows)

    def _start_next(self, *, idle: bool) -> RequestState | None:
        """Returns the first waiting request, with room in the KV cache, or None if it cannot start yet."""
        request = self._waiting.first(idle=idle)
        if not request or request.group.width > self._spare_rows:
            return None
        if _returned_rows(request) > self._spare_returned_rows:
            return None
        length = len(request.sequences[0].token_ids)
        request.long_rope = length > (self._rope_switch or length)
        if not self._cache.allocate(request, self._decoding):
            return None
        self._waiting.pop()
        if not (request.num_preemptions or request.num_output_tokens):
            request.num_reused_tokens = request.sequences[0].num_cached_tokens
        self._table.add(request)
        self._spare_rows -= request.group.width
        self._spare_returned_rows -= _returned_rows(request)
        self._prefilling = request
        return request

    # Speculation

    def _run_speculative_step(self) -> bool:
        """Runs a step that checks guesses, if few requests have the engine to themselves. Returns whether it did."""
        if not (self._speculator and self._may_speculate()):
            return False
        self._drain()
        self._make_room()
        requests = list(self._decoding)
        if not requests or self._cache.copies:  # a draft may read the cache, so it must be up to date
            return False
        spare_rows = min(self._spare_rows, self._limits.num_logits - 1)
        if self._cache.prefill_chunk:
            spare_rows = min(spare_rows, self._cache.prefill_chunk - 1)
        if any(request.group.needs_logits for request in requests):
            spare_rows = min(spare_rows, self._spare_returned_rows)
        rooms = {request: self._reserve_guesses(request, spare_rows) for request in requests}
        guesses = self._speculator.guess(rooms, spare_rows)

        started = self._speculator.clock()
        batch = Batch()
        for request in requests:
            batch.add_decode(request, guesses[request])
        self._execute(batch)
        self._drain()
        self._speculator.learn(len(batch.token_ids) - len(requests), self._speculator.clock() - started)
        return True

    def _may_speculate(self) -> bool:
        most = 1 if self._cache.prefill_chunk else _MAX_SPECULATING
        if self._prefilling or self._waiting or len(self._decoding) > most:
            return False
        return all(isinstance(request.group, Sampling) for request in self._decoding)

    def _reserve_guesses(self, request: RequestState, most: int) -> int:
        """Returns how many guesses a request has room for. They never preempt anything."""
        assert self._speculator
        end = request.group.max_cached_tokens
        if self._rope_switch and not request.long_rope:
            end = min(end, self._rope_switch)
        room = min(most, self._speculator.max_guesses, end - request.sequences[0].num_cached_tokens - 1)
        return room if self._cache.reserve(request, 1 + room) else 0

    # Leaving the batch

    def _finish(self, request: RequestState) -> None:
        request.finished = True
        del self._requests[request.request_id]
        self._waiting.forget(request)
        if request is self._prefilling or request in self._decoding:
            self._release(request)

    def _requeue(self, request: RequestState) -> None:
        self._release(request)
        self._waiting.add(request)

    def _release(self, request: RequestState) -> None:
        if request is self._prefilling:
            self._prefilling = None
        else:
            del self._decoding[request]
        self._spare_rows += request.group.width
        self._spare_returned_rows += _returned_rows(request)
        self._cache.free(request)


def _returned_rows(state: RequestState) -> int:
    """Returns how many rows of logits a step must be able to send the host for this request to go on."""
    scores_prompt = isinstance(state.request, GenerateRequest) and state.request.score_prompt
    return state.group.width if state.group.needs_logits or scores_prompt else 0
