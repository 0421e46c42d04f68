"""Other servers' ways of sizing a paged KV cache."""

from pathlib import Path

import pytest

from tests.importing.conftest import BUILD, CONVERT, QWEN, RUN, report, settings, undecided

KEY = "limits.kv_cache_tokens"


def test_a_servers_pool_reaches_the_plan(imported, planned):
    Path("llm.yaml").write_text("kv_cache_config: {max_tokens: 8192}")
    imported(f"trtllm-serve {QWEN} --config llm.yaml")
    assert settings(KEY, "backend.name") == {KEY: 8192, "backend.name": "trtllm_torch"}
    assert planned(KEY) == {KEY: 8192}


@pytest.mark.parametrize(
    ("convert", "backend"),
    [(CONVERT, "trtllm"), ("python quantize.py --model_dir ./m --qformat fp8 --output_dir ckpt", "torch")],
)
def test_the_engine_flows_cap_goes_to_a_backend_that_pages(imported, convert, backend):
    imported(convert, BUILD, f"{RUN} --max_tokens_in_paged_kv_cache 4096")
    assert settings(KEY, "backend.name") == {KEY: 4096, "backend.name": backend}


def test_vllms_pool_stays_in_vllms_own_units(imported, planned):
    imported(f"vllm serve {QWEN} --block-size 32 --kv-cache-memory-bytes 8G --num-gpu-blocks-override 1000")
    assert report().left_out == []
    options = planned("backend.options", "serve.options")
    assert options["backend.options"] == {"block-size": 32}
    assert options["serve.options"].items() >= {"kv-cache-memory-bytes": "8G", "num-gpu-blocks-override": 1000}.items()
    assert undecided(imported(f"vllm serve {QWEN} --block-size $SIZE")) == ["backend.options.block-size"]
