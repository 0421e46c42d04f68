"""Other servers' ways of sizing a paged KV cache."""

from pathlib import Path

import pytest

from pipeline.importing.left_out import NO_COUNTERPART
from tests.importing.conftest import BUILD, CONVERT, QWEN, RUN, in_one_note, report, settings, undecided

KEY = "limits.kv_cache_tokens"


@pytest.mark.parametrize(
    ("line", "tokens", "backend"),
    [
        (f"vllm serve {QWEN} --num-gpu-blocks-override 1000", 16000, "torch"),
        (f"vllm serve {QWEN} --num-gpu-blocks-override 1000 --block-size 32", 32000, "torch"),
        (f"vllm serve {QWEN} --num-gpu-blocks-override 1000 --kv-cache-dtype fp8", 16000, "trtllm_torch"),
        (f"vllm serve {QWEN} --block-size 32 --gpu-memory-utilization 0.5", "auto", "auto"),
        (f"trtllm-serve {QWEN} --config llm.yaml", 8192, "trtllm_torch"),
    ],
)
def test_a_servers_pool_reaches_the_plan(imported, planned, line, tokens, backend):
    Path("llm.yaml").write_text("kv_cache_config: {max_tokens: 8192}")
    imported(line)
    assert settings(KEY, "backend.name") == {KEY: tokens, "backend.name": backend}
    assert planned(KEY) == {KEY: tokens}


@pytest.mark.parametrize(
    ("convert", "backend"),
    [(CONVERT, "trtllm"), ("python quantize.py --model_dir ./m --qformat fp8 --output_dir ckpt", "torch")],
)
def test_the_engine_flows_cap_goes_to_a_backend_that_pages(imported, convert, backend):
    imported(convert, BUILD, f"{RUN} --max_tokens_in_paged_kv_cache 4096")
    assert settings(KEY, "backend.name") == {KEY: 4096, "backend.name": backend}


def test_what_does_not_map_is_said(imported):
    imported(f"vllm serve {QWEN} --block-size 32 --kv-cache-memory-bytes 8G")
    assert in_one_note(report().left_out, ["--block-size 32"])
    assert not in_one_note(report().left_out, [NO_COUNTERPART])
    assert in_one_note(report().left_out, ["--kv-cache-memory-bytes", KEY])
    assert undecided(imported(f"vllm serve {QWEN} --num-gpu-blocks-override 9 --block-size $SIZE")) == [KEY]
