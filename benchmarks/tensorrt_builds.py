"""Asks TensorRT-RTX's builder what one and two layers of a 7B and an 8B model take on an L4. It needs no GPU.

Tiny models hide doubled weights and copies of the KV cache. Arguments pick cases: `llama7b int8 tp2 batch1 32768`.
"""

import json
import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pipeline

MIB = 2**20
HIDDEN = 4096
WIDTHS = {"llama7b": (11008, 4096), "llama3_8b": (14336, 1024)}  # of the MLP, and of the keys
SMALL_SCRATCH = 20 * MIB  # a step's activations. A layer's expanded weights are ten times that, at the least


class Case(NamedTuple):
    model: str
    dtype: str
    tp: int
    batch: int
    positions: int

    def __str__(self):
        return f"{self.model} {self.dtype} tp{self.tp} batch{self.batch} {self.positions}"

    @property
    def layer_cache(self):
        return 2 * self.batch * self.positions * WIDTHS[self.model][1] * 2 // self.tp

    @property
    def layer_weights(self):
        mlp, keys = WIDTHS[self.model]
        values, others = HIDDEN * keys, HIDDEN * (2 * HIDDEN + keys + 3 * mlp)
        # int4 has a 16-bit scale for 64 weights, and keeps the value projection at 8 bits.
        each = {"float16": (2, 2), "int8": (1, 1), "int4": (1, 0.5 + 2 / 64)}[self.dtype]
        return (each[0] * values + each[1] * others) / self.tp


CASES = [Case(*each) for each in product(WIDTHS, ("float16", "int8", "int4"), (1, 2), (1, 4), (4096, 32768))]


class Built(NamedTuple):
    """Each figure is the largest among the ranks."""

    weights: int
    prefill: int
    decode: int
    host: int
    forecast: float  # less the CUDA context and NCCL, over weights + scratch + KV cache
    host_forecast: float


def build(case, layers, folder):
    shape = {"num_hidden_layers": layers, "vocab_size": 256, "max_position_embeddings": case.positions}
    asked = [f"model={case.model}", "model.weights=random", *(f"model.shape.{key}={n}" for key, n in shape.items())]
    asked += ["hardware=l4", "backend.library=rtx", f"dtype={case.dtype}", f"parallel.tp={case.tp}"]
    asked += [f"limits.max_batch_size={case.batch}", f"limits.max_seq_len={case.positions}", f"output_dir={folder}"]
    run = pipeline.run(asked, until="build")
    engine, memory = Path(run.stages["build"].path), run.plan.ranks[0].memory
    ranks = json.loads((engine / "manifest.json").read_text())["measured"]
    shutil.rmtree(engine)
    figures = [(r["weights"], r["scratch"]["prefill"], r["scratch"]["decode"], r["host_memory"]) for r in ranks]
    weights, prefill, decode, host = map(max, zip(*figures, strict=True))
    forecast = (memory.total - memory.overhead) / (weights + max(prefill, decode) + layers * case.layer_cache)
    return Built(weights, prefill, decode, host, forecast, run.plan.stages["build"].host_memory / host)


def growth(case, one, two):
    return (two.weights - one.weights) / case.layer_weights


def misses(case, *builds):
    """The targets that builds of one layer, and perhaps of two, do not meet."""
    copy = case.layer_cache * (case.positions > 16384)
    tables = case.positions * 256 + 5 * MIB  # rotary, and the embedding and head of the small vocabulary
    met = {
        "weights": builds[0].weights - tables <= 1.05 * case.layer_weights,
        "weights of one more layer": len(builds) == 1 or growth(case, *builds) <= 1.05,
        "decode scratch": all(built.decode <= copy + SMALL_SCRATCH for built in builds),
        "forecast": all(1 <= built.forecast <= 1.1 for built in builds),
        "host forecast": all(built.host_forecast >= 1 for built in builds),
    }
    return [target for target, held in met.items() if not held]


def main(words):
    print(f"{'MiB':36}layers  weights prefill  decode    host  forecast ÷ built: GPU, host")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in CASES if set(words) <= set(str(case).split())):
            builds = [build(case, layers, folder) for layers in (1, 2)]
            for layers, built in enumerate(builds, 1):
                sizes = "".join(f"{nbytes / MIB:8.1f}" for nbytes in built[:4])
                print(f"{case!s:36}{layers:6} {sizes}  {built.forecast:.3f} {built.host_forecast:.2f}")
            missed |= bool(unmet := misses(case, *builds))
            print(
                f"  one more layer ÷ raw: {growth(case, *builds):.3f} · missed: {', '.join(unmet) or 'none'}",
                flush=True,
            )
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
