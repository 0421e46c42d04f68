"""Work that releases the GIL, such as numpy's and file reads, spread over the host's cores."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pipeline.system.host import host_cores, host_memory
from pipeline.text import MIB

Item = TypeVar("Item")
Result = TypeVar("Result")

_MEMORY_PER_CORE = 384 * MIB


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], memory: Callable[[Item], int]
) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item, in order, while threads compute the next few.

    `memory(item)` is the most bytes that the call and its result hold. The items in hand stay within a budget,
    and one that exceeds it runs alone.
    """
    cores = host_cores()
    budget = min(cores * _MEMORY_PER_CORE, host_memory() // 8)
    pending: deque[tuple[Future[Result], int]] = deque()
    pool = ThreadPoolExecutor(cores)
    try:
        for item in items:
            needed = memory(item)
            while pending and (len(pending) >= 2 * cores or needed + sum(held for _, held in pending) > budget):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(function, item), needed))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
