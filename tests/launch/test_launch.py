"""Where ranks are placed, what Slurm is asked for, and who may speak to the driver."""

import os
import pickle
import select
import socket
from pathlib import Path

import pytest

import pipeline
from pipeline.launch import link, slurm
from pipeline.launch.messages import RankHello
from pipeline.launch.processes import MachineId
from pipeline.launch.rank_table import RankTable
from pipeline.system import host
from tests.conftest import command
from tests.models import test_hub
from tests.problems import find_problem, only_problem, problems_of

hub = test_hub.hub
TP2 = "parallel.tp=2 × pp=1"
GPUS = ("hardware=l4", "backend.library=rtx")


@pytest.fixture
def planned(llama):
    return lambda *overrides: pipeline.plan([llama.override, "launch.ssh=true", *overrides])


@pytest.mark.parametrize(
    ("overrides", "placed"),
    [
        (["parallel=tp2", "launch.hosts=a,b"], {"a": 1, "b": 1}),
        (["parallel=tp2", "launch.hosts=[a:2, b:2]"], {"a": 2}),
        (["parallel=tp2pp2", "launch.hosts=a:3,b:3"], {"a": 2, "b": 2}),
        (["parallel=tp2pp2", "launch.hosts=a:3,b:1"], {"a": 3, "b": 1}),
        (["parallel=tp2pp2", "launch.hosts=a:1,b:2,c:5"], {"b": 2, "c": 2}),
        (["parallel.tp=2", "parallel.pp=3", "launch.hosts=a,b"], {"a": 4, "b": 2}),
        (["parallel.tp=3", "launch.hosts=Big,b,Big"], {"Big": 2, "b": 1}),
        (["parallel=tp2", "launch.hosts=a,b", *GPUS, "hardware.count=1"], {"a": 1, "b": 1}),
        (["parallel=tp2pp2", "launch.hosts=a,b,c", *GPUS, "hardware.count=3"], {"a": 2, "b": 2}),
    ],
)
def test_ranks_are_placed_with_tp_groups_whole_where_they_fit(planned, overrides, placed):
    plan = planned("launch=hosts", *overrides)
    assert [(host.name, host.ranks) for host in plan.launch.hosts] == list(placed.items())
    assert ",".join(f"{name}:{ranks}" for name, ranks in placed.items()) in plan.launch.command


@pytest.mark.parametrize(
    "saved",
    [
        b"a:2\nb:2\n",
        b"# ours\n\n  a slots=2 max_slots=8\nb\tslots = 2  # the new one",
        b"a\na\nb\nb\n",
        "a slots=2\r\nb slots=2\r\n".encode("utf-8-sig"),
        "a:2\r\nb:2\r\n".encode("utf-16"),
        b"a:2\rb:2\r",
    ],
)
def test_a_hostfile_as_people_save_it(planned, saved):
    Path("my hosts").write_bytes(saved)
    plan = planned("launch=hosts", "launch.hostfile=my hosts", "parallel=tp2pp2")
    assert [(host.name, host.ranks) for host in plan.launch.hosts] == [("a", 2), ("b", 2)]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"key": "launch", "value": "hosts"}),
        (["launch.hosts=a:1", "parallel=tp2"], {"value": 2, "limit": 1}),
        (["launch.hosts=a:8", "parallel=tp2", *GPUS, "hardware.count=1"], {"subject": TP2, "value": 2, "limit": 1}),
        (["launch.hosts=-v"], {"key": "launch.hosts", "value": "-v"}),
        (["launch.hosts=a:0"], {"key": "launch.hosts", "value": "a:0"}),
        (["launch.hostfile=absent"], {"key": "launch.hostfile", "value": "absent"}),
        (["launch.hosts=a", "launch.hostfile=good"], {"key": "launch.hostfile", "value": "good"}),
        (["launch.hosts=a", "launch.ssh=./absent"], {"key": "launch.ssh", "value": "./absent"}),
        (["launch.hosts=a", "launch.forward=TOKEN=secret"], {"key": "launch.forward", "value": ["TOKEN"]}),
    ],
)
def test_a_bad_list_of_hosts_is_refused(refused, llama, overrides, expected):
    Path("good").write_text("a\n")
    find_problem(refused("plan", llama.override, "launch=hosts", "launch.ssh=true", *overrides), **expected)


