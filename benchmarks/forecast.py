"""The speed forecast's error on a folder of measurements: python benchmarks/forecast.py FOLDER

docs/forecast.md describes its three files. The constants are fitted again without each GPU, and then without each
model, so that no figure is forecast by constants that have seen it.
"""

import csv
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from pipeline.forecast import UNDER_LOAD, USUAL, WEIGHT_BYTES
from pipeline.forecast.formula import Constants, Deployment, Rates
from pipeline.spec.forecast import Load
from pipeline.spec.model import Experts, Layout, ModelSpec

QUEUED = 2048  # stands for a concurrency of `max`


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
        self.deployment = Deployment(model, layout, rates, WEIGHT_BYTES[row["weights"]], 2 - narrow, QUEUED, memory)
        self.under_load = row["metric"] == "ttft_ms" and self.concurrency > 1

    def miss(self, constants):
        """The logarithm of forecast over measured."""
        speeds = replace(self.deployment, constants=constants).at(self.load, self.concurrency)
        found = {"ttft_ms": 1e3 * speeds.ttft_s, "tpot_ms": 1e3 * speeds.tpot_s}
        return math.log(found.get(self.row["metric"], speeds.tokens_per_s) / float(self.row["value"]))


def fit(figures):
    def residuals(logs):
        constants = Constants(*np.exp(logs))
        return [figure.miss(constants) * (0.1 if figure.under_load else 1) for figure in figures]

    return Constants(*np.exp(least_squares(residuals, np.log(Constants()), loss="soft_l1", f_scale=0.1, ftol=1e-4).x))


def leaving_out(figures, column):
    values = {figure.row[column] for figure in figures}
    fitted = {value: fit([figure for figure in figures if figure.row[column] != value]) for value in values}
    return [figure.miss(fitted[figure.row[column]]) for figure in figures]


def main(folder):
    models = {row["model"]: model_of(row) for row in table(folder / "models.csv")}
    gpus = {row["gpu"]: row for row in table(folder / "gpus.csv")}
    figures = [Figure(row, models[row["model"]], gpus[row["gpu"]]) for row in table(folder / "measurements.csv")]
    misses = {"As shipped": [figure.miss(Constants()) for figure in figures]}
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
    print("\nFitted to all:", *(f"{name}={value:.3g}" for name, value in fit(figures)._asdict().items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
