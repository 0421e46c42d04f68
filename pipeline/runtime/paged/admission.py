"""Decides whether another request can start without making the pool overflow later.

Starting every prompt that fits would fill the pool, and then preempt and recompute much of the batch as the answers
grow. Reserving `max_new_tokens` for each would leave it mostly empty. So this projects the pool's use over the coming
steps, from how long each answer is expected to be. Where that is too hopeful, the scheduler preempts.
"""

from collections.abc import Collection

import numpy as np

from pipeline.runtime.state import RequestState
from pipeline.spec.base import Array

_REMEMBERED_ANSWERS = 64
_LAST_PERIODS = 2  # a request may hold its blocks in the period in which it takes its last one, and in the next


class Admission:
    def __init__(self, num_blocks: int, block_size: int, max_blocks_per_sequence: int) -> None:
        self._num_blocks = num_blocks
        self._block_size = block_size
        # Time is counted in periods of `block_size` steps, in each of which a sequence takes one more block.
        self._periods = np.arange(max_blocks_per_sequence + 1 + _LAST_PERIODS)
        self._projection: Array | None = None  # blocks in use, by period
        self._typical_length = 0.0  # of recent answers that could end early
        self._num_answers = 0

    def admit(self, request: RequestState, num_blocks: int, running: Collection[RequestState], num_used: int) -> bool:
        """Returns whether a request that takes `num_blocks` now fits until its expected end. If so, it is counted."""
        if self._projection is None:
            self._projection = self._project(running, num_used)
        held = -(-len(request.sequences[0].token_ids) // self._block_size)
        growth = self._final_blocks(request) - held
        lifetime = growth + _LAST_PERIODS
        own = num_blocks + request.group.width * np.minimum(self._periods[:lifetime], growth)
        projected = self._projection[:lifetime] + own
        if running and projected.max() > self._num_blocks:
            return False
        self._projection[:lifetime] = projected
        return True

    def invalidate(self) -> None:
        """The running requests have grown, or one has left."""
        self._projection = None

    def observe(self, finished: RequestState) -> None:
        if finished.group.can_end_early and finished.num_output_tokens:
            self._num_answers = min(self._num_answers + 1, _REMEMBERED_ANSWERS)
            self._typical_length += (finished.num_output_tokens + 1 - self._typical_length) / self._num_answers

    def _final_blocks(self, request: RequestState) -> int:
        """Returns how many blocks each of a request's sequences is expected to have at its end."""
        group = request.group
        final = group.max_cached_tokens
        if group.can_end_early:
            generated = request.num_output_tokens
            final = min(final, len(group.prompt) + max(int(self._typical_length), generated + generated // 2, 1))
        return -(-final // self._block_size)

    def _project(self, running: Collection[RequestState], num_used: int) -> Array:
        """Returns the blocks that the running requests are expected to hold in each period."""
        held = np.array([len(request.sequences[0].blocks) for request in running], np.int64)
        final = np.array([self._final_blocks(request) for request in running], np.int64)
        widths = np.array([request.group.width for request in running], np.int64)
        shared = np.array([request.num_shared_blocks for request in running], np.int64)
        growth = np.maximum(final - held, 0)
        size = len(self._periods)
        # In period k, a block is taken by each sequence that grows for at least k periods.
        taken = np.bincount(growth, widths, size)[::-1].cumsum()[::-1]
        taken[0] = 0
        freed = np.bincount(growth + _LAST_PERIODS, held - shared + widths * growth, size)
        projection: Array = num_used + (taken - freed).cumsum()
        return projection
