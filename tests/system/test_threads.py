import threading

import pytest

from pipeline.system import threads
from pipeline.system.threads import ordered_map


@pytest.fixture(autouse=True)
def four_cores_and_a_budget_of_100(monkeypatch):
    monkeypatch.setattr(threads, "host_cores", lambda: 4)
    monkeypatch.setattr(threads, "host_memory_bytes", lambda: 800)


def test_calls_overlap_and_results_keep_their_order():
    finished = [threading.Event() for _ in range(5)]
    finished[4].set()

    def after_the_next(index):
        assert finished[index + 1].wait(30)
        finished[index].set()
        return index

    assert list(ordered_map(after_the_next, range(4), lambda _: 1)) == [0, 1, 2, 3]


def test_the_items_in_hand_fit_the_budget_or_are_alone():
    sizes = [40, 40, 40, 250, 10, 60, 30, 30]
    in_hand, seen = {}, []

    def hold(index):
        in_hand[index] = sizes[index]
        seen.append(list(in_hand.values()))
        return index

    for index in ordered_map(hold, range(len(sizes)), sizes.__getitem__):
        del in_hand[index]

    assert [held for held in seen if sum(held) > 100] == [[250]]


def test_an_error_stops_the_work_and_leaves_no_thread():
    called, before = [], threading.active_count()

    def fail_at_two(index):
        called.append(index)
        return 1 / (index - 2)

    with pytest.raises(ZeroDivisionError):
        list(ordered_map(fail_at_two, range(1000), lambda _: 1))

    assert len(called) <= 10
    assert threading.active_count() == before
