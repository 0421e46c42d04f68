"""The one way to run a child process."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pipeline import Failed
from pipeline.system.processes import ChildProcess, SubprocessCall
from tests.hosts import alive, wait_for

WITH_A_GRANDCHILD = ["sh", "-c", "sleep 600 & echo $! $$ > pids.new; mv pids.new pids; wait"]


def family():
    wait_for(Path("pids").exists)
    return [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]


def test_a_child_and_all_that_it_started_end_with_the_block():
    with ChildProcess(WITH_A_GRANDCHILD, "It", Path("log"), {}):
        started = family()
        assert all(map(alive, started))
    wait_for(lambda: not any(map(alive, started)))
    assert not [child for child in psutil.Process().children() if "read _" in " ".join(child.cmdline())]


def test_they_end_when_the_driver_is_killed():
    program = (
        "import pathlib, sys; from pipeline.system.processes import ChildProcess; "
        f"child = ChildProcess({WITH_A_GRANDCHILD}, 'It', pathlib.Path('log'), {{}}); "
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        started = family()
        driver.kill()
    wait_for(lambda: not any(map(alive, started)))


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'Error: the cause'; echo bye; exit 4", "status 4: Error: the cause"),
        ("exit 1", "status 1: (?!an earlier error).*"),
        ("kill -9 $$", "signal 9.*"),
    ],
)
def test_an_ending_is_told_from_its_own_output(script, said):
    Path("log").write_text("an earlier error\n")
    with ChildProcess(["sh", "-c", script], "It", Path("log"), {}) as child:
        assert re.fullmatch(f"It .*{said}\nLog: log", str(child.exit_failure()))


def test_a_call_gives_what_its_function_returns_or_raises():
    with SubprocessCall("operator:is_not", 1, "It", Path("log"), {}) as call:
        assert call.recv() is True
    with (
        SubprocessCall("operator:add", 1, "It", Path("log"), {}) as call,
        pytest.raises(Failed, match=r"^It failed: TypeError"),
    ):
        call.recv()
    assert "Traceback" in Path("log").read_text()
