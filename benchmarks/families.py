"""One model of each family but Llama's, on a backend beside onnxruntime: decoding and the first token, worst first.

GPT-2 and Pythia are the published models. The rest have random weights and realistic widths, with two layers and a
vocabulary that is cut down to match. The two backends take turns, and each time is the best of its rounds.
It exits 1 if the backend is slower anywhere.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from engines import SETTLE_S, THREADS
from peers import INPUT, names_from, print_table, rounded

import pipeline
from pipeline.system.host import cpu_model_name

OUTPUT = 32
LAYERS = 2
VOCAB = 16384


def shape(hidden, intermediate, heads, kv_heads, **more):
    """Returns the fields of a config.json with these widths."""
    return {
        "vocab_size": VOCAB,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 4096,
        "torch_dtype": "bfloat16",
    } | more


PUBLISHED = {"gpt2": "openai-community/gpt2", "gpt_neox": "EleutherAI/pythia-70m"}
# By model_type. Mixtures have fewer experts than the published ones, and Mixtral's are narrower.
SHAPES = {
    "mistral": shape(4096, 14336, 32, 8),
    "qwen2": shape(896, 4864, 14, 2),
    "qwen3": shape(1024, 3072, 16, 8, head_dim=128),
    "gemma2": shape(2304, 9216, 8, 4, head_dim=256),
    "gemma3_text": shape(1152, 6912, 4, 1, head_dim=256, sliding_window=512, sliding_window_pattern=2),
    "phi3": shape(3072, 8192, 32, 32),
    "granite": shape(2048, 8192, 32, 8),
    "olmo2": shape(2048, 8192, 16, 16),
    "smollm3": shape(2048, 11008, 16, 4, no_rope_layer_interval=2),
    "glm4": shape(4096, 13696, 32, 2, head_dim=128),
    "baichuan": {  # the 13B, which has ALiBi
        "vocab_size": VOCAB,
        "hidden_size": 5120,
        "intermediate_size": 13696,
        "num_hidden_layers": 1,
        "num_attention_heads": 40,
        "model_max_length": 4096,
        "torch_dtype": "bfloat16",
    },
    "chatglm": {
        "_name_or_path": "THUDM/chatglm2-6b",
        "padded_vocab_size": VOCAB,
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_layers": LAYERS,
        "num_attention_heads": 32,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "kv_channels": 128,
        "add_qkv_bias": True,
        "seq_length": 4096,
        "torch_dtype": "float16",
    },
    "mixtral": shape(2048, 3584, 16, 4, num_local_experts=8, num_experts_per_tok=2),
    "qwen3_moe": shape(
        2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768, num_experts=32, num_experts_per_tok=8
    ),
    "gpt_oss": shape(2880, 2880, 64, 8, head_dim=64, num_local_experts=8, num_experts_per_tok=4, sliding_window=128),
}


def random_model(folder, family, config):
    """Writes a family's config.json under `folder`, and returns the overrides that run it with random weights."""
    (folder / family).mkdir()
    (folder / family / "config.json").write_text(json.dumps(config | {"model_type": family}))
    return [f"model={folder / family}", "model.weights=random"]


def generate_seconds(engine, prompt, new_tokens):
    """Returns the seconds that the engine takes to generate exactly `new_tokens` tokens."""
    started = time.perf_counter()
    engine.generate([prompt], max_new_tokens=new_tokens, ignore_eos=True)
    return time.perf_counter() - started


def measure(family, flags):
    """Returns the milliseconds to the first token and the decode tokens a second: the backend's, then its peer's."""
    prompt = np.random.default_rng(0).integers(VOCAB, size=INPUT).tolist()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaded:
        if family in PUBLISHED:
            settings = [f"model={PUBLISHED[family]}"]
        else:
            settings = random_model(Path(folder), family, SHAPES[family])
        settings += [f"output_dir={folder}", "prefix_reuse=false", "limits=latency", "limits.max_seq_len=256"]
        engines = [
            loaded.enter_context(pipeline.load([*settings, *flags.override, f"backend={backend}"]))
            for backend in (flags.backend, "onnxruntime")
        ]
        for engine in engines:
            generate_seconds(engine, prompt, 2)  # warms it up
        first = np.full(len(engines), np.inf)
        whole = np.full(len(engines), np.inf)
        for _ in range(flags.rounds):
            for index, engine in enumerate(engines):
                time.sleep(SETTLE_S)
                first[index] = min(first[index], generate_seconds(engine, prompt, 1))
                whole[index] = min(whole[index], generate_seconds(engine, prompt, OUTPUT))
    return 1000 * first, (OUTPUT - 1) / (whole - first)


def main():
    """Prints each family's speed over onnxruntime's. Returns whether any is below 1."""
    families = [*PUBLISHED, *SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--families", type=names_from(families), default=families, help=f"of {', '.join(families)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--override", action="append", default=[], help="for both, such as dtype=int8; may be repeated")
    flags = parser.parse_args()

    figures = {}
    worst = {}
    for family in flags.families:
        first_ms, rates = measure(family, flags)
        decode_gain = rates[0] / rates[1]
        first_gain = first_ms[1] / first_ms[0]
        figures[family] = [decode_gain, first_gain, *rates, *first_ms]
        worst[family] = min(decode_gain, first_gain)
        print(f"{family}: decode {decode_gain:.2f}, first token {first_gain:.2f}", file=sys.stderr)

    print(f"backend={flags.backend} on {THREADS} cores of {cpu_model_name()}. A gain is its speed over onnxruntime's.")
    header = ["Family", "Decode gain", "First token gain", "Tokens/s", "onnxruntime's", "TTFT, ms", "onnxruntime's"]
    print_table(header, [[family, *map(rounded, figures[family])] for family in sorted(worst, key=worst.get)])
    return any(gain < 1 for gain in worst.values())


if __name__ == "__main__":
    sys.exit(main())
