"""Speed figures, checked by arithmetic and by order, never by how fast this machine is."""

import statistics
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import pipeline
from pipeline.evaluation.checks.speed import timing
from pipeline.evaluation.metrics import Timings
from pipeline.spec.work import GenerateOutput
from tests import tiny
from tests.problems import only_problem

SMALL = ("evaluate=speed", "generation.max_new_tokens=1", "evaluate.input_len=20", "evaluate.output_len=30")


def one_pass(seconds, *step_times):
    timings = Timings()
    for times in step_times:
        timings.add(5, GenerateOutput((7,) * len(times), "", "length", times), queued_s=1)
    timings.seconds = seconds
    return timings


def test_the_figures_follow_their_definitions():
    metrics = timing.summarize_passes(one_pass(seconds, (1, 2, 6), (3, 4), (8,)) for seconds in (2, 3, 12))
    rates = [6 / 2, 6 / 3, 6 / 12]
    expected = {
        "ttft_ms": 4000,
        "ttft_p90_ms": 8000,
        "ttft_ms_spread": 0,
        "tpot_ms": 1750,  # of 2.5 s and 1 s; a single token has none
        "itl_ms": 1000,
        "e2el_ms": 7000,
        "output_tokens": 6,
        "output_tokens_per_s": statistics.median(rates),
        "output_tokens_per_s_spread": statistics.stdev(rates),
        "speed_passes": 3,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert not [name for name in timing.summarize_passes([one_pass(1, (1, 2))]) if name.endswith("_spread")]


def test_a_scenario_has_its_lengths_whatever_the_model_says_and_counts_the_queue(cli, own_llama):
    tiny.edit_json(own_llama.path / "generation_config.json", eos_token_id=list(range(tiny.VOCAB)))
    outcome = cli(own_llama.override, *SMALL, "evaluate.concurrency=8", "limits.max_batch_size=1", "evaluate.repeats=2")
    metrics = outcome.result["metrics"]
    assert (metrics["requests"], metrics["input_tokens"], metrics["output_tokens"]) == (16, 16 * 20, 16 * 30)
    assert (metrics["speed_passes"], metrics["output_tokens_per_s_spread"] > 0) == (2, True)
    # The median request waits for about seven others, each of 29 such steps.
    assert metrics["ttft_ms"] > 29 * metrics["itl_ms"]
    assert "16 requests, 20 in and 30 out, 8 at a time, 2 passes" in outcome.out


class Recorder:
    """Ranks that answer the oldest request once they hold `full` of them, and all once the last has come."""

    def __init__(self, full, total):
        self.full, self.total = full, total
        self.warmup, self.sent, self.waiting, self.most = [], [], [], 0

    def answers(self, requests):
        self.warmup += requests
        return []

    def submit(self, request, sink):
        self.sent.append(SimpleNamespace(request=request, at=time.perf_counter()))
        self.waiting.append(sink)
        self.most = max(self.most, len(self.waiting))
        if len(self.sent) == self.total or len(self.waiting) == self.full:
            threading.Timer(0.01, self.answer, [len(self.waiting) if len(self.sent) == self.total else 1]).start()

    def answer(self, number):
        for _ in range(number):
            self.waiting.pop(0)(GenerateOutput((1,), "", "length", (0.001,)))


def offered(llama, full, *settings):
    plan = pipeline.plan([llama.override, *SMALL, "evaluate.requests=10", "evaluate.repeats=1", *settings])
    ranks, started = Recorder(full, 10), time.perf_counter()
    (timings,) = timing.time_scenario(plan, plan.evaluation.scenario, ranks, lambda *_: None)
    assert timings.num_requests == 10
    return ranks, plan.evaluation.scenario, started


def test_concurrency_is_reached_and_kept_to_and_the_warm_up_is_apart(llama):
    ranks, *_ = offered(llama, 3, "evaluate.concurrency=3", "evaluate.warmup=4")
    assert (ranks.most, len(ranks.warmup)) == (3, 4)
    assert len({request.token_ids for request in [*ranks.warmup, *(each.request for each in ranks.sent)]}) == 14


def test_arrivals_follow_the_clock_and_wait_for_no_answer(llama):
    ranks, load, started = offered(llama, None, "evaluate.arrival_rate=50")
    due = timing.arrival_times_s(load)
    assert (ranks.most, due[-1]) == (10, pytest.approx(9 / 50))
    assert all(each.at - started >= at for each, at in zip(ranks.sent, due, strict=True))
    gaps = np.diff(timing.arrival_times_s(replace(load, requests=5000)))
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.1)  # as in a Poisson process


def test_only_a_short_run_is_timed_again(llama):
    def passes(*settings):
        return pipeline.plan([llama.override, *settings]).evaluation.passes

    Path("many.txt").write_text("Hello\n" * 100)
    assert (passes(), passes("prompts.file=many.txt"), passes("prompts.file=many.txt", "evaluate.repeats=4")) == (
        3,
        1,
        4,
    )


def test_a_scenario_lengthens_the_auto_limits_and_is_held_to_stated_ones(own_llama, refused):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=4096)
    asked = [own_llama.override, "evaluate.input_len=3000"]
    assert pipeline.plan(asked).engine.limits.max_seq_len == 4096
    too_long = refused(*asked, "limits.max_input_len=500")
    only_problem(too_long, value=3000, limit=500, fixes=[{"limits.max_input_len": 3000}])
    only_problem(refused(*asked, "evaluate.output_len=2000"), value=5000, limit=4096, fixes=[])
    two_paces = only_problem(refused(*asked, "evaluate.concurrency=2", "evaluate.arrival_rate=1"))
    assert (two_paces.key, "evaluate.arrival_rate" in two_paces.cause) == ("evaluate.concurrency", True)
    too_few = refused(*asked, "evaluate.concurrency=4", "evaluate.requests=3")
    only_problem(too_few, key="evaluate.requests", limit=4, fixes=[{"evaluate.requests": 8}])
    assert "no effect with evaluate.speed=false" in pipeline.plan([*asked, "evaluate=none"]).notes[0]
