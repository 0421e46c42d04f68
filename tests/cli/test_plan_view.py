"""What `pipeline plan` prints: its answer first, and then only the details that say something."""

import re

from msgspec.structs import replace

import pipeline
from pipeline.cli.plan_view import _abbreviate, show_plan
from pipeline.cli.terminal import Terminal
from pipeline.text import format_bytes

ON_H100 = ("model=llama7b", "hardware=h100")


def labels(text):
    return re.findall(r"^  (\w+(?: cache)?)  ", text, re.MULTILINE)


def test_a_plan_leads_with_its_fit_its_speed_and_its_stages(cli, llama):
    cli("convert", llama.override)
    plan = pipeline.plan([llama.override])
    answer, details = cli("plan", llama.override).out.split("\n\n")
    assert answer.startswith(f"Plan: fits on the CPU, in {format_bytes(plan.ranks[0].memory.total)} of ")
    assert "blocked" not in answer
    assert labels(answer)[:5] == ["speed", "convert", "build", "run", "evaluate"]
    assert f"convert   cached as {plan.stages['convert'].key}\n  build     needed: " in answer
    assert labels(details) == ["model", "engine", "limits", "memory", "KV cache", "forecast"]


def test_a_cpu_holds_all_the_ranks_of_its_host(cli):
    asked = ["model=llama7b", "model.weights=random", "model.shape.num_hidden_layers=1", "evaluate=none"]
    asked += ["limits.max_batch_size=1", "parallel.tp=2", "parallel.dp=2"]
    one_replica = sum(rank.memory.total for rank in pipeline.plan(asked).ranks)
    assert f", in {format_bytes(2 * one_replica)} of " in cli("plan", *asked).out.splitlines()[0]


def test_ranks_get_a_table_only_where_their_memory_differs(cli):
    plan = pipeline.plan([*ON_H100, "parallel=tp2"])
    shown = cli("plan", *ON_H100, "parallel=tp2").out
    used, total = format_bytes(plan.ranks[0].memory.total), format_bytes(plan.device.memory)
    assert shown.startswith(f"Plan: fits on 2 × h100 (sm90), in {used} of {total} (per GPU). It is blocked")
    assert f"weights {format_bytes(plan.ranks[0].memory.weights)}" in shown
    assert "layers" not in shown
    assert re.search(r"\n +2 +22-31 ", cli("plan", *ON_H100, "parallel.pp=3").out)


def test_the_headline_claims_no_fit_that_was_not_found(capfd):
    plan = pipeline.plan(ON_H100)
    for memory, expected in ((2**30, "Plan: does not fit on 1 × h100"), (None, "whose memory is unknown")):
        show_plan(Terminal(), replace(plan, device=replace(plan.device, memory=memory)))
        assert expected in capfd.readouterr().out.splitlines()[0]


def test_a_count_of_parameters_has_no_exponent():
    counts = (427_000, 134_515_008, 999_885_952, 6_738_415_616, 1_026_000_000_000)
    assert [_abbreviate(count) for count in counts] == ["427K", "135M", "1B", "6.74B", "1.03T"]


def test_a_sizing_plan_leads_with_its_layout_and_a_sweep_with_its_best_point(cli):
    sized = cli("plan", *ON_H100, "parallel=auto", "evaluate.arrival_rate=20").out
    assert labels(sized)[:2] == ["layout", "speed"]
    assert sized.splitlines()[-1].startswith("  pipeline evaluate ")
    swept = cli("plan", "-m", *ON_H100, "dtype=fp16,int8").out.splitlines()
    assert swept[0].endswith("1 H100, with int8")
    assert "#2 dtype=int8" in swept[1]
    assert swept[-1].startswith("Report: ")
