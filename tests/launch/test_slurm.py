"""launch=slurm, and the user's own srun, on a real cluster of a login node and two compute nodes."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import hosts
from tests.conftest import command
from tests.hosts import OPEN_MPI, need, wait_for
from tests.launch.test_hosts import SHORT, places
from tests.launch.test_supervision import ending, right_tokens, rows_so_far

pytestmark = pytest.mark.slow
ON_CPUS = ("launch=slurm", "hardware=cpu")


@pytest.fixture(scope="module")
def cluster():
    with hosts.slurm() as made:
        yield made


@pytest.fixture
def login(cluster, llama):
    """A command line for the login node."""
    yield lambda *words, **how: cluster.pipeline("login", *words, *[llama.override] * ("resume" not in words), **how)
    try:
        wait_for(lambda: not cluster.output("squeue", "-h") and not cluster.pythons(), seconds=60)
    finally:
        cluster.output("scancel", "--user=root")


def job(cluster, outcome):
    return cluster.output("scontrol", "show", "job", outcome.result["job_id"])


def test_a_job_is_submitted_and_followed(login, cluster, llama):
    options = ("launch.nodes=2", "launch.time=5:00", "launch.account=Lab", "launch.sbatch=--comment 'a \"b\" $c'")
    profile = {
        "TIMELIMIT": "9",
        "OUTPUT": "other",
        "REQUEUE": "",
        "GRES": "gpu:1",
        "GPUS": "9",
        "ERROR": "other",
    }
    profile = {f"SBATCH_{name}": value for name, value in profile.items()}
    outcome = command(executable=login(*SHORT, *ON_CPUS, "parallel=tp2", "output_dir=out 100%j", *options, **profile))
    assert not Path("other").exists()
    Path("outputs").symlink_to("out 100%j")
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("0", "hostB")]
    assert re.search(r"submitted job \d+\n(.*\n)*  convert +done(.*\n)*  run +done(.*\n)*Answers", outcome.out)
    assert outcome.result["command"][:2] == ["pipeline", "run"]
    assert "--mpi=pmi2" in outcome.result["launch_command"]
    for asked in ("NumNodes=2 ", "NumTasks=2 ", "TimeLimit=00:05:00", "Requeue=0", 'Comment=a "b" $c'):
        assert asked in job(cluster, outcome)
    assert "--account=Lab\n" in Path("outputs/latest/job.sbatch").read_text()
    assert "Record: " in Path("outputs/latest/logs/slurm.log").read_text()


def test_a_job_has_a_step_for_each_replica(login, cluster, llama):
    outcome = command(executable=login(*SHORT, *ON_CPUS, "parallel.dp=3", "launch.nodes=2"))
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("0", "hostA"), ("0", "hostB")]
    assert "NumNodes=2 " in job(cluster, outcome)


def test_in_an_allocation_open_mpi_gets_pmix(login, llama):
    need(OPEN_MPI, "Debian's openmpi-bin")
    line = login(*SHORT, "launch=slurm", "parallel=pp2", under=("salloc", "-N2", "-n2"), MPI4PY_LIBMPI=OPEN_MPI)
    outcome = command(executable=line)
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("0", "hostB")]
    assert "--mpi=pmix" in outcome.result["launch_command"]
    assert "the job is planned for CPUs" in outcome.out


def test_each_rank_sees_all_the_gpus_of_an_allocation_that_binds_them(login, cluster):
    allocation = ("salloc", "-n2", "--gpus-per-task=1")
    command(executable=login(*SHORT, *ON_CPUS, "parallel=tp2", under=allocation))
    started = json.loads(Path("outputs/latest/result.json").read_text())["launch_command"]
    srun = started[: started.index(sys.executable)]
    shown = command(executable=cluster.on("login", *allocation, *srun, "printenv", "CUDA_VISIBLE_DEVICES")).out
    assert shown.split() == ["0,1", "0,1"]


def test_what_the_cluster_cannot_do_is_refused(login):
    assert "hardware=cpu" in command(executable=login("launch=slurm"), code=2).err
    small = login(*ON_CPUS, "parallel=tp2", under=("salloc", "-n1"))
    assert re.search(r"allocation \d+.*--ntasks=2", command(executable=small, code=2).err)
    assert not Path("outputs").exists()
    outcome = command(executable=login(*ON_CPUS, "launch.partition=none"), code=2)
    assert ("nvalid partition" in outcome.err, outcome.result["status"]) == (True, "refused")


def test_a_gpu_engine_is_built_in_the_job(login, cluster):
    line = login("build", "launch=slurm", "hardware=l4", "backend.library=rtx", "parallel=tp2", "launch.gpu_type=l4")
    outcome = command(executable=line)
    assert outcome.statuses[:2] == ["done", "done"]
    for asked in ("BatchHost=hostB", "NumTasks=1 ", "gpu:l4:1"):
        assert asked in job(cluster, outcome)
    assert re.search("build +done", Path("outputs/latest/logs/slurm.log").read_text())


def test_ctrl_c_cancels_the_job_and_another_continues_it(login, cluster, llama):
    Path("many.txt").write_text("Hello\n" * 2000)
    line = login("run", *ON_CPUS, "parallel=tp2", "prompts.file=many.txt", "generation.max_new_tokens=2")
    driver = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_for(rows_so_far)
    (rank,) = [p for p in cluster.pythons() if p.environ().get("PMI_RANK") == "1"]
    rank.suspend()  # so that the job cannot finish first
    driver.send_signal(signal.SIGINT)
    outcome = ending(driver)
    assert (outcome.code, outcome.result["status"]) == (130, "interrupted")
    assert "JobState=CANCELLED" in job(cluster, outcome)

    kept = len(rows_so_far())
    outcome = command(executable=login("resume", "outputs/latest"))
    assert f"with {kept:,} of 2,000 kept" in outcome.out
    assert [row["index"] for row in outcome.rows] == list(range(2000))
    right_tokens(outcome.rows[-1:], llama, 2)


def test_a_detached_sweep_is_a_job_for_each_point(login, cluster, llama):
    held = ("launch=slurm", "launch.partition=plain", "launch.detach=true", "launch.sbatch=--hold")
    command(executable=login("-m", *SHORT, "parallel=tp1,pp2", *held))
    points = sorted(file.parent for file in Path("outputs/latest").glob("*/job.json"))
    ids = [json.loads((point / "job.json").read_text())["job_id"] for point in points]
    assert cluster.output("squeue", "-h", "-o", "%i %C", "--sort=i").split() == [ids[0], "1", ids[1], "2"]
    assert f"belongs to job {ids[1]}, which is pending" in command(executable=login("resume", "outputs/latest")).out

    cluster.output("scontrol", "release", ",".join(ids))
    wait_for(lambda: all((point / "result.json").exists() for point in points))
    command(executable=login("resume", "outputs/latest"))
    assert Path("outputs/latest/summary.csv").read_text().count(",ok,ok,") == 2
    for point in points:
        right_tokens(list(map(json.loads, (point / "generations.jsonl").read_text().split("\n")[:-1])), llama, 6)


def test_a_job_that_vanishes_is_a_failure(login, cluster):
    line = login(*SHORT, *ON_CPUS, "launch.sbatch=--hold")
    driver = psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_for(Path("outputs/latest/job.json").exists)
    cluster.output("scancel", "--user=root")
    outcome = ending(driver)
    assert (outcome.code, outcome.result["status"]) == (1, "failed")
    assert "ended as CANCELLED" in outcome.err


def test_the_users_own_srun(login, llama):
    words = (*SHORT, "parallel=tp2")
    said = command(executable=login(*words, under=("srun", "-n2")), code=2).err
    assert (said.count("Refused"), "--mpi=none" in said, "`srun --mpi=pmi2`" in said) == (1, True, True)
    outcome = command(executable=login(*words, under=("srun", "-N2", "-n2", "--mpi=pmi2")))
    right_tokens(outcome.rows, llama, 6)
    assert places() == [("0", "hostA"), ("0", "hostB")]
    assert len(list(Path("outputs/runs").iterdir())) == 1
