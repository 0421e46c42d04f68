"""Continuous batching with chunked prefill: requests join and leave the batch between steps.

A request waits, is prefilled, and then decodes until it ends. One that is preempted waits again, and its prefill then
recomputes the tokens that it had.
"""

import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.batch import RequestTable, ScheduledBatch
from pipeline.runtime.kv_cache import KvCache
from pipeline.runtime.lockstep import Executor
from pipeline.runtime.outputs import OutputProcessor
from pipeline.runtime.sequences import SamplingGroup
from pipeline.runtime.speculation import Speculator
from pipeline.runtime.state import RequestState, SequenceState
from pipeline.runtime.step import StepOutput
from pipeline.runtime.waiting import WaitingQueue
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import GenerateRequest, Request, RequestUpdate

# With more requests than this, a step has little idle arithmetic left for draft tokens, and overlapping gains more.
_MAX_SPECULATING_REQUESTS = 16


class _InFlightStep(NamedTuple):
    """A step that was launched, and whose output has not been read."""

    batch: ScheduledBatch
    wait_for_output: Callable[[], StepOutput]


class Scheduler:
    """Chooses the tokens of each step, launches the step on the executor, and processes its output."""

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
        self._request_table = RequestTable(engine.limits.max_batch_size)
        self._output_processor = OutputProcessor(cache, self._finish)
        self._arrival_counter = count()

        self._requests: dict[int, RequestState] = {}  # every unfinished request, by id
        self._waiting = WaitingQueue(engine, tokenizer)
        # The running requests.
        self._prefilling: RequestState | None = None
        self._decoding: dict[RequestState, None] = {}  # an ordered set, oldest first
        self._in_flight: _InFlightStep | None = None
        # Rows of a step that the running requests leave free. A request starts only if it fits in these, so that one
        # step can always decode all of them.
        self._num_spare_rows = min(executor.max_step_tokens, executor.max_logit_rows)
        self._num_spare_returned_rows = executor.max_returned_rows

    @property
    def busy(self) -> bool:
        """Returns whether any request is unfinished, or any step is in flight."""
        return bool(self._requests or self._in_flight)

    @property
    def num_waiting_in_batch(self) -> int:
        """Returns how many requests the batch has places for, but that wait for KV blocks or their turn to prefill."""
        num_running = len(self._decoding)
        if self._prefilling:
            num_running += 1
        return min(len(self._requests), self._limits.max_batch_size) - num_running

    @property
    def kv_cache_usage(self) -> float:
        """Returns the share of the KV cache that running requests hold."""
        return self._cache.usage

    def submit(self, request_id: int, request: Request) -> None:
        """Adds a request to the waiting queue."""
        state = RequestState(request_id, request, next(self._arrival_counter))
        self._requests[request_id] = state
        self._waiting.add(state)

    def cancel(self, request_id: int) -> None:
        """Drops a request, if it is unfinished. Its client gets no more updates."""
        if state := self._requests.get(request_id):
            self._finish(state)

    def step(self) -> list[tuple[int, RequestUpdate]]:
        """Decodes every running request and prefills as much as fits. Returns the updates, with their request ids.

        Where steps overlap, the updates are those of the previous step, and this one is left in flight.
        """
        self._waiting.fill_batch()
        if self._cache.prefill_chunk:
            self._run_prefill_only_steps(self._cache.prefill_chunk)
        if not self._run_speculative_step():
            self._run_regular_step()
        return self._output_processor.take_updates()

    def _run_prefill_only_steps(self, token_budget: int) -> None:
        """Prefills about `token_budget` tokens, one chunk a step, for a cache that cannot mix prefill with decode."""
        while token_budget > 0:
            batch = ScheduledBatch()
            if not self._schedule_prefill(batch):
                return
            token_budget -= len(batch.token_ids)
            self._execute(batch)

    def _run_regular_step(self) -> None:
        """Runs a step that decodes, and that also prefills if the cache can mix the two."""
        batch = ScheduledBatch()
        self._schedule_decodes(batch)
        if not self._cache.prefill_chunk:
            while self._schedule_prefill(batch):
                pass
        self._execute(batch)

    def _execute(self, batch: ScheduledBatch) -> None:
        """Launches a step, and only then reads the previous one, so that the device works while the host does.

        The new step is left in flight if it can overlap the next, and is otherwise completed too. An empty batch
        launches nothing.
        """
        launched = None
        if batch.token_ids:
            step = batch.build_step(self._cache, self._request_table)
            launched = _InFlightStep(batch, self._executor.launch(step))
        self._complete_in_flight_step()
        self._in_flight = launched
        if not (self._executor.overlaps_steps and batch.can_overlap):
            self._complete_in_flight_step()

    def _complete_in_flight_step(self) -> None:
        """Waits for the step in flight, if there is one, and processes its output."""
        if self._in_flight:
            batch, wait_for_output = self._in_flight
            self._in_flight = None
            output = wait_for_output()
            self._output_processor.process(batch, output, time.perf_counter())

    # Decode

    def _schedule_decodes(self, batch: ScheduledBatch) -> None:
        """Adds the next token of every decoding request, except those whose last token is already in flight.

        It first makes room for those tokens, which may preempt requests.
        """
        self._reserve_for_decode()
        requests = [
            request
            for request in self._decoding
            if request.sequences[0].num_cached_tokens < request.group.max_cached_tokens
        ]
        batch.add_plain_decodes([request for request in requests if request.group.is_plain])
        for request in requests:
            if not request.group.is_plain:
                batch.add_decode(request)

    def _reserve_for_decode(self) -> None:
        """Finds room for each decoding request's next token, preempting the newest requests if the cache is full.

        It also requeues the requests that reach longrope's switch, and compacts the cache. It may complete the step in
        flight, and so finish requests.
        """
        if self._rope_switch:
            self._recompute_at_rope_switch()
        needing_room = [
            request
            for request in self._decoding
            for sequence in request.sequences
            if sequence.capacity <= sequence.num_cached_tokens < request.group.max_cached_tokens
        ]
        for request in needing_room:
            while request in self._decoding and not self._cache.reserve(request, 1):
                if self._in_flight:  # that step may end some requests, and a preempted one needs its token
                    self._complete_in_flight_step()
                else:
                    newest = self._prefilling or next(reversed(self._decoding))
                    newest.num_preemptions += 1
                    self._requeue(newest)
        self._cache.compact(self._decoding)

    def _recompute_at_rope_switch(self) -> None:
        """Requeues the requests that are about to pass longrope's switch, which changes every earlier key."""
        crossing = [
            request
            for request in self._decoding
            if not request.long_rope
            and request.sequences[0].num_cached_tokens == self._rope_switch
            and request.sequences[0].num_cached_tokens < request.group.max_cached_tokens
        ]
        if crossing:
            self._complete_in_flight_step()
        for request in crossing:
            if not request.finished:
                self._requeue(request)

    # Prefill

    def _schedule_prefill(self, batch: ScheduledBatch) -> bool:
        """Adds one chunk of one sequence, starting a request if need be. Returns False if no more can be added.

        A request whose prefill is then fully scheduled moves to the decoding ones.
        """
        if len(batch.token_ids) >= self._executor.max_step_tokens:
            return False
        request = self._prefilling or self._start_next_request()
        if not request:
            return False

        prefill_len = len(request.sequences[0].token_ids)
        if request.num_output_tokens:  # a resumed request's last token is fed by decode, with those of its other beams
            prefill_len -= 1
        sequence = next((each for each in request.sequences if each.num_cached_tokens < prefill_len), None)
        if sequence:
            start = sequence.num_cached_tokens
            stop = min(prefill_len, self._max_chunk_stop(batch, request, sequence))
            if stop <= start:
                return False
            batch.add_prefill(request, sequence, stop)
            if stop < prefill_len:  # a mixed step is now full, but prefill-only steps go on with the next chunk
                return bool(self._cache.prefill_chunk)
            if sequence is request.sequences[0]:
                self._cache.publish_prefix(request, start)

        if all(each.num_cached_tokens >= prefill_len for each in request.sequences):
            self._prefilling = None
            self._decoding[request] = None
        return True

    def _max_chunk_stop(self, batch: ScheduledBatch, request: RequestState, sequence: SequenceState) -> int:
        """Returns the position at which this step runs out of tokens, or of rows for the request's logits."""
        start = sequence.num_cached_tokens
        chunk = self._cache.prefill_chunk
        if chunk:
            # Chunks end at fixed places in a prompt, so its arithmetic does not depend on the batch.
            stop = (start // chunk + 1) * chunk
            num_free_rows = self._limits.num_logits
        else:
            stop = start + self._executor.max_step_tokens - len(batch.token_ids)
            num_free_rows = self._executor.max_logit_rows - batch.num_logit_rows
            if _num_returned_rows(request):
                num_free_rows = min(num_free_rows, self._executor.max_returned_rows - batch.num_returned_rows)
        if request.num_output_tokens:  # recomputing needs no logits
            return stop
        return min(stop, max(start, request.group.first_logits_position) + num_free_rows)

    def _start_next_request(self) -> RequestState | None:
        """Makes the first waiting request the prefilling one, and returns it. Returns None if it cannot start yet.

        The request gets its part of the KV cache and its rows of a step. With nothing else to run, this waits for the
        request's grammar to compile.
        """
        is_idle = not (self._decoding or self._in_flight)
        request = self._waiting.peek_ready(wait_for_grammar=is_idle)
        if not request or request.group.max_num_seqs > self._num_spare_rows:
            return None
        if _num_returned_rows(request) > self._num_spare_returned_rows:
            return None
        if self._rope_switch:
            request.long_rope = len(request.sequences[0].token_ids) > self._rope_switch
        if not self._cache.allocate(request, self._decoding):
            return None

        self._waiting.pop()
        is_resuming = request.num_preemptions or request.num_output_tokens
        if not is_resuming:
            request.num_reused_tokens = request.sequences[0].num_cached_tokens
            request.queue_time_s = time.perf_counter() - request.arrival_time
        self._request_table.add(request)
        self._num_spare_rows -= request.group.max_num_seqs
        self._num_spare_returned_rows -= _num_returned_rows(request)
        self._prefilling = request
        return request

    # Speculation

    def _run_speculative_step(self) -> bool:
        """Runs a decode step with any draft tokens, if speculation is on and may run now. Returns whether it ran."""
        if not (self._speculator and self._may_speculate()):
            return False
        self._complete_in_flight_step()
        self._reserve_for_decode()
        requests = list(self._decoding)
        if not requests or self._cache.pending_copies:  # a draft model may read the cache, which must be up to date
            return False

        token_budget = min(self._num_spare_rows, self._limits.num_logits - 1)
        if self._cache.prefill_chunk:
            token_budget = min(token_budget, self._cache.prefill_chunk - 1)
        if any(request.group.needs_logits for request in requests):
            token_budget = min(token_budget, self._num_spare_returned_rows)
        request_budgets = {request: self._reserve_draft_tokens(request, token_budget) for request in requests}
        draft_tokens = self._speculator.propose(request_budgets, token_budget)

        start_time = self._speculator.clock()
        batch = ScheduledBatch()
        for request in requests:
            batch.add_decode(request, draft_tokens[request])
        self._execute(batch)
        self._complete_in_flight_step()
        num_verified = len(batch.token_ids) - len(requests)
        self._speculator.observe_step(num_verified, self._speculator.clock() - start_time)
        return True

    def _may_speculate(self) -> bool:
        """Returns whether the batch has only a few requests, all decoding, and none scoring or searching beams."""
        max_requests = 1 if self._cache.prefill_chunk else _MAX_SPECULATING_REQUESTS
        if self._prefilling or self._waiting or len(self._decoding) > max_requests:
            return False
        return all(isinstance(request.group, SamplingGroup) for request in self._decoding)

    def _reserve_draft_tokens(self, request: RequestState, token_budget: int) -> int:
        """Reserves room for a request's draft tokens, and returns how many: 0 if that would need a preemption."""
        assert self._speculator
        max_cached_tokens = request.group.max_cached_tokens
        if self._rope_switch and not request.long_rope:
            max_cached_tokens = min(max_cached_tokens, self._rope_switch)
        num_positions_left = max_cached_tokens - request.sequences[0].num_cached_tokens - 1
        num_draft_tokens = min(token_budget, self._speculator.max_draft_tokens, num_positions_left)
        return num_draft_tokens if self._cache.reserve(request, 1 + num_draft_tokens) else 0

    # Leaving the batch

    def _finish(self, request: RequestState) -> None:
        """Removes a finished or cancelled request, whether it is waiting or running."""
        request.finished = True
        del self._requests[request.request_id]
        self._waiting.release_place(request)
        if request is self._prefilling or request in self._decoding:
            self._stop_running(request)

    def _requeue(self, request: RequestState) -> None:
        """Moves a running request back to the waiting queue, to be recomputed."""
        self._stop_running(request)
        self._waiting.add(request)

    def _stop_running(self, request: RequestState) -> None:
        """Takes a request out of the running ones, and frees its rows and its part of the KV cache."""
        if request is self._prefilling:
            self._prefilling = None
        else:
            del self._decoding[request]
        self._num_spare_rows += request.group.max_num_seqs
        self._num_spare_returned_rows += _num_returned_rows(request)
        self._cache.free(request)


def _num_returned_rows(state: RequestState) -> int:
    """Returns how many rows of logits a step must be able to send the host for this request to make progress."""
    scores_prompt = isinstance(state.request, GenerateRequest) and state.request.score_prompt
    if state.group.needs_logits or scores_prompt:
        return state.group.max_num_seqs
    return 0
