"""How much of the KL the top log probabilities show, for each folder that vLLM would load.

transformers computes in vLLM's place, in bfloat16, and rounds the activations as the folder's config says. This needs
the compressed-tensors package.

python benchmarks/top_logprobs.py smollm2 bfloat16 int8 fp8 int4
"""

import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.backends.vllm.arguments import MAX_LOGPROBS
from pipeline.evaluation.check import require
from pipeline.evaluation.checks.agreement import logits, top_logprobs
from pipeline.spec.work import Likelihood, ScoreRequest


def score(model: Any, samples: Sequence[ScoreRequest]) -> Any:
    """Returns the logits of all the samples' scored tokens, in float32."""
    with torch.no_grad():
        rows = [model(torch.tensor([sample.token_ids[:-1]])).logits[0, sample.start - 1 :] for sample in samples]
    return torch.cat(rows).float()


def compare(engine: Any, reference: Any, samples: Sequence[ScoreRequest]) -> list[float]:
    """Returns the top-1 agreement, the whole KL, and the KL from the top logprobs."""
    token_ids = [token_id for sample in samples for token_id in sample.token_ids[sample.start :]]
    likelihoods = []
    for token_id, row in zip(token_ids, engine.log_softmax(1), strict=True):
        best = row.topk(MAX_LOGPROBS)
        top = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        likelihoods.append(Likelihood(row[token_id].item(), top))
    table = top_logprobs.as_table(token_ids, likelihoods, MAX_LOGPROBS)
    agrees, top_kl, _ = top_logprobs.compare_positions(table, reference.numpy())
    _, whole_kl, _ = logits.compare_positions(engine.numpy(), reference.numpy())
    return [float(np.mean(values)) for values in (agrees, whole_kl, top_kl)]


def break_middle_layer(model: Any) -> None:
    """Gives the middle layer's last MLP matrix the first half of its columns twice, as a wrong shard at tp2 would."""
    layers = model.model.layers
    weight = layers[len(layers) // 2].mlp.down_proj.weight.data
    first_half, second_half = weight.chunk(2, dim=1)
    second_half.copy_(first_half)


def main(model: str, *dtypes: str) -> None:
    """Prints the figures of a correct and of a broken engine, for each dtype."""
    settings = [f"model={model}", "backend=vllm", "hardware=h100"]
    plan = pipeline.plan(settings)
    parity = require(plan.evaluation.parity)
    published = AutoModelForCausalLM.from_pretrained(plan.source.name, dtype=torch.float32)
    samples = []
    for prompt in plan.prompts:
        ids = published.generate(torch.tensor([prompt.token_ids]), max_new_tokens=parity.max_tokens, do_sample=False)
        samples.append(ScoreRequest(tuple(ids[0].tolist()), max(1, len(prompt.token_ids) - logits.PROMPT_TAIL)))
    reference = score(published, samples)

    print(f"{len(reference)} positions\ndtype\tengine\ttop-1\twhole KL\ttop KL")
    for dtype in dtypes:
        with TemporaryDirectory() as output_dir:
            run = pipeline.run([*settings, f"dtype={dtype}", f"output_dir={output_dir}"], until="build")
            folder = run.stages["build"].path or plan.source.name
            engine = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
            correct = compare(score(engine, samples), reference, samples)
            break_middle_layer(engine)
            broken = compare(score(engine, samples), reference, samples)
        for name, figures in (("correct", correct), ("one layer wrong", broken)):
            print(dtype, name, *(f"{figure:.3g}" for figure in figures), sep="\t", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
