"""What the cases share: folders, the command, loaded engines, and a measurement beside its forecast."""

import json
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.gpu import timing, worker
from benchmarks.gpu.builds import Build, Builds
from benchmarks.gpu.memory import GpuMemory
from benchmarks.gpu.report import Figures, Report
from benchmarks.gpu.timing import Load
from pipeline.api import Observer
from pipeline.api.engine import Engine
from pipeline.evaluation.checks.speed.timing import summarize_passes
from pipeline.spec.plan import Plan
from pipeline.text import MIB, pluralize

LIMIT_S = 240  # the time limit of one command, with the first compilation of its kernels
TINY_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TINY_DIVISOR = 16


@dataclass
class Bench:
    """The options of one run of the benchmark, and the helpers that its cases share."""

    report: Report
    out: Path  # the folder for the results and the records
    work: Path  # the folder for the models and engines, which are deleted
    cases: set[str]  # the names of the cases to run
    tiny: bool  # True in a rehearsal on the CPU, with tiny models
    profiles: bool  # True if steps are profiled too
    pythia: str  # Pythia-14M's folder or hub id
    batch: int  # Mistral's limits.max_batch_size
    waves: int  # a multiplier for the requests that saturate Mistral
    gpu_memory: GpuMemory | None  # None in a rehearsal
    builds: Builds = field(init=False)

    def wants(self, *names: str) -> bool:
        """Returns whether any of these cases is to be run."""
        return not self.cases.isdisjoint(names)

    def scaled(self, size: int) -> int:
        """Returns a count of tokens or requests, which a rehearsal makes much smaller."""
        return max(size // _TINY_DIVISOR, min(size, 4)) if self.tiny else size

    def load(self, requests: int, input_len: int, output_len: int) -> Load:
        """Returns a Load of these sizes, each scaled down in a rehearsal."""
        return Load(*map(self.scaled, (requests, input_len, output_len)))

    def random(self, preset: str, **shape: int) -> list[str]:
        """Returns the overrides for a preset with random weights, changed by `shape`, or tiny in a rehearsal."""
        changes = TINY_SHAPE if self.tiny else shape
        return [f"model={preset}", "model.weights=random", *(f"model.shape.{k}={v}" for k, v in changes.items())]

    def limits(self, batch: int, seq_len: int) -> list[str]:
        """Returns the overrides for backend=torch with these limits and a short answer."""
        limits = [f"limits.max_batch_size={batch}", f"limits.max_seq_len={seq_len}"]
        return ["backend=torch", *limits, f"generation.max_new_tokens={self.scaled(64)}"]

    def placed(self, group: str, overrides: Sequence[str]) -> list[str]:
        """Returns the overrides plus the output folder and the group's own cache, and the CPU in a rehearsal."""
        cpu = ["hardware=cpu", "backend=torch", "launch.threads=1"] if self.tiny else []
        folders = [f"output_dir={self.out / 'records'}", f"cache_dir={self.work / group}"]
        return [*overrides, *(each for each in cpu if each not in overrides), *folders]

    def plan(self, overrides: Sequence[str]) -> Plan:
        """Returns the plan that a new user would get: no earlier run calibrates its forecast."""
        empty = self.work / "empty"
        idle = [] if self.tiny else ["hardware.count=1"]  # a stated GPU counts as free, though our engine fills it
        return pipeline.plan([*self.placed(empty.name, overrides), *idle, f"output_dir={empty}"])

    def discard(self, group: str) -> None:
        """Deletes a group's models and engines."""
        shutil.rmtree(self.work / group, ignore_errors=True)

    def command(self, *words: str) -> Figures:
        """Runs `pipeline WORDS --json`, and returns what it prints. Raises if it fails, is refused or times out."""
        command = [sys.executable, "-m", "pipeline", *words, "--json"]
        done = subprocess.run(command, cwd=self.out, capture_output=True, text=True, timeout=LIMIT_S)
        self.report.log(f"pipeline {' '.join(words)}\n{done.stderr}")
        result = json.loads(done.stdout or "{}")
        if result.get("status", "failed") in ("failed", "refused"):
            self._log_ranks()
            raise RuntimeError(f"pipeline exited with {done.returncode}.\n{done.stderr[-3000:]}")
        return result

    def build(self, name: str, group: str, overrides: Sequence[str], disk_gb: float) -> Build:
        """Returns a Build that will run `pipeline build` with these overrides. Nothing is built yet."""

        def make() -> None:
            stages = self.command("build", *self.placed(group, overrides))["stages"]
            seconds = ", ".join(f"{stage} {stages[stage]['seconds']:.1f} s" for stage in ("convert", "build"))
            self.report.say(f"built {name}: {seconds}")

        return Build(name, disk_gb, make)

    def worker(self, module: str, limit_s: float = LIMIT_S, **job: Any) -> AbstractContextManager[worker.Worker]:
        """Returns a context manager that starts a Worker for this module of benchmarks.gpu, with the fields `job`."""
        return worker.started(f"benchmarks.gpu.{module}", job, self.work, limit_s)

    @contextmanager
    def loaded(self, group: str, engines: Mapping[str, Sequence[str]]) -> Iterator[dict[str, Future[Engine]]]:
        """Loads engines side by side, each once its build is done, and closes them after the block.

        Yields a finished Future for each engine by name, which holds the engine or its error.
        """
        with ThreadPoolExecutor(max(1, len(engines))) as pool, ExitStack() as stack:
            loads = {}
            for name, overrides in engines.items():
                planned = _Planned()
                loads[name] = pool.submit(self._load, name, self.placed(group, overrides), planned, stack)
                loads[name].add_done_callback(lambda _, event=planned.event: event.set())
                planned.event.wait()  # Hydra composes in one thread at a time
            wait(loads.values())
            if any(load.exception() for load in loads.values()):
                self._log_ranks()
            yield loads

    def _load(self, name: str, overrides: list[str], observer: Observer, stack: ExitStack) -> Engine:
        """Waits for the build of this name, and returns its loaded engine, which `stack` closes."""
        self.builds.wait_for(name)
        began = self.report.seconds
        engine = stack.enter_context(
            pipeline.load([*overrides, f"launch.stall_timeout_s={LIMIT_S}"], observer=observer)
        )
        self.report.say(f"loaded {name} in {self.report.seconds - began:.1f} s")
        return engine

    def _log_ranks(self) -> None:
        """Copies the end of each rank 0 log that holds a traceback into the report's log."""
        for log in sorted(self.out.glob("**/logs/rank0.log")):
            if "Traceback" in (text := log.read_text()):
                self.report.log(f"{log}\n{text[-4000:]}")

    def measure(self, figures: Figures, engine: Engine, overrides: Sequence[str], load: Load, passes: int = 1) -> None:
        """Times a greedy load. Adds its speeds, its memory and the forecast for `overrides` to `figures`.

        Raises RuntimeError if the answers are not the greedy ones.
        """
        warm_up = load._replace(requests=min(load.requests, 32), output_len=2)
        timing.timed(engine, timing.random_requests(engine.plan, warm_up))
        times = []
        for _ in range(passes):
            requests = timing.random_requests(engine.plan, load)
            timings, answers = timing.timed(engine, requests)
            times.append(timings)
        figures |= load._asdict() | summarize_passes(times) | {"concurrency": load.requests}
        work = f"{pluralize(load.requests, 'request')}, {load.input_len:,} in and {load.output_len:,} out"
        if load.requests > engine.plan.concurrency:
            work += f", {engine.plan.concurrency:,} at a time"
        figures["summary"] = f"{figures['output_tokens_per_s']:,.0f} tokens/s: {work}"
        figures["kv_cache_tokens"] = engine.plan.kv_cache_tokens
        figures["memory"] = self._memory(engine)
        figures["greedy_gap"] = timing.check_greedy(engine, requests, answers)

        scenario = [f"evaluate.{key}={figures[key]}" for key in ("input_len", "output_len", "concurrency", "requests")]
        figures["overrides"] = [*overrides, f"limits.kv_cache_tokens={engine.plan.kv_cache_tokens}", *scenario]
        if forecast := self.plan(figures["overrides"]).forecast:
            names = ("output_tokens_per_s", "ttft_ms", "tpot_ms")
            figures["forecast"] = {name: getattr(forecast, name).expected for name in names}

    def _memory(self, engine: Engine) -> Figures:
        """Returns the one rank's measured and planned memory, under keys such as `peak_mib` and `forecast_mib`.

        The peak is the driver's count, or the rank's own if the driver gives none.
        """
        ranks = timing.ranks_of(engine)
        (reported,) = ranks.peak_memory_bytes()
        (rank,) = ranks._replicas[0].supervisor._ranks_by_link.values()
        counted = self.gpu_memory.peak(rank.hello.pid) if self.gpu_memory else 0
        planned = engine.plan.ranks[0].memory
        sizes = {"peak": counted or reported, "driver": counted, "reported": reported, "forecast": planned.total}
        sizes |= {"weights": planned.weights, "kv_cache": planned.kv_cache, "workspace": planned.workspace}
        return {f"{name}_mib": round(size / MIB) for name, size in sizes.items()}

    def profile(self, group: str, engines: Mapping[str, Sequence[str]], loads: Sequence[Load]) -> None:
        """Profiles the loads on each engine, in a worker of its own, and records each as the case NAME_profile."""
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(self.worker("profiling", overrides=self.placed(group, each), loads=loads))
                for name, each in engines.items()
            }
            for each in workers.values():
                each.settle()
            with self.builds.paused():
                for name, each in workers.items():
                    with self.report.case(f"{name}_profile") as figures:
                        figures["windows"] = each.measure()


class _Planned(Observer):
    """An Observer that sets `event` once the plan is made."""

    def __init__(self) -> None:
        self.event = threading.Event()

    def planned(self, plan: Plan) -> None:
        self.event.set()
