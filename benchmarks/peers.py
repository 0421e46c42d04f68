"""This project beside llama.cpp, onnxruntime-genai, CTranslate2 and transformers, on one model and the same cores.

The engines take turns, so that a noisy machine slows them all alike. Trust the ratios, which are medians of rounds.
"""

import argparse
import os
import platform
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from engines import BATCH, THREADS, Remote, genai_builder, published
from engines import SMALL as MODEL
from tokenizers import Tokenizer

HERE = Path(__file__).parent
INPUT, OUTPUT = 128, 64
OURS = {
    "float32": "dtype=float32",
    "float32 tp2": "dtype=float32 parallel=tp2",
    "int8": "dtype=int8",
    "int4 round": "dtype=int4 dtype.method=round",
    "int4": "dtype=int4",
}
PEERS = {
    "transformers": ["float32"],
    "CTranslate2": ["float32", "int8"],
    "onnxruntime-genai": ["float32", "int8", "int4"],
    "llama.cpp": ["f16", "q8_0", "q4_0"],
}
WIDTHS = {"f16": "float32", "q8_0": "int8", "q4_0": "int4"}  # our dtype for each of llama.cpp's types
FLOAT32_BYTES = 4 * 134_515_008  # every parameter is read once for each token

PLAIN_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype="float32")
ids = tokenizer("Once upon a time", return_tensors="pt")
print(tokenizer.decode(model.generate(**ids, max_new_tokens=32, min_new_tokens=32, do_sample=False)[0]))
"""


def width(name):
    """Returns our dtype for an engine's label, such as "int8" for "llama.cpp q8_0"."""
    return WIDTHS.get(name.split()[1], name.split()[1])


def speeds(engine, prompts, tries):
    """Returns the milliseconds to the first token, and the decode tokens a second.

    Decoding is the difference between a long answer and a one-token one. Noise only ever slows either, so each is the
    best of `tries`.
    """
    time.sleep(0.3)  # the last engine's threads spin for a moment before they sleep
    first, whole = np.min([[engine.seconds("generate", prompts, n) for n in (1, OUTPUT)] for _ in range(tries)], 0)
    return 1000 * first, len(prompts) * (OUTPUT - 1) / (whole - first)


def bandwidth():
    """Returns memory bandwidth in bytes a second: the best of several reads, on all cores, of a 1 GiB matrix."""
    matrix, vector = np.ones((2**18, 1024), np.float32), np.ones(1024, np.float32)
    with ThreadPoolExecutor(THREADS) as pool:
        ways = [lambda: matrix @ vector, lambda: list(pool.map(np.max, np.array_split(matrix, THREADS)))]
        return matrix.nbytes / min(timed(way) for way in ways * 3)


def timed(work):
    """Calls `work`, and returns the seconds that it took."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def whole_command(*command, code=0, watch_memory=True):
    """Runs a command. Returns its seconds, and the most memory in MiB that it and its children held at once.

    Watching memory slows the command, and without `watch_memory` the figure is 0. Exits with the command's output
    unless its exit code is `code`.
    """
    os.sync()  # or it would pay for writing out the last command's files
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log, psutil.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        while watch_memory and process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.Error:
                continue
            time.sleep(0.03)
        if process.wait() != code:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - started, peak / 2**20


def accuracy(engines, ids, folder):
    """Yields each engine's name with its (mean KL, top-1 agreement) against transformers in float32, over `ids`."""

    def log_probabilities(engine):
        engine.seconds("save_logits", ids, str(folder / "logits.npy"))
        logits = np.load(folder / "logits.npy").astype(np.float64)
        logits -= logits.max(axis=-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))

    reference = log_probabilities(engines["transformers float32"])
    for name, engine in engines.items():
        own = log_probabilities(engine)
        kl = (np.exp(reference) * (reference - own)).sum(axis=-1).mean()
        yield name, (kl, (own.argmax(axis=-1) == reference.argmax(axis=-1)).mean())


def measure_engines(python, folder, rounds, seen):
    """Appends each engine's speeds to `seen`, by (engine, metric). Returns each engine's (KL, top-1 agreement)."""
    ids = Tokenizer.from_file(f"{published(MODEL)}/tokenizer.json").encode((HERE / "text.txt").read_text()).ids[:1024]
    assert len(ids) == 1024
    prompts = [ids[start : start + INPUT] for start in range(0, BATCH * INPUT, INPUT)]
    with ExitStack() as processes:
        engines = {}
        for name, overrides in OURS.items():
            engines[f"pipeline {name}"] = Remote(sys.executable, "pipeline", MODEL, overrides, folder, processes)
        for name, widths in PEERS.items():
            for weights in widths:
                engines[f"{name} {weights}"] = Remote(python, name, MODEL, weights, folder, processes)
        scores = dict(accuracy(engines, ids, folder))  # this also warms the engines up
        for turn in range(rounds):
            print(f"round {turn + 1} of {rounds}", file=sys.stderr)
            seen["bandwidth limit", "decode"].append(bandwidth() / FLOAT32_BYTES)
            for name in sorted(engines, key=width, reverse=turn % 2):  # peers side by side
                first, rate = speeds(engines[name], prompts[turn % BATCH :][:1], tries=3)
                seen[name, "first token"].append(first)
                seen[name, "decode"].append(rate)
                if width(name) == "float32" and turn % 2 == 0:
                    seen[name, "batch 8"].append(speeds(engines[name], prompts, tries=2)[1])
        generator = np.random.default_rng(0)
        mixed = [ids[:length] for length in generator.integers(16, 2 * INPUT - 15, 64)]
        lengths = generator.integers(8, 2 * OUTPUT - 7, 64).tolist()
        for name in ("pipeline float32", "transformers float32", "pipeline float32"):  # the slow peer runs only once
            seen[name, "mixed"].append(sum(lengths) / engines[name].seconds("mixed", mixed, lengths))
    return scores