def test_memory_is_counted_for_each_host(planned):
    limits = ("parallel=tp2", "limits.max_batch_size=1")
    one_rank = max(rank.memory.total for rank in planned(*limits).ranks)
    tight = (*limits, f"hardware.memory_gib={1.5 * one_rank / 2**30}")
    assert planned(*tight, "launch=hosts", "launch.hosts=a,b")
    problem = only_problem(problems_of(planned, *tight))
    assert one_rank < problem.limit < problem.value


def test_hosts_without_their_launcher_are_called_out(planned):
    assert any("launch.hosts=a" in note and "launch=hosts" in note for note in planned("launch.hosts=a").notes)


@pytest.mark.parametrize(
    ("affinities", "threads"), [([range(8)] * 2, 4), ([range(8), range(8, 16)], 8), ([range(8)] * 9, 1)]
)
def test_ranks_share_only_the_cores_that_they_have_in_common(monkeypatch, affinities, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(host, "host_cores", lambda: 8)
    assert host.threads_for_rank(list(map(set, affinities))) == threads


@pytest.fixture
def login_node(tmp_path, monkeypatch):
    """Answers what a login node asks of Slurm. tests/launch/test_slurm.py has the real thing."""
    for program, answer in {"srun": "\tnone\n\tpmi2", "sinfo": "gpu:l4:8", "sbatch": "7"}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.mark.parametrize(
    ("overrides", "asked"),
    [
        (["hardware=cpu"], "--nodes=1 --ntasks-per-node=1"),
        (["hardware=cpu", "parallel=tp2pp2", "launch.nodes=2"], "--nodes=2 --ntasks-per-node=2"),
        ([*GPUS, "parallel=tp2pp2"], "--nodes=1 --ntasks-per-node=4 --gres=gpu:4"),
        ([*GPUS, "parallel=tp2pp2", "hardware.count=3"], "--nodes=2 --ntasks-per-node=2 --gres=gpu:2"),
        (
            [*GPUS, "launch.gpu_type=L4", "launch.threads=4", "launch.time=90", "launch.sbatch=--mem 1G -C a"],
            "--nodes=1 --ntasks-per-node=1 --gres=gpu:L4:1 --time=90 --cpus-per-task=4 --mem=1G -Ca",
        ),
    ],
)
def test_the_job_asks_for_what_the_plan_needs(cli, login_node, llama, overrides, asked):
    assert f" sbatch {asked}\n" in cli("plan", llama.override, "launch=slurm", *overrides).out


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["hardware=auto"], {"key": "launch", "fixes": [{"hardware": "cpu"}]}),
        (["hardware=auto", "backend=tensorrt"], {"key": "launch", "fixes": []}),
        (["launch.account=a\necho b"], {"key": "launch.account"}),
        (["parallel.tp=2000000000"], {"key": "parallel.tp", "limit": 6}),
        (["launch.pmi=pmix", "parallel=tp2"], {"key": "launch.pmi", "fixes": [{"launch.pmi": "pmi2"}]}),
        ([*GPUS, "parallel=tp2", "hardware.count=1", "launch.nodes=1"], {"subject": TP2, "value": 2, "limit": 1}),
    ],
)
def test_a_job_that_cannot_be_right_is_refused(refused, login_node, llama, overrides, expected):
    find_problem(refused("plan", llama.override, "launch=slurm", "hardware=cpu", *overrides), **expected)


