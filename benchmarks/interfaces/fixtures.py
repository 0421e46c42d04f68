"""What the cases share: a model, a loaded engine, a server, and stored runs. Each is made when first needed."""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import pipeline
from benchmarks.interfaces.inputs import MAX_SEQ_LEN, Inputs
from benchmarks.serving import Server, serving
from pipeline.api.engine import Engine
from pipeline.api.sweeps import sweep

NEW_TOKENS = 8
SHORT_ANSWERS = f"generation.max_new_tokens={NEW_TOKENS}"
quiet_server = partial(serving, stderr=subprocess.DEVNULL)  # its plan would break into the table


def run_command(*words: object) -> None:
    """Runs `pipeline` with these arguments. Raises RuntimeError, with its output, unless it exits with 0."""
    arguments = [str(word) for word in words]
    done = subprocess.run([sys.executable, "-m", "pipeline", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`pipeline {arguments[0]}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")


class Fixtures:
    """The inputs and processes of one benchmark. `running` stops the processes."""

    def __init__(self, folder: Path, running: ExitStack) -> None:
        self.inputs = Inputs(folder)
        self._running = running
        self._runs: dict[int, Path] = {}
        self._output_dirs: dict[int, Path] = {}
        self._caches: dict[int, Path] = {}
        self._model_runs: dict[int, Path] = {}
        self._model = self.inputs.model(1)

    def settings(self, *overrides: str, model: Path | None = None) -> list[str]:
        """Returns the overrides that every case has, followed by these."""
        return [
            f"model={model or self._model}",
            "backend=numba",
            "launch.threads=1",  # a second thread's spinning would count as CPU time
            "limits.max_batch_size=16",
            f"limits.max_seq_len={MAX_SEQ_LEN}",
            *overrides,
        ]

    def labelled(self, num_rows: int) -> list[str]:
        """Returns the settings that answer a new file of prompts, and score the answers against its labels."""
        prompts = self.inputs.prompt_file(num_rows)
        checks = ["evaluate.parity=false", "evaluate.speed=false"]
        return self.settings(f"prompts.file={prompts}", SHORT_ANSWERS, *checks)

    def grid(self, num_points: int) -> list[str]:
        """Returns the settings of a sweep in which each point is another engine, with a new output folder."""
        batch_sizes = f"limits.max_batch_size=range(1,{num_points + 1})"
        backend = "backend=onnxruntime"  # numba's engine is the same for any limits
        return [f"model={self._model}", backend, batch_sizes, f"output_dir={self.inputs.new_path()}"]

    @cached_property
    def engine(self) -> Engine:
        return self._running.enter_context(pipeline.load(self.settings(SHORT_ANSWERS)))

    @cached_property
    def server(self) -> Server:
        return self._running.enter_context(quiet_server(self.settings("serve.max_queue=1024")))

    def stored_run(self, num_rows: int) -> Path:
        """Returns the folder of a finished run of this many labelled prompts."""
        if num_rows not in self._runs:
            self._runs[num_rows] = pipeline.run(self.labelled(num_rows)).path
        return self._runs[num_rows]

    def interrupted_run(self, num_rows: int) -> Path:
        """Returns a copy of a stored run, as it would be if it had been killed with half of its prompts answered."""
        folder = shutil.copytree(self.stored_run(num_rows), self.inputs.new_path())
        answers = folder / "generations.jsonl"
        first_half = answers.read_bytes().splitlines(keepends=True)[: num_rows // 2]
        (folder / "generations.partial.jsonl").write_bytes(b"".join(first_half))
        answers.unlink()
        (folder / "result.json").unlink()
        return folder

    def run_of_model(self, megabytes: int) -> Path:
        """Returns the folder of a finished run of a model of this size."""
        if megabytes not in self._model_runs:
            settings = self.settings("evaluate.parity=false", model=self.inputs.model(megabytes))
            self._model_runs[megabytes] = pipeline.run(settings).path
        return self._model_runs[megabytes]

    def output_dir(self, num_runs: int) -> Path:
        """Returns an output folder with this many copies of a run that measured its speed."""
        if num_runs not in self._output_dirs:
            folder = self.inputs.new_path()
            for index in range(num_runs):
                shutil.copytree(self.run_of_model(1), folder / "runs" / f"run-{index}")
            self._output_dirs[num_runs] = folder
        return self._output_dirs[num_runs]

    def built_sweep(self, num_engines: int) -> Path:
        """Returns an output folder whose cache has this many engines, with the records of their builds."""
        if num_engines not in self._caches:
            self._caches[num_engines] = sweep(self.grid(num_engines), until="build").path.parents[1]
        return self._caches[num_engines]
