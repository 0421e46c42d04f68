"""The requests that have not started, or were preempted, in the order in which they will run."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from heapq import heappop, heappush

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.groups import create_sequence_group
from pipeline.runtime.sequences import SequenceGroup
from pipeline.runtime.state import RequestState
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import ScoreRequest

# Most grammars compile in a millisecond. Waiting this long lets them start in the step that any other request would.
_GRAMMAR_WAIT_S = 0.02
_GRAMMAR_COMPILER = ThreadPoolExecutor(1, "grammar")


class _PriorityQueue:
    """Requests by priority and then by arrival. A cancelled request is removed only when it comes to the front."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, RequestState]] = []

    def push(self, state: RequestState) -> None:
        """Adds a request."""
        heappush(self._heap, (state.request.priority, state.arrival_order, state))

    def peek(self) -> RequestState | None:
        """Returns the first request that has not been cancelled, or None if there is none."""
        while self._heap and self._heap[0][-1].finished:
            heappop(self._heap)
        return self._heap[0][-1] if self._heap else None

    def pop(self) -> RequestState:
        """Removes and returns the request that `peek` returned."""
        return heappop(self._heap)[-1]


class WaitingQueue:
    """A request waits first for one of the batch's `max_batch_size` places, and then for its turn to prefill."""

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._outside_batch = _PriorityQueue()
        self._in_batch = _PriorityQueue()
        self._free_batch_indices = list(range(engine.limits.max_batch_size))
        self._compiling: dict[RequestState, Future[SequenceGroup]] = {}

    def __bool__(self) -> bool:
        """Returns whether some request has a place in the batch and waits for its prefill."""
        return self._in_batch.peek() is not None

    def add(self, state: RequestState) -> None:
        """Queues a new request, or one that was preempted and so keeps its place in the batch."""
        if state.batch_index < 0:
            self._outside_batch.push(state)
        else:
            self._in_batch.push(state)

    def fill_batch(self) -> None:
        """Gives the batch's free places to the first requests that have none."""
        now = time.perf_counter()
        while self._free_batch_indices and self._outside_batch.peek():
            state = self._outside_batch.pop()
            state.batch_index = self._free_batch_indices.pop()
            state.join_time = now
            self._in_batch.push(state)

    def release_place(self, state: RequestState) -> None:
        """Frees the place in the batch of a request that has finished or was cancelled."""
        self._compiling.pop(state, None)
        if state.batch_index >= 0:
            self._free_batch_indices.append(state.batch_index)

    def peek_ready(self, *, wait_for_grammar: bool) -> RequestState | None:
        """Returns the next request to start, with its group set. None if none waits, or its grammar is compiling.

        With `wait_for_grammar`, it blocks until the grammar is compiled instead.
        """
        state = self._in_batch.peek()
        if state and not state.sequences:
            group = self._create_group(state, wait_for_grammar)
            if not group:
                return None
            state.set_group(group)
        return state

    def pop(self) -> None:
        """Removes the request that `peek_ready` returned."""
        self._in_batch.pop()

    def _create_group(self, state: RequestState, wait_for_grammar: bool) -> SequenceGroup | None:
        """Returns a request's sequence group, or None while its grammar compiles, unless told to wait for that."""
        request = state.request
        if isinstance(request, ScoreRequest) or not (request.grammar or request.generation.json_schema):
            return create_sequence_group(request, self._engine, self._tokenizer)

        if state not in self._compiling:  # compiling may take a second, in which the batch goes on
            future = _GRAMMAR_COMPILER.submit(create_sequence_group, request, self._engine, self._tokenizer)
            self._compiling[state] = future
            wait([future], _GRAMMAR_WAIT_S)
        if wait_for_grammar or self._compiling[state].done():
            return self._compiling.pop(state).result()
        return None
