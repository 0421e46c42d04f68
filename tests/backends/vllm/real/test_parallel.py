"""A real vLLM gives transformers' greedy tokens however it is split, on one host and across two."""

import pytest

from tests import hosts
from tests.conftest import command
from tests.hosts import wait_for
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
LAYOUTS = {
    "tp2": ("llama", ["parallel=tp2"]),
    "pp2": ("llama", ["parallel=pp2"]),
    "dp2": ("llama", ["parallel.dp=2"]),
    "tp2-ep": ("mixtral", ["parallel=tp2", "parallel.ep=true"]),
    "dp2-ep": ("mixtral", ["parallel.dp=2", "parallel.ep=true"]),
}
# With a batch of one, both replicas get requests.
SETTINGS = ("evaluate=none", "limits.max_batch_size=1", "limits.max_seq_len=128")


@pytest.fixture(scope="module")
def network():
    with hosts.network() as made:
        yield made


@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_one_host(real_vllm, family, layout):
    name, parallel = LAYOUTS[layout]
    model = family(name)
    outcome = command(*vllm_run(model, real_vllm), *SETTINGS, *parallel)
    assert_tokens_equal(outcome.rows, model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_across_two_hosts(real_vllm, network, family, layout):
    name, parallel = LAYOUTS[layout]
    model = family(name)
    launch = ("launch=hosts", "launch.hosts=hostA:1,hostB:1", f"launch.ssh={network.ssh}")
    outcome = command(executable=network.pipeline("login", *vllm_run(model, real_vllm), *SETTINGS, *parallel, *launch))
    assert_tokens_equal(outcome.rows, model)
    assert outcome.result["hosts"] == ["hostA", "hostB"]
    wait_for(lambda: not network.processes(), seconds=30)
