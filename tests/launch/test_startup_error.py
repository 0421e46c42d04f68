"""A rank that dies before it can call the driver ends the job, and its error is quoted whatever the launcher adds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.launch import startup_error
from tests.hosts import need

# The launcher is kept waiting, as on a busy machine, so it sees the death before it has passed on the traceback.
HOLD_THE_LAUNCHER = """
    import psutil, signal, subprocess
    time.sleep(2)
    assert psutil.Process().parent().name() == "mpiexec.gforker"
    subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"], start_new_session=True)
    os.kill(os.getppid(), signal.SIGSTOP)
"""
NO_NUMPY = r"ModuleNotFoundError.*numpy.*"


@pytest.fixture
def break_rank_1(tmp_path, monkeypatch):
    def arrange(first="pass", others_are_late_s=0):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, sys, time\n"
            "rank = os.environ.get('PMI_RANK') or os.environ.get('PMIX_RANK')\n"
            f"if rank == '1':\n    {first}\n    sys.modules['numpy'] = None\n"
            f"elif rank:\n    time.sleep({others_are_late_s})\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return arrange


@pytest.mark.parametrize(
    "how", [{}, {"others_are_late_s": 60}, {"first": HOLD_THE_LAUNCHER}], ids=["at once", "late rank", "late launcher"]
)
def test_a_rank_that_cannot_even_start_ends_the_job(llama, break_rank_1, how):
    break_rank_1(**how)
    with pytest.raises(pipeline.Failed, match=rf"^Rank (0, )?1 did not start(.*\n)*{NO_NUMPY}\nHost: "):
        pipeline.run([llama.override, "parallel=tp2"])


def test_a_rank_that_says_nothing_leaves_the_launchers_own_account(llama, break_rank_1):
    break_rank_1(first="os.abort()")
    with pytest.raises(pipeline.Failed, match=r"^Rank (0, )?1 did not start(.*\n)*.*signaled with Abort"):
        pipeline.run([llama.override, "parallel=tp2"])


@pytest.mark.parametrize(
    "launcher",
    [
        "mpiexec.gforker -n 8",
        "mpiexec.hydra -launcher fork -hosts localhost -n 2",
        pytest.param("/usr/bin/mpiexec.openmpi --allow-run-as-root --oversubscribe -n 2", marks=pytest.mark.slow),
    ],
)
def test_no_launchers_closing_remarks_bury_the_error(launcher, break_rank_1):
    name, *options = launcher.split()
    need((program := Path(sys.executable).parent / name).exists(), name)
    break_rank_1(others_are_late_s=60)
    with Path("log").open("wb") as log:
        line = [program, *options, sys.executable, "-m", "pipeline.worker"]
        subprocess.run(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=120, check=False)
    assert re.fullmatch(NO_NUMPY, startup_error.read_error_lines(Path("log"))[-1])
