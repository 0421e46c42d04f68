"""`parallel=auto` beyond one host: what a backend can start, the network, experts, and our own bound on a token."""

import json

import pytest

import pipeline
from tests.forecast.test_sizing import LENGTHS, layout, refused, typed

pytestmark = pytest.mark.long

LLAMA_70B = ["model=llama3_70b", "backend=vllm", *LENGTHS]


@pytest.fixture
def mixture(tmp_path):
    """The overrides for 470B parameters in 16 bits, which is more than eight H100s hold."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "num_hidden_layers": 24,
        "hidden_size": 8192,
        "intermediate_size": 8192,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 6144,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return [f"model={tmp_path}", "model.weights=random", "hardware=h100"]


def tpot_ms(*words):
    return pipeline.plan(words).forecast.tpot_ms.expected


def test_a_backend_of_one_host_is_refused_and_one_that_spans_hosts_is_offered(mixture):
    asked = [*mixture, "backend=trtllm_torch", "parallel=auto", "hardware.count=8"]
    assert list(refused(*asked).fixes) == [{"backend": "vllm", "launch": "slurm"}]
    plan = pipeline.plan([*asked, "backend=vllm", "launch=slurm"])
    assert (plan.total_ranks, plan.launch.job.nodes) == (16, 2)


def test_the_fix_for_too_few_gpus_is_never_a_host_that_nobody_builds(mixture):
    asked = [*mixture, "backend=vllm", "parallel=auto"]
    assert refused(*asked, "hardware.count=4").fixes[0] == {"hardware.count": 8, "launch": "slurm"}
    fix = refused(*asked, "hardware=gb200").fixes[0]
    assert fix == {"launch": "slurm"}
    assert pipeline.plan([*asked, "hardware=gb200", *typed(fix)]).launch.ranks_per_host == 4


def test_tp_across_hosts_pays_for_the_network_unless_nvlink_joins_them():
    asked = [*LLAMA_70B, "hardware=gb200", "parallel.tp=8", "evaluate.concurrency=64", "launch=slurm"]
    one_host = tpot_ms(*asked, "hardware.count=8")
    assert tpot_ms(*asked) == one_host

    # 160 all-reduces a step. Each GPU sends a quarter of the hidden states of 64 tokens, and of 63/250 of a prompt.
    step_bytes = 160 * (64 + 63 / 250 * 1000) * 8192 * 2 / 4
    slow, fast = (tpot_ms(*asked, "hardware.nvlink_gpus=null", f"hardware.network_gb_s={rate}") for rate in (5, 10))
    assert slow - fast == pytest.approx(step_bytes / 0.8 * (1 / 5e6 - 1 / 10e6), rel=0.02)
    assert fast > one_host


def test_uncounted_gpus_are_forecast_as_the_command_starts_them(mixture):
    plan = pipeline.plan([*mixture, *LENGTHS, "backend=vllm", "parallel=auto", "evaluate.arrival_rate=5"])
    again = pipeline.plan(plan.sizing.command[2:])
    assert (again.engine.parallel, again.replicas, again.launch.ranks_per_host) == (
        plan.engine.parallel,
        plan.replicas,
        8,
    )
    assert again.forecast.tpot_ms == plan.forecast.tpot_ms


def test_replicas_share_their_experts_where_none_holds_them_all(mixture):
    asked = [*mixture, "backend=vllm", "parallel=auto", "parallel.tp=4", "parallel.pp=1"]
    plan = pipeline.plan(asked)
    assert (layout(plan), plan.engine.parallel.ep) == ((4, 1, 4), 16)
    assert pipeline.plan(plan.sizing.command[2:]).engine.parallel.ep == 16
    assert layout(pipeline.plan([*asked, "parallel.ep=32"])) == (4, 1, 8)
    assert refused(*asked, "parallel.ep=false").key == "parallel"


def test_experts_across_hosts_pay_for_the_network(mixture):
    asked = [*mixture, *LENGTHS, "backend=vllm", "parallel.tp=8", "evaluate.concurrency=64", "parallel.dp=2"]
    asked += ["hardware=b300", "hardware.count=8", "launch=slurm"]
    assert tpot_ms(*asked, "hardware.network_gb_s=1") == tpot_ms(*asked)
    assert tpot_ms(*asked, "hardware.network_gb_s=1", "parallel.ep=true") > 2 * tpot_ms(*asked, "parallel.ep=true")


def test_a_token_takes_under_100_ms_unless_a_latency_is_bounded_or_nothing_reaches_that():
    asked = [*LLAMA_70B, "hardware=l40s", "parallel=auto", "evaluate.concurrency=4", "hardware.count=8"]
    default = pipeline.plan([*asked, "evaluate.concurrency=32"])
    bounded = pipeline.plan([*asked, "evaluate.concurrency=32", "select.max.ttft_ms=1e6"])
    assert default.forecast.tpot_ms.expected <= 100 < bounded.forecast.tpot_ms.expected
    assert default.total_ranks > bounded.total_ranks
    assert ["under 100 ms" in " ".join(plan.notes) for plan in (default, bounded)] == [True, False]

    unsplit_layers = pipeline.plan([*asked, "parallel.tp=1"])  # a token reads 140 GB at 864 GB/s
    assert 200 < unsplit_layers.forecast.tpot_ms.expected <= 400
    assert "under 400 ms" in " ".join(unsplit_layers.notes)


def test_a_replica_takes_a_power_of_two_of_a_boards_gpus_unless_a_degree_is_stated(mixture):
    asked = [*mixture, "hardware=b200", "backend=vllm", "parallel=auto"]
    assert layout(pipeline.plan(asked)) == (8, 1, 1)
    assert pipeline.plan([*asked, "parallel.tp=2", "parallel.ep=false"]).total_ranks == 6
