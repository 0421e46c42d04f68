"""Checks and times backend=torch on one GPU. It exits with 1 if a case fails; a missed target is only reported."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["HF_HUB_OFFLINE"] = "1"  # before huggingface_hub reads it

from benchmarks.gpu import llama3, llama7b, mistral
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.builds import Builds
from benchmarks.gpu.memory import GpuMemory
from benchmarks.gpu.report import Report
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import cpu_model_name, host_cores, installed_version

# In this order transformers compiles while the first checks run, and the last group has no build beside it.
GROUPS = (llama3, llama7b, mistral)
CASES = [name for group in GROUPS for name in group.CASES]


def matching(pattern: str) -> list[str]:
    """Returns the names of the cases that begin with the glob pattern. Raises ArgumentTypeError if none does."""
    names = [name for name in CASES if fnmatch(name, f"{pattern}*")]
    if not names:
        raise argparse.ArgumentTypeError(f"no case begins with {pattern}. They are: {', '.join(CASES)}")
    return names


def parse() -> argparse.Namespace:
    """Returns the command line's arguments."""
    parser = argparse.ArgumentParser("make bench-gpu ARGS=", description=__doc__, epilog=f"Cases: {', '.join(CASES)}.")
    add = parser.add_argument
    add("--only", nargs="+", type=matching, default=[CASES], metavar="CASE", help="cases, or how their names begin")
    add("--skip", nargs="+", type=matching, default=[], metavar="CASE")
    add("--profile", action="store_true", help="also profile the steps of the chosen llama7b and mistral cases")
    add("--tiny", action="store_true", help="rehearse on the CPU with tiny models; the figures mean nothing")
    add("--out", type=Path, default=Path("outputs/bench-gpu"), help="for results.json, results.md and log.txt")
    add("--work", type=Path, help="a folder with 50 GB free, if the temporary folder has less")
    pythia = os.environ.get("PYTHIA", "EleutherAI/pythia-14m")
    add("--pythia", default=pythia, help="Pythia-14M's folder; by default $PYTHIA, or else the hub's cache")
    add("--batch", type=int, default=1024, help="Mistral's limits.max_batch_size")
    add("--waves", type=int, default=1, help="multiplies the requests that saturate Mistral")
    return parser.parse_args()


def main() -> int:
    """Runs the chosen cases and prints the report. Returns the exit code, which is 1 if a case failed."""
    arguments, here = parse(), survey_gpus()
    if not (here.gpus or arguments.tiny):
        sys.exit(f"There is no GPU: {here.why_none}. Rehearse on the CPU with --tiny.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no engines on the disk
    machine = {"CPU": f"{cpu_model_name()} ({host_cores()} cores)"}
    if not arguments.tiny:
        machine |= {"GPU": here.gpus[0].name, "driver": here.driver}
    machine |= {name: installed_version(name) for name in ("torch", "triton", "transformers")}
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out, machine)
    pythia = Path(arguments.pythia)

    with ExitStack() as stack:
        work = Path(stack.enter_context(TemporaryDirectory(prefix="bench-gpu-", dir=arguments.work))).absolute()
        bench = Bench(
            report,
            out,
            work,
            cases=set().union(*arguments.only).difference(*arguments.skip),
            tiny=arguments.tiny,
            profiles=arguments.profile,
            pythia=str(pythia.absolute()) if pythia.is_dir() else arguments.pythia,
            batch=arguments.batch,
            waves=arguments.waves,
            gpu_memory=None if arguments.tiny else stack.enter_context(closing(GpuMemory(here.gpus[0].uuid))),
        )
        groups = [group for group in GROUPS if bench.wants(*group.CASES)]
        builds = [build for group in groups for build in group.builds(bench)]
        bench.builds = stack.enter_context(closing(Builds(builds, work)))
        for group in groups:
            try:
                group.run(bench)
            except Exception:
                with report.case(group.GROUP):  # records it, so that the next group still runs
                    raise
            bench.discard(group.GROUP)

    print(f"\n{report.markdown()}\nIt took {report.seconds:.0f} s. The results are in {out}.")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
