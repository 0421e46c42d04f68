"""Spreads work that releases the GIL, such as numpy's and file reads, over the host's cores."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pipeline.system.host import host_cores, host_memory_bytes
from pipeline.text import MIB

Item = TypeVar("Item")
Output = TypeVar("Output")

_BUDGET_BYTES_PER_CORE = 384 * MIB


def ordered_map(
    function: Callable[[Item], Output], items: Iterable[Item], memory_bytes: Callable[[Item], int]
) -> Generator[Output, None, None]:
    """Yields `function(item)` for each item, in order, while threads compute the next few.

    `memory_bytes(item)` is the most memory that the call and its result hold. The calls whose results have not been
    yielded stay within a budget, and a call that exceeds the budget runs alone.
    """
    num_cores = host_cores()
    budget_bytes = min(num_cores * _BUDGET_BYTES_PER_CORE, host_memory_bytes() // 8)
    pending: deque[tuple[Future[Output], int]] = deque()  # each call, and its bytes

    def has_room_for(item_bytes: int) -> bool:
        """Returns whether one more call, of this size, stays within the limits on pending calls and their memory."""
        pending_bytes = sum(call_bytes for _, call_bytes in pending)
        return len(pending) < 2 * num_cores and pending_bytes + item_bytes <= budget_bytes

    def pop_oldest_result() -> Output:
        future, _ = pending.popleft()
        return future.result()

    pool = ThreadPoolExecutor(num_cores)
    try:
        for item in items:
            item_bytes = memory_bytes(item)
            while pending and not has_room_for(item_bytes):
                yield pop_oldest_result()
            pending.append((pool.submit(function, item), item_bytes))
        while pending:
            yield pop_oldest_result()
    finally:
        pool.shutdown(cancel_futures=True)
