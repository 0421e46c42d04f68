"""`parallel=auto`, against plain plans of every layout; and the comparison of plans by their forecasts."""

import csv
import json
import math
import shlex
from itertools import product
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import cite

LENGTHS = ["evaluate.input_len=1000", "evaluate.output_len=250"]
LARGE = ["model=llama3_70b", "hardware=h100", *LENGTHS]
SMALL = ["model=llama3_8b", "hardware=l4", *LENGTHS]


def layout(plan):
    return plan.engine.parallel.tp, plan.engine.parallel.pp, plan.replicas


def refused(*words):
    with pytest.raises(pipeline.Refused) as refusal:
        pipeline.plan(words)
    (problem,) = refusal.value.details
    return problem


def typed(fix):
    return [cite(*each) for each in fix.items()]


def test_a_laptop_gets_a_layout_a_count_and_a_command_for_70b_at_20_requests_a_second(cli):
    asked = ["plan", *LARGE, "dtype=fp8", "parallel=auto", "evaluate.arrival_rate=20", "select.max.ttft_ms=1000"]
    shown = cli(*asked).out
    found = json.loads(cli(*asked, "--json").out)
    chosen, forecast = found["sizing"]["chosen"], found["forecast"]
    # Reading the prompts alone takes 2 × 70e9 × 20,000 FLOPs a second, which is the peak of 1.4 H100s.
    assert 4 <= chosen["devices"] == chosen["tp"] * chosen["pp"] * chosen["dp"] <= 12
    assert f"on {chosen['devices']} GPUs, the fewest" in shown
    assert forecast["ttft_ms"]["expected"] < 1000
    assert forecast["running"] < found["engine"]["limits"]["max_batch_size"]

    program, stage, *words = shlex.split(shown.splitlines()[-1])
    again = pipeline.plan(words)
    assert (program, stage, again.sizing, again.stages["build"].key) == (
        *("pipeline", "evaluate", None),
        found["stages"]["build"]["key"],
    )
    assert (again.total_ranks, again.evaluation.scenario.requests) == (chosen["devices"], 1200)


@pytest.mark.sample("trtllm-96")
@pytest.mark.parametrize(("backend", "concurrency"), list(product(["trtllm", "tensorrt"], [96, 8])))
def test_no_stated_layout_on_fewer_gpus_holds_the_load_within_the_bound(backend, concurrency):
    asked = [*SMALL, f"backend={backend}", f"evaluate.concurrency={concurrency}"]

    def serves(tp, pp, dp):
        try:
            plan = pipeline.plan([*asked, f"parallel.tp={tp}", f"parallel.pp={pp}", f"parallel.dp={dp}"])
        except pipeline.Refused:
            return False
        return plan.forecast.running * dp >= concurrency and plan.forecast.tpot_ms.expected <= 70

    plan = pipeline.plan([*asked, "parallel=auto", "select.max.tpot_ms=70"])
    assert plan.total_ranks > 1
    assert serves(*layout(plan))
    fewer = [ways for ways in product([1, 2, 4], [1, 2, 4], range(1, 9)) if math.prod(ways) < plan.total_ranks]
    assert not any(serves(*ways) for ways in fewer)
    assert all(each.lost for each in plan.sizing.runners_up)
    assert min(each.devices for each in plan.sizing.runners_up) < plan.total_ranks


def test_a_runner_up_that_only_just_misses_is_said_to_be_within_the_range():
    asked = [*SMALL, "backend=trtllm", "evaluate.concurrency=1"]
    alone = pipeline.plan(asked).forecast.tpot_ms.expected

    def single_gpu(share):
        plan = pipeline.plan([*asked, "parallel.tp=auto", f"select.max.tpot_ms={share * alone}"])
        (found,) = (each for each in plan.sizing.runners_up if each.devices == 1)
        assert "tpot_ms" in found.lost
        return found

    assert single_gpu(0.95).close
    assert not single_gpu(0.4).close


def test_a_number_pins_its_key_and_an_unforecast_bound_is_left_to_the_run():
    asked = [*SMALL, "parallel=auto", "evaluate.concurrency=64", "select.min.top1_agreement=0.9"]
    plan = pipeline.plan([*asked, "parallel.tp=1", "parallel.pp=1"])
    assert layout(plan) == (1, 1, math.ceil(64 / plan.engine.limits.max_batch_size))
    assert any("top1_agreement cannot be forecast" in note for note in plan.notes)
    assert pipeline.plan([*asked, "parallel.dp=1"]).replicas == 1


