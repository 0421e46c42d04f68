"""When a rank or the driver dies, everything ends, and the cause is on top."""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import pipeline
from pipeline.backends.numba.allocation import lazy_zeros
from pipeline.backends.numba.formats import INDEX_FILE
from pipeline.launch import processes
from pipeline.runtime.contiguous.step import SlotStep, check_step
from pipeline.spec.artifacts import Limits
from pipeline.system.mpi import LauncherCommand
from pipeline.worker.errors import describe_error
from tests import tiny
from tests.conftest import Outcome, command
from tests.hosts import OPEN_MPI, alive, need, wait_for


def rows_so_far():
    partial = Path("outputs/latest/generations.partial.jsonl")
    return partial.read_text().split("\n")[:-1] if partial.exists() else []


def rank_processes():
    logs = sorted(Path("outputs/latest/logs").glob("rank*.log"))
    return [psutil.Process(int(re.search(r"pid (\d+)", log.read_text())[1])) for log in logs]


def right_tokens(rows, model, new_tokens):
    assert rows
    for row in rows:
        assert tuple(row["token_ids"]) == model.generate(row["prompt_token_ids"], new_tokens)


@pytest.fixture
def generating(llama):
    """Starts a long run on two ranks, and returns once some of its rows are finished."""
    started = []

    def start(*overrides, under=(), **env):
        Path("many.txt").write_text("Hello\n" * 20_000)
        asked = ["run", llama.override, "parallel=tp2", "prompts.file=many.txt", *overrides]
        line = [*under, sys.executable, "-m", "pipeline", *asked]
        driver = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | env)
        started.append(driver)
        wait_for(rows_so_far)
        started.extend(driver.children(recursive=True))
        return driver, rank_processes()

    yield start
    try:
        wait_for(lambda: not any(map(alive, started)), seconds=20)
    finally:
        for process in filter(alive, started):
            process.kill()


def ending(driver):
    out, err = driver.communicate(timeout=120)
    return Outcome(driver.returncode, out.decode(), err.decode())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named(generating, victim):
    driver, ranks = generating()
    shared = {mapping.path for mapping in ranks[0].memory_maps() if mapping.path.startswith("/dev/shm/")}
    ranks[victim].kill()
    outcome = ending(driver)
    assert outcome.code == 1
    assert outcome.err.startswith(f"Failed: Rank {victim} (pid {ranks[victim].pid}) died")
    assert re.search(rf"\n  Host: {socket.gethostname()}\n  Log: .*logs/rank{victim}.log", outcome.err)
    assert (outcome.result["status"], outcome.statuses[2]) == ("failed", "failed")
    assert Path("outputs/latest/generations.partial.jsonl").read_text().endswith("}\n")
    assert not any(map(os.path.exists, shared))


@pytest.mark.long
def test_a_rank_that_sleeps_for_ever_is_named(generating):
    driver, ranks = generating("launch.stall_timeout_s=4")
    ranks[1].suspend()
    outcome = ending(driver)
    assert outcome.code == 1
    assert outcome.err.startswith("Failed: Rank 1 stalled")
    assert "launch.stall_timeout_s=4" in outcome.err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_an_interrupted_run_says_so_in_its_record(generating, how):
    driver, _ = generating()
    driver.send_signal(how)
    outcome = ending(driver)
    assert (outcome.code, outcome.err, outcome.result["status"]) == (130, "Interrupted\n", "interrupted")
    assert outcome.out.endswith(f"pipeline resume outputs/runs/{Path('outputs/latest').resolve().name}\n")


def test_a_local_run_opens_no_port_and_its_killed_driver_leaves_no_rank(generating):
    driver, ranks = generating()
    family = [driver, *driver.children(recursive=True)]
    assert [process.net_connections("inet") for process in family] == [[]] * 4
    driver.kill()
    ending(driver)
    assert wait_for(lambda: not any(map(alive, ranks)), seconds=20)


@pytest.mark.slow
def test_open_mpis_ranks_listen_on_no_port_either(generating):
    need(OPEN_MPI, "Debian's openmpi-bin")
    driver, ranks = generating(MPI4PY_LIBMPI=OPEN_MPI)
    assert [port for rank in ranks for port in rank.net_connections("inet") if not port.raddr] == []
    driver.terminate()
    assert ending(driver).code == 130


