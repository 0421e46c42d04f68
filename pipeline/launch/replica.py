"""One copy of the engine as the driver sees it: its ranks, and the requests that they hold."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.errors import Failed
from pipeline.launch.prefixes import Seen
from pipeline.launch.supervisor import Supervisor
from pipeline.spec.work import Generated, Partial, Request, Sink, Update
from pipeline.text import first_line


class ReplicaState(NamedTuple):
    in_hand: int  # requests in its batch, or waiting for it
    given: int  # requests that it has ever been sent
    lost: str | None  # why it is gone
    waiting_in_batch: int  # requests that the batch has places for, but that are not running


@dataclass
class Held:
    """A request that has not been answered. It is kept whole, so that another replica can take it over."""

    request: Request
    sink: Sink
    moved: bool = False
    streamed: list[int] = field(default_factory=list)
    _likelihoods: int = 0  # that were streamed
    _at: tuple[int, int] = (0, 0)  # the tokens and likelihoods that the replica which took over has streamed

    def start_over(self) -> None:
        self.moved, self._at = True, (0, 0)

    def news(self, update: Update | Failed) -> Update | Failed | None:
        """Returns what the sink has not heard."""
        if self.moved:
            return self._news_after_move(update)
        if isinstance(update, Partial):
            return self._streaming(update)
        return update

    def _streaming(self, new: Partial) -> Partial | None:
        self.streamed += new.token_ids
        self._likelihoods += len(new.likelihoods)
        return new if new.token_ids or new.likelihoods else None

    def _news_after_move(self, update: Update | Failed) -> Update | Failed | None:
        """A replica that takes over streams from the start, and must say the same."""
        if not isinstance(update, Partial | Generated):
            return update
        tokens, likelihoods = self._at if isinstance(update, Partial) else (0, 0)
        heard = self.streamed[tokens : tokens + len(update.token_ids)]
        cut_short = isinstance(update, Generated) and len(heard) < len(self.streamed)
        if cut_short or heard != list(update.token_ids[: len(heard)]):
            return Failed("The replica that began this answer was lost, and the next gave another. Send it again.")
        if isinstance(update, Generated):
            return update
        self._at = tokens + len(update.token_ids), likelihoods + len(update.likelihoods)
        unheard = update.likelihoods[self._likelihoods - likelihoods :]
        return self._streaming(replace(update, token_ids=update.token_ids[len(heard) :], likelihoods=unheard))


class Replica:
    """Its owner's lock guards it."""

    supervisor: Supervisor

    def __init__(self, number: int, stall_timeout_s: float) -> None:
        self.number, self._stall_timeout_s = number, stall_timeout_s
        self.held: dict[int, Held] = {}
        self.given, self.seen = 0, Seen()
        self.waiting_in_batch = 0  # as rank 0 last said
        self.failure: Failed | None = None

    @property
    def state(self) -> ReplicaState:
        lost = first_line(self.failure) if self.failure else None
        return ReplicaState(len(self.held), self.given, lost, min(self.waiting_in_batch, len(self.held)))

    def take(self, ticket: int, held: Held) -> None:
        self.held[ticket] = held
        self.given += 1
        if len(self.held) == 1:
            self.restart_clock()

    def restart_clock(self) -> None:
        self.supervisor.deadline = time.monotonic() + self._stall_timeout_s if self.held else None
