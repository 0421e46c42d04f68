"""A real vLLM gives transformers' greedy tokens however it is split, on one host and across two."""

import pytest

import pipeline
from tests import hosts
from tests.conftest import command
from tests.hosts import wait_for
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
LAYOUTS = {"tp2": "parallel.tp=2", "pp2": "parallel.pp=2", "dp2": "parallel.dp=2"}
# With a batch of one, both replicas get requests.
SETTINGS = ("evaluate=none", "limits.max_batch_size=1", "limits.max_seq_len=128")


@pytest.fixture(scope="module")
def network():
    with hosts.network() as made:
        yield made


@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_one_host(real_vllm, llama, layout):
    outcome = command(*vllm_run(llama, real_vllm), "hardware=auto", *SETTINGS, LAYOUTS[layout])
    assert_tokens_equal(outcome.rows, llama)


@pytest.mark.parametrize("layout", ["tp2", "dp2"])
def test_with_expert_parallelism(real_vllm, family, layout):
    mixtral = family("mixtral")
    words = [*vllm_run(mixtral, real_vllm), "hardware=auto", *SETTINGS]
    if not pipeline.plan(words).device.is_gpu:
        pytest.skip("vLLM has expert parallelism only on GPUs")
    outcome = command(*words, LAYOUTS[layout], "parallel.ep=true")
    assert_tokens_equal(outcome.rows, mixtral)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_across_two_hosts(real_vllm, network, llama, layout):
    words = [*vllm_run(llama, real_vllm), *SETTINGS, LAYOUTS[layout]]
    words += ["launch=hosts", "launch.hosts=hostA:1,hostB:1", f"launch.ssh={network.ssh}"]
    outcome = command(executable=network.pipeline("login", *words))
    assert_tokens_equal(outcome.rows, llama)
    assert outcome.result["hosts"] == ["hostA", "hostB"]
    wait_for(lambda: not network.processes(), seconds=30)
