"""`trtllm-build` runs for minutes, and must not outlive the command that started it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_builder_and_its_workers_end_with_the_driver(ending):
    script = "from pathlib import Path; from pipeline.system.processes import ChildProcess\n"
    script += "with ChildProcess(['sh', '-c', 'sleep 600 & sleep 0.5; echo $! > worker; wait'], '', Path('log'), {})"
    script += " as child: child.process.wait()"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as driver:
        while not (Path("worker").exists() and Path("worker").read_text()):
            assert driver.poll() is None
            time.sleep(0.05)
        worker = psutil.Process(int(Path("worker").read_text()))
        driver.send_signal(ending)
    _, alive = psutil.wait_procs([worker], timeout=5)
    assert not alive or worker.status() == psutil.STATUS_ZOMBIE
