"""The memory forecast against the ranks' real peaks, on shapes that each make another term the largest."""

import pytest

import pipeline

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 500}
LLAMA |= {"num_attention_heads": 8, "max_position_embeddings": 4096}


def shaped(**changes):
    shape = ",".join(f"{name}:{value}" for name, value in (LLAMA | changes).items())
    return ["model=llama7b", f"model.shape={{{shape}}}", "model.weights=random"]


@pytest.mark.parametrize(
    ("model", "batch", "length", "overrides"),
    [
        (shaped(hidden_size=1024, intermediate_size=8192), 1, 128, ["dtype=float16"]),
        (shaped(hidden_size=1024, intermediate_size=8192, num_hidden_layers=4), 1, 128, ["dtype=int4", "parallel=tp2"]),
        (shaped(num_hidden_layers=8), 16, 512, []),
        (shaped(vocab_size=200_000), 2, 128, ["parallel=tp2", "generation.num_beams=4"]),
        (shaped(hidden_size=512, num_hidden_layers=4), 1, 4096, []),
        (shaped(model_type="mistral", hidden_size=512, num_key_value_heads=8, sliding_window=3000), 1, 4096, []),
        (shaped(model_type="baichuan", hidden_size=512, model_max_length=4096), 1, 4096, ["model.variant=v1_13b"]),
        (shaped(model_type="mixtral", num_key_value_heads=8, intermediate_size=4096, num_local_experts=2), 1, 512, []),
    ],
    ids=["weights", "quantized", "cache", "logits", "long", "window", "alibi", "experts"],
)
@pytest.mark.parametrize("backend", ["numba", "onnxruntime"])
@pytest.mark.long
def test_the_forecast_is_just_above_the_peak_when_the_work_fills_the_limits(backend, model, batch, length, overrides):
    limits = [f"limits.max_batch_size={batch}", f"limits.max_seq_len={length}"]
    with pipeline.load([*model, *limits, *overrides, f"backend={backend}"]) as engine:
        engine.generate([[5 + row] * (length - 40) for row in range(batch)], max_new_tokens=40, ignore_eos=True)
        engine.score([[5] * length])
        peaks = engine._ranks.peak_memory_bytes()
    for rank, peak in zip(engine.plan.ranks, peaks, strict=True):
        assert peak <= rank.memory.total <= 1.15 * peak
