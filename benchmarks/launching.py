"""What replicas gain, and how long a sweep takes to plan. It exits 1 if a target is missed.

python benchmarks/launching.py [replicas] [sweep] [OVERRIDE...]
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

import pipeline

BATCH, INPUT, OUTPUT = 4, 32, 32
GRID = ("dtype=float32,bfloat16,float16,int8,int4", "parallel=tp1,tp2", "limits.max_batch_size=range(1,11)")


def in_turns(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[tuple[float, float]]:
    """Calls the two in turns. Returns each round's pair of seconds, after a warm-up round that is not counted."""

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return [(seconds(first), seconds(second)) for _ in range(rounds + 1)][1:]


def report(what: str, ratios: Sequence[float], target: str) -> float:
    """Prints the median and the range of the ratios beside the target, and returns the median."""
    median = statistics.median(ratios)
    print(f"{what}: {median:.2f} ({min(ratios):.2f} to {max(ratios):.2f}); the target is {target}")
    return median


def replicas(overrides: Sequence[str], rounds: int) -> bool:
    """Prints the throughput of dp2 over dp1. Returns whether it meets the target, and both gave the same tokens.

    Both get the same prompts, which fill two batches. They are new in each round, so that no prefix is reused.
    """
    words = ["launch.threads=1", f"limits.max_batch_size={BATCH}", *overrides]
    prompts = np.random.default_rng(0).integers(100, 20_000, (rounds + 1, 2 * BATCH, INPUT)).tolist()
    answers: dict[int, list[object]] = {1: [], 2: []}
    with ExitStack() as running:
        engines = {dp: running.enter_context(pipeline.load([*words, f"parallel.dp={dp}"])) for dp in answers}

        def generate(dp: int) -> None:
            """Answers this round's prompts with `dp` replicas, and adds the tokens to `answers`."""
            rows = engines[dp].generate(prompts[len(answers[dp])], max_new_tokens=OUTPUT, ignore_eos=True)
            answers[dp].append([row.token_ids for row in rows])

        times = in_turns(lambda: generate(1), lambda: generate(2), rounds)
    rates = (2 * BATCH * OUTPUT / statistics.median(each) for each in zip(*times, strict=True))
    print("Output tokens a second at dp1 and dp2: {:.1f} and {:.1f}".format(*rates))
    print(f"The tokens {'are the same' if (same := answers[1] == answers[2]) else 'DIFFER'}")
    return report("Throughput of dp2 over dp1", [one / two for one, two in times], "1.7 or more") >= 1.7 and same


def sweep(overrides: Sequence[str], rounds: int) -> bool:
    """Prints the time of `pipeline plan` for 100 points over that for one. Returns whether it meets the target.

    Whole commands are timed, and each point is another engine.
    """

    def plan(*words: str) -> None:
        subprocess.run([sys.executable, "-m", "pipeline", "plan", *words, *overrides], check=True, capture_output=True)

    times = in_turns(plan, lambda: plan("-m", *GRID), rounds)
    print("Seconds to plan 1 and 100: {:.2f} and {:.2f}".format(*map(statistics.median, zip(*times, strict=True))))
    return report("Time to plan 100 points over one", [many / one for one, many in times], "4 or less") <= 4


def main() -> None:
    cases = {"replicas": replicas, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_intermixed_args()
    overrides = ["backend=onnxruntime", *(word for word in asked.words if word not in cases)]
    met = [cases[name](overrides, asked.rounds) for name in [word for word in asked.words if word in cases] or cases]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