@pytest.mark.parametrize("backend", ["numba", "onnxruntime"])
@pytest.mark.sample("numba")
def test_a_rank_that_runs_out_of_memory_says_so(own_llama, backend):
    tiny.edit_json(own_llama.path / "config.json", vocab_size=100_000, hidden_size=12)  # logits beyond any spare room
    words = [own_llama.override, f"backend={backend}", "model.weights=random", "parallel=tp2"]

    def score_with_no_room():
        with pipeline.load(words) as engine:
            rank = rank_processes()[0]  # the one that gathers them
            rank.rlimit(resource.RLIMIT_AS, (rank.memory_info().vms + 2**24,) * 2)
            engine.score([[9] * 250], logits=True)

    with pytest.raises(pipeline.Failed, match=r"^Rank 0 failed: it ran out of memory"):
        score_with_no_room()


def test_a_kv_cache_that_cannot_be_mapped_is_reported_as_a_lack_of_memory(llama):
    plan = pipeline.plan([llama.override, "backend=numba"])
    with pytest.raises(OSError, match="memory") as raised:
        lazy_zeros(2**58)
    said = describe_error(raised.value, plan)
    assert said.startswith("it ran out of memory")
    assert f"limits.kv_cache_tokens below {plan.kv_cache_tokens}" in said


def test_an_oom_kill_is_detected_from_the_kernels_count(llama, monkeypatch):
    def killed():
        with pipeline.load([llama.override]) as engine:
            before = processes.oom_kill_count()
            monkeypatch.setattr(processes, "oom_kill_count", lambda: before + 1)
            rank_processes()[0].kill()
            engine.generate([[9]])

    with pytest.raises(pipeline.Failed, match=r"^Rank 0 .*OOM killer.*limits\.max_batch_size"):
        killed()


