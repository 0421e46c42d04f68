"""The forecast's percentiles, against a simulated scheduler and against the forecast's own range."""

import json
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.forecast.formula import SpeedModel, StepTime
from pipeline.spec.forecast import Load
from pipeline.spec.model import Layout
from pipeline.spec.step_profile import HostWork, StepProfile

LENGTHS = ["evaluate.input_len=1000", "evaluate.output_len=250"]
LARGE = ["model=llama3_70b", "hardware=h100", "backend=tensorrt", "dtype=fp8", *LENGTHS, "evaluate.arrival_rate=20"]
PREFILL_S, ANSWER, PLACES = 0.05, 20, 16


def decode_s(rows):
    return 0.02 + 0.001 * rows


class Toy(SpeedModel):
    def device_time(self, tokens, rows, cached, pairs):
        return StepTime(0, 0, 0, PREFILL_S if pairs else decode_s(rows))


TOY = Toy(sizes=None, layout=Layout(), profile=StepProfile(host=HostWork(0, 0)))


def simulated_ttfts(arrivals):
    """Returns each request's time to its first token, from a scheduler that gives each prompt a step of its own."""
    waiting, running, now, times = deque(arrivals), [], 0.0, []
    while waiting:
        if not running:
            now = max(now, waiting[0])
        if waiting[0] <= now and len(running) < PLACES:
            now += PREFILL_S
            times.append(now - waiting.popleft())
            running.append(ANSWER - 1)
        else:
            now += decode_s(len(running))
            running = [left - 1 for left in running if left > 1]
    return times


@pytest.mark.parametrize("used", [0.2, 0.5, 0.8, 0.9])
def test_the_tails_at_an_arrival_rate_are_near_those_of_a_simulated_scheduler(used):
    load = Load(100, ANSWER)
    rate = used * TOY.at_batch_size(load, PLACES).tokens_per_s / ANSWER
    arrivals = np.random.default_rng(0).exponential(1 / rate, 20_000).cumsum().tolist()
    measured = np.percentile(simulated_ttfts(arrivals), [90, 99])
    ratios = TOY.at_arrival_rate(load, rate, PLACES).ttft_tails_s / measured
    assert 0.85 < min(ratios) <= max(ratios) < 2.1


def test_the_tails_of_clients_that_start_together_are_a_whole_batch_of_prompts():
    measured = np.percentile(simulated_ttfts([0.0] * PLACES), [90, 99])
    assert TOY.at_concurrency(Load(100, ANSWER), PLACES, PLACES).ttft_tails_s == pytest.approx(measured, rel=0.05)


def test_the_median_of_a_single_burst_waits_for_half_of_the_prompts():
    found = TOY.in_one_burst(Load(100, ANSWER), PLACES)
    times = simulated_ttfts([0.0] * PLACES)
    assert found.ttft_s == pytest.approx(np.median(times))
    finished = max(times) + (ANSWER - 1) * decode_s(PLACES)
    assert found.tpot_s == pytest.approx((finished - np.median(times)) / (ANSWER - 1), rel=0.02)

    words = ["model=llama3_8b", "hardware=h100", *LENGTHS, "evaluate.concurrency=64"]
    steady, burst = (pipeline.plan([*words, f"evaluate.requests={requests}"]).forecast for requests in (640, 64))
    assert burst.output_tokens_per_s.expected < steady.output_tokens_per_s.expected
    assert burst.ttft_ms.expected > 3 * steady.ttft_ms.expected


def test_a_bursts_prompts_are_not_hidden_behind_decoding():
    """An H100 measured 3,178 tokens a second, and 238 ms to the first token."""
    load = ["evaluate.input_len=512", "evaluate.output_len=128", "evaluate.concurrency=32", "evaluate.requests=32"]
    forecast = pipeline.plan(["model=llama3_8b", "hardware=h100", "backend=torch", *load]).forecast
    assert forecast.output_tokens_per_s.expected == pytest.approx(3178, rel=0.1)
    assert forecast.ttft_ms.expected == pytest.approx(238, rel=0.2)


def test_a_bound_on_a_tail_is_met_only_by_a_layout_that_keeps_up_across_the_range():
    by_median = pipeline.plan([*LARGE, "parallel=auto", "select.max.ttft_ms=400"])
    by_tail = pipeline.plan([*LARGE, "parallel=auto", "select.max.ttft_p99_ms=400"])
    assert by_median.forecast.output_tokens_per_s.low < 20 * 250 == by_tail.forecast.output_tokens_per_s.low
    assert (by_median.forecast.ttft_ms.high, by_median.forecast.ttft_p99_ms) == (None, None)
    assert by_tail.forecast.ttft_ms.high <= by_tail.forecast.ttft_p90_ms <= by_tail.forecast.ttft_p99_ms <= 400
    assert (by_median.total_ranks, by_tail.total_ranks) == (8, 16)


@pytest.mark.parametrize("metric", ["ttft_p90_ms", "e2el_p99_ms"])
def test_no_bound_on_a_tail_is_loose_enough_for_a_queue_that_may_never_end(metric):
    words = [*LARGE, "parallel=auto", "hardware.count=8", f"select.max.{metric}=1e9"]
    with pytest.raises(pipeline.Refused, match=f"{metric} has no bound") as refusal:
        pipeline.plan(words)
    ((fix,),) = (problem.fixes for problem in refusal.value.details)
    assert fix == {"launch": "slurm"}
    assert pipeline.plan([*words, "launch=slurm"]).forecast.output_tokens_per_s.low == 5000


def test_an_open_range_is_shown_and_compared(cli):
    words = ["plan", *LARGE, "parallel=tp2"]
    assert json.loads(cli(*words, "parallel.dp=4", "--json").out)["forecast"]["ttft_ms"]["high"] is None
    shown = cli(*words, "-m", "parallel.dp=4,12", "select.max.ttft_p99_ms=2000").out
    (folder,) = Path("outputs/reports").iterdir()
    for text in (shown, (folder / "summary.md").read_text()):
        assert ("Best by forecast: #2" in text, "NaN" in text) == (True, False)


def test_a_tail_above_the_range_of_the_median_is_the_one_that_is_bounded():
    words = [*LARGE[:-1], "evaluate.concurrency=64", "parallel=auto"]
    forecast = pipeline.plan([*words, "select.max.ttft_p99_ms=2000"]).forecast
    assert forecast.ttft_ms.high < forecast.ttft_p90_ms < forecast.ttft_p99_ms <= 2000
