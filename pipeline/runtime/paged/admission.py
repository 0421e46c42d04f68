"""Decides whether another request can start without making the pool overflow later.

Starting every prompt that fits would fill the pool, and then preempt and recompute much of the batch as the answers
grow. Reserving `max_new_tokens` for each would leave it mostly empty. So this projects the pool's use over the coming
steps, from how long each answer is expected to be. Where that is too hopeful, the scheduler preempts.

Time is counted in periods of `block_size` steps, in each of which a sequence takes one more block.
"""

from collections.abc import Collection

import numpy as np

from pipeline.runtime.state import RequestState
from pipeline.spec.base import Array

_AVERAGING_WINDOW = 64  # the mean answer length is taken over about this many answers
_FINAL_PERIODS = 2  # a request may hold its blocks in the period in which it takes its last one, and in the next


class AdmissionControl:
    """Projects how many blocks the running requests will hold, and admits a request only if it fits beside them."""

    def __init__(self, num_blocks: int, block_size: int, max_blocks_per_sequence: int) -> None:
        self._num_blocks = num_blocks
        self._block_size = block_size
        self._periods = np.arange(max_blocks_per_sequence + 1 + _FINAL_PERIODS)
        self._projected_blocks: Array | None = None  # the blocks expected to be in use, by period
        self._mean_output_len = 0.0  # the mean length of recent answers that could end early
        self._num_averaged = 0

    def admit(self, request: RequestState, num_blocks: int, running: Collection[RequestState], num_used: int) -> bool:
        """Returns whether a request that takes `num_blocks` now fits to its expected end, and if so projects its use.

        `num_used` is how many blocks are in use now. A request is always admitted when no other is running.
        """
        if self._projected_blocks is None:
            self._projected_blocks = self._project_usage(running, num_used)
        initial_blocks = -(-len(request.sequences[0].token_ids) // self._block_size)
        growth = self._expected_final_blocks(request) - initial_blocks
        num_periods = growth + _FINAL_PERIODS
        request_blocks = num_blocks + request.group.max_num_seqs * np.minimum(self._periods[:num_periods], growth)
        total_blocks = self._projected_blocks[:num_periods] + request_blocks
        if running and total_blocks.max() > self._num_blocks:
            return False
        self._projected_blocks[:num_periods] = total_blocks
        return True

    def invalidate(self) -> None:
        """Discards the projection. Call this when the running requests have grown, or one has left."""
        self._projected_blocks = None

    def observe_finished(self, request: RequestState) -> None:
        """Adds a finished answer's length to the moving average, if the answer could end early."""
        if request.group.can_end_early and request.num_output_tokens:
            output_len = request.num_output_tokens + 1  # the last token is never appended to the sequence
            self._num_averaged = min(self._num_averaged + 1, _AVERAGING_WINDOW)
            self._mean_output_len += (output_len - self._mean_output_len) / self._num_averaged

    def _expected_final_blocks(self, request: RequestState) -> int:
        """Returns how many blocks each of a request's sequences is expected to have at its end."""
        group = request.group
        final_len = group.max_cached_tokens
        if group.can_end_early:
            num_generated = request.num_output_tokens
            expected_output_len = max(int(self._mean_output_len), num_generated + num_generated // 2, 1)
            final_len = min(final_len, len(group.prompt) + expected_output_len)
        return -(-final_len // self._block_size)

    def _project_usage(self, running: Collection[RequestState], num_used: int) -> Array:
        """Returns how many blocks the running requests are expected to hold in each period."""
        current_blocks = np.array([len(request.sequences[0].blocks) for request in running], np.int64)
        final_blocks = np.array([self._expected_final_blocks(request) for request in running], np.int64)
        num_seqs = np.array([request.group.max_num_seqs for request in running], np.int64)
        shared_blocks = np.array([request.num_shared_blocks for request in running], np.int64)
        growth = np.maximum(final_blocks - current_blocks, 0)
        num_periods = len(self._periods)

        # In period k, a block is taken by each sequence that grows for at least k periods.
        seqs_by_growth = np.bincount(growth, weights=num_seqs, minlength=num_periods)
        taken = seqs_by_growth[::-1].cumsum()[::-1]
        taken[0] = 0
        blocks_at_end = current_blocks - shared_blocks + num_seqs * growth
        freed = np.bincount(growth + _FINAL_PERIODS, weights=blocks_at_end, minlength=num_periods)
        usage: Array = num_used + (taken - freed).cumsum()
        return usage