MPICH = (Path(sys.executable).with_name("mpiexec"), "-n")
OPEN_MPIEXEC = ("/usr/bin/mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "-n")


def launched(under, *words, code=0, **env):
    need(Path(under[0]).exists(), under[0])
    return command(*words, code=code, executable=(*under, sys.executable, "-m", "pipeline"), env=os.environ | env)


@pytest.mark.parametrize(
    ("mpiexec", "env"), [(MPICH, {}), pytest.param(OPEN_MPIEXEC, {"MPI4PY_LIBMPI": OPEN_MPI}, marks=pytest.mark.slow)]
)
def test_the_users_own_mpiexec_gives_one_run(llama, mpiexec, env):
    outcome = launched((*mpiexec, "2"), "run", llama.override, "parallel=tp2", "generation.max_new_tokens=4", **env)
    right_tokens(outcome.rows, llama, 4)
    assert (outcome.statuses[:3], outcome.result["world_size"]) == (["done"] * 3, 2)
    assert (outcome.out.count("Record: "), len(list(Path("outputs/runs").iterdir()))) == (1, 1)
    assert not Path("outputs/latest/logs/launcher.log").exists()  # no second launcher was started


def test_a_rank_that_is_slow_to_exit_does_not_fail_the_users_mpiexec(llama, tmp_path):
    # C's exit handlers run after MPI has ended, so the other rank does not wait for this one.
    slow = "import ctypes, os, sys\nif os.environ.get('PMI_RANK') == '1' and 'pipeline.worker' in sys.orig_argv:\n"
    (tmp_path / "sitecustomize.py").write_text(slow + "    c = ctypes.CDLL(None); c.__cxa_atexit(c.sleep, 1, None)")
    words = ("run", llama.override, "parallel=tp2", "generation.max_new_tokens=4")
    right_tokens(launched((*MPICH, "2"), *words, PYTHONPATH=str(tmp_path)).rows, llama, 4)


@pytest.mark.parametrize(
    ("under", "words", "said"),
    [
        ((*MPICH, "1"), (), r"1 process.*-n 2"),
        ((*MPICH, "3"), (), r"3 processes.*-n 2"),
        ((*MPICH, "2"), ("-m", "dtype=fp32,int8"), r"2 processes.*sweep"),
        pytest.param((*OPEN_MPIEXEC, "2"), (), r"Open MPI's mpiexec.*MPICH", marks=pytest.mark.slow),
        pytest.param(
            (*MPICH, "2", "env", f"MPI4PY_LIBMPI={OPEN_MPI}"),
            (),
            r"MPICH's mpiexec.*Open MPI",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.long
def test_the_wrong_mpiexec_is_refused_once(llama, under, words, said):
    need(OPEN_MPI or "Open MPI" not in said, "Debian's openmpi-bin")
    err = launched(under, llama.override, "parallel=tp2", *words, code=2).err
    assert (err.count("Refused"), len(re.findall(said, err)), Path("outputs").exists()) == (1, 1, False)


def test_under_the_users_mpiexec_a_killed_rank_is_still_named(generating):
    noting = ("sh", "-c", '"$@"; code=$?; echo $code > code$PMI_RANK; exit $code', "sh")
    driver, ranks = generating(under=(*MPICH, "2", *noting))
    ranks[1].kill()
    outcome = ending(driver)
    assert (Path("code0").read_text(), outcome.result["status"]) == ("1\n", "failed")
    assert outcome.code in (1, 9)  # mpiexec now and then adds the signal with which it ended the other process
    assert outcome.err.startswith(f"Failed: Rank 1 (pid {ranks[1].pid}) died")


@pytest.mark.parametrize(
    ("backend", "file", "error"),
    [("numba", INDEX_FILE, "DecodeError"), ("onnxruntime", "piece0002.onnx", "InvalidProtobuf")],
)
@pytest.mark.sample("numba")
def test_the_first_real_error_is_on_top(llama, backend, file, error):
    words = [llama.override, f"backend={backend}", "parallel=tp2"]
    engine = Path(pipeline.run(words, until="build").stages["build"].path)

    class Saboteur(pipeline.api.Observer):
        def started(self, stage):
            if stage == "run":  # after the engine has been verified
                (engine / "rank1" / file).write_text("damaged")

    with pytest.raises(pipeline.Failed, match=rf"^Rank 1 failed: {error}") as failed:
        pipeline.run(words, observer=Saboteur())
    assert "Traceback" in Path(str(failed.value).partition("Log: ")[2]).read_text()


def test_ranks_that_find_themselves_alone_do_not_run(llama, monkeypatch):
    monkeypatch.setattr("pipeline.system.mpi.local_launcher", lambda *_: LauncherCommand(("env",), {}))
    with pytest.raises(pipeline.Failed, match=r"world of 1.*tp × pp = 2"):
        pipeline.run([llama.override, "parallel=tp2"])


@pytest.mark.long
def test_idle_ranks_sleep_and_outlast_the_stall_timeout(llama):
    with pipeline.load([llama.override, "parallel=tp2", "launch.stall_timeout_s=3"]) as engine:
        log = Path("outputs/latest/logs/rank1.log").read_text()
        follower = psutil.Process(int(re.search(r"pid (\d+)", log)[1]))
        before = follower.num_ctx_switches().voluntary
        time.sleep(4)
        assert follower.num_ctx_switches().voluntary - before > 50  # a spinning process makes none
        assert engine.generate([[9]], max_new_tokens=3)[0].token_ids == llama.generate([9], 3)
    assert not alive(follower)


@pytest.mark.long
def test_without_mpi_one_rank_runs_and_two_are_told_what_to_install(llama):
    env = os.environ | {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}
    assert len(command("run", llama.override, "generation.max_new_tokens=2", env=env).rows) == 3
    assert "pip install mpich" in command(llama.override, "parallel=tp2", env=env, code=2).err


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (SlotStep([[1]] * 5, [0] * 5), "max_batch_size × max_beam_width = 4"),
        (SlotStep([[1, 2]], [0], first_slot=4), "max_batch_size × max_beam_width = 4"),
        (SlotStep([[1, 2]], [31]), "max_seq_len=32"),
    ],
)
def test_the_engine_itself_enforces_its_limits(step, said):
    with pytest.raises(ValueError, match=said):
        check_step(step, Limits(max_batch_size=2, max_input_len=16, max_seq_len=32, max_beam_width=2))
