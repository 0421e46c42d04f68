"""Queues the driver's messages for rank 0, which reads them only between steps."""

import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pipeline.launch.link import Link

_MAX_MESSAGES_PER_SEND = 256  # pickling a list holds the GIL


class Outbox:
    """Sends messages from a thread, so that no caller waits for a step to end. Queued messages go as one list."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_until_closed, name="pipeline-outbox", daemon=True)
        self._thread.start()

    def put(self, message: Any) -> None:
        self._queue.put(message)

    def close(self) -> None:
        """Shuts the link down and stops the thread. Messages that have not been sent are dropped."""
        self._link.shutdown()
        self._queue.put(None)  # wakes the thread, whose next send fails
        self._thread.join()

    def _send_until_closed(self) -> None:
        """Sends the queued messages in lists, until a send fails because the link has ended."""
        with suppress(OSError):  # the supervisor reports why the ranks are gone
            while True:
                batch = [self._queue.get()]
                while len(batch) < _MAX_MESSAGES_PER_SEND and not self._queue.empty():
                    batch.append(self._queue.get())
                self._link.send(batch)
