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


class Admission:
    def __init__(self, num_blocks: int, block_size: int, max_blocks_per_sequence: int) -> None:
        self._num_blocks = num_blocks
        self._block_size = block_size
        # Time is counted in periods of `block_size` steps, in each of which a sequence takes one more block.
        self._periods = np.arange(max_blocks_per_sequence + 2)
        self._projection: Array | None = None  # blocks in use, by period
        self._typical_length = 0.0  # of recent answers that could end early
        self._num_answers = 0

    def admit(self, request: RequestState, num_blocks: int, running: Collection[RequestState], num_used: int) -> bool:
        """Returns whether a request that takes `num_blocks` now fits until its expected end. If so, it is counted."""
        if self._projection is None:
            self._projection = self._project(running, num_used)
        lifetime = self._lifetime(request)
        projected = self._projection[:lifetime] + num_blocks + request.group.width * self._periods[:lifetime]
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

    def _lifetime(self, request: RequestState) -> int:
        """Returns the number of periods, the present one included, for which a request is expected to hold blocks."""
        group = request.group
        length = len(request.sequences[0].token_ids)
        remaining = group.max_cached_tokens - length
        if group.can_end_early:
            generated = length - len(group.prompt)
            remaining = min(remaining, max(int(self._typical_length) - generated, generated // 2, 1))
        return 1 + -(-remaining // self._block_size)

    def _project(self, running: Collection[RequestState], num_used: int) -> Array:
        lifetimes = np.array([self._lifetime(request) for request in running], np.int64)
        widths = [request.group.width for request in running]
        own_blocks = [len(request.sequences[0].blocks) - request.num_shared_blocks for request in running]
        sequences_ended = np.bincount(lifetimes, widths, len(self._periods)).cumsum()
        blocks_freed = np.bincount(lifetimes, own_blocks, len(self._periods)).cumsum()
        projection: Array = num_used - blocks_freed + (sum(widths) - sequences_ended) * self._periods
        return projection
