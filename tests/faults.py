"""Kills the driver or a rank at random moments, and checks what is left: `python -m tests.faults --kills 200`.

Each trial starts a two-rank run of a tiny model with an empty cache, waits for a stage, waits a random share of that
stage's usual length, and sends a signal. Then no process may be left, and the next run, which is `pipeline resume` or
a new one, must give transformers' tokens, keep the rows that were finished, and leave nothing unfinished.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import secrets
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Runs are forked from a process that has done their imports, which would otherwise take most of the time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pipeline.cli.main", "pipeline.cli.records", "pipeline.backends.numba.builder", "filelock"]
)
_MARK = "PIPELINE_FAULT_TRIAL"  # in the environment of everything that a trial's run starts
_PATIENCE_S = 300
_NEW_TOKENS = 8

# What the command prints as each moment begins.
MOMENTS = {
    "convert": r"^  convert +fetching",
    "build": r"^  build +building",
    "start": r"^  run +starting",
    "generate": r"^  run +generating",
    "evaluate": r"^  run +done",
    "reference": r"^  evaluate +running transformers",
}
_END = r"^Record: "
_WITH_RANKS = ("start", "generate", "evaluate")


@dataclass(frozen=True)
class Trial:
    moment: str
    share: float
    victim: str
    signal: signal.Signals
    resume: bool

    def __str__(self):
        then = "resume" if self.resume else "a new run"
        return f"{self.signal.name} to {self.victim} {self.share:.0%} into {self.moment}, then {then}"


def trials(count, seed):
    """The moments come in turn, so that even a few trials reach every stage."""
    rng, moments = random.Random(seed), list(MOMENTS)
    for number in range(count):
        moment = moments[number % len(moments)]
        victim = rng.choice(["the driver", "rank 0", "rank 1"]) if moment in _WITH_RANKS else "the driver"
        signals = [signal.SIGKILL] * 4 + [signal.SIGTERM] + [signal.SIGINT] * (victim == "the driver")
        yield Trial(moment, rng.random(), victim, rng.choice(signals), rng.random() < 0.75)


def _command(words, folder, env):
    from pipeline.cli.main import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with Path("printed").open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(main(words))


class Run:
    def __init__(self, *words):
        self.mark = secrets.token_hex(8)
        Path("printed").write_text("")
        self.driver = _FORKS.Process(target=_command, args=(words, Path.cwd(), os.environ | {_MARK: self.mark}))
        self.driver.start()

    @property
    def printed(self):
        return Path("printed").read_text()

    def reach(self, pattern):
        deadline = time.monotonic() + _PATIENCE_S
        while self.driver.is_alive() and not re.search(pattern, self.printed, re.M):
            assert time.monotonic() < deadline, self.printed
            time.sleep(0.002)
        assert re.search(pattern, self.printed, re.M), self.printed
        return time.monotonic()

    def processes(self):
        """By the mark that they inherited, since an orphan is nobody's child."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self.mark:
                    yield process

    def find(self, victim):
        if victim == "the driver":
            return psutil.Process(self.driver.pid)
        for process in self.processes():
            env = process.environ()
            if f"rank {env.get('PMI_RANK', env.get('OMPI_COMM_WORLD_RANK'))}" == victim:
                return process
        raise psutil.NoSuchProcess(0)

    def end(self):
        self.driver.join(_PATIENCE_S)
        code, deadline = self.driver.exitcode, time.monotonic() + 60
        while (left := list(self.processes())) and code is not None and time.monotonic() < deadline:
            time.sleep(0.05)
        described = [process.as_dict(["pid", "cmdline", "status"]) for process in left]
        for process in (*left, self.driver):
            with suppress(psutil.Error):
                process.kill()
        assert code is not None, f"the driver hangs\n{self.printed}"
        assert not left, f"left running: {described}"
        return code


