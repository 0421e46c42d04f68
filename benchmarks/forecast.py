"""The error of the speed forecast. docs/internals/forecast.md has the figures.

python benchmarks/forecast.py FOLDER      on GPUs, against measurements. The constants are fitted again without each
                                          GPU, and then each model, so that none forecasts a figure that it has seen
python benchmarks/forecast.py torch FILE  against the results.json of `make bench-gpu`, whose cases are forecast again.
                                          Overrides may follow, such as another GPU than hardware=h100
python benchmarks/forecast.py cpu         on this machine, against real runs. Overrides may follow, such as a backend
python benchmarks/forecast.py arrivals    likewise, at several arrival rates
python benchmarks/forecast.py auto        the time of `pipeline plan parallel=auto`, over that of a plain plan

FOLDER has three CSV files, with these columns:

measurements.csv  gpu, model, tp, pp, weights (float16, fp8, fp4 or int4), input_len, output_len, concurrency (or max),
                  metric (output_tokens_per_s, tpot_ms or ttft_ms), value
gpus.csv          gpu, memory_gib, bandwidth_gb_s, float16_tflops, fp8_tflops, fp4_tflops, link, link_gb_s
models.csv        model, family, layers, hidden, heads, kv_heads, head_size, intermediate, vocab, experts,
                  active_experts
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
from pipeline.forecast.gpu import GpuRates, GpuSpeedModel, bytes_per_weight
from pipeline.forecast.ranges import LOADED_TTFT_SPREAD, USUAL_SPREAD
from pipeline.models.sizes import model_sizes
from pipeline.spec.forecast import Load
from pipeline.spec.model import Experts, Layout, ModelSpec
from pipeline.spec.sizes import dtype_bytes
from pipeline.spec.step_profile import TENSORRT_LLM, GpuKernels
from pipeline.text import GIB

MAX_CONCURRENCY = 2048  # the concurrency that `max` stands for
KERNEL_CONSTANTS = ("bandwidth_share", "peak_share", "passes", "all_reduce_s", "pcie_share", "layer_s")
CONSTANT_NAMES = (*KERNEL_CONSTANTS, "row_s", "prompts_ahead")
SHIPPED_CONSTANTS = (
    *(getattr(TENSORRT_LLM.kernels, name) for name in KERNEL_CONSTANTS),
    TENSORRT_LLM.host.row_s,
    PROMPTS_AHEAD,
)
LOADED_TTFT_WEIGHT = 0.1  # the weight, in the fit, of a time to first token under load
CPU_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
CPU_SCENARIO = (
    "evaluate=speed",
    "evaluate.input_len=64",
    "evaluate.output_len=32",
    "evaluate.repeats=1",
    "prompts.text=Hi",
    "generation.max_new_tokens=1",
    f"cache_dir={Path('outputs/cache').absolute()}",
)
LATENCIES = ("tpot_ms", "ttft_ms")
LATENCY_HEADINGS = "A token, ms: forecast | Measured | First token, ms: forecast | Measured"


def read_csv(file):
    """Returns the file's rows, each as a dict by column."""
    with file.open(newline="", encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def sizes_of(row):
    """Returns the ModelSizes of a row of models.csv."""
    sizes = [int(row[name]) for name in ("vocab", "hidden", "intermediate", "layers", "heads", "kv_heads", "head_size")]
    experts = None
    if int(row["experts"]) > 1:
        experts = Experts(int(row["experts"]), int(row["active_experts"]))
    return model_sizes(ModelSpec(row["family"], *sizes, max_positions=1, norm_eps=0.0, experts=experts))


class PublishedMeasurement:
    """One row of measurements.csv, and the formula for its replica."""

    def __init__(self, row, sizes, gpu):
        self.row = row
        self.metric = row["metric"]
        self.concurrency = MAX_CONCURRENCY if row["concurrency"] == "max" else int(row["concurrency"])
        self.load = Load(int(row["input_len"]), int(row["output_len"]))
        self.is_loaded_ttft = self.metric == "ttft_ms" and self.concurrency > 1

        # FP8 and FP4 models multiply in their own type, and have an FP8 KV cache.
        is_narrow_float = row["weights"] in ("fp8", "fp4")
        product_dtype = row["weights"] if is_narrow_float else "float16"
        rates = GpuRates(
            bandwidth=1e9 * float(gpu["bandwidth_gb_s"]),
            peak=1e12 * float(gpu["float16_tflops"]),
            product_peak=1e12 * float(gpu[f"{product_dtype}_tflops"]),
            link=1e9 * float(gpu["link_gb_s"]),
            nvlink=gpu["link"].startswith("nvlink"),
        )
        self.speed_model = GpuSpeedModel(
            sizes=sizes,
            layout=Layout(int(row["tp"]), int(row["pp"])),
            rates=rates,
            bytes_per_weight=bytes_per_weight(row["weights"]),
            bytes_per_kv_value=dtype_bytes("fp8" if is_narrow_float else "float16"),
        )

        tokens_per_request = self.load.input_len + self.load.output_len
        requests = self.speed_model.requests_in_paged_cache(float(gpu["memory_gib"]) * GIB, tokens_per_request)
        self.max_running = max(1, min(MAX_CONCURRENCY, int(requests)))

    def log_error(self, constants):
        """Returns the logarithm of forecast over measured, with these values for CONSTANT_NAMES."""
        *kernel_constants, row_s, prompts_ahead = constants
        kernels = GpuKernels(**dict(zip(KERNEL_CONSTANTS, kernel_constants, strict=True)))
        profile = TENSORRT_LLM._replace(kernels=kernels, host=TENSORRT_LLM.host._replace(row_s=row_s))
        speed_model = replace(self.speed_model, profile=profile, prompts_ahead=prompts_ahead)

        speeds = speed_model.at_concurrency(self.load, self.concurrency, self.max_running)
        latencies = {"ttft_ms": 1e3 * speeds.ttft_s, "tpot_ms": 1e3 * speeds.tpot_s}
        return math.log(latencies.get(self.metric, speeds.tokens_per_s) / float(self.row["value"]))


def fit_constants(measurements):
    """Returns the values for CONSTANT_NAMES that forecast these measurements best."""
    weights = np.array([LOADED_TTFT_WEIGHT if each.is_loaded_ttft else 1 for each in measurements])

    def residuals(log_constants):
        """Returns each measurement's weighted log error, given the logarithms of the constants."""
        constants = np.exp(log_constants).tolist()
        return weights * [each.log_error(constants) for each in measurements]

    result = least_squares(residuals, np.log(SHIPPED_CONSTANTS), loss="soft_l1", f_scale=0.1, ftol=1e-4)
    return np.exp(result.x).tolist()


def held_out_log_errors(measurements, column):
    """Returns each measurement's log error, with constants fitted to the rows that differ from it in this column."""
    constants = {}
    for value in {each.row[column] for each in measurements}:
        constants[value] = fit_constants([each for each in measurements if each.row[column] != value])
    return [each.log_error(constants[each.row[column]]) for each in measurements]


def report_published(folder):
    """Prints the error against the measurements in a folder, and the constants that fit them best."""
    sizes = {row["model"]: sizes_of(row) for row in read_csv(folder / "models.csv")}
    gpus = {row["gpu"]: row for row in read_csv(folder / "gpus.csv")}
    measurements = [
        PublishedMeasurement(row, sizes[row["model"]], gpus[row["gpu"]])
        for row in read_csv(folder / "measurements.csv")
    ]
    log_errors = {
        "As shipped": [each.log_error(SHIPPED_CONSTANTS) for each in measurements],
        "GPU left out": held_out_log_errors(measurements, "gpu"),
        "Model left out": held_out_log_errors(measurements, "model"),
    }

    metrics = np.array([each.metric for each in measurements])
    is_loaded_ttft = np.array([each.is_loaded_ttft for each in measurements])
    log_spreads = np.log(np.where(is_loaded_ttft, LOADED_TTFT_SPREAD, USUAL_SPREAD))
    masks = {
        "All": np.ones(len(measurements), bool),
        "Throughput": metrics == "output_tokens_per_s",
        "Time per token": metrics == "tpot_ms",
        "First token, alone": (metrics == "ttft_ms") & ~is_loaded_ttft,
        "First token, under load": is_loaded_ttft,
    }

    print("Median error, and the share within the range\n")
    print(f"| Figure | Rows | {' | '.join(log_errors)} |\n|---|--:|{'--:|' * len(log_errors)}")
    for heading, mask in masks.items():
        if mask.any():
            cells = [format_errors(np.array(errors)[mask], log_spreads[mask]) for errors in log_errors.values()]
            print(f"| {heading} | {mask.sum():,} | {' | '.join(cells)} |")
    fitted = zip(CONSTANT_NAMES, fit_constants(measurements), strict=True)
    print("\nFitted to all:", *(f"{name}={value:.3g}" for name, value in fitted))


def format_errors(log_errors, log_spreads):
    """Returns a table cell: the median error, and the share of errors that are within the forecast's range."""
    return f"{np.median(abs(np.expm1(log_errors))):.0%}, {np.mean(abs(log_errors) <= log_spreads):.0%}"


def report_torch(arguments):
    """Prints each case's forecast beside its measurement. No constant is fitted to a case named held_out."""
    file, *overrides = arguments
    print("Forecast, measured, and the error\n\n| Case | Tokens/s | A token, ms | First token, ms |\n|---|--:|--:|--:|")
    for case, figures in json.loads(Path(file).read_text())["cases"].items():
        if "overrides" not in figures or "tpot_ms" not in figures:
            continue
        with TemporaryDirectory() as empty:  # so that no record calibrates the forecast
            pool = f"limits.kv_cache_tokens={figures['kv_cache_tokens']}"
            plan = pipeline.plan([*figures["overrides"], pool, "hardware=h100", *overrides, f"output_dir={empty}"])

        cells = []
        for name in ("output_tokens_per_s", *LATENCIES):
            expected = getattr(plan.forecast, name).expected
            cells.append(f"{expected:,.5g}, {figures[name]:,.5g}, {expected / figures[name] - 1:+.0%}")
        print(f"| {case} | {' | '.join(cells)} |")


def run_uncalibrated(*overrides):
    """Returns a run's forecast and its metrics. Its folder has no records, so the forecast is not calibrated."""
    with TemporaryDirectory() as empty:
        run = pipeline.run([*CPU_SCENARIO, *overrides, f"output_dir={empty}"])
    return run.plan.forecast, run.metrics


def format_latencies(forecast, metrics):
    """Returns the cells under LATENCY_HEADINGS."""
    return " | ".join(f"{getattr(forecast, name).expected:,.1f} | {metrics[name]:,.1f}" for name in LATENCIES)


def median_error(runs, name):
    """Returns the median relative error of one metric's forecast."""
    return np.median([abs(getattr(forecast, name).expected / metrics[name] - 1) for forecast, metrics in runs])


def report_cpu(overrides):
    """Prints forecasts beside real runs on this machine, for each model, dtype and batch size."""
    print(f"| Model | Type | Batch | {LATENCY_HEADINGS} |\n|---|---|--:|--:|--:|--:|--:|")
    runs = []
    for model, dtype, batch in product(CPU_MODELS, ("float32", "int8", "int4"), (1, 8)):
        load = [f"evaluate.concurrency={batch}", f"evaluate.requests={max(batch, 2)}", "evaluate.warmup=1"]
        forecast, metrics = run_uncalibrated(f"model={model}", f"dtype={dtype}", *load, *overrides)
        runs.append((forecast, metrics))
        print(f"| {model.split('-')[1]} | {dtype} | {batch} | {format_latencies(forecast, metrics)} |", flush=True)

    first_forecast, _ = runs[0]
    errors = [f"{name} {median_error(runs, name):.0%}" for name in LATENCIES]
    print("\nMedian error:", *errors, "\n" + first_forecast.basis)


def report_arrivals(overrides):
    """Prints forecasts beside real runs, at arrival rates that are shares of a full batch's forecast capacity."""
    settings = [f"model={CPU_MODELS[0]}", "dtype=int8", "limits.max_batch_size=8", "evaluate.warmup=1", *overrides]
    full_batch, _ = run_uncalibrated(*settings, "evaluate.concurrency=8")
    print(f"| Requests a second | Of capacity | {LATENCY_HEADINGS} |\n|--:|--:|--:|--:|--:|--:|")
    for share in (0.3, 0.6, 0.8):
        rate = round(share * full_batch.output_tokens_per_s.expected / full_batch.load.output_len, 2)
        forecast, metrics = run_uncalibrated("evaluate.requests=40", *settings, f"evaluate.arrival_rate={rate}")
        print(f"| {rate} | {forecast.capacity_used:.0%} | {format_latencies(forecast, metrics)} |")


def plan_seconds(*overrides):
    """Returns the time of a whole `pipeline plan` command."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pipeline", "plan", *overrides], capture_output=True, check=True)
    return time.perf_counter() - started


def report_auto_layout(overrides):
    """Prints how much longer a plan takes when it chooses the layout."""
    load = ["evaluate.input_len=1000", "evaluate.output_len=250", "evaluate.arrival_rate=20"]
    for gpu, backend in product(("h100", "l40s"), ("torch", "tensorrt", "trtllm")):
        settings = ["model=llama3_70b", f"hardware={gpu}", f"backend={backend}", *overrides]
        plain_times = []
        auto_times = []
        for _ in range(3):
            plain_times.append(plan_seconds(*settings, "parallel=tp8"))
            auto_times.append(plan_seconds(*settings, *load, "parallel=auto"))
        plain_s = np.median(plain_times)
        auto_s = np.median(auto_times)
        print(f"{gpu} {backend}: {auto_s:.2f} s over {plain_s:.2f} s is {auto_s / plain_s:.2f}")


def main():
    """Prints the report that the first argument names. Any other first argument is a folder of measurements."""
    command, *arguments = sys.argv[1:]
    reports = {"torch": report_torch, "cpu": report_cpu, "arrivals": report_arrivals, "auto": report_auto_layout}
    if command not in reports:
        report_published(Path(command))
        return

    # A fresh cache makes the probe run now, beside the runs. The models stay where they were downloaded.
    usual_cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(Path(usual_cache, "huggingface")))
    with TemporaryDirectory() as fresh_cache:
        os.environ["XDG_CACHE_HOME"] = fresh_cache
        reports[command](arguments)


if __name__ == "__main__":
    main()
