"""Memory at full size: Llama 2 7B's shape on this machine, forecasts against peaks, and long prompts.

It needs 24 GiB of memory and 50 GB of disk. Overrides may follow the options, such as backend=onnxruntime.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from peers import whole_command

import pipeline
from pipeline.models.tensors import safetensors_writer
from pipeline.text import MIB

CONF = Path(__file__).parents[1] / "conf"


def write_llama7b(folder):
    """Writes a model of Llama 2 7B's shape with random float16 weights, laid out as the published ones are."""
    config = yaml.safe_load((CONF / "model/llama7b.yaml").read_text())["shape"]
    hidden = config["hidden_size"]
    mlp = config["intermediate_size"]
    vocab = config["vocab_size"]
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    shapes |= {
        f"model.layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    noise = (np.random.default_rng(0).standard_normal(vocab * hidden + len(shapes), np.float32) / 50).astype(np.float16)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with safetensors_writer(folder / "model.safetensors", len(shapes)) as write:
        for start, (name, shape) in enumerate(shapes.items()):
            write(name, noise[start : start + np.prod(shape)].reshape(shape))


def from_disk(folder, settings):
    """Prints the time and peak memory of converting and building 7B from a published folder."""
    write_llama7b(folder / "llama7b")
    overrides = [f"model={folder}/llama7b", "model.tokenizer=openai-community/gpt2", "parallel=tp2", "dtype=int8"]
    for stage in ("convert", "build"):
        seconds, peak = whole_command(sys.executable, "-m", "pipeline", stage, *overrides, *settings)
        print(f"{stage} of 7B from disk: {seconds:.0f} s, peak {peak:,.0f} MiB")


def headline(folder, settings):
    """Prints the time and peak memory of a whole run of 7B with random weights."""
    overrides = ["model=llama7b", "parallel=tp2", "model.weights=random", *settings]
    seconds, _ = whole_command(sys.executable, "-m", "pipeline", *overrides, code=2)
    print(f"7B in float32: refused in {seconds:.1f} s")
    seconds, peak = whole_command(sys.executable, "-m", "pipeline", *overrides, "dtype=int8")
    metrics = json.loads((folder / "latest/result.json").read_text())["metrics"]
    print(f"7B in int8: {seconds:.0f} s, peak {peak:,.0f} MiB in all, {metrics['tpot_ms']:.0f} ms a token")
    compare_with_forecast(*overrides, "dtype=int8", batch=2, length=512)


def forecasts(_folder, settings):
    """Prints forecasts beside peaks, for small models in several dtypes and layouts."""
    for overrides in (
        ["dtype=float32"],
        ["dtype=float16"],
        ["dtype=int8", "parallel=tp2"],
        ["dtype=int4", "parallel=pp2"],
    ):
        compare_with_forecast(*overrides, *settings, batch=4, length=1024)
    compare_with_forecast("model=gpt2", *settings, batch=4, length=1024)


def compare_with_forecast(*overrides, batch, length):
    """Prints each rank's forecast and peak, after filling every slot to its end and scoring a text of that length."""
    limits = [f"limits.max_batch_size={batch}", f"limits.max_seq_len={length}"]
    with pipeline.load([*overrides, *limits]) as engine:
        new = 2 * batch * length // 256  # so that the first prompt is still decoding when the last has been read
        engine.generate([[5 + row] * (length - new) for row in range(batch)], max_new_tokens=new, ignore_eos=True)
        engine.score([[5] * length])
        pairs = zip(engine.plan.ranks, engine._ranks.peak_memory_bytes(), strict=True)
        ranks = (
            f"{rank.memory.total / MIB:,.0f} / {peak / MIB:,.0f} = {rank.memory.total / peak:.2f}"
            for rank, peak in pairs
        )
        print(f"forecast / peak, MiB, {' '.join(word for word in overrides if 'dir=' not in word)}: {'; '.join(ranks)}")


def long_prompts(_folder, settings):
    """Prints the memory that longer prompts add, with rotary positions and with ALiBi."""
    shape = "hidden_size:512,intermediate_size:1024,num_hidden_layers:4,num_attention_heads:8,vocab_size:1000"
    models = {
        "rotary": f"model.shape={{model_type:llama,max_position_embeddings:8192,{shape}}}",
        "ALiBi": f"model.shape={{model_type:baichuan,model_max_length:8192,{shape}}}",
    }
    for name, model in models.items():
        overrides = ["model=llama7b", model, "model.weights=random", "parallel=tp2", "limits.max_seq_len=8192"]
        if name == "ALiBi":
            overrides.append("model.variant=v1_13b")
        with pipeline.load([*overrides, *settings]) as engine:
            peaks = []
            for length in (1, 2000, 4000, 8000):
                engine.generate([[5] * length], max_new_tokens=1)
                peaks.append(max(engine._ranks.peak_memory_bytes()) / MIB)
        print(f"{name}, MiB added by 2,000, 4,000 and 8,000 tokens: {[round(peak - peaks[0]) for peak in peaks[1:]]}")


def main():
    parts = {part.__name__: part for part in (forecasts, long_prompts, from_disk, headline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    for name in arguments.only or parts:
        folder = Path(tempfile.mkdtemp(prefix="memory-", dir=CONF.parent / "outputs"))
        try:
            parts[name](folder, ["backend=numba", *arguments.overrides, f"output_dir={folder}"])
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
