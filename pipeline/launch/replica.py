"""The driver's record of one running replica of the engine, and of the requests that it has yet to answer."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.errors import Failed
from pipeline.launch.prefix_routing import RecentPrefixes
from pipeline.launch.supervisor import Supervisor
from pipeline.spec.work import GenerateOutput, PartialOutput, Request, RequestUpdate, UpdateCallback
from pipeline.text import first_line

_DIVERGED = (
    "The replica that began this answer failed, and its replacement generated different tokens. Send the request again."
)


class ReplicaState(NamedTuple):
    """A snapshot of one replica's load and health."""

    num_pending: int  # requests that are in its batch, or queued for it
    num_assigned: int  # requests that it has ever been sent
    failure_reason: str | None  # the first line of its failure, if it has failed
    num_waiting_in_batch: int  # requests that the batch has places for, but that are not running


@dataclass
class PendingRequest:
    """A request that has not been answered. It is kept whole, so that another replica can take it over."""

    request: Request
    on_update: UpdateCallback
    was_reassigned: bool = False
    # What the client has been sent.
    _streamed_tokens: list[int] = field(default_factory=list)
    _num_streamed_likelihoods: int = 0
    # What the replacement replica has sent, starting from the beginning of the answer.
    _num_replayed_tokens: int = 0
    _num_replayed_likelihoods: int = 0

    def deduplicate(self, update: RequestUpdate | Failed) -> RequestUpdate | Failed | None:
        """Returns the part of a replica's update that the client has not been sent, and counts that part as sent.

        Returns None if nothing is new. A replacement replica starts the answer again, and if its tokens differ from
        those sent, this returns a Failed.
        """
        if isinstance(update, PartialOutput):
            if self.was_reassigned:
                return self._skip_replayed(update)
            return self._record_streamed(update)

        if isinstance(update, GenerateOutput) and self.was_reassigned:
            num_streamed = len(self._streamed_tokens)
            if list(update.token_ids[:num_streamed]) != self._streamed_tokens:
                return Failed(_DIVERGED)
        return update

    def _record_streamed(self, update: PartialOutput) -> PartialOutput | None:
        """Counts an update as sent to the client. Returns the update, or None if it is empty."""
        self._streamed_tokens += update.token_ids
        self._num_streamed_likelihoods += len(update.likelihoods)
        return update if update.token_ids or update.likelihoods else None

    def _skip_replayed(self, update: PartialOutput) -> PartialOutput | Failed | None:
        """Returns what is new in a replacement replica's update, or a Failed if it contradicts the streamed tokens."""
        start = self._num_replayed_tokens
        already_sent = self._streamed_tokens[start : start + len(update.token_ids)]
        if already_sent != list(update.token_ids[: len(already_sent)]):
            return Failed(_DIVERGED)

        new_tokens = update.token_ids[len(already_sent) :]
        new_likelihoods = update.likelihoods[self._num_streamed_likelihoods - self._num_replayed_likelihoods :]
        self._num_replayed_tokens += len(update.token_ids)
        self._num_replayed_likelihoods += len(update.likelihoods)
        return self._record_streamed(PartialOutput(new_tokens, new_likelihoods))


class RunningReplica:
    """One replica's supervisor and pending requests. The lock of the `Ranks` that owns it guards it."""

    supervisor: Supervisor  # set by the owner, since the supervisor's callbacks refer to this replica

    def __init__(self, index: int, stall_timeout_s: float) -> None:
        self.index = index
        self.pending: dict[int, PendingRequest] = {}  # the unanswered requests, by id
        self.num_assigned = 0
        self.num_waiting_in_batch = 0  # the number that rank 0 last reported
        self.kv_cache_usage: float | None = None  # likewise
        self.recent_prefixes = RecentPrefixes()
        self.failure: Failed | None = None
        self._stall_timeout_s = stall_timeout_s

    @property
    def state(self) -> ReplicaState:
        """Returns a snapshot of the replica's load and health."""
        failure_reason = first_line(self.failure) if self.failure else None
        num_pending = len(self.pending)
        return ReplicaState(num_pending, self.num_assigned, failure_reason, min(self.num_waiting_in_batch, num_pending))

    def add_request(self, request_id: int, pending: PendingRequest) -> None:
        """Records a request as this replica's, and starts the stall timeout if the replica was idle."""
        self.pending[request_id] = pending
        self.num_assigned += 1
        if len(self.pending) == 1:
            self.reset_stall_deadline()

    def reset_stall_deadline(self) -> None:
        """Restarts the stall timeout, or stops it if no request is pending."""
        if self.pending:
            self.supervisor.deadline = time.monotonic() + self._stall_timeout_s
        else:
            self.supervisor.deadline = None