@pytest.mark.parametrize(
    ("overrides", "facts"),
    [
        (["launch.sbatch=-N 2"], ["-N2", "launch.nodes"]),
        (["launch.sbatch=--gres gpu:8"], ["--gres=gpu:8", "launch.gpu_type"]),
        (["launch.sbatch=--time=5", "launch.time=6"], ["--time=5"]),
        (["launch.sbatch=mem=5"], ["'mem=5'"]),
        (["launch.sbatch=--comment='a"], ["quotation"]),
    ],
)
def test_a_bad_sbatch_option_is_refused(refused, login_node, llama, overrides, facts):
    problems = refused("plan", llama.override, "launch=slurm", "hardware=cpu", *overrides)
    problem = only_problem(problems, key="launch.sbatch")
    assert all(fact in problem.cause + problem.advice for fact in facts)


def test_a_time_is_never_taken_for_the_number_that_yaml_makes_of_it(cli, login_node, llama):
    Path("job.yaml").write_text("hardware: cpu\nlaunch:\n  name: slurm\n  time: 1:30:00\n")
    assert "--time=1:30:00" in cli("plan", llama.override, "recipe=job.yaml").out
    Path("conf/launch").mkdir(parents=True)
    Path("conf/launch/ours.yaml").write_text("name: slurm\ntime: 1:30:00\n")
    assert "--time=1:30:00" in cli("plan", llama.override, "launch=ours", "hardware=cpu").out


def test_an_engine_is_not_kept_up_from_a_login_node(login_node, llama):
    with (
        pytest.raises(pipeline.Refused, match="salloc"),
        pipeline.load([llama.override, "launch=slurm", "hardware=cpu"]),
    ):
        pass


@pytest.mark.long
def test_a_draft_alone_is_worth_a_job_which_has_a_gpu_to_build_it(machine, cli, login_node, llama):
    machine("l4")
    words = ["build", llama.override, "hardware=l4", "limits.max_seq_len=128"]
    cli(*words)
    assert "submitted job 7" in cli(*words, "speculate=self", "launch=slurm", "launch.detach=true").out
    assert "#SBATCH --gres=gpu:1\n" in Path("outputs/latest/job.sbatch").read_text()


@pytest.mark.long
def test_a_drafts_weights_are_fetched_before_the_job_too(login_node, hub, llama):
    env, draft = hub.env | {"PATH": os.environ["PATH"]}, ["speculate=draft", "speculate.model=org/tiny"]
    command("build", llama.override, *draft, "launch=slurm", "hardware=cpu", "launch.detach=true", env=env)
    hub.asked.clear()
    on_a_node = env | {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "localhost"}
    outcome = command(executable=("sh", "outputs/latest/job.sbatch"), env=on_a_node)
    assert (outcome.statuses[:2], hub.asked) == (["done", "done"], [])
    assert len(list(Path("outputs/cache/engines").iterdir())) == 2


def test_the_weights_are_fetched_before_the_job_which_then_needs_no_network(login_node, hub):
    env = hub.env | {"PATH": os.environ["PATH"]}
    said = command("convert", "model=org/tiny", "launch=slurm", "hardware=cpu", "launch.detach=true", env=env).out
    assert "submitted job 7" in said
    assert not Path("outputs/cache/checkpoints").exists()
    hub.asked.clear()
    on_a_node = env | {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "localhost"}
    outcome = command(executable=("sh", "outputs/latest/job.sbatch"), env=on_a_node)
    assert (outcome.statuses[0], outcome.result["job_id"], hub.asked) == ("done", "7", [])


@pytest.mark.parametrize(
    ("said", "why"),
    [
        ("JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05", "was cancelled"),
        ("JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT", "was cancelled due to time limit"),
        # From Slurm 25.05, src/slurmd/slurmstepd/req.c.
        ("JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 DUE to SIGNAL Terminated", "was cancelled"),
        ("JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 DUE TO NODE FAILURE, SEE X", "was cancelled due to node failure"),
        ("JOB 6 ON a CANCELLED AT 2026-01-02T03:04:05", None),
    ],
)
def test_slurms_reason_for_stopping_a_job_is_found(said, why):
    assert slurm.cancellation_reason("7", f"  run generating\nslurmstepd-a: error: *** {said} ***\n") == why


