"""The driver's messages for rank 0, which reads them only between steps."""

import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pipeline.launch.link import Link

_MOST_MESSAGES = 256  # in one list, whose pickling holds the interpreter's lock


class Outbox:
    """Sends from a thread, so that no caller waits for a step to end. What has queued goes as one list."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_all, name="pipeline-outbox", daemon=True)
        self._thread.start()

    def put(self, message: Any) -> None:
        self._queue.put(message)

    def close(self) -> None:
        """Drops what has not been sent."""
        self._link.hang_up()
        self._queue.put(None)  # wakes the thread, whose next send fails
        self._thread.join()

    def _send_all(self) -> None:
        with suppress(OSError):  # the supervisor says why the ranks are gone
            while True:
                batch = [self._queue.get()]
                while len(batch) < _MOST_MESSAGES and not self._queue.empty():
                    batch.append(self._queue.get())
                self._link.send(batch)
