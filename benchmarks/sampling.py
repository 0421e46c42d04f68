"""Sampled throughput against greedy on a CPU: `python benchmarks/sampling.py [HIDDEN_SIZE] [OVERRIDE...]`.

The model has two layers, random weights and a vocabulary of 128,000, so sampling weighs far more than in a real one.
Rates are by the CPU time of the driver and the rank, which other work on the machine hardly changes.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import pipeline

BATCH, NEW_TOKENS, REPEATS = 32, 96, 3
CASES = {
    "greedy": {},
    "temperature=0.7": {"temperature": 0.7},
    "temperature=0.7 top_p=0.9": {"temperature": 0.7, "top_p": 0.9},
    "temperature=0.7 top_k=50": {"temperature": 0.7, "top_k": 50},
}


def write_config(folder, hidden_size):
    """Creates `folder`, with the config.json of a two-layer Llama of this width."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128000,
        "num_hidden_layers": 2,
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "num_attention_heads": hidden_size // 64,
        "max_position_embeddings": 128,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


def cpu_seconds():
    """Returns the CPU time that this process and its live children have used."""
    driver = psutil.Process()
    times = [process.cpu_times() for process in (driver, *driver.children(recursive=True))]
    return sum(each.user + each.system for each in times)


def tokens_per_second(engine, settings):
    """Generates a batch with these sampling settings, and returns the output tokens for each second of CPU time."""
    prompts = [[row + 1, 2, 3, 4] for row in range(BATCH)]
    started = cpu_seconds()
    rows = engine.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True, **settings)
    return sum(len(row.token_ids) for row in rows) / (cpu_seconds() - started)


def main(hidden_size="128", *overrides):
    """Prints a table of the best rate of each case, beside the greedy one."""
    with TemporaryDirectory() as scratch:
        write_config(Path(scratch, "model"), int(hidden_size))
        model = [f"model={scratch}/model", "model.weights=random", "dtype=float32", f"output_dir={scratch}/outputs"]
        machine = ["backend=onnxruntime", "hardware=cpu", "launch.threads=1", f"limits.max_batch_size={BATCH}"]
        best = dict.fromkeys(CASES, 0.0)
        with pipeline.load([*model, *machine, *overrides]) as engine:
            for _ in range(REPEATS):
                for name, settings in CASES.items():
                    best[name] = max(best[name], tokens_per_second(engine, settings))
    print("| Decoding | Tokens a CPU second | Of greedy |\n|---|--:|--:|")
    for name, rate in best.items():
        print(f"| {name} | {rate:,.0f} | {rate / best['greedy']:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
