"""The ranks of one engine, and what passes between them. One rank alone needs no MPI library."""

import time
from typing import Any

import numpy as np

from pipeline.spec.base import Array
from pipeline.spec.model import Layout

_IDLE_POLL_S = 0.001


class World:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rank, self.size = 0, 1
        self.local_rank = 0  # its place on its host
        # Whether this rank is waiting for others. When a job stalls, the rank that is not is the cause.
        self.waiting = False
        if layout.world_size > 1:
            from mpi4py import MPI

            self._in_place = MPI.IN_PLACE
            self._all = MPI.COMM_WORLD.Dup()  # TensorRT-LLM uses MPI too, from a thread of its own
            self.rank, self.size = self._all.rank, self._all.size
            self._stage = self._all.Split(self.rank // layout.tp, self.rank)
            self._host = self._all.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
            self.local_rank = self._host.Get_rank()

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank."""
        return self._wait(self._all.bcast, message) if self.size > 1 else message

    def all_reduce(self, array: Array) -> None:
        """Sums in place over the ranks of this pipeline stage."""
        self._wait(self._stage.Allreduce, self._in_place, array)

    def stage_broadcast(self, message: Any) -> Any:
        """The message of this pipeline stage's first rank, on each of its ranks."""
        return self._wait(self._stage.bcast, message)

    def gather_on_host(self, message: Any) -> list[Any]:
        """The messages of all the ranks on this host."""
        return list(self._wait(self._host.allgather, message)) if self.size > 1 else [message]

    def send_next(self, hidden: Array) -> None:
        self._wait(self._all.Send, hidden.view(np.uint8), self.rank + self.layout.tp)

    def receive(self, hidden: Array) -> None:
        self._wait(self._all.Recv, hidden.view(np.uint8), self.rank - self.layout.tp)

    def send_output(self, output: Any) -> None:
        """Hands rank 0 an output that every rank of the last stage has. Each of them calls this."""
        if self.rank == self.size - self.layout.tp:
            self._wait(self._all.send, output, 0)

    def receive_output(self) -> Any:
        """Returns what `send_output` was given. Only rank 0 calls this, and only if it is not in the last stage."""
        return self._wait(self._all.recv, None, self.size - self.layout.tp)

    def send_logits(self, logits: Array) -> None:
        self._wait(self._all.Send, logits, 0)

    def gather_logits(self, own: Array | None, shape: tuple[int, ...]) -> Array:
        """On rank 0: the last stage's slices of the vocabulary, side by side."""
        if own is not None and self.size == 1:
            return own
        slices = [] if own is None else [own]
        for rank in range(self.size - self.layout.tp + len(slices), self.size):
            slices.append(np.empty(shape, np.float32))
            self._wait(self._all.Recv, slices[-1], rank)
        return np.concatenate(slices, axis=-1)

    def barrier(self) -> None:
        """A barrier that sleeps. A blocking collective would burn a core for as long as it waits."""
        if self.size > 1:
            self._wait(_sleep_until, self._all.Ibarrier())

    def _wait(self, call: Any, *arguments: Any) -> Any:
        self.waiting = True
        result = call(*arguments)
        self.waiting = False
        return result


def _sleep_until(request: Any) -> None:
    while not request.Test():
        time.sleep(_IDLE_POLL_S)
