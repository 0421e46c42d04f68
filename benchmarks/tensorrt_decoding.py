"""The tensorrt backend beside transformers on the same GPU, in float16, taking turns.

Then a short sequence in ever longer caches, which shows what attending over the unused part costs,
and a mixture that reads only the chosen experts, beside one that reads them all.
"""

import sys
import time
from contextlib import ExitStack
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.backends import get_backend
from pipeline.system.gpus import survey_gpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS, ROUNDS = list(range(1000, 1128)), 64, 7
WIDE = ("model=llama3_8b", "model.weights=random", "model.shape.num_hidden_layers=4", "model.shape.vocab_size=2048")
MIXTURE = ("model=qwen3_30b_a3b", *WIDE[1:], "limits.max_seq_len=256")
CACHES = (256, 4096, 16384, 16512)  # KV cache lengths. The last is the shortest that is sliced


def decode_rate(generate, batch):
    """Returns decode tokens a second, from the difference in time between a long answer and a one-token one."""
    seconds = []
    for length in (1, NEW_TOKENS):
        started = time.perf_counter()
        generate([PROMPT] * batch, length)
        seconds.append(time.perf_counter() - started)
    return batch * (NEW_TOKENS - 1) / (seconds[1] - seconds[0])


def warm_rate(engine, batch):
    """Returns the engine's median decode tokens a second, after a round that warms it up."""

    def generate(prompts, length):
        engine.generate(prompts, max_new_tokens=length, ignore_eos=True)

    return median([decode_rate(generate, batch) for _ in range(1 + ROUNDS)][1:])


def main():
    """Prints the decode rates of transformers, and of the tensorrt backend with and without CUDA graphs."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16).cuda()

    def reference(prompts, length):
        """Generates exactly `length` greedy tokens with transformers, and waits for the GPU to finish."""
        ids = torch.tensor(prompts, device="cuda")
        model.generate(ids, max_new_tokens=length, min_new_tokens=length, do_sample=False).cpu()

    engines = {"transformers": reference}
    with ExitStack() as stack:
        for graphs in ("backend.cuda_graphs=true", "backend.cuda_graphs=false"):
            engine = stack.enter_context(pipeline.load([f"model={MODEL}", "backend=tensorrt", "dtype=float16", graphs]))
            engines[graphs] = lambda prompts, n, e=engine: e.generate(prompts, max_new_tokens=n, ignore_eos=True)
        print(engine.plan.device.name)
        for batch in (1, 8):
            rounds = [{name: decode_rate(run, batch) for name, run in engines.items()} for _ in range(1 + ROUNDS)][1:]
            for name in engines:
                rate = median(rates[name] for rates in rounds)
                ratio = median(rates[name] / rates["transformers"] for rates in rounds)
                print(f"batch {batch}  {name:26}{rate:8.0f} tokens/s {ratio:6.2f} × transformers")


def short_sequence_in_long_caches(model=WIDE):
    """Prints the decode rate of a short sequence for each KV cache length in CACHES."""
    rates = {}
    for length in CACHES:
        limits = ["limits.max_batch_size=8", f"limits.max_seq_len={length}"]
        with pipeline.load([*model, "backend=tensorrt", "dtype=float16", *limits]) as engine:
            for batch in (1, 8):
                rates[batch, length] = rate = warm_rate(engine, batch)
                ratio = rate / rates[batch, CACHES[0]]
                print(f"batch {batch}  cache of {length:<17,}{rate:8.0f} tokens/s {ratio:6.2f} × the shortest")


def chosen_experts_against_all():
    """Prints a mixture's decode rate when it reads all of its experts, and when it reads only the chosen ones."""
    rates = {}
    for slots in (33, 32):  # in int4, more than 32 read all the experts
        with pipeline.load([*MIXTURE, "backend=tensorrt", "dtype=int4", f"limits.max_batch_size={slots}"]) as engine:
            for batch in (1, 8, 32):
                rate = warm_rate(engine, batch)
                ratio = rate / rates.setdefault(batch, rate)
                print(f"batch {batch:<3}experts, {slots} slots{rate:17.0f} tokens/s {ratio:6.2f} × reading all")


if __name__ == "__main__":
    lacking = " ".join(problem.cause for problem in get_backend("tensorrt").missing())
    if (
        why := survey_gpus().why_none
        or lacking
        or ("" if torch.cuda.is_available() else "this build of torch has no CUDA")
    ):
        print(f"Skipped the GPU benchmark: {why}.", file=sys.stderr)
    else:
        main()
        short_sequence_in_long_caches()
        chosen_experts_against_all()
