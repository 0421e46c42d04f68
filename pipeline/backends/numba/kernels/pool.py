"""Runs a list of instructions on a pool of threads, without returning to Python.

The calling thread leads. For each instruction it gives every thread a queue of neighbouring tasks, so that each reads
its weights in order. A thread whose queue is empty takes tasks from the others. The barrier after an instruction waits
for the tasks and not for the threads, so a thread that is asleep, or has lost its core, holds up no one unless it is
in the middle of a task.
"""

from typing import Annotated, Any

from pipeline.backends.numba.arguments import QUEUE_STRIDE, Instructions, Ints, Pool
from pipeline.backends.numba.kernels.language import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    export,
    jit,
    monotonic_ns,
    syscall,
)

_PoolPointer = Annotated[Any, Pool]

# The words of a queue. The first has the end of its tasks in the high half and the next task in the low half, so that
# one atomic addition takes a task. The other two stay valid for as long as that task is unfinished.
_TASKS = 0
_KERNEL = 1
_ARGUMENTS = 2
_LOW_HALF = 2**32 - 1

# How long a thread spins before it sleeps. A worker stays awake while the scheduler prepares the next step.
_WORKER_SPIN_NS = 500_000
_LEADER_SPIN_NS = 100_000
_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129


@export
def lead(pointer: _PoolPointer, instructions: Instructions, num_instructions: int) -> None:
    """Runs the instructions in order, and returns when the last is done."""
    pool = pointer[0]
    for index in range(num_instructions):
        instruction = instructions[index]
        num_tasks = instruction.num_items[0] * instruction.tasks_per_item
        if num_tasks <= instruction.max_serial_tasks or pool.num_threads == 1:
            for task in range(num_tasks):
                call(instruction.kernel, instruction.arguments, task, 0)
            continue

        atomic_store(pool.num_unfinished, num_tasks)
        for thread in range(pool.num_threads):
            queue = pool.queues + thread * QUEUE_STRIDE
            queue[_KERNEL] = instruction.kernel
            queue[_ARGUMENTS] = address_of(instruction.arguments)
            start = num_tasks * thread // pool.num_threads
            stop = num_tasks * (thread + 1) // pool.num_threads
            atomic_store(queue + _TASKS, stop << 32 | start)
        if atomic_load(pool.workers_are_asleep):  # one that is just falling asleep is woken for the next instruction
            atomic_store(pool.workers_are_asleep, 0)
            _futex(pool, pool.workers_are_asleep, _FUTEX_WAKE_PRIVATE, pool.num_threads)
        _run_tasks(pool, 0)
        _wait_for_tasks(pool)


@export
def work(pointer: _PoolPointer, thread: int) -> None:
    """Runs tasks for as long as the process lives, and sleeps while there are none."""
    pool = pointer[0]
    queue = pool.queues + thread * QUEUE_STRIDE
    while True:
        deadline = monotonic_ns() + _WORKER_SPIN_NS
        while not _has_tasks(queue) and monotonic_ns() < deadline:
            pass
        if not _has_tasks(queue):
            atomic_store(pool.workers_are_asleep, 1)
            _futex(pool, pool.workers_are_asleep, _FUTEX_WAIT_PRIVATE, 1)
        _run_tasks(pool, thread)


@jit
def _has_tasks(queue: Ints) -> bool:
    """Returns whether a queue has a task left, which another thread may still take first."""
    tasks: int = atomic_load(queue + _TASKS)
    return tasks & _LOW_HALF < tasks >> 32


@jit
def _run_tasks(pool: Pool, thread: int) -> None:
    """Runs the tasks of this thread's queue, and then any that are left in the others."""
    num_done = 0
    owner = thread
    for _ in range(pool.num_threads):
        queue = pool.queues + owner * QUEUE_STRIDE
        while _has_tasks(queue):
            tasks = atomic_add(queue + _TASKS, 1)
            task = tasks & _LOW_HALF
            if task < tasks >> 32:
                call(queue[_KERNEL], queue[_ARGUMENTS], task, thread)
                num_done += 1
        owner = owner + 1 if owner + 1 < pool.num_threads else 0

    finished_last = num_done > 0 and atomic_add(pool.num_unfinished, -num_done) == num_done
    if finished_last and atomic_load(pool.leader_is_asleep):
        _futex(pool, pool.num_unfinished, _FUTEX_WAKE_PRIVATE, 1)


@jit
def _wait_for_tasks(pool: Pool) -> None:
    """Returns when the other threads have finished the tasks that they took."""
    if not atomic_load(pool.num_unfinished):
        return
    deadline = monotonic_ns() + _LEADER_SPIN_NS
    while monotonic_ns() < deadline:
        if not atomic_load(pool.num_unfinished):
            return

    # Unlike a store, an addition cannot pass the load below, so either side sees the other's write.
    atomic_add(pool.leader_is_asleep, 1)
    while True:
        num_unfinished = atomic_load(pool.num_unfinished)
        if not num_unfinished:
            break
        _futex(pool, pool.num_unfinished, _FUTEX_WAIT_PRIVATE, num_unfinished)
    atomic_store(pool.leader_is_asleep, 0)


@jit
def _futex(pool: Pool, word: Ints, operation: int, value: int) -> None:
    """Sleeps if the word still has this value, or wakes so many of the threads that sleep on the word."""
    syscall(pool.futex_syscall, address_of(word), operation, value, 0)
