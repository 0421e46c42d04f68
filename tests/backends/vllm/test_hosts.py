"""backend=vllm across hosts and Slurm's nodes, in network namespaces, against the stand-in."""

import json
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from pipeline.launch.link import KEY_VARIABLE
from pipeline.system.host import host_cores
from tests import hosts
from tests.conftest import command
from tests.hosts import ADDRESSES, wait_for
from tests.launch.test_supervision import ending, rows_so_far
from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run

pytestmark = pytest.mark.slow
RECORD = "STANDIN_VLLM_RECORD"


@pytest.fixture(scope="module")
def network():
    with hosts.network() as made:
        yield made


@pytest.fixture
def across(network, standin_vllm, vllm_starts, tmp_path):
    """across(model, *words) is a command line for two hosts. No process may be left on any host."""

    def line(model, *words, **env):
        launch = ["launch=hosts", "launch.hosts=hostA,hostB", f"launch.ssh={network.ssh}", f"launch.forward={RECORD}"]
        env[RECORD] = str(tmp_path / "vllm-starts.jsonl")
        return network.pipeline("login", *vllm_run(model, standin_vllm), *launch, *words, **env)

    yield line
    try:
        wait_for(lambda: not network.processes(), seconds=30)
    finally:
        network.clear(*ADDRESSES)


def by_node(starts):
    return sorted(starts, key=lambda start: start["arguments"]["node_rank"])


def start_driver(line):
    return psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_one_deployment_spans_the_hosts(across, family, vllm_starts):
    mixtral = family("mixtral")
    words = ["parallel.tp=2", "parallel.dp=2", "parallel.ep=4", "evaluate=none"]
    words += ["hardware=h100", "launch.devices=[2,3]"]  # the stand-in computes on the CPU all the same
    outcome = command(executable=across(mixtral, *words, VLLM_LOGGING_LEVEL="DEBUG", VLLM_API_KEY="mine"))
    assert_tokens_equal(outcome.rows, mixtral)
    assert outcome.result["hosts"] == ["hostA", "hostA", "hostB", "hostB"]
    assert "VLLM_API_KEY" not in json.loads(Path("outputs/latest/plan.json").read_text())["launch"]["forwarded"]

    first, second = by_node(vllm_starts())
    for start, host in ((first, "hostA"), (second, "hostB")):
        arguments = start["arguments"]
        assert (arguments["nnodes"], arguments["data_parallel_size"]) == (2, 2)
        assert arguments["enable_expert_parallel"]
        assert arguments["master_addr"] == ADDRESSES["hostA"]

        env = start["env"]
        assert (env["VLLM_HOST_IP"], env["GLOO_SOCKET_IFNAME"]) == (ADDRESSES[host], "eth0")
        assert env["CUDA_VISIBLE_DEVICES"] == "2,3"
        assert env["VLLM_LOGGING_LEVEL"] == "DEBUG"
        assert not {KEY_VARIABLE, "PMI_RANK", "PMI_FD", "NCCL_SOCKET_IFNAME"} & env.keys()
    assert (first["arguments"]["host"], first["arguments"]["api_server_count"]) == ("127.0.0.1", 1)
    assert second["arguments"]["headless"]


def test_a_node_that_dies_is_named(across, llama, vllm_starts):
    line = across(llama, "parallel=pp2", "evaluate=none")
    Path("prompts.json").write_text(json.dumps(["Hello"] * 5000))
    driver = start_driver(line)
    wait_for(lambda: driver.poll() is not None or rows_so_far())
    psutil.Process(by_node(vllm_starts())[1]["pids"][0]).kill()

    outcome = ending(driver)
    assert outcome.code == 1
    assert re.match(r"Failed: Rank 1 failed: vLLM was killed.*\n  Host: hostB\n  Log: .*rank1.log", outcome.err)


def test_a_node_that_cannot_start_is_named(across, network, llama, standin_vllm):
    broken = Path("broken").resolve()
    broken.write_text("#!/bin/sh\necho 'ImportError: libcuda.so.1'\nexit 1\n")
    broken.chmod(0o755)
    with network.changed("hostB", f"mount --bind {broken} {standin_vllm}"):
        said = command(executable=across(llama, "parallel.dp=2", "evaluate=none"), code=1).err
    assert re.match(r"Failed: Rank 1 failed: .*libcuda.so.1\n  Host: hostB\n  Log: .*rank1.log", said)


def test_a_host_without_the_model_or_the_program_is_named_before_any_work(across, network, llama, standin_vllm):
    programs = Path(standin_vllm).parent
    with network.changed("hostB", f"mount -t tmpfs tmpfs {llama.path}; mount -t tmpfs tmpfs {programs}"):
        said = command(executable=across(llama, "parallel=tp2", "evaluate=none"), code=2).err
    assert re.findall(r"Host (\w+) .*, (/\S+)\. ", said) == [("hostB", str(programs)), ("hostB", str(llama.path))]


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_node_outlives_the_driver(across, llama, vllm_starts, sent, code):
    driver = start_driver(across(llama, "parallel=tp2", "evaluate=none"))
    wait_for(lambda: driver.poll() is not None or len(vllm_starts()) == 2)
    driver.send_signal(sent)
    assert ending(driver).code == code


def test_a_slurm_job_has_one_task_on_each_node(standin_vllm, vllm_starts, llama, tmp_path):
    words = ("launch=slurm", "launch.nodes=2", "parallel=tp2", "parallel.dp=2", "evaluate.parity=false")
    with hosts.slurm() as cluster:
        record = {RECORD: str(tmp_path / "vllm-starts.jsonl")}
        outcome = command(executable=cluster.pipeline("login", *vllm_run(llama, standin_vllm), *words, **record))
    assert_tokens_equal(outcome.rows, llama)
    assert outcome.result["hosts"] == ["hostA", "hostA", "hostB", "hostB"]
    assert outcome.result["metrics"]["peak_memory_mib"] > 200  # the server's, which has torch, and not the worker's
    assert {"--ntasks=2", "--cpus-per-task=2", "--cpu-bind=none"} <= set(outcome.result["launch_command"])
    envs = [start["env"] for start in by_node(vllm_starts())]
    assert [env["VLLM_HOST_IP"] for env in envs] == [ADDRESSES["hostA"], ADDRESSES["hostB"]]
    assert [env["OMP_NUM_THREADS"] for env in envs] == [str(max(1, host_cores() // 2))] * 2
    assert not any("GLIBC_TUNABLES" in env for env in envs)
