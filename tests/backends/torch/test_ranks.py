"""The torch backend on several ranks of a CPU, where gloo stands in NCCL's place."""

from pathlib import Path

import pytest

import pipeline
from tests.backends.torch.conftest import ON_THE_CPU
from tests.conftest import command
from tests.launch.test_hosts import across as across
from tests.launch.test_hosts import network as network
from tests.launch.test_supervision import ending, right_tokens
from tests.launch.test_supervision import generating as generating
from tests.models.test_families import assert_matches
from tests.quant.test_published import base as base
from tests.quant.test_published import error
from tests.quant.test_published import published as published
from tests.tiny import PROMPTS

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("llama_tied", 2, 2), ("gpt_oss", 2, 1), ("olmo2", 3, 1), ("baichuan2_13b", 2, 1)]
)
def test_ranks_match_the_reference(family, name, tp, pp):
    engine = assert_matches(family(name), *ON_THE_CPU, f"parallel.tp={tp}", f"parallel.pp={pp}")
    assert engine.world_size == tp * pp


def test_ranks_that_split_a_group_of_scales_are_exact(published):
    assert error(published("gptq_act_order"), *ON_THE_CPU, "parallel=tp2", "dtype.compute=float32") < 1e-4


def test_replicas_side_by_side_each_with_a_draft_on_its_ranks(llama):
    with pipeline.load([llama.override, *ON_THE_CPU, "parallel=tp2", "parallel.dp=2", "speculate=self"]) as engine:
        rows = [*engine.generate(PROMPTS, max_new_tokens=12), *engine.generate(PROMPTS[:1], max_new_tokens=12)]
    for row in rows:
        assert row.token_ids == llama.generate(row.prompt_token_ids, 12)


def test_ranks_listen_only_on_loopback_and_a_killed_one_is_named(generating):
    driver, ranks = generating(*ON_THE_CPU)
    listening = {port.laddr.ip for rank in ranks for port in rank.net_connections("inet") if not port.raddr}
    assert listening == {"127.0.0.1"}
    shared = {each.path for rank in ranks for each in rank.memory_maps() if each.path.startswith("/dev/shm/")}
    ranks[1].kill()
    assert ending(driver).err.startswith(f"Failed: Rank 1 (pid {ranks[1].pid})")
    assert not any(Path(path).exists() for path in shared)


def test_a_rank_that_stalls_is_named_and_not_the_one_that_waits_for_it(generating):
    driver, ranks = generating(*ON_THE_CPU, "launch.stall_timeout_s=4")
    ranks[1].suspend()
    assert ending(driver).err.startswith("Failed: Rank 1 stalled")


@pytest.mark.slow
def test_a_tp_group_spans_two_hosts(across, llama):
    asked = ["run", *ON_THE_CPU, "parallel=tp2", "launch.hosts=hostA,hostB", "generation.max_new_tokens=6"]
    outcome = command(executable=across(*asked))
    right_tokens(outcome.rows, llama, 6)
    assert outcome.result["hosts"] == ["hostA", "hostB"]
