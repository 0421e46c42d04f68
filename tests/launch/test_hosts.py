"""launch=hosts, and the user's own mpiexec, across network namespaces with both MPIs."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import pipeline
from pipeline.launch.link import KEY_VARIABLE
from pipeline.system.host import host_cores
from tests import hosts
from tests.conftest import command
from tests.hosts import OPEN_MPI, need, wait_for
from tests.launch.test_supervision import ending, rank_processes, right_tokens, rows_so_far

pytestmark = pytest.mark.slow
SHORT = ("run", "generation.max_new_tokens=6")


@pytest.fixture(scope="module")
def network():
    with hosts.network() as made:
        yield made


@pytest.fixture(params=["MPICH", "Open MPI"])
def mpi(request):
    """The environment that picks a library."""
    if request.param == "MPICH":
        return {}
    need(OPEN_MPI, "Debian's openmpi-bin")
    return {"MPI4PY_LIBMPI": OPEN_MPI}


@pytest.fixture
def across(network, llama):
    def line(*words, on="login", **env):
        return network.pipeline(on, *words, llama.override, "launch=hosts", f"launch.ssh={network.ssh}", **env)

    yield line
    try:
        wait_for(lambda: not network.processes(), seconds=30)
    finally:
        network.clear(*hosts.ADDRESSES)


def places():
    logs = sorted(Path("outputs/latest/logs").rglob("rank*.log"))
    return [re.search(r"place (\d) on (\w+)", log.read_text()).groups() for log in logs]


@pytest.mark.parametrize(
    ("mpi", "layout", "on"),
    [("MPICH", "tp2", "hostA"), ("MPICH", "pp2", "login"), ("Open MPI", "tp2", "login")],
    indirect=["mpi"],
)
def test_two_hosts_give_transformers_tokens(across, llama, mpi, layout, on):
    outcome = command(executable=across(*SHORT, f"parallel={layout}", "launch.hosts=hostA,hostB", on=on, **mpi))
    right_tokens(outcome.rows, llama, 6)
    assert (outcome.result["world_size"], outcome.result["hosts"]) == (2, ["hostA", "hostB"])
    assert places() == [("0", "hostA"), ("0", "hostB")]


def test_a_tp_group_stays_on_one_host(across, llama):
    Path("hosts").write_text("hostA slots=3\nhostB slots=3\n")
    outcome = command(executable=across(*SHORT, "parallel=tp2pp2", "launch.hostfile=hosts"))
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("1", "hostA"), ("0", "hostB"), ("1", "hostB")]


def test_replicas_spread_over_the_hosts_and_share_their_cores(across, llama):
    outcome = command(executable=across(*SHORT, "parallel.dp=3", "launch.hosts=hostA,hostB"))
    right_tokens(outcome.rows, llama, 6)
    assert outcome.result["hosts"] == [host for _, host in places()] == ["hostA", "hostA", "hostB"]
    logs = sorted(Path("outputs/latest/logs").rglob("rank0.log"))
    threads = [int(re.search(r"with (\d+) thread", log.read_text())[1]) for log in logs]
    assert threads == [max(1, host_cores() // 2)] * 2 + [host_cores()]


def test_hosts_that_cannot_run_are_named_before_any_work(across, network):
    (edited := Path("text.py").resolve()).write_text("# another version")
    with network.changed("hostB", f"mount --bind {edited} {Path(pipeline.__file__).with_name('text.py')}"):
        said = command(executable=across(*SHORT, "parallel.tp=3", "launch.hosts=hostA,hostB,hostC"), code=2).err
    _, other_source, unreachable = said.splitlines()
    assert re.search(r"hostB.*source [0-9a-f]{8}.* [0-9a-f]{8}", other_source)
    assert f"`{network.ssh} hostC true`" in unreachable
    assert not Path("outputs").exists()


def test_a_host_that_cannot_see_the_engine_is_named(across, network):
    (cache := Path("outputs/cache").resolve()).mkdir(parents=True)
    line = across(*SHORT, "parallel=tp2", "launch.hosts=hostA,hostB")
    with network.changed("hostB", f"mount -t tmpfs tmpfs {cache}"):
        for code in (1, 2):  # once it has been built, and then ahead of the run
            said = command(executable=line, code=code).err
            assert re.search(f"hostB.*{re.escape(str(cache))}/engines/", said)
            assert "hostA" not in said


@pytest.fixture
def generating(across):
    def start(*words, **env):
        Path("many.txt").write_text("Hello\n" * 20_000)
        line = across("run", "parallel=tp2", "launch.hosts=hostA,hostB", "prompts.file=many.txt", *words, **env)
        driver = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        wait_for(lambda: driver.poll() is not None or rows_so_far())
        assert driver.poll() is None, ending(driver)
        return driver, rank_processes()

    return start


def test_the_key_and_the_environment_go_only_where_they_should(generating, network, mpi):
    given = {"NCCL_DEBUG": "WARN", "MINE": "a b", "HF_TOKEN": "hf_secret", "CUDA_VISIBLE_DEVICES": "7"}
    driver, ranks = generating("launch.forward=MINE", **given, **mpi)
    env = ranks[1].environ()
    assert {name: env.get(name) for name in given} == given | {"HF_TOKEN": None, "CUDA_VISIBLE_DEVICES": None}
    assert not any(env[KEY_VARIABLE] in " ".join(process.cmdline()) for process in network.processes())

    ranks[1].kill()
    outcome = ending(driver)
    assert outcome.code == 1
    assert re.match(r"Failed: Rank 1 \(pid \d+\) died.*\n  Host: hostB\n  Log: .*rank1.log", outcome.err)
    written = [outcome.out.encode(), *(file.read_bytes() for file in Path("outputs").rglob("*") if file.is_file())]
    assert not any(secret.encode() in text for text in written for secret in (env[KEY_VARIABLE], "hf_secret"))


def test_a_killed_driver_leaves_no_rank_even_a_stopped_one(generating, mpi):
    driver, ranks = generating(**mpi)
    ranks[1].suspend()
    driver.kill()
    assert ending(driver).code == -signal.SIGKILL


def test_a_host_that_stalls_is_named(generating):
    driver, ranks = generating("launch.stall_timeout_s=4")
    ranks[1].suspend()
    assert re.match(r"Failed: Rank 1 stalled.*\n  Host: hostB\n", ending(driver).err)


def test_the_users_own_mpiexec_may_span_hosts(across, network, llama):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-launcher", "ssh", "-launcher-exec", network.ssh]
    under = [*mpiexec, "-hosts", "hostA,hostB", "-n", 2]
    outcome = command(executable=network.pipeline("login", *SHORT, llama.override, "parallel=pp2", under=under))
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("0", "hostB")]
    assert json.loads(Path("outputs/latest/plan.json").read_text())["launch"]["inherited"]
