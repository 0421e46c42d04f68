"""A problem is data, so every fix that a refusal offers can be typed, and seen to work."""

import json
import shutil

import pytest

import pipeline
from pipeline.errors import cite

MISTAKES = """
parallel.tp=99
parallel.pp=99
limits.max_seq_len=99999
limits.max_seq_len=64 limits.max_input_len=100 generation.max_new_tokens=4
limits.max_beam_width=1 generation.num_beams=2
generation.num_beams=2 generation.temperature=0.5
generation.num_beams=9999
limits.max_seq_len=128 generation.max_new_tokens=128
limits.max_input_len=8 prompts.text=one,two,three,four,five,six,seven,eight
limits.max_seq_len=100 generation.max_new_tokens=95 prompts.text=one,two,three,four,five,six,seven,eight
evaluate.concurrency=4 evaluate.requests=2
limits.max_seq_len=128 evaluate.input_len=128 evaluate.output_len=8
backend=onnxruntime hardware=l4
backend=tensorrt
hardware=t4 dtype=bfloat16
hardware=t4 parallel=tp2
hardware=a10 dtype=fp8
model=llama7b hardware=h100 dtype.kv_cache=fp8
model=llama7b backend=trtllm hardware=a10 dtype.kv_cache=fp8
model=llama7b backend=trtllm hardware=h100 dtype=fp8
hardware=l4 hardware.count=1 parallel=tp2
hardware=h100 backend.library=rtx
hardware=l4 backend.library=tensorrt dtype=int4 dtype.group_size=32
model=llama7b hardware=l4 limits.max_batch_size=64
model=llama3_8b hardware=t4
model=llama7b backend=trtllm hardware=l4 parallel.tp=3
model=llama7b backend=trtllm hardware=l4 parallel.pp=3
model=llama7b backend=trtllm hardware=l4 dtype=int8 dtype.compute=float32
model=llama7b backend=trtllm hardware=l4 generation.temperature=1 generation.top_k=2000
model=chatglm2 backend=trtllm hardware=l4 parallel=pp2
model=chatglm2 backend=trtllm_torch
model=llama7b backend=trtllm_torch hardware=l4 dtype=int8
model=llama7b backend=trtllm_torch hardware=l4 limits.max_beam_width=2
""".strip().splitlines()


def problems(*words):
    with pytest.raises(pipeline.Refused) as refused:
        pipeline.plan(words)
    return refused.value.details


@pytest.mark.parametrize("mistake", MISTAKES)
def test_every_fix_gives_a_plan(llama, mistake):
    words = [*[llama.override] * ("model=" not in mistake), *mistake.split()]
    first, *others = problems(*words)
    assert first.fixes
    for fix in first.fixes:
        fixes = [fix, *(other.fixes[0] for other in others)]
        pipeline.plan([*words, *(cite(*override) for each in fixes for override in each.items())])


@pytest.fixture
def w4a8(llama, tmp_path):
    folder = shutil.copytree(llama.path, tmp_path / "w4a8")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    return f"model={folder}"


def offered(*words):
    return [fix for problem in problems(*words) for fix in problem.fixes]


def test_another_backend_or_dtype_is_offered_only_where_it_would_work(w4a8):
    assert offered(w4a8, "backend=tensorrt", "hardware=l4") == [{"backend": "trtllm_torch"}]
    assert offered(w4a8, "backend=tensorrt", "hardware=a10") == []  # which has no FP8
    assert offered(w4a8, "backend=trtllm_torch", "hardware=l4", "dtype=int8") == [{"dtype": "auto"}]
    small = ("model=llama3_8b", "hardware=l4", "hardware.memory_gib=14")
    assert [fix["dtype"] for fix in offered(*small, "backend=trtllm")] == ["int8"]
    assert offered(*small, "backend=trtllm_torch") == []  # which does not quantize


def test_json_gives_a_refusal_as_data(cli, llama):
    done = cli("plan", "--json", llama.override, "recipe=beams", "limits.max_beam_width=1", code=2)
    (problem,) = json.loads(done.out)["problems"]
    assert (problem["key"], problem["limit"]) == ("generation.num_beams", 1)
    assert problem["fixes"] == [{"limits.max_beam_width": problem["value"]}]
    assert problem["sentence"] in done.err
