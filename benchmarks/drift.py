"""The figures behind `verify`'s allowance for drift: how far a model moves between types, and how far another is.

Each variant is fed the float32 model's probes and greedy answers, as `verify` feeds an endpoint.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers

import pipeline
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.probes import PROBES
from pipeline.verify.drift import DRIFT, EXACT, AnswerTrace, is_within_drift

TEXT = Path(__file__).with_name("text.txt")


def traces(logits, answers):
    """Yields an AnswerTrace for each answer: where these logits prefer another token by more than float32's margin."""
    for rows, answer in zip(logits, answers, strict=True):
        gaps = rows.max(-1) - rows[np.arange(len(answer)), answer]
        missed = tuple(float(gap) for gap in gaps if gap > DRIFT["float32"].margin)
        yield AnswerTrace(len(answer), len(missed), missed)


def mean_error(logits, texts, probes):
    """Returns the mean absolute difference, in nats, from the log probabilities that the probes recorded."""
    errors = []
    for rows, text, probe in zip(logits, texts, probes, strict=True):
        logprobs = log_softmax(rows)[np.arange(len(rows)), text[1:]]
        errors += np.abs(logprobs - probe["logprobs"]).tolist()
    return float(np.mean(errors))


def main():
    """Prints how far each variant is from the float32 model, and which of `verify`'s allowances it is within."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="with the same tokenizer")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    prompts = [" ".join(line.split()[:24]) for line in TEXT.read_text().splitlines() if line][:8]
    words = [f"model={args.model}", "prompts.chat=false", *args.overrides]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    starts = [tokenizer.encode(prompt) for prompt in prompts]
    with pipeline.load([*words, "dtype=float32"]) as engine:
        answers = [list(each.token_ids) for each in engine.generate(starts)]
    texts = [start + answer for start, answer in zip(starts, answers, strict=True)]
    run = pipeline.run([f"model={args.model}", *args.overrides, "dtype=float32", "evaluate=none"])
    probes = json.loads(Path(run.result.run_dir, PROBES).read_text())["probes"]
    probe_texts = [probe["row"]["prompt_token_ids"] + probe["row"]["token_ids"] for probe in probes]
    texts += probe_texts

    def in_torch(name, dtype):
        """Returns transformers' logits for each text, from the model `name` in this dtype."""
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        with torch.no_grad():
            return [model(torch.tensor([text[:-1]])).logits[0].float().numpy() for text in texts]

    def in_engine(dtype):
        """Returns our engine's logits for each text, in this dtype."""
        with pipeline.load([*words, f"dtype={dtype}"]) as engine:
            return [each.logits for each in engine.score(texts, logits=True)]

    variants = {
        "float16": lambda: in_torch(args.model, torch.float16),
        "bfloat16": lambda: in_torch(args.model, torch.bfloat16),
        "int8": lambda: in_engine("int8"),
        "int4": lambda: in_engine("int4"),
        args.other: lambda: in_torch(args.other, torch.float32),
    }
    for name, compute in variants.items():
        logits = compute()
        found = list(traces((rows[-len(each) :] for rows, each in zip(logits, answers, strict=False)), answers))
        error = mean_error(logits[len(answers) :], probe_texts, probes)
        passing = [kind for kind, drift in DRIFT.items() if error <= drift.error and is_within_drift(drift, found)]
        figures = {
            "mean_error_nats": round(error, 3),
            "places": sum(each.num_positions for each in found),
            "misses": sum(each.num_misses for each in found),
            "widest_nats": round(max((gap for each in found for gap in each.miss_gaps), default=0.0), 2),
            "passes_as": [kind for kind in passing if kind != EXACT],
        }
        print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
