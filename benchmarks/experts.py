"""Decoding with 2 of 16 experts, beside a dense model that is as wide as all 16, on one thread.

The two take turns, and each figure is the best of its rounds. Arguments pick dtypes. It exits 1 below the target.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from families import generate_seconds, random_model

import pipeline

TARGET, ROUNDS, TOKENS = 4, 5, 16
EXPERTS, WIDTH = 16, 1536
SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
}
MODELS = {
    "mixtral": {"intermediate_size": WIDTH, "num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "mistral": {"intermediate_size": WIDTH * EXPERTS},
}


def load(folder, family, dtype, backend):
    """Writes the family's config under `folder`, and returns `pipeline.load` of it with random weights."""
    asked = [*random_model(folder, family, SHAPE | MODELS[family]), f"dtype={dtype}", f"output_dir={folder}"]
    return pipeline.load([*asked, f"backend={backend}", "launch.threads=1", "limits.max_batch_size=1"])


def tokens_per_second(engine):
    """Returns the engine's output tokens a second. The prompt is one token, so every step is like a decode step."""
    return TOKENS / generate_seconds(engine, [1], TOKENS)


def main():
    """Prints both models' rates for each dtype. Returns whether any ratio is below TARGET."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32", "int8", "int4"])
    parser.add_argument("--backend", default="auto")
    flags = parser.parse_args()
    print(f"{'tokens/s':10}{'2 of 16':>9}{'dense':>9}{'ratio':>8}")
    missed = False
    for dtype in flags.dtypes:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as loaded:
            engines = [loaded.enter_context(load(Path(folder), family, dtype, flags.backend)) for family in MODELS]
            rounds = [[*map(tokens_per_second, engines)] for _ in range(1 + ROUNDS)][1:]  # the first warms up
        sparse, dense = map(max, zip(*rounds, strict=True))
        missed |= sparse / dense < TARGET
        print(f"{dtype:10}{sparse:9.1f}{dense:9.1f}{sparse / dense:8.1f}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