def test_a_refusal_gives_the_nearest_and_fixes_that_work():
    asked = [*SMALL, "parallel=auto", "hardware.count=2", "evaluate.concurrency=4", "select.max.tpot_ms=30"]
    problem = refused(*asked)
    assert "within 2 GPUs. The nearest is tp 2 × pp 1 × dp 1, where tpot_ms is" in problem.sentence()
    assert [next(iter(fix)) for fix in problem.fixes] == ["hardware.count", "select.max.tpot_ms"]
    assert [pipeline.plan([*asked, *typed(fix)]).total_ranks for fix in problem.fixes] == [4, 2]


def test_the_nearest_layout_is_not_one_whose_queue_hides_its_first_token():
    asked = [*SMALL, "parallel=auto", "hardware.count=2", "evaluate.arrival_rate=1.5", "select.max.ttft_ms=5"]
    problem = refused(*asked)
    assert "where ttft_ms is" in problem.cause
    assert pipeline.plan([*asked, *typed(problem.fixes[-1])]).forecast.ttft_ms


def test_more_hosts_are_advised_only_where_the_backend_can_use_them():
    asked = [*SMALL, "parallel.dp=auto", "evaluate.concurrency=9", "limits.max_batch_size=1"]
    plan = pipeline.plan([*asked, "backend=trtllm"])
    assert "launch=slurm" in " ".join(plan.notes)
    assert pipeline.plan(plan.sizing.command[2:]).launch.job.nodes == 2
    fixes = refused(*asked, "backend=trtllm_torch").fixes
    assert {"backend": "trtllm"} in fixes
    assert not any("hardware.count" in fix or "launch" in fix for fix in fixes)


def test_a_pinned_key_that_the_backend_refuses_is_named_with_a_fix_that_works():
    asked = [*SMALL, "backend=trtllm", "parallel=auto", "parallel.tp=3"]
    problem = refused(*asked)
    assert problem.key == "parallel.tp"
    assert layout(pipeline.plan([*asked, *typed(problem.fixes[0])])) == (2, 1, 1)


def test_a_throughput_that_the_load_holds_back_is_blamed_on_the_load():
    asked = [*SMALL, "parallel.dp=auto", "select.min.output_tokens_per_s=500"]
    assert "raise evaluate.arrival_rate" in refused(*asked, "evaluate.arrival_rate=1").advice
    unloaded, loaded = pipeline.plan(asked), pipeline.plan([*asked, "evaluate.concurrency=64"])
    assert loaded.replicas < unloaded.replicas
    assert [any("no load stated" in note for note in plan.notes) for plan in (unloaded, loaded)] == [True, False]


def test_replicas_meet_a_bound_on_memory_unless_the_cache_is_paged():
    asked = [*SMALL, "hardware=h100", "parallel.dp=auto", "evaluate.concurrency=64", "select.max.peak_memory_mib=22000"]
    plan = pipeline.plan([*asked, "backend=tensorrt"])
    assert (plan.replicas > 1, plan.ranks[0].memory.total <= 22000 * 2**20) == (True, True)
    paged = pipeline.plan([*asked, "backend=trtllm"])
    assert any("peak_memory_mib cannot be forecast" in note for note in paged.notes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("select.max.ttft_ms=nan", "Give a number"),
        ("hardware.bandwidth_gb_s=1e-300", "from 0.001"),
        ("hardware=h100 evaluate.input_len=200000", "the model has 131,072"),
        ("evaluate.concurrency=2 evaluate.arrival_rate=1", "Keep one"),
    ],
)
def test_no_layout_is_chosen_for_what_makes_no_sense(words, cause):
    assert cause in refused(*SMALL, "parallel=auto", *words.split()).sentence()


@pytest.mark.long
def test_what_no_layout_can_do_is_refused(llama):
    assert "ttft_ms is" in refused(*LARGE, "parallel=auto", "evaluate.concurrency=1", "select.max.ttft_ms=1").cause
    assert "hardware=h100" in refused("model=llama3_70b", "hardware.memory_gib=16", "parallel=auto").advice
    described = [llama.override, "hardware.sm=89", "hardware.memory_gib=10", "parallel=auto"]
    assert layout(pipeline.plan(described)) == (1, 1, 1)
    assert "bandwidth_gb_s" in refused(*described, "select.max.tpot_ms=5").advice
    assert "dtype.weights" in refused("model=llama3_8b", "hardware=a10", "dtype=fp8", "parallel=auto").sentence()


