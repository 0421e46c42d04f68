"""The driver's messages for a rank 0 that is in the middle of a step."""

import socket
from contextlib import closing

import pytest

from pipeline.launch.link import Link
from pipeline.launch.outbox import Outbox

MESSAGES = [bytes([number % 256]) * 4096 for number in range(2000)]  # far more than a socket holds


@pytest.fixture
def links():
    ours, theirs = socket.socketpair()
    with (
        closing(Link(ours, b"key", b"nonce", driver=True)) as driver,
        closing(Link(theirs, b"key", b"nonce", driver=False)) as rank,
    ):
        yield driver, rank


def test_messages_wait_for_a_busy_rank_and_then_come_in_order_and_together(links):
    driver, rank = links
    with closing(Outbox(driver)) as outbox:
        for message in MESSAGES:
            outbox.put(message)
        batches = []
        while sum(map(len, batches)) < len(MESSAGES):
            batches.append(rank.recv())
    assert [message for batch in batches for message in batch] == MESSAGES
    assert len(batches) < len(MESSAGES) / 10


def test_it_closes_though_the_rank_never_reads(links):
    driver, rank = links
    with closing(Outbox(driver)) as outbox:
        for message in MESSAGES:
            outbox.put(message)
    with pytest.raises((EOFError, OSError)):  # noqa: PT012 - some lists may have arrived whole
        while True:
            rank.recv()