def measure_commands(python, folder, rounds, seen):
    """Appends the seconds and peak memory of whole commands, ours and the peers', to `seen`."""

    def pipeline(verb, *overrides):
        """Returns the words of a `pipeline` command on onnxruntime, in the output folder that each round empties."""
        return [sys.executable, "-m", "pipeline", verb, "backend=onnxruntime", f"output_dir={folder}/fresh", *overrides]

    story = ["prompts.text=Once upon a time", "prompts.chat=false", "generation.max_new_tokens=32"]
    for _ in range(rounds):
        for fresh in ("fresh", "genai-fresh"):
            shutil.rmtree(folder / fresh, ignore_errors=True)
        commands = {
            ("pipeline", "build"): pipeline("build"),
            ("onnxruntime-genai", "build"): genai_builder(python, MODEL, "float32", folder / "genai-fresh"),
            ("pipeline", "first run"): pipeline("run", *story, "generation.ignore_eos=true"),
            ("pipeline", "run"): pipeline("run", *story, "generation.ignore_eos=true"),
            ("transformers", "run"): [python, "-c", PLAIN_SCRIPT],
            ("pipeline", "plan"): pipeline("plan", "parallel=tp2"),
            ("pipeline", "refusal"): pipeline("plan", "parallel=tp2", "limits.max_input_len=4"),
        }
        for (name, what), command in commands.items():
            seconds, memory = whole_command(*command, code=2 * (what == "refusal"), watch_memory=what == "build")
            seen[name, f"{what} seconds"].append(seconds)
            seen[name, f"{what} MiB"].append(memory)


def report(seen, scores):
    """Prints each engine's figures, our ratios to the peers, the times of our commands, and the machine."""

    def ratio(title, what, ours, *peers, best=max):
        """Prints a row with our metric `what` over that of the best of `peers`: the median and the range."""
        peer = best(peers, key=lambda peer: median(seen[peer, what]))
        ratios = sorted(np.divide(seen[ours, what], seen[peer, what]))
        print(f"| {title} | {peer} | {median(ratios):.2f} | {ratios[0]:.2f} to {ratios[-1]:.2f} |")

    def peers(weights):
        """Returns the labels of the other projects' engines that have this dtype."""
        return [name for name in scores if width(name) == weights and not name.startswith("pipeline")]

    print("\n| Engine | First token, ms | Decode, tokens/s | At batch 8 | KL | Top-1 |\n|---|--:|--:|--:|--:|--:|")
    for name, (kl, top1) in scores.items():
        figures = (
            f"{median(seen[name, what]):.0f}" if seen[name, what] else ""
            for what in ("first token", "decode", "batch 8")
        )
        print(f"| {name} | {' | '.join(figures)} | {kl:.4f} | {top1:.3f} |")
    print("\n| Ours | Over | Ratio | Range |\n|---|---|--:|--:|")
    for name in ("float32", "int8", "int4 round", "int4"):
        for peer in peers(name.split()[0]):
            if peer.startswith(("llama.cpp", "onnxruntime-genai")):  # the others are far behind
                ratio(f"Decode, {name}", "decode", f"pipeline {name}", peer)
    ratio("Decode, float32", "decode", "pipeline float32", "bandwidth limit")
    ratio("Decode at batch 8, float32", "batch 8", "pipeline float32", *peers("float32"))
    ratio("Time to first token, float32", "first token", "pipeline float32", *peers("float32"), best=min)
    ratio("Decode, float32", "decode", "pipeline float32", "transformers float32")
    ratio("Decode, float32 at tp2", "decode", "pipeline float32 tp2", "pipeline float32")
    ratio("Throughput, 64 mixed prompts", "mixed", "pipeline float32", "transformers float32")
    ratio("Time of `pipeline build`", "build seconds", "pipeline", "onnxruntime-genai")
    ratio("Memory of `pipeline build`", "build MiB", "pipeline", "onnxruntime-genai")
    ratio("Time of `pipeline run`", "run seconds", "pipeline", "transformers")
    commands = ", ".join(
        f"{what} {median(seen['pipeline', f'{what} seconds']):.2f} s"
        for what in ("plan", "refusal", "build", "first run", "run")
    )
    print(f"\n{commands}; memory bandwidth {median(seen['bandwidth limit', 'decode']) * FLOAT32_BYTES / 1e9:.1f} GB/s")
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    print(f"{THREADS} cores of {cpu.partition(': ')[2] or platform.machine()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of the environment that holds requirements.txt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("outputs/bench"), help="keeps the engines that are built")
    flags = parser.parse_args()
    (folder := flags.folder.absolute()).mkdir(parents=True, exist_ok=True)
    seen = defaultdict(list)
    scores = measure_engines(flags.python, folder, flags.rounds, seen)
    measure_commands(flags.python, folder, (flags.rounds + 1) // 2, seen)
    report(seen, scores)


if __name__ == "__main__":
    main()
