"""Rank 0: takes requests from the driver, steps the scheduler, and sends back what finishes."""

import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from pipeline.launch import messages
from pipeline.launch.link import connect
from pipeline.launch.messages import Cancel, Progress, Submit
from pipeline.runtime.rank import Runtime

_HEARTBEAT_S = 0.1


def lead(runtime: Runtime, address: str) -> None:
    channel = connect(address)
    channel.send(messages.CHANNEL)
    inbox: SimpleQueue[Any] = SimpleQueue()
    # Read by a thread, so that the driver and this rank never both block on sending.
    threading.Thread(target=_read, args=(channel, inbox), daemon=True).start()
    last_sent = 0.0
    while True:
        arrived = []
        if not runtime.busy and inbox.empty():
            with runtime.resting():
                arrived.append(inbox.get())
        arrived += [inbox.get() for _ in range(inbox.qsize())]
        for message in arrived:
            match message:
                case Submit(ticket, request):
                    runtime.submit(ticket, request)
                case Cancel(ticket):
                    runtime.cancel(ticket)
                case messages.STOP:
                    runtime.stop()
                    return
        if (answers := runtime.step()) or time.monotonic() - last_sent > _HEARTBEAT_S:
            channel.send(Progress(answers))
            last_sent = time.monotonic()


def _read(channel: Connection, inbox: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):  # the control link deals with a lost driver
        while True:
            inbox.put(channel.recv())
