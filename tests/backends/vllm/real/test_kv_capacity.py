"""A real vLLM starts on the smallest cache that we give it, and reports the capacity that was forecast."""

from functools import partial

import pytest

from tests import tiny, tiny_others
from tests.conftest import command
from tests.vllm import vllm_run

pytestmark = pytest.mark.vllm
LONG = {"max_position_embeddings": 8192}
WINDOWS = {"head_dim": 32, "sliding_window": 200, "num_hidden_layers": 5, "sliding_window_pattern": 2}
MODELS = {
    "windows": (partial(tiny.native, model_type="gemma3_text", **WINDOWS, **LONG), "float32"),
    "mamba": (partial(tiny_others.nemotron_h, hybrid_override_pattern="MM*M-", ssm_state_size=128, **LONG), "float32"),
    "linear": (partial(tiny_others.qwen3_next, **LONG), "bfloat16"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_smallest_cache_holds_one_request(real_vllm, tmp_path, name):
    make, dtype = MODELS[name]
    model = make(tmp_path / "model")
    limits = ("limits.max_seq_len=6000", "limits.max_batch_size=1", "limits.kv_cache_tokens=6000")
    metrics = command(*vllm_run(model, real_vllm), "evaluate=none", f"dtype={dtype}", *limits).result["metrics"]
    forecast = metrics["kv_cache_tokens_forecast"]
    assert 6000 <= forecast < 7000
    if dtype == "float32":
        assert metrics["kv_cache_tokens"] == forecast
    else:  # the forecast allows for state in float32, which only some processors take
        assert forecast <= metrics["kv_cache_tokens"] < 1.2 * forecast
