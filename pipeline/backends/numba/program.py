"""A recorded list of kernel calls, and the pool of threads that runs one."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args, get_type_hints

import numpy as np

from pipeline.backends.numba.allocation import lazy_zeros
from pipeline.backends.numba.arguments import QUEUE_STRIDE, Instruction, Pool
from pipeline.backends.numba.machine_code import kernel_address
from pipeline.backends.numba.processor import Processor
from pipeline.spec.base import Array

ONCE = np.ones(1, np.int64)  # the `num_items` of an instruction whose number of tasks is fixed
_FUTEX_SYSCALL_X86 = 202
_FUTEX_SYSCALL_ARM = 98


def _pack(args: Any, referenced: list[Array]) -> bytes:
    """Returns the bytes of a struct of `arguments`. Adds the arrays behind its pointers to `referenced`."""
    struct_type: type = type(args)
    fields = zip(args, _field_types(struct_type), strict=True)
    return b"".join([_pack_field(value, field_type, referenced) for value, field_type in fields])


@cache
def _field_types(struct_type: type) -> tuple[Any, ...]:
    return tuple(get_type_hints(struct_type, include_extras=True).values())


def _pack_field(value: Any, field_type: Any, referenced: list[Array]) -> bytes:
    """Returns a field's bytes, in the type that the kernel reads: a model's config may give an int for a float."""
    if field_type is int:
        return struct.pack("q", value)
    if field_type is float:
        return struct.pack("d", value)
    if isinstance(value, tuple):
        return _pack(value, referenced)
    if value is None:
        return struct.pack("Q", 0)

    _, pointee = get_args(field_type)
    if isinstance(pointee, str):
        assert value.dtype == pointee, f"a kernel that reads {pointee} was given {value.dtype}"
    referenced.append(value)
    return struct.pack("Q", value.ctypes.data)


class ThreadPool:
    """The caller's thread and some workers, which never leave compiled code and so never need the GIL."""

    def __init__(self, num_threads: int) -> None:
        """Starts the workers. They live as long as the process, so use `shared_pool`."""
        self.num_threads = num_threads
        words = lazy_zeros(3 + num_threads, 2 * QUEUE_STRIDE).view(np.int64)  # an int64 takes the room of two floats
        futex_syscall = _FUTEX_SYSCALL_ARM if Processor.host().is_arm else _FUTEX_SYSCALL_X86
        pool = Pool(
            num_threads=num_threads,
            futex_syscall=futex_syscall,
            queues=words[3:],
            num_unfinished=words[0],
            leader_is_asleep=words[1],
            workers_are_asleep=words[2],
        )
        self._referenced: list[Array] = []
        self._pool = _pack(pool, self._referenced)

        pointer = ctypes.c_char_p
        self._lead = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_int64)(kernel_address("lead"))
        self._work = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(kernel_address("work"))
        for thread in range(1, num_threads):
            threading.Thread(target=self._run_worker, args=[thread], name=f"kernels-{thread}", daemon=True).start()

    def _run_worker(self, thread: int) -> None:
        """Never returns. Its frame keeps the pool's memory alive while the interpreter exits."""
        self._work(self._pool, thread)

    def bind(self, instructions: list[bytes]) -> Callable[[], None]:
        """Returns a function that runs the packed instructions. Only one thread may run any at a time."""
        return partial(self._lead, self._pool, b"".join(instructions), len(instructions))


@cache
def shared_pool(num_threads: int) -> ThreadPool:
    """Returns the process's pool of this size. A draft model shares its target's, or their threads would compete."""
    return ThreadPool(num_threads)


class KernelProgram:
    """Records kernels and Python calls, to be run in order. Kernels that follow one another take one native call."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._calls: list[Callable[[], None]] = []
        self._pending: list[bytes] = []  # the instructions since the last Python call
        self._referenced: list[Array] = []

    def add_kernel(
        self, args: Any, num_items: Array = ONCE, tasks_per_item: int = 1, max_serial_tasks: int = 1
    ) -> None:
        """Adds the kernel that takes these arguments. `Instruction` describes the other parameters."""
        arguments = np.frombuffer(_pack(args, self._referenced), np.uint8)
        kernel = kernel_address(type(args).__name__)
        instruction = Instruction(kernel, arguments, num_items, tasks_per_item, max_serial_tasks)
        self._pending.append(_pack(instruction, self._referenced))

    def add_call(self, function: Callable[[], None]) -> None:
        """Adds a Python call, such as an all-reduce."""
        self._end_native_call()
        self._calls.append(function)

    def run(self) -> None:
        """Runs all that was recorded."""
        self._end_native_call()
        for call in self._calls:
            call()

    def _end_native_call(self) -> None:
        """Joins the pending instructions into one call."""
        if self._pending:
            self._calls.append(self._pool.bind(self._pending))
            self._pending = []
