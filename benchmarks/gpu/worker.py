"""A process that warms up beside other work, and then waits for its turn to be timed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
Measure = Callable[[], Any]


class Worker:
    """A process that runs `python -m module`, where the module calls `work` with the job.

    Waiting for the process raises RuntimeError if it fails or passes its time limit.
    """

    def __init__(self, module: str, job: dict[str, Any], log: Path, limit_s: float) -> None:
        self._log, self._limit_s = log, limit_s
        self._started = time.monotonic()
        with log.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
            self._process = psutil.Popen([sys.executable, "-m", module], cwd=ROOT, text=True, **pipes)
        self._reader = ThreadPoolExecutor(1)
        print(json.dumps(job), file=self._process.stdin, flush=True)
        self._ready = self._reader.submit(self._process.stdout.readline)

    def wait_until_ready(self) -> None:
        """Waits for the warm-up. Raises RuntimeError if it fails, or ends later than `limit_s` after the start."""
        self._reply(self._ready, self._started + self._limit_s - time.monotonic())

    def measure(self) -> Any:
        """Has the warmed-up process measure, and returns its result. The process is then ended, to free its memory."""
        self.wait_until_ready()
        print("go", file=self._process.stdin, flush=True)
        result = self._reply(self._reader.submit(self._process.stdout.readline), self._limit_s)
        self.close()
        return result

    def settle(self) -> None:
        """Waits until the process has warmed up or failed. A failure is raised only by a later `measure`."""
        with suppress(RuntimeError):
            self.wait_until_ready()

    def close(self) -> None:
        """Kills the process and its children."""
        with suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()
        self._reader.shutdown(wait=False)

    def _reply(self, line: Any, timeout: float) -> Any:
        """Returns the JSON value in the future `line`. If none comes in time, kills the process and raises."""
        with suppress(TimeoutError):
            if text := line.result(max(timeout, 0)):
                return json.loads(text)
        self.close()
        said = self._log.read_text()[-3000:]
        raise RuntimeError(f"It failed, or passed its limit of {self._limit_s:g} s.\n{said}")


@contextmanager
def started(module: str, job: dict[str, Any], folder: Path, limit_s: float) -> Iterator[Worker]:
    """Yields a new Worker, with a temporary log in `folder`, and kills it after the block."""
    with NamedTemporaryFile(dir=folder, suffix=".log") as log:
        worker = Worker(module, job, Path(log.name), limit_s)
        try:
            yield worker
        finally:
            worker.close()


def work(warmed_up: Callable[..., AbstractContextManager[Measure]]) -> None:
    """Runs the worker's side: reads the job, warms up, waits for its turn, and prints the measurement as JSON.

    `warmed_up` takes the job's fields, and yields the function that measures.
    """
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print too
    with warmed_up(**json.loads(input())) as measure:
        print("null", file=replies, flush=True)
        input()
        print(json.dumps(measure()), file=replies, flush=True)
