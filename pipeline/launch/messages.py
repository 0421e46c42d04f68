"""The messages that the driver and the ranks send each other.

Every rank has a control link. It is nearly silent, so the order in which these links close shows which rank died
first. Rank 0 also has a request link, on which the driver sends lists of messages and rank 0 sends `StepUpdates`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import Failed
from pipeline.launch.processes import MachineId
from pipeline.spec.work import Request, RequestUpdate

# The messages from a rank.
REQUEST_LINK = "request link"  # the first message on rank 0's second connection
READY = "ready"  # the engine is loaded

# The messages from the driver.
GET_STATUS = "get status"  # asks a rank for its RankStatus
DUMP_STACKS = "dump stacks"  # asks for a RankStatus too, and has the rank log the stack of each of its threads
STOP = "stop"

OUT_OF_MEMORY_ADVICE = "Try a lower limits.max_batch_size or max_seq_len, dtype=int8, or more hosts."


@dataclass(frozen=True)
class RankHello:
    """A rank's first message on its control link, which it sends before MPI starts."""

    rank: int
    pid: int
    machine: MachineId


@dataclass(frozen=True)
class RankJoined:
    """Says that a rank has joined the others through MPI."""

    world_size: int
    shared_memory_files: tuple[str, ...]  # the files that MPI leaves behind if it is not shut down


@dataclass(frozen=True)
class StartupActivity:
    """Names a slow part of rank 0's start, for the user to see."""

    description: str


@dataclass(frozen=True)
class KvCacheReport:
    """Gives the tokens that a replica's KV cache holds, where the engine has sized that itself."""

    num_tokens: int


@dataclass(frozen=True)
class RankStatus:
    """A rank's answer to GET_STATUS or DUMP_STACKS."""

    is_waiting: bool  # whether the rank is waiting for another rank, or for requests
    peak_memory_bytes: int


@dataclass(frozen=True)
class RankError:
    """Reports the exception that has stopped a rank, in one line."""

    message: str


@dataclass(frozen=True)
class SubmitRequest:
    """Gives rank 0 a request to run."""

    request_id: int
    request: Request


@dataclass(frozen=True)
class CancelRequest:
    """Tells rank 0 to drop a request, if it has not finished."""

    request_id: int


@dataclass(frozen=True)
class StepUpdates:
    """Carries a step's updates, by request id. With no updates it is a heartbeat: the ranks are not stalled."""

    updates: Sequence[tuple[int, RequestUpdate | Failed]]
    num_waiting_in_batch: int = 0  # requests that the batch has places for, but that are not running
    kv_cache_usage: float | None = None  # the share of the KV cache that running requests hold, if that is known
