"""Asks TensorRT-RTX's builder what one and two layers of a 7B and an 8B model take on an L4. It needs no GPU.

Tiny models hide doubled weights and copies of the KV cache. Arguments pick cases: `llama7b int8 tp2 batch1 32768`.
The case `plan` sets the plan of a whole model beside what such builds give for all its layers, and `families`
builds one layer of models with other blocks.
"""

import json
import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pipeline

MIB = 2**20
FOR_AN_L4 = ("model.weights=random", "hardware=l4", "backend.library=rtx")
HIDDEN = 4096
WIDTHS = {"llama7b": (11008, 4096), "llama3_8b": (14336, 1024)}  # each model's MLP width and key width
SMALL_SCRATCH = 20 * MIB  # a step's activations. A layer's expanded weights are ten times that, at the least


class Case(NamedTuple):
    """One configuration to build. `positions` is the length of the KV cache."""

    model: str
    dtype: str
    tp: int
    batch: int
    positions: int

    def __str__(self):
        return f"{self.model} {self.dtype} tp{self.tp} batch{self.batch} {self.positions}"

    @property
    def layer_cache(self):
        """Returns the bytes of one layer's 16-bit KV cache on one rank."""
        return 2 * self.batch * self.positions * WIDTHS[self.model][1] * 2 // self.tp

    @property
    def layer_weights(self):
        """Returns the bytes of one layer's projections on one rank, in the case's dtype."""
        mlp, keys = WIDTHS[self.model]
        values, others = HIDDEN * keys, HIDDEN * (2 * HIDDEN + keys + 3 * mlp)
        # int4 has a 16-bit scale for 64 weights, and keeps the value projection at 8 bits.
        each = {"float16": (2, 2), "int8": (1, 1), "int4": (1, 0.5 + 2 / 64)}[self.dtype]
        return (each[0] * values + each[1] * others) / self.tp


CASES = [Case(*each) for each in product(WIDTHS, ("float16", "int8", "int4"), (1, 2), (1, 4), (4096, 32768))]
CASES += [Case("llama3_8b", "float16", 1, 4, 16384), Case("llama7b", "int8", 1, 1, 16384)]  # the longest uncopied cache
FAMILIES = [*product(("gemma2_9b", "gemma3_27b", "phi4", "gpt_oss_20b", "qwen3_30b_a3b"), ["bfloat16"], (1, 2))]
FAMILIES += [*product(["qwen3_30b_a3b"], ("int8", "int4"), (1, 2)), *product(["mixtral"], ["bfloat16"], (1, 2))]
GEMMA2_9B = (  # Gemma 2 9B has no preset
    "model=llama7b",
    "model.shape={model_type:gemma2,hidden_size:3584,intermediate_size:14336,num_attention_heads:16,"
    "num_key_value_heads:8,head_dim:256,attn_logit_softcapping:50.0,max_position_embeddings:8192}",
)


class Built(NamedTuple):
    """What a build takes, in bytes, and how the forecast compares. Each size is the largest among the ranks."""

    weights: int
    prefill: int  # the scratch memory of a prefill step
    decode: int  # the scratch memory of a decode step
    host: int  # the builder's host memory
    forecast: float  # the forecast GPU memory, less the CUDA context and NCCL, over weights + scratch + KV cache
    host_forecast: float  # the forecast host memory over `host`

    @property
    def as_forecast(self):
        """Returns whether the GPU forecast is at most 10% too high, and neither forecast is too low."""
        return 1 <= self.forecast <= 1.1 and self.host_forecast >= 1

    def __str__(self):
        return (
            "".join(f"{nbytes / MIB:9.1f}" for nbytes in self[:4]) + f"  {self.forecast:.3f} {self.host_forecast:.2f}"
        )


def measure(asked, layers, folder, shape="model.shape"):
    """Builds `layers` layers with the overrides `asked`, and deletes the engine. Returns the plan and the sizes.

    The sizes are an array of the bytes of weights, prefill scratch, decode scratch and host memory.
    """
    run = pipeline.run([*asked, f"{shape}.num_hidden_layers={layers}", f"output_dir={folder}"], until="build")
    engine = Path(run.stages["build"].path)
    ranks = json.loads((engine / "manifest.json").read_text())["measured"]
    shutil.rmtree(engine)
    figures = [(r["weights"], r["scratch"]["prefill"], r["scratch"]["decode"], r["host_memory"]) for r in ranks]
    return run.plan, np.max(figures, axis=0)


