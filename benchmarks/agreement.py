"""What correct and broken engines score against transformers: the measurements behind the default thresholds.

python benchmarks/agreement.py smollm2 float32 float16 bfloat16 int8 int4
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.api import Run
from pipeline.evaluation.checks.agreement import logits
from pipeline.store.cache import read_manifest, write_manifest


def give_rank1_the_wrong_shard(checkpoint: Path, layers: range) -> None:
    """Overwrites rank 1's MLP output projections in these layers with rank 0's, as a faulty converter would.

    The manifest is written again, so that the cache accepts the checkpoint.
    """
    right, wrong = (load_file(checkpoint / f"rank{rank}.safetensors") for rank in (1, 0))
    names = [f"transformer.layers.{layer}.mlp.proj.weight" for layer in layers]
    save_file({name: (wrong if name in names else right)[name].copy() for name in right}, checkpoint / "aside")
    (checkpoint / "aside").replace(checkpoint / "rank1.safetensors")
    manifest = read_manifest(checkpoint)
    write_manifest(checkpoint, manifest.kind, manifest.inputs, manifest.source)


def half_arithmetic(run: Run, dtype: str) -> dict[str, float]:
    """Returns the agreement metrics of transformers in `dtype` against itself in float32, on the run's answers.

    A GPU engine computes in that type too, and a CPU engine does not.
    """
    requests = logits.sample_requests(run.generations, run.plan.evaluation.parity)
    with TemporaryDirectory() as name, torch.inference_mode():
        for precision, files in (("float32", ["reference"]), (dtype, ["prefill", "decode"])):
            model = AutoModelForCausalLM.from_pretrained(run.plan.source.name, dtype=getattr(torch, precision))
            for index, request in enumerate(requests):
                theirs = model(torch.tensor([request.token_ids[:-1]])).logits[0, request.start - 1 :].float()
                for file in files:
                    np.save(Path(name, f"{file}{index}.npy"), theirs.numpy())
        return logits.compare_logits(
            Path(name), [Path(name, f"reference{index}.npy") for index in range(len(requests))]
        )


def main(model: str, *dtypes: str) -> None:
    """Prints the metrics and the verdict of a correct tp2 engine and of two broken ones, for each dtype."""

    def show(run: Run, engine: str, metrics: dict[str, float]) -> None:
        names = ("top1_agreement", "kl", "max_logit_error", "rounded_kl")
        figures = (f"{metrics[name]:.3g}" if name in metrics else "" for name in names)
        passed = all(check.passed for check in logits.parity_verdicts(metrics, run.plan.evaluation.parity))
        print(model, run.plan.engine.precision, engine, *figures, "passes" if passed else "fails", sep="\t", flush=True)

    print("model\tdtype\tengine\ttop-1\tKL\tlogit error\trounded KL\tverdict")
    for dtype in dtypes:
        with TemporaryDirectory() as folder:
            settings = [f"model={model}", f"dtype={dtype}", "parallel=tp2", "evaluate=accuracy", f"output_dir={folder}"]
            run = pipeline.run([*settings, "backend=onnxruntime"])
            show(run, "correct", run.metrics)
            if dtype in ("float16", "bfloat16"):
                show(run, "transformers", half_arithmetic(run, dtype))
            count = run.plan.engine.model.num_layers
            for fault, layers in (("one layer wrong", range(count // 2, count // 2 + 1)), ("all wrong", range(count))):
                give_rank1_the_wrong_shard(Path(run.stages["convert"].path), layers)
                shutil.rmtree(run.stages["build"].path)
                run = pipeline.run([*settings, "backend=onnxruntime"])
                show(run, fault, run.metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
