"""The error of the speed forecast. docs/forecast.md has the figures, and describes the folder's three files.

python benchmarks/forecast.py FOLDER      on GPUs, against measurements. The constants are fitted again without each
                                          GPU, and then each model, so that none forecasts a figure that it has seen
python benchmarks/forecast.py torch FILE  against the results.json of `make bench-gpu`, whose cases are forecast again.
                                          Overrides may follow, such as another GPU than hardware=h100
python benchmarks/forecast.py cpu         on this machine, against real runs. Overrides may follow, such as cache_dir
python benchmarks/forecast.py arrivals    likewise, at several arrival rates
python benchmarks/forecast.py auto        the time of `pipeline plan parallel=auto`, over that of a plain plan
"""

import csv
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import least_squares

import pipeline
from pipeline.forecast.formula import PROMPTS_AHEAD
from pipeline.forecast.gpu import WEIGHT_BYTES, OnGpus, Rates, Widths, paged_tokens
from pipeline.forecast.ranges import UNDER_LOAD, USUAL
from pipeline.spec.forecast import Load
from pipeline.spec.model import Experts, Layout, ModelSpec
from pipeline.spec.step_profile import TENSORRT_LLM, GpuKernels

QUEUED = 2048  # stands for a concurrency of `max`
FITTED = ("bandwidth_share", "peak_share", "passes", "all_reduce_s", "pcie_share", "layer_s")
SHIPPED = (*(getattr(TENSORRT_LLM.kernels, name) for name in FITTED), TENSORRT_LLM.host.row_s, PROMPTS_AHEAD)
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SCENARIO = (
    "evaluate=speed",
    "evaluate.input_len=64",
    "evaluate.output_len=32",
    "evaluate.repeats=1",
    "prompts.text=Hi",
)
SCENARIO += ("generation.max_new_tokens=1", f"cache_dir={Path('outputs/cache').absolute()}")
LATENCIES = ("tpot_ms", "ttft_ms")
BESIDE = "A token, ms: forecast | Measured | First token, ms: forecast | Measured"