class Bench:
    """Works in the current folder."""

    def __init__(self, model, backend="numba"):
        from tests.tiny import PROMPTS

        Path("prompts.txt").write_text("\n".join(PROMPTS * 6))
        self._words = (model.override, "parallel=tp2", "prompts.file=prompts.txt", "evaluate.max_prompts=1")
        self._words += (f"generation.max_new_tokens={_NEW_TOKENS}", "limits.max_batch_size=4")
        self._words += (f"backend={backend}",)
        first = Run("run", *self._words)  # it may compile kernels, which no trial does, so it is not timed
        assert first.end() == 0, first.printed
        shutil.rmtree("outputs")

        run = Run(*self._words)
        times = [run.reach(pattern) for pattern in (*MOMENTS.values(), _END)]
        assert run.end() == 0, run.printed
        self._lengths = {moment: times[i + 1] - times[i] for i, moment in enumerate(MOMENTS)}
        prompts = [tuple(row["prompt_token_ids"]) for row in map(json.loads, self._lines("generations.jsonl"))]
        tokens = {prompt: list(model.generate(prompt, _NEW_TOKENS)) for prompt in set(prompts)}
        self._expected = [tokens[prompt] for prompt in prompts]
        shutil.move("outputs/cache/references", "references")

    def run(self, trial):
        """Returns whether the signal found its victim still at work."""
        shutil.rmtree("outputs")
        if trial.moment != "reference":  # transformers takes longer to load than all the rest
            self._lend_references()
        run = Run(*self._words)
        run.reach(MOMENTS[trial.moment])
        time.sleep(trial.share * self._lengths[trial.moment])
        with suppress(psutil.NoSuchProcess):
            run.find(trial.victim).send_signal(trial.signal)
        code = run.end()
        self._check_ending(trial, code, run.printed)
        if not (hit := not re.search(_END, run.printed, re.M)):
            self._lengths[trial.moment] *= 0.75  # it was measured while the machine was busier

        kept = self._lines("generations.partial.jsonl") + self._lines("generations.jsonl")
        self._lend_references()
        again = Run("resume", "outputs/latest") if trial.resume else Run(*self._words)
        assert again.end() == 0, again.printed
        rows = self._lines("generations.jsonl")
        assert [json.loads(row)["token_ids"] for row in rows] == self._expected
        if trial.resume and kept and "has finished" not in again.printed:
            assert f"with {len(set(kept))} of {len(rows)} kept" in again.printed, again.printed
        hidden = [path for path in Path("outputs/latest").glob(".*") if path.name != ".hydra"]
        assert not (left := [*Path("outputs/cache/tmp").glob("*"), *hidden]), left
        return hit

    def _check_ending(self, trial, code, printed):
        assert "Traceback" not in printed, printed
        if trial.victim == "the driver":
            assert code in (0, 130, -trial.signal), printed
        elif code:
            assert code == 1, printed
            assert re.search(
                rf"^Failed: Rank (0, )?{trial.victim[-1]}\b.*\n(.*\n)*  Host: .*\n  Log: ", printed, re.M
            ), printed
        if code in (1, 130):
            status = json.loads(Path("outputs/latest/result.json").read_text())["status"]
            assert status in ("failed" if code == 1 else "interrupted", "ok"), printed  # a signal may come after it

    def _lend_references(self):
        shutil.copytree("references", "outputs/cache/references", dirs_exist_ok=True)

    def _lines(self, name):
        file = Path("outputs/latest", name)
        return file.read_text().split("\n")[:-1] if file.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["numba", "onnxruntime"], default="numba")
    asked = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
    from tests import tiny

    hits, missed, failed = Counter(), 0, 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        bench = Bench(tiny.native(Path(folder, "model"), "llama"), asked.backend)
        for number, trial in enumerate(trials(sys.maxsize, asked.seed), 1):
            try:
                outcome = "ok" if bench.run(trial) else "ok, but too late to count"
            except AssertionError as error:
                outcome, failed = f"FAILED: {error!r}", failed + 1
            print(f"{number:4} {trial}: {outcome}", flush=True)
            if "too late" in outcome:
                missed += 1
            else:
                hits[trial.moment, trial.victim.split()[0] == "rank"] += 1
            if hits.total() == asked.kills:
                break
    for moment in MOMENTS:
        print(f"{moment:10} {hits[moment, False]:4} of the driver {hits[moment, True]:4} of a rank")
    print(f"{hits.total()} kills, {failed} failed; {missed} more signals came too late to count")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
