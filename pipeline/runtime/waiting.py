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

_PATIENCE_S = 0.02  # most grammars take a millisecond, and so join the batch in the step that any request would
_COMPILER = ThreadPoolExecutor(1, "grammar")


class _Heap:
    """By priority and then by arrival. A cancelled request stays in it until it comes to the top."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, RequestState]] = []

    def push(self, state: RequestState) -> None:
        heappush(self._entries, (state.request.priority, state.arrival, state))

    def peek(self) -> RequestState | None:
        while self._entries and self._entries[0][-1].finished:
            heappop(self._entries)
        return self._entries[0][-1] if self._entries else None

    def pop(self) -> RequestState:
        return heappop(self._entries)[-1]


class WaitingQueue:
    """A request first waits for one of the batch's `max_batch_size` places, and then for its prefill."""

    def __init__(self, engine: EngineSpec, tokenizer: Tokenizer | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._without_place = _Heap()
        self._with_place = _Heap()
        self._free_places = list(range(engine.limits.max_batch_size))
        self._compiling: dict[RequestState, Future[SequenceGroup]] = {}

    def __bool__(self) -> bool:
        """Returns whether some request has a place and waits for its prefill."""
        return self._with_place.peek() is not None

    def add(self, state: RequestState) -> None:
        """Takes a new request, or one that was preempted and so keeps its place."""
        if state.index < 0:
            self._without_place.push(state)
        else:
            self._with_place.push(state)

    def fill_places(self) -> None:
        now = time.perf_counter()
        while self._free_places and self._without_place.peek():
            state = self._without_place.pop()
            state.index = self._free_places.pop()
            state.joined = now
            self._with_place.push(state)

    def forget(self, state: RequestState) -> None:
        """Frees the place of a request that has finished or was cancelled."""
        self._compiling.pop(state, None)
        if state.index >= 0:
            self._free_places.append(state.index)

    def first(self, *, idle: bool) -> RequestState | None:
        """Returns the next request to start. None if its grammar is being compiled, unless the engine is `idle`."""
        state = self._with_place.peek()
        if state and not state.sequences:
            group = self._group(state, idle)
            if not group:
                return None
            state.prepare(group)
        return state

    def pop(self) -> None:
        """Removes the request that `first` returned."""
        self._with_place.pop()

    def _group(self, state: RequestState, idle: bool) -> SequenceGroup | None:
        request = state.request
        if isinstance(request, ScoreRequest) or not (request.grammar or request.generation.json_schema):
            return create_sequence_group(request, self._engine, self._tokenizer)
        if state not in self._compiling:  # it may take a second, in which the batch goes on
            self._compiling[state] = _COMPILER.submit(create_sequence_group, request, self._engine, self._tokenizer)
            wait([self._compiling[state]], _PATIENCE_S)
        if idle or self._compiling[state].done():
            return self._compiling.pop(state).result()
        return None