@pytest.mark.long
def test_the_gpus_of_every_host_count():
    asked = [*LARGE, "backend=tensorrt", "parallel=auto", "evaluate.concurrency=400", "hardware.count=4"]
    assert "within 4 GPUs" in refused(*asked).cause
    for more in (["launch=hosts", "launch.hosts=a,b,c"], ["launch=slurm"]):
        plan = pipeline.plan([*asked, *more])
        assert plan.launch.ranks_per_host == 4 < plan.total_ranks


def test_the_auto_batch_follows_the_concurrency_as_far_as_it_fits(llama):
    def batch(*words):
        return pipeline.plan(words).engine.limits.max_batch_size

    assert [batch(llama.override, f"evaluate.concurrency={n}") for n in (2, 20)] == [8, 20]
    assert batch(llama.override, "evaluate.concurrency=40", "parallel.dp=2") == 20
    plan = pipeline.plan([*SMALL, "evaluate.concurrency=64"])
    assert 8 < plan.engine.limits.max_batch_size < 64
    assert 0.93 < plan.ranks[0].memory.total / plan.device.memory <= 0.95


def test_a_draft_is_counted_in_the_layout_and_in_every_replica(llama):
    asked = [*SMALL, "parallel=auto", "evaluate.concurrency=16", "select.max.tpot_ms=1000"]
    alone, drafted = pipeline.plan(asked), pipeline.plan([*asked, "speculate=self"])
    assert (alone.total_ranks, drafted.total_ranks) == (1, 2)
    assert drafted.forecast.uncalibrated is None  # so its run teaches nothing

    asked = [llama.override, "speculate=self", "parallel.dp=2", "limits.max_batch_size=1"]
    both = 2 * pipeline.plan(asked).ranks[0].memory.total
    assert pipeline.plan([*asked, f"hardware.memory_gib={(both + 100) / 2**30}"])
    assert "of the draft" in refused(*asked, f"hardware.memory_gib={(both - 100) / 2**30}").cause


def test_advice_on_memory_uses_the_gpus_that_the_user_has():
    asked = ["model=llama3_70b", "hardware=h100", "backend=trtllm"]
    problem = refused(*asked, "hardware.count=8")
    assert (problem.fixes[0], "2 of your 8" in problem.cause) == ({"parallel.tp": 2}, True)
    assert pipeline.plan([*asked, "hardware.count=8", *typed(problem.fixes[0])])
    assert "No split over your 2 GPUs" in refused("model=llama3_70b", "hardware=l40s", "hardware.count=2").advice


@pytest.mark.long
def test_a_replay_keeps_the_layout_that_was_chosen(cli, llama, machine):
    machine("l4", "l4")
    asked = [llama.override, "evaluate=speed", "evaluate.input_len=8", "generation.max_new_tokens=2"]
    cli("run", *asked, "parallel=auto", "evaluate.concurrency=4", "limits.max_batch_size=2")
    first = Path("outputs/latest").resolve()
    cli("replay", first, "evaluate.concurrency=2")  # which one replica would hold
    plans = [json.loads((folder / "plan.json").read_text()) for folder in (first, Path("outputs/latest"))]
    assert [(plan["replicas"], bool(plan["sizing"])) for plan in plans] == [(2, True), (2, False)]


def test_plans_are_compared_by_their_forecasts_and_prices(cli):
    prices = ["vars.price={l4:0.7,h100:3,t4:0.3}", 'hardware.price_per_hour="${vars.price.${hardware.name}}"']
    asked = ["plan", "-m", *SMALL, "hardware=l4,h100,t4", "dtype=fp8", "parallel=auto", "evaluate.arrival_rate=4"]
    shown = cli(*asked, *prices).out  # a T4 has no FP8, which does not fail a sweep that names a best
    (folder,) = Path("outputs/reports").iterdir()
    *rows, last = csv.DictReader((folder / "summary.csv").read_text(encoding="utf-8-sig").splitlines())
    costs = [float(row["forecast.price_per_million_tokens"]) for row in rows]
    hourly = [price * int(row["GPUs"]) for price, row in zip((0.7, 3.0), rows, strict=True)]
    assert costs == pytest.approx([each / 3.6 for each in hourly], rel=0.01)  # 3.6 million tokens an hour
    assert (last["status"], "tpot_ms" in last) == ("refused", False)
    page = (folder / "report.html").read_text()
    for text in (shown, page):
        assert f"Best by forecast: #{1 + costs.index(min(costs))}" in text
        assert all(row["layout"] in text for row in rows)
    assert "nothing was built or measured" in page
    assert [path.name for path in Path("outputs").iterdir()] == ["reports"]
