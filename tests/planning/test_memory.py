"""The memory forecast against the ranks' real peaks, on shapes that each make another term the largest."""

import pytest

import pipeline

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 500}
LLAMA |= {"num_attention_heads": 8, "max_position_embeddings": 4096}


def shaped(**changes):
    shape = ",".join(f"{name}:{value}" for name, value in (LLAMA | changes).items())
    return ["model=llama7b", f"model.shape={{{shape}}}", "model.weights=random"]


def forecasts_and_peaks(words, batch, length):
    """Returns each rank's forecast and its real peak, after work that fills these limits."""
    with pipeline.load([*words, f"limits.max_batch_size={batch}", f"limits.max_seq_len={length}"]) as engine:
        engine.generate([[5 + row] * (length - 40) for row in range(batch)], max_new_tokens=40, ignore_eos=True)
        engine.score([[5] * length])
        peaks = engine._ranks.peak_memory_bytes()
    pairs = [(rank.memory, peak) for rank, peak in zip(engine.plan.ranks, peaks, strict=True)]
    print("forecast over peak:", [round(memory.total / peak, 3) for memory, peak in pairs])
    return pairs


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
    for memory, peak in forecasts_and_peaks([*model, *overrides, f"backend={backend}"], batch, length):
        assert peak <= memory.total <= 1.15 * peak


@pytest.mark.parametrize(("hidden_size", "saved_share"), [(1024, 0.25), (1022, 0)], ids=["12_bits", "16_bits"])
@pytest.mark.long
def test_bfloat16_weights_count_16_bits_however_they_are_stored(hidden_size, saved_share):
    model = shaped(hidden_size=hidden_size, head_dim=128, intermediate_size=hidden_size + 7168)
    ((memory, peak),) = forecasts_and_peaks([*model, "dtype=bfloat16", "backend=numba"], batch=1, length=128)
    assert peak <= memory.total <= 1.15 * peak + saved_share * memory.weights
