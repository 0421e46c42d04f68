"""What the driver and the ranks say to each other.

Every rank has a control link, which is nearly silent so that the order in which they close tells which
rank died first. Rank 0 also has a channel for the work, on which the driver sends lists of messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import Failed
from pipeline.spec.work import Request, Update

CHANNEL = "channel"  # the first word on rank 0's second connection
READY = "ready"
REPORT = "report"  # asks a rank for its Status
EXPLAIN = "explain"  # the same, and to log what each of its threads is doing
STOP = "stop"

LESS_MEMORY = "Try a lower limits.max_batch_size or max_seq_len, dtype=int8, or more hosts."


@dataclass(frozen=True)
class Hello:
    rank: int
    pid: int
    machine: tuple[str, ...]  # its host name comes first


@dataclass(frozen=True)
class Joined:
    world_size: int
    shared_memory: tuple[str, ...]  # files that MPI leaves behind if it is not shut down


@dataclass(frozen=True)
class Starting:
    activity: str  # a slow part of rank 0's start, which the user is told of


@dataclass(frozen=True)
class Status:
    waiting: bool
    peak_memory: int


@dataclass(frozen=True)
class Crash:
    error: str


@dataclass(frozen=True)
class Submit:
    ticket: int
    request: Request


@dataclass(frozen=True)
class Cancel:
    ticket: int


@dataclass(frozen=True)
class Progress:
    """With no answers, it only shows that the ranks are not stalled."""

    answers: Sequence[tuple[int, Update | Failed]]
    waiting_in_batch: int = 0  # requests that the batch has places for, but that are not running
