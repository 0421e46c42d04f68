"""The forecast of speed, against NVIDIA's published measurements and against what physics allows."""

import heapq
import json
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.config.compose import compose
from pipeline.forecast.formula import SpeedModel, StepTime
from pipeline.spec.forecast import Load
from pipeline.spec.model import Layout
from pipeline.spec.step_profile import TENSORRT_LLM, HostWork


def forecast(*overrides, model="llama3_8b", hardware="h100", backend="trtllm"):
    return pipeline.plan([f"model={model}", f"hardware={hardware}", f"backend={backend}", *overrides]).forecast


def scenario(length, answer, concurrency):
    lengths = [f"evaluate.input_len={length}", f"evaluate.output_len={answer}"]
    return [*lengths, f"evaluate.concurrency={concurrency}", f"limits.max_batch_size={concurrency}"]


@pytest.mark.parametrize(
    ("load", "measured"),
    [
        ((5000, 500, 1), {"ttft_ms": 406.77, "tpot_ms": 18.58, "output_tokens_per_s": 51.67}),
        ((500, 2000, 1), {"ttft_ms": 47.77, "tpot_ms": 18.91, "output_tokens_per_s": 52.85}),
        ((5000, 500, 25), {"tpot_ms": 38.75, "output_tokens_per_s": 623.4}),
    ],
)
def test_nvidias_figures_for_llama_70b_in_fp8_on_two_h100s_are_within_the_range(load, measured):
    """From its NIM benchmarking guide, for container 1.8.0."""
    shape = compose(["model=llama3_70b"]).settings.model.shape
    published = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    Path("fp8").mkdir()
    Path("fp8/config.json").write_text(json.dumps(shape | {"quantization_config": published}))
    asked = ["model.weights=random", "dtype.kv_cache=fp8", "parallel=tp2", *scenario(*load)]
    found = forecast(*asked, model="./fp8", backend="trtllm_torch")
    for name, value in measured.items():
        assert (figures := getattr(found, name)).low <= value <= figures.high <= 2 * figures.low, name


def test_a_lone_request_reads_the_weights_once_a_token_and_a_mixture_only_the_chosen_experts():
    def gigabytes(model, *more):
        found = forecast(*scenario(16, 16, 1), *more, model=model, hardware="h200")
        assert found.decode_bound == "memory bandwidth"
        return found.tpot_ms.expected / 1000 * 4800

    assert 15 < gigabytes("llama3_8b") < 2 * 15  # 7.5 billion weights outside the embedding, of two bytes
    assert 25.5 < gigabytes("mixtral") < 2 * 25.5  # 12.9 of its 46.7 billion are active
    assert gigabytes("llama3_8b", "dtype=int4") < gigabytes("llama3_8b", "dtype=int8") < gigabytes("llama3_8b")


def test_what_bounds_a_long_prompt():
    assert forecast(*scenario(8000, 8, 1)).prefill_bound == "compute"
    assert forecast(*scenario(8000, 8, 1), "parallel=tp8", hardware="l40s").prefill_bound == "interconnect"


def test_requests_wait_once_the_kv_cache_is_full():
    found = forecast(*scenario(4000, 96, 64), hardware="l4")
    assert 5 <= found.running <= 14  # 7 GiB are left beside the weights, and a request takes half of one
    assert found.ttft_ms.expected > found.tpot_ms.expected * 96


def test_an_arrival_rate_is_served_or_said_to_be_too_high(cli):
    asked = ["evaluate.input_len=1000", "evaluate.output_len=250", "limits.max_batch_size=256"]
    calm, busy, flooded = (forecast(*asked, f"evaluate.arrival_rate={rate}") for rate in (0.1, 10, 200))
    assert (calm.running, calm.output_tokens_per_s.expected, busy.output_tokens_per_s.expected) == (1, 25, 2500)
    assert busy.running == pytest.approx(10 * busy.tpot_ms.expected * 250 / 1000, rel=0.1)  # Little's law
    assert (flooded.ttft_ms, flooded.capacity_used > 1 > busy.capacity_used) == (None, True)
    assert "TOO SLOW" in cli("plan", "model=llama3_8b", "hardware=h200", *asked, "evaluate.arrival_rate=200").out


@pytest.mark.parametrize("used", [0.5, 0.8, 0.9])
def test_the_wait_for_a_place_is_that_of_a_simulated_queue(used):
    class Constant(SpeedModel):
        def device_time(self, tokens, rows, cached, pairs):
            return StepTime(0, 0, 0, 1e-3 * (pairs == 0))  # so a request takes a second, in any batch

    places, free, waits = 8, [0.0] * 8, []
    for arrival in np.random.default_rng(0).exponential(1 / (used * places), 40_000).cumsum().tolist():
        waits.append(max(free[0] - arrival, 0))
        heapq.heapreplace(free, arrival + waits[-1] + 1)
    replica = Constant(sizes=None, layout=Layout(), profile=TENSORRT_LLM._replace(host=HostWork(0, 0)))
    found = replica.at_arrival_rate(Load(1, 1001), used * places, places)
    assert [found.ttft_s, found.ttft_tails_s[0]] == pytest.approx(np.percentile(waits, [50, 90]), abs=0.15)
    assert found.ttft_tails_s[1] == pytest.approx(np.percentile(waits, 99), rel=0.2)


def test_it_is_labelled_priced_and_never_a_metric(cli, llama, machine):
    machine("l4")
    asked = ["plan", "model=llama3_8b", "hardware=h100", "hardware.price_per_hour=3.6", "parallel=tp2"]
    found = json.loads(cli(*asked, "--json").out)["forecast"]
    assert found["price_per_million_tokens"]["expected"] * found["output_tokens_per_s"]["expected"] == pytest.approx(
        2000, rel=0.01
    )
    assert "nobody has measured" in " ".join(cli(*asked).out.split())
    assert "~price a million" in cli(*asked, "-m", "hardware=l40s,h100").out

    outcome = cli("run", llama.override, "generation.max_new_tokens=2")
    assert "hardware=l4" in json.loads(Path("outputs/latest/plan.json").read_text())["forecast"]["basis"]
    assert not outcome.result["metrics"].keys() & found.keys()


def test_none_is_made_without_the_rates(llama, request):
    described = [llama.override, "hardware.sm=89", "hardware.memory_gib=10"]
    assert pipeline.plan(described).forecast is None
    assert pipeline.plan([*described, "hardware.bandwidth_gb_s=500", "hardware.float16_tflops=50"]).forecast
    request.getfixturevalue("machine")("mig")
    assert pipeline.plan([llama.override]).forecast is None