def table(file):
    with file.open(newline="", encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def model_of(row):
    sizes = [int(row[name]) for name in ("vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_size")]
    experts = Experts(int(row["experts"]), int(row["active_experts"])) if int(row["experts"]) > 1 else None
    return ModelSpec(row["family"], *sizes, max_positions=1, norm_eps=0.0, experts=experts)


class Figure:
    def __init__(self, row, model, gpu):
        self.row, narrow = row, row["weights"] in ("fp8", "fp4")
        peak = 1e12 * float(gpu["float16_tflops"])
        product_peak = 1e12 * float(gpu[f"{row['weights']}_tflops"]) if narrow else peak
        link = 1e9 * float(gpu["link_gb_s"])
        rates = Rates(1e9 * float(gpu["bandwidth_gb_s"]), peak, product_peak, link, gpu["link"].startswith("nvlink"))
        self.concurrency = QUEUED if row["concurrency"] == "max" else int(row["concurrency"])
        self.load = Load(int(row["input_len"]), int(row["output_len"]))
        layout, memory = Layout(int(row["tp"]), int(row["pp"])), float(gpu["memory_gib"]) * 2**30
        widths = Widths(WEIGHT_BYTES[row["weights"]], 2 - narrow)
        self.replica = OnGpus(model=model, layout=layout, rates=rates, widths=widths)
        room = paged_tokens(model, layout, widths, memory) / (self.load.input_len + self.load.output_len)
        self.places = max(1, min(QUEUED, int(room)))
        self.under_load = row["metric"] == "ttft_ms" and self.concurrency > 1

    def miss(self, constants):
        """The logarithm of forecast over measured."""
        *fitted, row_s, prompts_ahead = constants
        kernels = GpuKernels(**dict(zip(FITTED, fitted, strict=True)))
        profile = TENSORRT_LLM._replace(kernels=kernels, host=TENSORRT_LLM.host._replace(row_s=row_s))
        replica = replace(self.replica, profile=profile, prompts_ahead=prompts_ahead)
        speeds = replica.at(self.load, self.concurrency, self.places)
        found = {"ttft_ms": 1e3 * speeds.ttft_s, "tpot_ms": 1e3 * speeds.tpot_s}
        return math.log(found.get(self.row["metric"], speeds.tokens_per_s) / float(self.row["value"]))


def fit(figures):
    def residuals(logs):
        constants = np.exp(logs).tolist()
        return [figure.miss(constants) * (0.1 if figure.under_load else 1) for figure in figures]

    return np.exp(least_squares(residuals, np.log(SHIPPED), loss="soft_l1", f_scale=0.1, ftol=1e-4).x).tolist()


def leaving_out(figures, column):
    values = {figure.row[column] for figure in figures}
    fitted = {value: fit([figure for figure in figures if figure.row[column] != value]) for value in values}
    return [figure.miss(fitted[figure.row[column]]) for figure in figures]


def on_gpus(folder):
    models = {row["model"]: model_of(row) for row in table(folder / "models.csv")}
    gpus = {row["gpu"]: row for row in table(folder / "gpus.csv")}
    figures = [Figure(row, models[row["model"]], gpus[row["gpu"]]) for row in table(folder / "measurements.csv")]
    misses = {"As shipped": [figure.miss(SHIPPED) for figure in figures]}
    misses |= {f"{name} left out": leaving_out(figures, name.lower()) for name in ("GPU", "Model")}
    kinds = {
        "All": lambda figure: True,
        "Throughput": lambda figure: figure.row["metric"] == "output_tokens_per_s",
        "Time per token": lambda figure: figure.row["metric"] == "tpot_ms",
        "First token, alone": lambda figure: figure.row["metric"] == "ttft_ms" and not figure.under_load,
        "First token, under load": lambda figure: figure.under_load,
    }
    spreads = np.log([UNDER_LOAD if figure.under_load else USUAL for figure in figures])
    print("Median error, and the share within the range\n")
    print(f"| Figure | Rows | {' | '.join(misses)} |\n|---|--:|{'--:|' * len(misses)}")
    for kind, belongs in kinds.items():
        if (chosen := np.array(list(map(belongs, figures)))).any():
            logs = [np.array(each)[chosen] for each in misses.values()]
            cells = (f"{np.median(abs(np.expm1(x))):.0%}, {np.mean(abs(x) <= spreads[chosen]):.0%}" for x in logs)
            print(f"| {kind} | {chosen.sum():,} | {' | '.join(cells)} |")
    fitted = zip((*FITTED, "row_s", "prompts_ahead"), fit(figures), strict=True)
    print("\nFitted to all:", *(f"{name}={value:.3g}" for name, value in fitted))


def on_torch(arguments):
    """Prints each case's forecast beside its measurement. No constant is fitted to a case named held_out."""
    file, *overrides = arguments
    names = ("output_tokens_per_s", *LATENCIES)
    print("Forecast, measured, and the error\n\n| Case | Tokens/s | A token, ms | First token, ms |\n|---|--:|--:|--:|")
    for case, figures in json.loads(Path(file).read_text())["cases"].items():
        if "overrides" not in figures or "tpot_ms" not in figures:
            continue
        with TemporaryDirectory() as empty:  # so that no record calibrates it
            pool = f"limits.kv_cache_tokens={figures['kv_cache_tokens']}"
            plan = pipeline.plan([*figures["overrides"], pool, "hardware=h100", *overrides, f"output_dir={empty}"])
        pairs = [(getattr(plan.forecast, name).expected, figures[name]) for name in names]
        cells = (f"{ours:,.5g}, {theirs:,.5g}, {ours / theirs - 1:+.0%}" for ours, theirs in pairs)
        print(f"| {case} | {' | '.join(cells)} |")


def measured(*overrides):
    """In a folder that has no records, so the forecast is not calibrated."""
    with TemporaryDirectory() as empty:
        run = pipeline.run([*SCENARIO, *overrides, f"output_dir={empty}"])
    return run.plan.forecast, run.metrics


def beside(forecast, metrics, name):
    return f"{getattr(forecast, name).expected:,.1f} | {metrics[name]:,.1f}"


def error(runs, name):
    return f"{np.median([abs(getattr(forecast, name).expected / metrics[name] - 1) for forecast, metrics in runs]):.0%}"


def on_cpu(overrides):
    print(f"| Model | Type | Batch | {BESIDE} |\n|---|---|--:|--:|--:|--:|--:|")
    runs = []
    for model, dtype, batch in product(MODELS, ("float32", "int8", "int4"), (1, 8)):
        load = [f"evaluate.concurrency={batch}", f"evaluate.requests={max(batch, 2)}", "evaluate.warmup=1"]
        runs.append(run := measured(f"model={model}", f"dtype={dtype}", *load, *overrides))
        figures = " | ".join(beside(*run, name) for name in LATENCIES)
        print(f"| {model.split('-')[1]} | {dtype} | {batch} | {figures} |", flush=True)
    print("\nMedian error:", *(f"{name} {error(runs, name)}" for name in LATENCIES), "\n" + runs[0][0].basis)


def at_rates(overrides):
    """The rates are shares of what a full batch is forecast to serve."""
    asked = [f"model={MODELS[0]}", "dtype=int8", "limits.max_batch_size=8", "evaluate.warmup=1", *overrides]
    full = measured(*asked, "evaluate.concurrency=8")[0]
    print(f"| Requests a second | Of capacity | {BESIDE} |\n|--:|--:|--:|--:|--:|--:|")
    for share in (0.3, 0.6, 0.8):
        rate = round(share * full.output_tokens_per_s.expected / full.load.output_len, 2)
        run = measured("evaluate.requests=40", *asked, f"evaluate.arrival_rate={rate}")
        print(f"| {rate} | {run[0].capacity_used:.0%} | {' | '.join(beside(*run, name) for name in LATENCIES)} |")


def choosing(overrides):
    def seconds(*words):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pipeline", "plan", *words], capture_output=True, check=True)
        return time.perf_counter() - started

    load = ["evaluate.input_len=1000", "evaluate.output_len=250", "evaluate.arrival_rate=20"]
    for gpu, backend in product(("h100", "l40s"), ("torch", "tensorrt", "trtllm")):
        asked = ["model=llama3_70b", f"hardware={gpu}", f"backend={backend}", *overrides]
        turns = [(seconds(*asked, "parallel=tp8"), seconds(*asked, *load, "parallel=auto")) for _ in range(3)]
        plain, auto = np.median(turns, axis=0)
        print(f"{gpu} {backend}: {auto:.2f} s over {plain:.2f} s is {auto / plain:.2f}")


if __name__ == "__main__":
    what, *rest = sys.argv[1:]
    if what not in (benchmarks := {"torch": on_torch, "cpu": on_cpu, "arrivals": at_rates, "auto": choosing}):
        sys.exit(on_gpus(Path(what)))
    with TemporaryDirectory() as fresh:  # so that the probe is made now, beside the runs
        os.environ.setdefault(
            "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
        )
        os.environ["XDG_CACHE_HOME"] = fresh
        benchmarks[what](rest)