def beside(plan, figures, kv_cache):
    """Returns a Built that compares the sizes from `measure`, plus `kv_cache` bytes, with the plan's forecast."""
    memory, (weights, prefill, decode, host) = plan.ranks[0].memory, figures.tolist()
    forecast = (memory.total - memory.overhead) / (weights + max(prefill, decode) + kv_cache)
    return Built(weights, prefill, decode, host, forecast, plan.stages["build"].host_memory / host)


def build(case, layers, folder):
    """Builds a case with this many layers and a small vocabulary, and returns its Built."""
    asked = [f"model={case.model}", *FOR_AN_L4, f"dtype={case.dtype}", f"parallel.tp={case.tp}"]
    asked += ["model.shape.vocab_size=256", f"model.shape.max_position_embeddings={case.positions}"]
    asked += [f"limits.max_batch_size={case.batch}", f"limits.max_seq_len={case.positions}"]
    return beside(*measure(asked, layers, folder), layers * case.layer_cache)


def whole_model(folder):
    """Returns Llama 3 8B's number of layers, and a Built for all of them, extrapolated from one layer and two.

    The model has its own vocabulary, and the dtype and limits that the plan picks. Layers share their scratch.
    """
    plan = pipeline.plan(asked := ["model=llama3_8b", *FOR_AN_L4, f"output_dir={folder}"])
    limits, layers = plan.engine.limits, plan.engine.model.num_layers
    asked += [f"limits.max_batch_size={limits.max_batch_size}", f"limits.max_seq_len={limits.max_seq_len}"]
    one, two = (measure(asked, number, folder)[1] for number in (1, 2))
    cache = Case("llama3_8b", "bfloat16", 1, limits.max_batch_size, limits.max_seq_len).layer_cache
    return layers, beside(plan, two + (layers - 2) * (two - one) * [1, 0, 0, 1], layers * cache)


def other_family(model, dtype, tp, folder):
    """Builds one layer of the model, at batch 4 and 4,096 positions, and returns its Built."""
    shape = "model.shape.text_config" if model == "gemma3_27b" else "model.shape"
    named = GEMMA2_9B if model == "gemma2_9b" else [f"model={model}"]
    asked = [*named, *FOR_AN_L4, f"dtype={dtype}", f"parallel.tp={tp}", f"{shape}.vocab_size=256"]
    plan, figures = measure([*asked, "limits.max_batch_size=4", "limits.max_seq_len=4096"], 1, folder, shape)
    return beside(plan, figures, plan.ranks[0].memory.kv_cache)


def growth(case, one, two):
    """Returns the bytes of weights that a second layer adds to the engine, over that layer's raw size."""
    return (two.weights - one.weights) / case.layer_weights


def misses(case, *builds):
    """Returns the names of the targets that the builds of one layer, and perhaps of two, do not meet."""
    copy = case.layer_cache * (case.positions > 16384)
    tables = case.positions * 256 + 5 * MIB  # the rotary tables, and the small vocabulary's embedding and head
    met = {
        "weights": builds[0].weights - tables <= 1.05 * case.layer_weights,
        "weights of one more layer": len(builds) == 1 or growth(case, *builds) <= 1.05,
        "decode scratch": all(built.decode <= copy + SMALL_SCRATCH for built in builds),
        "forecast": all(built.as_forecast for built in builds),
    }
    return [target for target, held in met.items() if not held]


def main(words):
    """Builds and prints the cases that the words pick, or all with no words. Returns whether any missed a target."""
    print(f"{'MiB':36}layers  weights  prefill   decode     host  forecast ÷ built: GPU, host")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        if set(words) <= {"plan"}:
            layers, whole = whole_model(folder)
            print(f"{'plan of llama3_8b':36}{layers:6}{whole}", flush=True)
            missed = not whole.as_forecast
        for model, dtype, tp in FAMILIES:
            if set(words) <= {"families", model}:
                built = other_family(model, dtype, tp, folder)
                print(f"{f'{model} {dtype} tp{tp}':36}{1:6}{built}", flush=True)
                missed |= not built.as_forecast or built.decode > SMALL_SCRATCH
        for case in (case for case in CASES if set(words) <= set(str(case).split())):
            builds = [build(case, layers, folder) for layers in (1, 2)]
            for layers, built in enumerate(builds, 1):
                print(f"{case!s:36}{layers:6}{built}")
            missed |= bool(unmet := misses(case, *builds))
            said = f"one more layer ÷ raw: {growth(case, *builds):.3f} · missed: {', '.join(unmet) or 'none'}"
            print(f"  {said}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
