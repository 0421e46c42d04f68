"""Communication between the ranks of one engine, over MPI. A single rank needs no MPI library."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.spec.base import Array
from pipeline.spec.model import Layout

_IDLE_POLL_S = 0.001


class World:
    """This rank's place among an engine's ranks, and the collectives between them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rank = 0
        self.size = 1
        self.local_rank = 0  # this rank's index among the ranks on its host
        # Whether this rank is waiting for others. When a job stalls, the rank that is not waiting is the cause.
        self.waiting = False
        if layout.world_size > 1:
            from mpi4py import MPI

            self._in_place = MPI.IN_PLACE
            self._world_comm = MPI.COMM_WORLD.Dup()  # TensorRT-LLM uses MPI too, from a thread of its own
            self.rank = self._world_comm.rank
            self.size = self._world_comm.size
            self._stage_comm = self._world_comm.Split(self.rank // layout.tp, self.rank)
            self._host_comm = self._world_comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
            self.local_rank = self._host_comm.Get_rank()

    def broadcast(self, message: Any = None) -> Any:
        """Returns rank 0's message, on every rank."""
        return self._blocking_call(self._world_comm.bcast, message) if self.size > 1 else message

    def all_reduce(self, array: Array) -> None:
        """Sums an array in place over the ranks of this pipeline stage."""
        self._blocking_call(self._stage_comm.Allreduce, self._in_place, array)

    def all_gather(self, array: Array) -> Array:
        """Returns the arrays of the ranks of this pipeline stage, stacked in the order of the ranks."""
        gathered = np.empty((self.layout.tp, *array.shape), array.dtype)
        self._blocking_call(self._stage_comm.Allgather, np.ascontiguousarray(array), gathered)
        return gathered

    def stage_broadcast(self, message: Any) -> Any:
        """Returns the message of this pipeline stage's first rank, on each rank of the stage."""
        return self._blocking_call(self._stage_comm.bcast, message)

    def gather_on_host(self, message: Any) -> list[Any]:
        """Returns the messages of all the ranks on this host."""
        if self.size == 1:
            return [message]
        return list(self._blocking_call(self._host_comm.allgather, message))

    def gather_everywhere(self, message: Any) -> list[Any]:
        """Returns the messages of all the ranks, on every rank."""
        if self.size == 1:
            return [message]
        return list(self._blocking_call(self._world_comm.allgather, message))

    def send_next(self, hidden: Array) -> None:
        """Sends hidden states to this rank's counterpart in the next pipeline stage."""
        self._blocking_call(self._world_comm.Send, hidden.view(np.uint8), self.rank + self.layout.tp)

    def receive(self, hidden: Array) -> None:
        """Fills `hidden` with the states from this rank's counterpart in the previous pipeline stage."""
        self._blocking_call(self._world_comm.Recv, hidden.view(np.uint8), self.rank - self.layout.tp)

    def send_output(self, output: Any) -> None:
        """Sends rank 0 an output that every rank of the last stage has. Each calls this, and only the first sends."""
        if self.rank == self.size - self.layout.tp:
            self._blocking_call(self._world_comm.send, output, 0)

    def receive_output(self) -> Any:
        """Returns what `send_output` was given. Only rank 0 calls this, and only if it is not in the last stage."""
        return self._blocking_call(self._world_comm.recv, None, self.size - self.layout.tp)

    def send_logits(self, logits: Array) -> None:
        """Sends rank 0 this rank's slice of the vocabulary, for `gather_logits`."""
        self._blocking_call(self._world_comm.Send, logits, 0)

    def gather_logits(self, own: Array | None, shape: tuple[int, ...]) -> Array:
        """On rank 0: returns the last stage's slices of the vocabulary, each of this shape, side by side.

        `own` is rank 0's slice, or None if rank 0 is not in the last stage.
        """
        if own is not None and self.size == 1:
            return own
        slices = [] if own is None else [own]
        first_sender = self.size - self.layout.tp + len(slices)
        for rank in range(first_sender, self.size):
            slices.append(np.empty(shape, np.float32))
            self._blocking_call(self._world_comm.Recv, slices[-1], rank)
        return np.concatenate(slices, axis=-1)

    def barrier(self, pause: Callable[[], None] = lambda: time.sleep(_IDLE_POLL_S)) -> None:
        """Calls `pause` until every rank has called this. MPI's blocking barrier would burn a core while it waits."""
        if self.size > 1:
            self._blocking_call(_pause_until_complete, self._world_comm.Ibarrier(), pause)

    def _blocking_call(self, call: Any, *arguments: Any) -> Any:
        """Returns the result of a blocking call, and marks this rank as waiting meanwhile."""
        self.waiting = True
        result = call(*arguments)
        self.waiting = False
        return result


def _pause_until_complete(request: Any, pause: Callable[[], None]) -> None:
    """Polls an MPI request until it completes."""
    while not request.Test():
        pause()