def test_a_job_is_gone_only_in_a_final_state(monkeypatch):
    """The names are those of job_state_string, in Slurm 26.05's src/common/slurm_protocol_defs.c."""

    def state(name):
        monkeypatch.setattr(slurm, "run_command", lambda *_: name and f"{name} None\n")
        return slurm.BatchJob("7").state()

    for name in ("STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"):
        assert state(name) == name.lower()
    for name in ("", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "DEADLINE", "OUT_OF_MEMORY"):
        assert state(name) is None


@pytest.mark.parametrize(
    "listed",
    [
        "srun: MPI types are...\nsrun: pmi2\nsrun: pmix_v3\nsrun: pmix_v4\n",
        "MPI plugin types are...\n\tpmi2\nspecific pmix plugin versions available: pmix_v3,pmix_v4\n",
    ],
)
def test_the_mpi_types_are_read_in_either_form(monkeypatch, listed):
    monkeypatch.setattr(slurm, "run_command", lambda *_: listed)
    assert slurm.pmi_types() == ["pmi2", "pmix_v3", "pmix_v4"]


def test_a_batch_script_keeps_a_path_as_text(planned, login_node):
    plan = planned("launch=slurm", "hardware=cpu")
    script = slurm.batch_script(plan, plan.launch.job, Path("/a b/$(c)"), Path('/a "b"/%j'))
    assert '#SBATCH --output="/a \\"b\\"/%%j"\n' in script
    assert script.endswith(" resume '/a b/$(c)'\n")


class Unpickled:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.fixture
def rendezvous(monkeypatch):
    rendezvous = link.Rendezvous(("127.0.0.1", "127.0.0.1"))
    monkeypatch.setattr(link, "_job_key", rendezvous.key.encode)
    yield rendezvous
    rendezvous.close()


def test_a_link_carries_only_what_the_key_has_signed(rendezvous):
    with link.connect(rendezvous.address) as rank, rendezvous.authenticate(rendezvous.accept()) as driver:
        rank.send("hello")
        assert driver.recv() == "hello"
        driver.send(Unpickled())
        for forged in (rank.recv_bytes(), bytes(32) + pickle.dumps(Unpickled()), b""):
            rank.send_bytes(forged)
            with pytest.raises(ConnectionError, match="signature"):
                driver.recv()
    assert not Path("unpickled").exists()


def test_the_rank_that_died_first_is_blamed_whichever_is_noticed(rendezvous, planned):
    roster, ranks = RankTable(planned("parallel=tp2"), Path(), 0, pytest.fail), []
    elsewhere = MachineId("elsewhere", "", "")
    for number in range(2):
        ranks.append(link.connect(rendezvous.address))
        roster.register(rendezvous.authenticate(rendezvous.accept()), RankHello(number, 100 + number, elsewhere))
    for rank in ranks:
        rank.send("still unread")
    for rank, control in reversed(list(zip(ranks, roster, strict=True))):
        rank.close()
        hung_up = select.poll()
        hung_up.register(control, select.POLLRDHUP)
        assert hung_up.poll(60_000)
    first = next(iter(roster.values()))
    for failure in (roster.disconnect_failure(first), roster.error_failure(first, "a peer has gone")):
        assert str(failure).startswith("Rank 1 (pid 101) died")
    for each in (*roster, roster):
        each.close()


def test_a_caller_without_the_key_is_turned_away_and_holds_nothing_up(rendezvous, monkeypatch):
    with socket.create_connection(rendezvous.socket.getsockname()) as slow, rendezvous.accept() as accepted:
        slow.sendall(b"GET /")
        assert rendezvous.authenticate(accepted) is None
    monkeypatch.setattr(link, "_job_key", lambda: b"another job's")
    with (
        link.connect(rendezvous.address),
        rendezvous.accept() as accepted,
        pytest.raises(ConnectionError, match="not a rank"),
    ):
        rendezvous.authenticate(accepted)
